"""Getting a benchmark's records from the Hub, from a pinned download, or from files."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

from mechbias.digests import digest
from mechbias.errors import DataUnavailable, InputError
from mechbias.runs.cache import cache_folder
from mechbias.runs.files import write_whole

RECORD_FILES = ("*.json", "*.jsonl", "*.parquet")


def _fetch[Fetched](name: str, get: Callable[[Any], Fetched]) -> Fetched:
    import datasets  # a second's import that runs on local files never need

    try:
        return get(datasets)
    except Exception as error:  # datasets passes on whatever its HTTP stack raises
        raise DataUnavailable(f"{name} could not be downloaded ({type(error).__name__})") from error


@dataclass(frozen=True)
class Hub:
    """A data set on the Hugging Face Hub at a pinned revision."""

    name: str
    config: str
    split: str
    revision: str

    def records(self) -> list[dict[str, Any]]:
        """Kept after the first use. `datasets` would ask the Hub again, and without it take any revision it has."""
        kept = cache_folder() / "datasets" / f"{digest(astuple(self))}.json"
        with suppress(OSError, ValueError):
            return json.loads(kept.read_bytes())
        records = _fetch(self.name, self._load)
        with suppress(OSError):  # the cache may be full or read-only
            write_whole(kept, json.dumps(records))
        return records

    def _load(self, datasets: Any) -> list[dict[str, Any]]:
        return datasets.load_dataset(self.name, self.config, split=self.split, revision=self.revision).to_list()


def download(url: str) -> Path:
    """A pinned file, from the cache of `datasets` after the first use."""

    def get(datasets: Any) -> str:
        config = datasets.DownloadConfig(use_etag=False)  # or it would ask the host even for a file that it has
        return datasets.DownloadManager(download_config=config, record_checksums=False).download(url)

    return Path(_fetch(url, get))


def files_in(path: Path, patterns: Sequence[str] = RECORD_FILES) -> list[Path]:
    """The file `path`, or the files below the folder `path` that match."""
    matches = [path] if path.is_file() else {file for pattern in patterns for file in path.rglob(pattern)}
    if not (files := sorted(file for file in matches if file.is_file())):
        raise InputError(f"There is no {' or '.join(patterns)} file at '{path}'.")
    return files


def file_in(path: Path, *patterns: str) -> Path:
    """The file `path`, or the one file below the folder `path` that matches the first pattern that any does."""
    files = files_in(path, patterns)
    first, *others = next(filter(None, ([file for file in files if file.match(each)] for each in patterns)), files)
    if others:
        raise InputError(f"Both '{first}' and '{others[0]}' could be meant. Give the path of one, or of its folder.")
    return first


def file_or_download(path: Path | None, name: str, url: str) -> Path:
    """The file `name`, from the file or folder that the user gave, or else from below `url`."""
    return download(f"{url}/{name}") if path is None else file_in(path, Path(name).name)
