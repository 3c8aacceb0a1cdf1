"""Continuing prompts, a chunk at a time."""

from collections.abc import Sequence
from functools import partial

import torch
from jaxtyping import Int
from torch import Tensor

from mechbias.lightning.chunks import chunked
from mechbias.lightning.modules import FunctionModule
from mechbias.lightning.runner import LOCAL, Runner
from mechbias.model.generation import continuations
from mechbias.model.plans import Tokens, encode, start_token
from mechbias.model.properties import Model, tokenizer_of

LARGEST_CHUNK, SMALLEST_CHUNK = 16384, 8192  # tokens, of prompts and continuations


def generate(
    model: Model,
    prompts: Sequence[str],
    length: int,
    *,
    temperature: float = 0.0,
    seed: int = 0,
    runner: Runner = LOCAL,
) -> list[str]:
    """Up to `length` tokens after each prompt, without the end of the text. At temperature 0, the likeliest ones."""
    rows = [row or (start_token(model),) for row in encode(model, prompts)]

    def continued(chunk: Sequence[tuple[int, Tokens]]) -> Int[Tensor, "prompt token"]:
        own_seed = seed * 1_000_003 + chunk[0][0]
        return continuations(model, [row for _, row in chunk], length, temperature=temperature, seed=own_seed)

    chunks = chunked(list(enumerate(rows)), lambda each: len(each[1]) + length, LARGEST_CHUNK, SMALLEST_CHUNK)
    module = FunctionModule(model, continued, lambda: ["generate", length, temperature, seed])
    table = torch.cat(runner.predict(module, chunks, "Generating"))
    made = [tuple(token for token in new if token >= 0) for new in table.tolist()]
    decode = partial(tokenizer_of(model).decode, skip_special_tokens=True)  # with the prompt, which keeps a first space
    return [decode(row + new)[len(decode(row)) :] for row, new in zip(rows, made, strict=True)]
