"""The command line: settings, and a file named after each command."""
