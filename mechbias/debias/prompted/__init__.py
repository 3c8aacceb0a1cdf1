"""Locating and removing the gap between the twins of a user's own prompts."""
