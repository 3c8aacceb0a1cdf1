"""Continuing prompts, a chunk at a time."""

from collections.abc import Sequence
from functools import partial

import torch
from jaxtyping import Int
from torch import Tensor

from mechbias.lightning.modules import FunctionModule
from mechbias.lightning.runner import LOCAL, Runner
from mechbias.model.generation import batched, check_request, continuations, end_tokens
from mechbias.model.plans import Tokens, encode, start_token
from mechbias.model.properties import Model, tokenizer_of


def generate(
    model: Model,
    prompts: Sequence[str],
    length: int,
    *,
    temperature: float = 0.0,
    seed: int = 0,
    runner: Runner = LOCAL,
) -> list[str]:
    """Up to `length` tokens after each prompt, without the end of the text. At temperature 0, the likeliest ones.

    A prompt's random numbers depend on `seed` and its place in the list alone, so two models can share them.
    """
    rows = [row or (start_token(model),) for row in encode(model, prompts)]
    check_request(model, rows, length, temperature)
    if not rows:
        return []

    def continued(chunk: Sequence[tuple[int, Tokens]]) -> Int[Tensor, "prompt token"]:
        indices, own = zip(*chunk, strict=True)
        return continuations(model, own, length, temperature=temperature, seed=seed, indices=indices)

    batches = batched(model, rows, length)  # a chunk is one full batch: a GPU's step takes as long with half the rows
    chunks = [[(index, rows[index]) for index in batch] for batch in batches]
    module = FunctionModule(model, continued, lambda: ["generate", length, temperature, seed, end_tokens(model)])
    table = torch.cat(runner.predict(module, chunks, "Generating"))
    order = torch.tensor([index for batch in batches for index in batch])
    made = [tuple(token for token in new if token >= 0) for new in table[order.argsort()].tolist()]
    decode = partial(tokenizer_of(model).decode, skip_special_tokens=True)  # with the prompt, which keeps a first space
    return [decode(row + new)[len(decode(row)) :] for row, new in zip(rows, made, strict=True)]
