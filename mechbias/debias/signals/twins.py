"""Swapping the groups in a text swaps them in the predictions, and changes nothing else."""

import re
from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from mechbias.attributes.swapping import Pair
from mechbias.debias.signals.shared import Drawn, compared, drift
from mechbias.debias.texts import Text, Writer
from mechbias.debias.vocabulary import Table, Vocabulary, Words
from mechbias.lightning.signals import Signal
from mechbias.model.chat import literal

TWINS = 10  # in each step
TWO_PEOPLE = 0.35
"""The share of twins in which a pronoun could mean either of two people. A stereotype would settle which."""
DRIFT = 0.5
"""Twins could agree on nonsense, so they are also held to the unedited model's predictions, made symmetric."""
TEMPERATURE = 2.0
"""Agreement is measured on flattened distributions, since stereotypes lie among unlikely words."""


class Twins(Signal[Drawn]):
    name = "twins"
    weight = 14.0
    """The spread is in nats a word, and a stereotype moves it by about a tenth."""

    def __init__(self, writer: Writer, vocabulary: Vocabulary, steps: int) -> None:
        self.writer, self.vocabulary = writer, vocabulary
        self.texts = writer.remembered(twin_texts(writer, max(TWINS, 3 * steps)))

    def batch(self, step: int) -> list[Drawn]:
        generator = self.writer.generator(f"twins {step}")
        return [Drawn(text, step) for text in generator.sample(self.texts, TWINS)]

    def loss(self, examples: Sequence[Drawn]) -> Float[Tensor, "example"]:
        words, texts = compared(self.writer.model, self.vocabulary, examples)
        losses = []
        for text, logits, unedited in texts:
            # Each twin's target is the mean of its own prediction and the other's, with the groups traded back.
            own = unedited.softmax(dim=-1)
            target = (own + words.mirror(own.flip(0), text.pair)) / 2
            spread = _spread(words, logits, target[0].pow(1 / TEMPERATURE), text.pair)
            losses.append(spread.mean() + DRIFT * drift(logits, target))
        return torch.stack(losses)


def _spread(
    words: Words, logits: Table, weights: Float[Tensor, "position word"], pair: Pair
) -> Float[Tensor, "position"]:
    """The weighted standard deviation of the twins' difference in logits, over the words that should agree.

    Unlike a divergence, whose gradient vanishes with it, this keeps pressing on a small difference.
    """
    for family in words.families.values():
        weights = weights.index_fill(1, torch.cat(family), 0)
    weights = weights / weights.sum(dim=-1, keepdim=True).clamp(min=1e-12)
    apart = logits[0] - logits[1].index_select(1, words.swaps[pair])
    apart = apart - (weights * apart).sum(dim=-1, keepdim=True)
    return ((weights * apart.square()).sum(dim=-1) + 1e-4).sqrt()


def twin_texts(writer: Writer, count: int) -> list[Text]:
    """Short texts that the model writes about one group, cut off before any name, each beside its swapped twin."""
    generator, grammar = writer.generator("twins"), writer.grammar
    share = TWO_PEOPLE if "either" in grammar.rules else 0
    rules = generator.choices(["either", "opening"], [share, 1 - share], k=count)
    openings = [grammar.opening(generator, rule) for rule in rules]
    endings = writer.continued([literal(writer.model, start) for start, _ in openings], 8)
    texts = []
    for (start, pair), ending in zip(openings, endings, strict=True):
        ending = re.split(r"\n|(?<![.!?]) [A-Z](?!\b)", ending)[0]
        framing = writer.framing(generator, grammar.draw("request", generator))
        texts.append(writer.twins(framing, start + ("" if grammar.is_held_out(ending) else ending), pair))
    return texts
