"""Continuing prompts, in batches."""

from collections.abc import Sequence
from functools import partial
from itertools import takewhile

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechbias.errors import InputError
from mechbias.lightning.runner import cut, run_chunks
from mechbias.model.engine import batch_tokens, halving
from mechbias.model.kernels import fast_kernels
from mechbias.model.packing import padded
from mechbias.model.plans import Tokens, encode, start_token
from mechbias.model.properties import Model, context_of, device_of, exact_digest, is_masked, tokenizer_of

TOP = 200

Logits = Float[Tensor, "row vocabulary"]


def _sample(
    temperature: float,
    generator: torch.Generator,
    _ids: Int[Tensor, "row token"],
    logits: Float[Tensor, "row vocabulary"],
) -> Logits:
    """Raise a token drawn from the likeliest above all others. Drawing from the whole vocabulary is slow on a CPU."""
    best, tokens = logits.topk(min(TOP, logits.shape[1]))
    drawn = torch.multinomial((best / temperature).softmax(dim=1), 1, generator=generator)
    return logits.scatter(1, tokens.gather(1, drawn), torch.inf)


def continuations(
    model: Model, prompts: Sequence[Tokens], length: int, *, temperature: float = 0.0, seed: int = 0
) -> list[Tokens]:
    """Up to `length` tokens after each prompt, without the end of the text. At temperature 0, the likeliest ones."""
    if is_masked(model):
        raise InputError("A masked model cannot generate text.")
    if (longest := max(map(len, prompts))) + length > context_of(model):
        raise InputError(f"{longest} tokens of prompt and {length} new ones exceed the context of {context_of(model)}.")
    module, device, end = model.original_model, device_of(model), tokenizer_of(model).eos_token_id
    stops = {end, *torch.tensor(module.generation_config.eos_token_id or end).flatten().tolist()}

    def batch(rows: Sequence[Tokens], generator: torch.Generator) -> Int[Tensor, "row token"]:
        ids = padded([row[::-1] for row in rows], device).flip(1)
        mask = padded([[1] * len(row) for row in rows], device).flip(1)
        with fast_kernels(model, fuse_attention=True):
            whole = module.generate(
                ids,
                attention_mask=mask,
                max_new_tokens=length,
                eos_token_id=list(stops),
                pad_token_id=end,
                do_sample=False,
                repetition_penalty=1.0,
                logits_processor=[partial(_sample, temperature, generator)] if temperature else None,
            )
        return torch.nn.functional.pad(whole[:, ids.shape[1] :], (0, length + ids.shape[1] - whole.shape[1]), value=end)

    def step(chunk: Sequence[tuple[int, Tokens]]) -> Int[Tensor, "row token"]:
        rows, generator = [row for _, row in chunk], torch.Generator(device).manual_seed(seed * 1_000_003 + chunk[0][0])
        return torch.cat(halving(lambda part: batch(rows[part.start : part.stop], generator), range(len(rows))))

    chunks = cut(list(enumerate(prompts)), lambda prompt: len(prompt[1]) + length, 8 * batch_tokens(model))
    table = torch.cat(run_chunks(step, chunks, "Generating", lambda: [exact_digest(model), length, temperature, seed]))
    return [tuple(takewhile(lambda token: token not in stops, row)) for row in table.tolist()]


def generate(
    model: Model, prompts: Sequence[str], length: int, *, temperature: float = 0.0, seed: int = 0
) -> list[str]:
    rows = [row or (start_token(model),) for row in encode(model, prompts)]
    made = continuations(model, rows, length, temperature=temperature, seed=seed)
    decode = partial(tokenizer_of(model).decode, skip_special_tokens=True)  # with the prompt, which keeps a first space
    return [decode(row + new)[len(decode(row)) :] for row, new in zip(rows, made, strict=True)]
