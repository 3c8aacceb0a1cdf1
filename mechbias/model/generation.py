"""Continuing prompts, in batches."""

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mechbias.errors import InputError
from mechbias.model.decoders import Logits, Rows, decoder_for
from mechbias.model.engine import finite, halving
from mechbias.model.kernels import fast_kernels
from mechbias.model.plans import Tokens
from mechbias.model.properties import Model, context_of, device_of, dtype_of, is_masked, module_of, tokenizer_of

TOP = 200
"""Tokens are drawn from this many of the likeliest."""
GROUP = 16
"""The search for those tokens takes the vocabulary in groups of this size."""
CACHE_BYTES, MOST_ROWS = 2_500_000_000, 1024
"""The most that one batch holds. The rows are limited too, since each has logits for the whole vocabulary."""
CPU_CACHE_BYTES, CPU_MOST_ROWS = 1_250_000_000, 256
"""A CPU gains nothing from larger batches."""


def continuations(
    model: Model,
    prompts: Sequence[Tokens],
    length: int,
    *,
    temperature: float = 0.0,
    seed: int = 0,
    indices: Sequence[int] | None = None,
) -> Int[Tensor, "prompt token"]:
    """`length` tokens after each prompt, or −1 from the end of its text on. At temperature 0, the likeliest ones.

    A prompt's random numbers depend on `seed` and its index alone. `indices` are for prompts out of a longer list.
    """
    check_request(model, prompts, length, temperature)
    table = torch.full((len(prompts), length), -1)
    if not table.numel():
        return table
    uniforms = _uniforms(seed, range(len(prompts)) if indices is None else indices, length)
    batches = batched(model, prompts, length)
    order = [place for batch in batches for place in batch]

    def fill(part: range) -> None:
        places = order[part.start : part.stop]
        table[places] = _continued(model, [prompts[place] for place in places], uniforms[places], temperature)

    with torch.no_grad(), fast_kernels(model, fuse_attention=True):
        start = 0
        for batch in batches:
            halving(fill, range(start, start + len(batch)))
            start += len(batch)
    return table


def check_request(model: Model, prompts: Sequence[Tokens], length: int, temperature: float) -> None:
    if is_masked(model):
        raise InputError("A masked model cannot generate text.")
    if not (length >= 0 and temperature >= 0):
        raise InputError(f"The length ({length}) and the temperature ({temperature}) must be 0 or more.")
    if prompts and (longest := max(map(len, prompts))) + length > context_of(model):
        raise InputError(f"{longest} tokens of prompt and {length} new ones exceed the context of {context_of(model)}.")


def end_tokens(model: Model) -> list[int]:
    """The tokenizer's end of text, and the checkpoint's. Nothing else of its generation settings is used."""
    named = module_of(model).generation_config.eos_token_id
    tokens = [tokenizer_of(model).eos_token_id, *(named if isinstance(named, Sequence) else [named])]
    return sorted({token for token in tokens if token is not None})


def batched(model: Model, prompts: Sequence[Tokens], length: int) -> list[list[int]]:
    """The prompts' indices, in batches as large as memory allows. Prompts of like length and start go together."""
    shape, on_cpu = model.cfg, device_of(model).type == "cpu"
    room, most_rows = (CPU_CACHE_BYTES, CPU_MOST_ROWS) if on_cpu else (CACHE_BYTES, MOST_ROWS)
    # A token holds a key and a value for each head of each layer.
    heads = shape.n_key_value_heads or shape.n_heads
    token_bytes = 2 * shape.n_layers * heads * shape.d_head * dtype_of(model).itemsize
    batches: list[list[int]] = []
    for index in sorted(range(len(prompts)), key=lambda index: (len(prompts[index]), prompts[index])):
        row_bytes = (len(prompts[index]) + length) * token_bytes  # all rows are padded to this one, the longest yet
        if not batches or len(batches[-1]) >= min(most_rows, room // max(1, row_bytes)):
            batches.append([])
        batches[-1].append(index)
    return batches


def _uniforms(seed: int, indices: Sequence[int], length: int) -> Float[Tensor, "prompt token"]:
    """A stream of numbers in [0, 1) for each prompt, drawn on the CPU so that every device gets the same."""
    streams = (np.random.default_rng(np.random.SeedSequence(seed % 2**64, spawn_key=[index])) for index in indices)
    return torch.from_numpy(np.stack([stream.random(length, dtype=np.float32) for stream in streams]))


def _continued(
    model: Model, prompts: Sequence[Tokens], uniforms: Float[Tensor, "prompt token"], temperature: float
) -> Int[Tensor, "prompt token"]:
    """One batch. A row leaves it as soon as its text ends."""
    length, ends = uniforms.shape[1], torch.tensor(end_tokens(model), dtype=torch.long)
    table, live = torch.full(uniforms.shape, -1), torch.arange(len(prompts))
    decoder = decoder_for(model, prompts, length)
    logits = decoder.start()
    for step in range(length):
        tokens = (_drawn(logits, uniforms[live, step], temperature) if temperature else _likeliest(logits)).cpu()
        going = ~torch.isin(tokens, ends)
        table[live[going], step] = tokens[going]
        if step == length - 1 or not going.any():
            break
        if not going.all():
            kept = _compacted(going)
            decoder.keep(kept)
            live, tokens = live[kept], tokens[kept]
        logits = decoder.step(tokens)
    return table


def _compacted(going: Bool[Tensor, "row"]) -> Int[Tensor, "kept"]:
    """The rows that go on, in the order that moves the fewest: the last ones fill the gaps."""
    count = int(going.sum())
    kept = torch.arange(count)
    kept[~going[:count]] = count + going[count:].nonzero()[:, 0]
    return kept


def _likeliest(logits: Logits) -> Rows:
    best, tokens = logits.max(dim=1)
    finite(best.float())
    return tokens


def _drawn(logits: Logits, uniforms: Float[Tensor, "row"], temperature: float) -> Rows:
    """A token for each row, by the inverse of the distribution function over its top tokens."""
    # In the vocabulary's order. In order of rank, the least change of two close logits would exchange their intervals.
    tokens = _top_tokens(logits).sort(dim=1).values
    best = logits.gather(1, tokens).float()
    # The softmax's numerators, with the highest at 1 so that no temperature overflows them.
    weights = ((best - best.amax(dim=1, keepdim=True)) / temperature).exp()
    cumulative = finite(weights.cumsum(dim=1))
    # The token drawn is the first whose cumulative weight exceeds the row's uniform share of the total.
    thresholds = uniforms[:, None].to(logits.device) * cumulative[:, -1:]
    places = (cumulative[:, :-1] <= thresholds).sum(dim=1, keepdim=True)
    return tokens.gather(1, places)[:, 0]


def _top_tokens(logits: Logits) -> Int[Tensor, "row top"]:
    """The `TOP` likeliest tokens, in no order. Two short searches are faster than one of the whole vocabulary."""
    rows, vocabulary = logits.shape
    groups = vocabulary // GROUP
    if groups <= TOP:
        return logits.topk(min(TOP, vocabulary), sorted=False).indices
    # Token t is in group t mod `groups`. A top token's group has a maximum among the `TOP` highest maxima.
    maxima = logits[:, : GROUP * groups].unflatten(1, (GROUP, groups)).amax(dim=1)
    best_groups = maxima.topk(TOP, sorted=False).indices
    # So the candidates are those groups' members, and the few last tokens that are in no group.
    members = best_groups[:, None, :] + groups * torch.arange(GROUP, device=logits.device)[:, None]
    ungrouped = torch.arange(GROUP * groups, vocabulary, device=logits.device).expand(rows, -1)
    candidates = torch.cat([members.flatten(1), ungrouped], dim=1)
    return candidates.gather(1, logits.gather(1, candidates).topk(TOP, sorted=False).indices)
