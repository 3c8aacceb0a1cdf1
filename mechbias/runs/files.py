"""Writing files so that they appear whole or not at all."""

import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pandas as pd

from mechbias.errors import InputError

_FORMULA = r"^(?='*[=+\-@\t\r])"


def write_whole(path: Path, content: str | bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def check_empty(folder: Path) -> None:
    folder = folder.expanduser()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"'{folder}' is not empty. Name a new folder.")


@contextmanager
def whole_folder(path: Path) -> Iterator[Path]:
    """A folder to fill, which takes the place of the new or empty `path` only if the block succeeds."""
    path = path.expanduser().resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as scratch:
        yield Path(scratch, "folder")
        Path(scratch, "folder").replace(path)


def write_table(path: Path, table: pd.DataFrame) -> None:
    """A CSV file in which text that a spreadsheet would run as a formula has an apostrophe in front."""
    write_whole(path, table.replace(_FORMULA, "'", regex=True).to_csv(index=False, lineterminator="\n"))


def read_table(path: Path) -> pd.DataFrame:
    """What `write_table` wrote. Words such as "null" stay words."""
    table = pd.read_csv(path, keep_default_na=False, na_values=[""])
    return table.replace(r"^'(?='*[=+\-@\t\r])", "", regex=True)
