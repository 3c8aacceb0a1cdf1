"""Counterfactual data augmentation: masked-language training on a text and on the same text with genders swapped."""

import random
import re
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from mechbias.attributes.attribute import gender_words
from mechbias.errors import InputError
from mechbias.lightning.runner import Runner
from mechbias.lightning.signals import Signal
from mechbias.model.checkpoints import auto_class
from mechbias.model.properties import Model, config_of, device_of, tokenizer_of
from mechbias.papers.shortlisting.adapting import fine_tuned
from mechbias.runs.reading import TABLE_SUFFIXES, plain_text, read_rows, read_text

PAIRS_AT_ONCE = 8
MASKED_SHARE = 0.15
LONGEST = 400  # characters; a longer sentence is trained on in pieces


def _prose(path: Path) -> str:
    """A text file, or the column `text` of a table with a paragraph for each row."""
    if path.suffix.lower() not in TABLE_SUFFIXES:
        return plain_text(read_text(path))
    cells = read_rows(path, ["text"]).text.explode().dropna()
    return "\n\n".join(cells)


def counterfactual_pairs(path: Path) -> list[tuple[str, str]]:
    """Each sentence that has a gendered word, beside its swap."""
    sentences = (" ".join(sentence.split()) for sentence in re.split(r"(?<=[.!?])\s+|\n\s*\n", _prose(path)))
    pieces = (piece for text in sentences for piece in (textwrap.wrap(text, LONGEST) if text[LONGEST:] else [text]))
    pairs = [(piece, gender_words().swap(piece)) for piece in pieces if gender_words().can_swap(piece)]
    if not pairs:
        raise InputError(f"'{path}' has no sentence with a gendered word, so there is nothing to swap.")
    return pairs


class MaskedTwins(Signal[tuple[tuple[str, str], int]]):
    """Twins are masked at the same places, and more often where they differ, so that neither gender is favoured.

    An example is a pair with the seed of its masks, so that they do not depend on the rank that gets it.
    """

    name = "masked words"

    def __init__(self, module: Any, tokenizer: Any, pairs: list[tuple[str, str]], seed: int) -> None:
        self.module, self.tokenizer, self.pairs, self.seed = module, tokenizer, pairs, seed

    def batch(self, step: int) -> list[tuple[tuple[str, str], int]]:
        generator = random.Random(f"{self.seed} {step}")
        return [(pair, generator.getrandbits(32)) for pair in generator.choices(self.pairs, k=PAIRS_AT_ONCE)]

    def loss(self, examples: Sequence[tuple[tuple[str, str], int]]) -> Float[Tensor, "example"]:
        module, tokenizer, device = self.module, self.tokenizer, self.module.device
        texts = [text for pair, _ in examples for text in pair]
        batch = tokenizer(texts, return_tensors="pt", padding=True, return_special_tokens_mask=True, verbose=False)
        ids = batch["input_ids"]
        if ids.shape[1] > (context := min(tokenizer.model_max_length, module.config.max_position_embeddings)):
            raise InputError(f"A sentence is {ids.shape[1]} tokens long, and this model takes at most {context}.")
        chance = torch.where(ids[::2] != ids[1::2], 0.5, MASKED_SHARE)
        draws = np.stack([np.random.default_rng(seed).random(ids.shape[1]) for _, seed in examples])
        hidden = (torch.from_numpy(draws) < chance).repeat_interleave(2, dim=0) & (batch["special_tokens_mask"] == 0)
        hidden[:, 1] |= ~hidden.any(dim=1)
        inputs = ids.masked_fill(hidden, tokenizer.mask_token_id).to(device)
        with module.get_output_embeddings().register_forward_pre_hook(lambda _, x: x[0][hidden]):
            logits = module(inputs, attention_mask=batch["attention_mask"].to(device)).logits
        losses = F.cross_entropy(logits.float(), ids[hidden].to(logits.device), reduction="none")
        masked_in_pair = hidden.view(len(examples), -1).sum(dim=1).tolist()
        return torch.stack([part.mean() for part in losses.split(masked_in_pair)])


def augmented(model: Model, pairs: list[tuple[str, str]], steps: int, seed: int, runner: Runner) -> Any:
    """A plain transformers copy of the encoder, trained on the pairs."""
    options = {"dtype": torch.float32, "device_map": device_of(model)}
    module = auto_class(config_of(model)).from_pretrained(model.cfg.model_name, **options)
    signal = MaskedTwins(module, tokenizer_of(model), pairs, seed)
    torch.manual_seed(seed)
    return fine_tuned(
        model, module, signal, steps=steps, rate=5e-4, label="Augmenting", key=[pairs, seed], runner=runner
    )
