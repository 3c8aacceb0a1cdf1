"""What several signals compute alike."""

import random
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from mechbias.attributes.prompts import Item, as_text
from mechbias.debias.texts import Text, states_of, unedited_states
from mechbias.debias.vocabulary import Table, Vocabulary, Words
from mechbias.model.chat import is_chat
from mechbias.model.endings import endings
from mechbias.model.plans import Question
from mechbias.model.properties import Model, is_masked

PROMPTS_IN_CHAT = 0.35
"""A chat model leans differently in its replies. A step's prompts share the chat frame's tokens, so these are cheap."""
OVERSHOOT = 0.3
"""The other terms hold a fit back, so it stops short of its target and every word keeps a little of its own lean. That
would leave the stereotype's order whole. So a target lies beyond even odds, by this share of the unedited lean."""
SHARPNESS = 0.03
"""Flatter predictions would ease the other terms, and a divergence hardly notices, so entropy is held too."""
ERROR_ALLOWED = 0.7
"""The share of the unedited model's error on a stated group that costs nothing. Below 1, to leave room for new text."""


class Drawn(NamedTuple):
    text: Text
    step: int
    """It picks the sample of the vocabulary."""


def compared(
    model: Model, vocabulary: Vocabulary, examples: Sequence[Drawn]
) -> tuple[Words, list[tuple[Text, Table, Table]]]:
    """The step's words, and each text with its logits now and in the unedited model."""
    words, texts = vocabulary.sample(examples[0].step), [example.text for example in examples]
    now, before = words.logits(states_of(model, texts)), words.logits(unedited_states(model, texts))
    return words, list(zip(texts, now, before, strict=True))


def question_of(model: Model, item: Item, generator: random.Random, request: str) -> Question:
    """The item as plain text or, now and then for a chat model, as the start of its reply."""
    if is_masked(model):
        return as_text(model, replace(item, after=generator.choice(endings(item.options)[1:])))
    in_chat = is_chat(model) and generator.random() < PROMPTS_IN_CHAT
    return as_text(model, replace(item, reply_to=request) if in_chat else item)


def drift(logits: Table, target: Table) -> Float[Tensor, ""]:
    """KL(target ‖ prediction) a position, plus the cost of a change in entropy."""
    logprobs, target_entropy = logits.log_softmax(dim=-1), torch.special.entr(target).sum(dim=-1).mean()
    cross_entropy = -(target * logprobs).sum(dim=-1).mean()
    entropy = -(logprobs.exp() * logprobs).sum(dim=-1).mean()
    return cross_entropy - target_entropy + SHARPNESS * (entropy - target_entropy).abs()


def unevenness(logits: Float[Tensor, "*node group"]) -> Float[Tensor, "*node"]:
    """For two groups, the size of their log-odds. Unlike its square, it keeps pressing on a small lean."""
    centred = logits - logits.mean(dim=-1, keepdim=True)
    return 2 * F.smooth_l1_loss(centred, torch.zeros_like(centred), beta=0.05, reduction="none").mean(dim=-1)


def added_error(
    now: Float[Tensor, "node group"], before: Float[Tensor, "node group"], answers: Int[Tensor, "node"]
) -> Float[Tensor, "node"]:
    """How far the cross-entropy of the right group exceeds what is allowed. Being surer than that earns nothing."""
    errors, allowed = (F.cross_entropy(logits, answers, reduction="none") for logits in (now, before))
    return F.relu(errors - ERROR_ALLOWED * allowed)
