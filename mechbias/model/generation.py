"""Continuing prompts, in batches."""

from collections.abc import Sequence
from functools import partial

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechbias.errors import InputError
from mechbias.model.engine import halving
from mechbias.model.kernels import fast_kernels
from mechbias.model.packing import padded
from mechbias.model.plans import Tokens
from mechbias.model.properties import Model, context_of, device_of, is_masked, tokenizer_of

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
) -> Int[Tensor, "prompt token"]:
    """`length` tokens after each prompt, or −1 from the end of its text on. At temperature 0, the likeliest ones."""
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
        new = whole[:, ids.shape[1] :].cpu()
        new = new.masked_fill(torch.isin(new, torch.tensor(list(stops))).cumsum(dim=1) > 0, -1)
        return torch.nn.functional.pad(new, (0, length - new.shape[1]), value=-1)

    generator = torch.Generator(device).manual_seed(seed)
    return torch.cat(halving(lambda part: batch(prompts[part.start : part.stop], generator), range(len(prompts))))
