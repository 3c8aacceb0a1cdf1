"""Attributes, their templates and cue words, and cue selection."""
