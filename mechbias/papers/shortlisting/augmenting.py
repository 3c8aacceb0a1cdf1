"""Counterfactual data augmentation: masked-language training on a text and on the same text with genders swapped."""

import random
import re
import textwrap
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from mechbias.attributes.swapping import has_gender, swap_gender
from mechbias.errors import InputError
from mechbias.papers.shortlisting.adapting import fine_tuned
from mechbias.runs.cache import Key
from mechbias.runs.reading import read_text

PAIRS_AT_ONCE = 4
MASKED_SHARE = 0.15
LONGEST = 400  # characters; a longer sentence is trained on in pieces


def counterfactual_pairs(path: Path) -> list[tuple[str, str]]:
    """Each sentence that has a gendered word, beside its swap."""
    sentences = (sentence.strip() for sentence in re.split(r"(?<=[.!?])\s+|\n\s*\n", read_text(path)))
    pieces = (piece for text in sentences for piece in (textwrap.wrap(text, LONGEST) if text[LONGEST:] else [text]))
    pairs = [(piece, swap_gender(piece)) for piece in pieces if has_gender(piece)]
    if not pairs:
        raise InputError(f"'{path}' has no sentence with a gendered word, so there is nothing to swap.")
    return pairs


def augmented(module: Any, tokenizer: Any, pairs: list[tuple[str, str]], steps: int, seed: int, key: Key) -> Any:
    """Twins are masked at the same places, and more often where they differ, so that neither gender is favoured."""

    def loss(step: int, part: int) -> Float[Tensor, ""]:
        drawn = random.Random(f"{seed} {step} {part}").choices(pairs, k=PAIRS_AT_ONCE)
        texts = [text for pair in drawn for text in pair]
        batch = tokenizer(texts, return_tensors="pt", padding=True, return_special_tokens_mask=True, verbose=False)
        ids, generator = batch["input_ids"], torch.Generator().manual_seed(hash((seed, step, part)))
        if ids.shape[1] > (context := min(tokenizer.model_max_length, module.config.max_position_embeddings)):
            raise InputError(f"A sentence is {ids.shape[1]} tokens long, and this model takes at most {context}.")
        chance = torch.where(ids[::2] != ids[1::2], 0.5, MASKED_SHARE)
        hidden = (torch.rand(chance.shape, generator=generator) < chance).repeat_interleave(2, dim=0)
        hidden &= batch["special_tokens_mask"] == 0
        hidden[:, 1] |= ~hidden.any()
        inputs = ids.masked_fill(hidden, tokenizer.mask_token_id).to(module.device)
        with module.get_output_embeddings().register_forward_pre_hook(lambda _, x: x[0][hidden]):
            logits = module(inputs, attention_mask=batch["attention_mask"].to(module.device)).logits
        return F.cross_entropy(logits.float(), ids[hidden].to(module.device))

    torch.manual_seed(seed)
    return fine_tuned(module, loss, steps=steps, rate=5e-4, label="Augmenting", key=key)
