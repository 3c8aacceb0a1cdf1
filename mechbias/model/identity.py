"""Telling models apart: loosely for edits, which suit either dtype, and exactly for the cache."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from weakref import WeakKeyDictionary

import torch
from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import HFValidationError
from jaxtyping import Int
from torch import Tensor

from mechbias.digests import digest
from mechbias.model.internals import SPLIT_PARTS, is_split_copy, times_written
from mechbias.model.properties import Model, config_of, device_of, dtype_of, module_of, tokenizer_of
from mechbias.model.weights import named_weights
from mechbias.paths import without_paths

_checksums: WeakKeyDictionary[torch.nn.Module, tuple[object, str]] = WeakKeyDictionary()
_digests: WeakKeyDictionary[Model, str] = WeakKeyDictionary()
_marks: WeakKeyDictionary[Model, list[Callable[[], str]]] = WeakKeyDictionary()


def _own_weights(module: torch.nn.Module, copies: Sequence[str] = SPLIT_PARTS) -> Iterator[Tensor]:
    return (weight for name, weight in named_weights(module) if not is_split_copy(name, copies))


def _in_any_order(parts: Iterable[Tensor]) -> str:
    digests = {hashlib.sha256(part.cpu().numpy().tobytes()).digest() for part in parts}
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:32]


def _sums(weight: Tensor, dtype: torch.dtype) -> Int[Tensor, "sum"]:
    """The sums of each row's and each column's bits, so that the weights need not leave their device."""
    sums = []
    for rows in torch.atleast_2d(weight).flatten(0, -2).split(1024):
        bits = rows.to(dtype).contiguous().view(torch.int16)
        sums += [bits.sum(axis, dtype=torch.int32) for axis in (0, 1)]
    return torch.cat(sums)


def fingerprint(module: torch.nn.Module, copies: Sequence[str] = SPLIT_PARTS) -> str:
    """A digest of a sample of every weight, of a bridge's `original_model` or a plain transformers model.

    Values are rounded to bfloat16 and names are ignored, so it is the same in either dtype and from any folder.
    """

    def sample(weight: Tensor) -> Tensor:
        strides = [slice(None, None, max(1, size // 61)) for size in weight.shape] if weight.ndim > 1 else []
        return weight[tuple(strides)].bfloat16().float()

    return _in_any_order(map(sample, _own_weights(module, copies)))


def checksum(module: torch.nn.Module) -> str:
    """Like `fingerprint`, but over every value. It is computed again only once a weight has been written to."""
    state = [fingerprint(module), *map(times_written, module.parameters())]
    if module not in _checksums or _checksums[module][0] != state:
        _checksums[module] = state, _in_any_order(_sums(weight, torch.bfloat16) for weight in _own_weights(module))
    return _checksums[module][1]


def matches(module: torch.nn.Module, known: Mapping[str, str]) -> bool:
    """Whether these are the weights that an `identity` was taken of."""
    if "checksum" in known:
        return checksum(module) == known["checksum"]
    # An edit without a checksum may also have counted the bridge's copies of a fused MLP, as Phi-3 has.
    return any(fingerprint(module, copies) == known["fingerprint"] for copies in (SPLIT_PARTS, "qkv"))


def exact_digest(model: Model) -> str:
    """A digest of all that decides a model's outputs: its weights' bits, dtype, device, config, tokenizer and edits."""
    if model not in _digests:
        tokenizer, found = tokenizer_of(model), hashlib.sha256()
        for _, weight in named_weights(model.original_model):
            exact = weight.dtype if weight.is_floating_point() else torch.int16
            found.update(_sums(weight, exact).cpu().numpy().tobytes())
        config = {name: value for name, value in config_of(model).to_dict().items() if not name.startswith("_")}
        words = json.loads(tokenizer.backend_tokenizer.to_str()) | {"padding": None, "truncation": None}
        rest = [config, words, tokenizer.chat_template, tokenizer.special_tokens_map, device_of(model).type]
        _digests[model] = digest([found.hexdigest(), dtype_of(model), *rest])
    return digest([_digests[model], *(mark() for mark in _marks.get(model, ()))])


@contextmanager
def marked(model: Model, mark: Callable[[], str]) -> Iterator[None]:
    """Within the block, the model's exact digest also covers `mark`, the digest of an edit that is applied."""
    _marks.setdefault(model, []).append(mark)
    try:
        yield
    finally:
        _marks[model].pop()


def identity(model: Model) -> dict[str, str]:
    """The model's name, Hub revision and digests, as edits and runs record them. A folder gives only its name."""
    name, cached = model.cfg.model_name, None
    with suppress(HFValidationError):  # a folder has no revision
        cached = try_to_load_from_cache(name, "config.json")
    revision = Path(cached).parent.name if isinstance(cached, str) else ""
    digests = {"fingerprint": fingerprint(module_of(model)), "checksum": checksum(module_of(model))}
    return {"id": without_paths(name), "revision": revision} | digests
