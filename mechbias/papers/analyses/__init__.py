"""The attribution paper's analyses. Each gives a table."""
