"""Integrated gradients and its objectives, activation patching, and reading single neurons."""
