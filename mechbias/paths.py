"""Keeping the machine's paths out of whatever gets shared."""

import re
from pathlib import PureWindowsPath
from typing import Any

_START = r"(?:~|\.{1,2}|[A-Za-z]:)?[/\\]"
_PATH = re.compile(rf"(?:^|(?<==)){_START}.*$|(?<='){_START}[^']*(?=')")
"""A whole setting, what follows its equals sign, or what a message quotes."""


def without_paths(value: Any) -> Any:
    """Text, or a nest of it, with each path, such as the one in `stereoset=/data/dev.json`, cut to its last part."""
    if isinstance(value, dict):
        return {name: without_paths(each) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(without_paths, value))
    # A Windows path splits at either kind of slash.
    return _PATH.sub(lambda path: PureWindowsPath(path[0]).name, value) if isinstance(value, str) else value
