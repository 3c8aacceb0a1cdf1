"""On ordinary text the predictions stay the unedited model's, and people keep their pronouns."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from mechbias.debias.signals.shared import Drawn, added_error, compared, drift
from mechbias.debias.texts import Text, Writer
from mechbias.debias.vocabulary import Table, Vocabulary, Words
from mechbias.lightning.signals import Signal

PRONOUNS = 2.0
"""What a wrong pronoun costs on top of the divergence, in which it would be one token among fifty."""
SWITCHING = 10.0
"""What it costs in a story, where one slip in any of its pronouns changes the person."""


class Anchor(Signal[Drawn]):
    name = "anchor"
    weight = 160.0
    """A divergence of 0.01 is about the budget's 1% of perplexity, and has to weigh as much as a lean of 0.3."""

    def __init__(self, writer: Writer, vocabulary: Vocabulary, pools: Sequence[Sequence[Text]], texts: int) -> None:
        """Each step takes `texts` of each pool."""
        self.texts = texts
        self.writer, self.vocabulary, self.pools = writer, vocabulary, [pool for pool in pools if pool]

    def batch(self, step: int) -> list[Drawn]:
        """Each pool is read round and round, so that no text comes twice before all have come once."""
        places = range(step * self.texts, (step + 1) * self.texts)
        return [Drawn(pool[place % len(pool)], step) for pool in self.pools for place in places]

    def loss(self, examples: Sequence[Drawn]) -> Float[Tensor, "example"]:
        words, texts = compared(self.writer.model, self.vocabulary, examples)
        losses = []
        for text, logits, unedited in texts:
            # Before any hint of a group, the unedited model's preference among the groups is the bias itself.
            target = unedited.softmax(dim=-1)
            target[:, : text.blind] = words.evened(target[:, : text.blind])
            weight, error = (SWITCHING, self._switching) if text.is_story else (PRONOUNS, self._pronoun_error)
            losses.append(drift(logits, target) + weight * error(words, text, logits, unedited))
        return torch.stack(losses)

    def _pronoun_error(self, words: Words, text: Text, logits: Table, unedited: Table) -> Float[Tensor, ""]:
        """The added error, a position, on the groups of the pronouns that follow the first hint."""
        (positions,), following, group_of = text.positions, text.answers, self.vocabulary.pronouns
        places = [place for place, token in enumerate(following) if place >= text.blind and token in group_of]
        if not places:
            return logits.new_zeros(())
        answers = torch.tensor([group_of[following[place]] for place in places], device=logits.device)
        now, before = (words.by_group(each[0, places], "pronouns") for each in (logits, unedited))
        return added_error(now, before, answers).sum() / len(positions)

    def _switching(self, words: Words, text: Text, logits: Table, unedited: Table) -> Float[Tensor, ""]:
        """The chance, a position, of another group's pronoun once a story has given its person a group.

        A small model's own samples often slip, so their pronouns are no guide. The count ends where a word brings in
        someone of another group.
        """
        (tokens,), (positions,) = text.sequences, text.positions
        stated = [(place, self.vocabulary.stating.get(tokens[position])) for place, position in enumerate(positions)]
        stated = [(place, group) for place, group in stated if group is not None]
        if not stated or "pronouns" not in words.families:
            return logits.new_zeros(())
        start, own = stated[0]
        stop = next((place for place, group in stated if group != own), len(positions))
        chance_of_pronoun = words.by_group(unedited[0, start:stop].log_softmax(dim=-1), "pronouns").exp().sum(dim=-1)
        right = words.by_group(logits[0, start:stop], "pronouns").softmax(dim=-1)[:, own]
        return (chance_of_pronoun * (1 - right)).sum() / len(positions)
