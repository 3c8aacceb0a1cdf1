"""Tasks, metrics, the bootstrap and the budget."""
