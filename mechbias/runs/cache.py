"""Finished chunks of work, kept under a digest of everything that decides them, for resuming and reuse."""

import hashlib
import logging
import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import version
from pathlib import Path

from platformdirs import user_cache_path
from safetensors.torch import load, save
from torch import Tensor

from mechbias.digests import digest
from mechbias.errors import InputError
from mechbias.runs.files import write_whole

_OWN_FILE = re.compile(r"[0-9a-f]{64}\.(chunk|safetensors|ckpt)")


def cache_folder() -> Path:
    return Path(os.environ.get("MECHBIAS_CACHE") or user_cache_path("mechbias"))


def _limit() -> float:
    try:
        return 1e9 * float(os.environ.get("MECHBIAS_CACHE_GB") or 5)
    except ValueError as error:
        raise InputError("MECHBIAS_CACHE_GB must be a number.") from error


@cache
def _software() -> str:
    """The package's code and bundled data, and the versions of what it computes with."""
    package = Path(__file__).parents[1]
    paths = sorted(path for kind in ("py", "toml", "txt") for path in package.rglob(f"*.{kind}"))
    sources = [path.read_text(encoding="utf-8") for path in paths]
    return digest([sources, *map(version, ("torch", "transformers", "transformer-lens"))])


@dataclass(frozen=True)
class Cache:
    """Commands pass one on. Python calls have none, as a user's hooks have no digest.

    It only ever saves time: what is damaged, or cannot be read or written, is computed again.
    """

    folder: Path = field(default_factory=cache_folder)
    limit: float = field(default_factory=_limit)
    """In bytes."""

    def _path(self, key: object) -> Path:
        return self.folder / f"{digest([_software(), key])}.chunk"

    def read(self, key: object) -> bytes:
        """Empty where nothing sound is kept. A file starts with the SHA-256 of the rest."""
        with suppress(OSError):
            stored = self._path(key).read_bytes()
            if stored[:32] == hashlib.sha256(stored[32:]).digest():
                with suppress(OSError):
                    self._path(key).touch()
                return stored[32:]
        return b""

    def write(self, key: object, content: bytes) -> None:
        try:
            write_whole(self._path(key), hashlib.sha256(content).digest() + content)
        except OSError as error:
            _warn_once(f"The cache cannot be written ({error.strerror}), so an interrupted run would start again.")

    def recall(self, key: object) -> dict[str, Tensor] | None:
        return load(stored) if (stored := self.read(key)) else None

    def keep(self, key: object, tensors: dict[str, Tensor]) -> None:
        self.write(key, save({name: tensor.contiguous() for name, tensor in tensors.items()}))

    def prune(self) -> None:
        """Delete what was used longest ago, down to the limit. Other files in the folder are not the cache's."""
        with suppress(OSError):  # another run may be pruning too
            own = [(file.stat(), file) for file in self.folder.iterdir() if _OWN_FILE.fullmatch(file.name)]
            total = 0
            for facts, file in sorted(own, key=lambda each: each[0].st_mtime, reverse=True):
                total += facts.st_size
                if total > self.limit:
                    file.unlink()


@cache
def _warn_once(message: str) -> None:
    logging.getLogger("mechbias").warning(message)
