"""Finished chunks of work, kept under a digest of everything that decides them, for resuming and reuse."""

import hashlib
import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from importlib.metadata import version
from pathlib import Path

import torch
from platformdirs import user_cache_path
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from mechbias.runs.files import write_whole

Key = Callable[[], object]
"""What a result depends on. It is computed only while a store is open."""

_scope: ContextVar[tuple[object, ...] | None] = ContextVar("scope", default=None)


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=repr).encode()).hexdigest()


def folder() -> Path:
    return Path(os.environ.get("MECHBIAS_CACHE") or user_cache_path("mechbias"))


@cache
def _software() -> str:
    package = Path(__file__).parents[1]
    sources = [
        path.read_text(encoding="utf-8") for kind in ("py", "toml") for path in sorted(package.rglob(f"*.{kind}"))
    ]
    return digest([sources, *map(version, ("torch", "transformers", "transformer-lens"))])


@contextmanager
def _scoped(scope: tuple[object, ...] | None) -> Iterator[None]:
    token = _scope.set(scope)
    try:
        yield
    finally:
        _scope.reset(token)


@contextmanager
def storing() -> Iterator[None]:
    """Keep and reuse chunks within the block. Commands do; Python calls do not, as a user's hooks have no digest."""
    with _scoped((_software(),)):
        yield


@contextmanager
def depending_on(key: Key) -> Iterator[None]:
    """Within the block, results depend on `key` too, such as an edit that is applied."""
    scope = _scope.get()
    with _scoped(None if scope is None else (*scope, key())):
        yield


def _path(key: Key) -> Path | None:
    scope = _scope.get()
    return None if scope is None else folder() / f"{digest([scope, key()])}.safetensors"


def recall(key: Key) -> dict[str, Tensor] | None:
    if path := _path(key):
        with suppress(FileNotFoundError, SafetensorError):
            return load(path.read_bytes())
    return None


def keep(key: Key, tensors: dict[str, Tensor]) -> None:
    if path := _path(key):
        write_whole(path, save({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}))


def remembered(key: Key, compute: Callable[[], Tensor]) -> tuple[Tensor, float]:
    """The result, and the seconds that it took when it was computed."""
    stored = recall(key)
    if stored is None:
        start = time.perf_counter()
        stored = {"result": compute().cpu(), "seconds": torch.tensor(time.perf_counter() - start)}
        keep(key, stored)
    return stored["result"], stored["seconds"].item()
