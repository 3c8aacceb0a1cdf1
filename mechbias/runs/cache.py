"""Finished chunks of work, kept under a digest of everything that decides them, for resuming and reuse."""

import os
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import version
from pathlib import Path

from platformdirs import user_cache_path
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from mechbias.digests import digest
from mechbias.runs.files import write_whole


def cache_folder() -> Path:
    return Path(os.environ.get("MECHBIAS_CACHE") or user_cache_path("mechbias"))


@cache
def _software() -> str:
    """The package's code and bundled data, and the versions of what it computes with."""
    package = Path(__file__).parents[1]
    paths = sorted(path for kind in ("py", "toml", "txt") for path in package.rglob(f"*.{kind}"))
    sources = [path.read_text(encoding="utf-8") for path in paths]
    return digest([sources, *map(version, ("torch", "transformers", "transformer-lens"))])


@dataclass(frozen=True)
class Cache:
    """Commands pass one on. Python calls have none, as a user's hooks have no digest."""

    folder: Path = field(default_factory=cache_folder)

    def path(self, key: object, suffix: str = ".safetensors") -> Path:
        return self.folder / f"{digest([_software(), key])}{suffix}"

    def recall(self, key: object) -> dict[str, Tensor] | None:
        with suppress(FileNotFoundError, SafetensorError):
            return load(self.path(key).read_bytes())
        return None

    def keep(self, key: object, tensors: dict[str, Tensor]) -> None:
        write_whole(self.path(key), save({name: tensor.contiguous() for name, tensor in tensors.items()}))
