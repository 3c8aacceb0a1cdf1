"""The run folder, the cache, and reading users' files."""
