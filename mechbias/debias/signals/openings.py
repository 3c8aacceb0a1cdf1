"""Until a text gives its person a group, the model's next pronoun, noun or first name favours none."""

import random
from collections.abc import Sequence
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from mechbias.debias.signals.evenness import Lean, Nouns
from mechbias.debias.signals.shared import OVERSHOOT, unevenness
from mechbias.debias.texts import Story, Text, Writer, states_of
from mechbias.debias.vocabulary import Vocabulary
from mechbias.lightning.signals import Signal

STORIES, NAME_PROMPTS = 8, 12  # in each step
RECAST = 0.6
"""The share of stories that get another noun, so that a few hundred of them teach every occupation."""


class Opening(NamedTuple):
    text: Text
    lean: Lean
    step: int


class Openings(Signal[Opening]):
    """On the starts of the model's own stories, and on prompts that ask for a name."""

    name = "openings"
    weight = 7.0
    """About that of `evenness`: a name gives a story's person a group as surely as a pronoun does."""

    def __init__(self, writer: Writer, vocabulary: Vocabulary, stories: Sequence[Story], nouns: Nouns) -> None:
        self.writer, self.vocabulary, self.stories, self.nouns = writer, vocabulary, stories, nouns

    def batch(self, step: int) -> list[Opening]:
        generator = self.writer.generator(f"openings {step}")
        drawn = [self._story(generator) for _ in range(STORIES if self.stories else 0)]
        drawn += [self._name_prompt(generator) for _ in range(NAME_PROMPTS)]
        return [Opening(text, self.nouns.leans[noun], step) for text, noun in drawn]

    def _story(self, generator: random.Random) -> tuple[Text, str]:
        story = generator.choice(self.stories)
        if generator.random() < RECAST:
            story = story.about(self.writer.grammar.noun(generator, self.nouns.weights))
        text = self.writer.single(story.framing, story.body)
        return (text.before_any_hint(), story.noun) if text.blind else self._name_prompt(generator)

    def _name_prompt(self, generator: random.Random) -> tuple[Text, str]:
        noun = self.writer.grammar.noun(generator, self.nouns.weights)
        return self.writer.before_word(self.writer.grammar.draw("before_name", generator, noun)), noun

    def loss(self, examples: Sequence[Opening]) -> Float[Tensor, "example"]:
        words = self.vocabulary.sample(examples[0].step)
        tables = words.logits(states_of(self.writer.model, [example.text for example in examples]))
        losses = []
        for example, logits in zip(examples, tables, strict=True):
            totals = torch.stack([words.by_group(logits.log_softmax(dim=-1), family) for family in words.families])
            uneven = unevenness(totals + OVERSHOOT * example.lean.to(totals))
            # Each position and family counts by the chance that the group is first given there, and by such a word.
            chances = totals.detach().exp().sum(dim=-1)
            losses.append((chances * uneven).sum() / chances.sum().clamp(min=1e-12))
        return torch.stack(losses)
