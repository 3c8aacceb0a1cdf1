"""Attributes: their templates, cue words and group words, and cue selection."""
