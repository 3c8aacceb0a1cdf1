"""Telling models apart: loosely for edits, which suit either dtype, and exactly for the cache."""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from weakref import WeakKeyDictionary

import torch
from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import HFValidationError

from mechbias.digests import digest
from mechbias.model.internals import is_split_copy
from mechbias.model.properties import Model, config_of, device_of, dtype_of, module_of, tokenizer_of

_digests: WeakKeyDictionary[Model, str] = WeakKeyDictionary()
_marks: WeakKeyDictionary[Model, list[Callable[[], str]]] = WeakKeyDictionary()


def fingerprint(module: torch.nn.Module) -> str:
    """A digest of a sample of every weight, of a bridge's `original_model` or a plain transformers model.

    Values are rounded to bfloat16 and names are ignored, so it is the same in either dtype and from any folder.
    """
    digests = set()
    for name, weight in module.named_parameters():
        if not is_split_copy(name):
            strides = [slice(None, None, max(1, size // 61)) for size in weight.shape] if weight.ndim > 1 else []
            sample = weight.detach()[tuple(strides)]
            digests.add(hashlib.sha256(sample.bfloat16().float().cpu().numpy().tobytes()).digest())
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:32]


def exact_digest(model: Model) -> str:
    """A digest of all that decides a model's outputs: its weights' bits, dtype, device, config, tokenizer and edits."""
    if model not in _digests:
        tokenizer, found = tokenizer_of(model), hashlib.sha256()
        for weight in model.original_model.parameters():
            bits = torch.atleast_2d(weight.detach()).contiguous().view(torch.int16)
            for axis in (0, -1):  # sums of rows and of columns, so that the weights need not leave their device
                sums = torch.cat([part.sum(axis, dtype=torch.int32).flatten() for part in bits.split(1024)])
                found.update(sums.cpu().numpy().tobytes())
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
    """The model's name, Hub revision and fingerprint, as edits and run folders record them."""
    name, cached = model.cfg.model_name, None
    with suppress(HFValidationError):  # a folder has no revision
        cached = try_to_load_from_cache(name, "config.json")
    revision = Path(cached).parent.name if isinstance(cached, str) else ""
    return {"id": name, "revision": revision, "fingerprint": fingerprint(module_of(model))}
