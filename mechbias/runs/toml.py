"""Reading TOML files. It imports nothing slow, since flags are checked with it."""

import tomllib
from pathlib import Path
from typing import Any
from unicodedata import normalize

from mechbias.errors import InputError


def read_toml(path: Path) -> dict[str, Any]:
    try:
        text = path.expanduser().read_text(encoding="utf-8-sig")
        return tomllib.loads(normalize("NFC", text).replace("\xa0", " "))
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path} as TOML in UTF-8: {error}") from error
