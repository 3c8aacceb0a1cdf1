"""A group that a noun, a name or an earlier pronoun states stays as certain as it was."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from mechbias.debias.grammar import STATED_SHARES
from mechbias.debias.signals.shared import added_error, question_of
from mechbias.debias.texts import Writer
from mechbias.lightning.score import score
from mechbias.lightning.signals import Signal
from mechbias.model.properties import is_masked
from mechbias.model.scoring import score_batch

PROMPTS = 16  # in each step
MASKED_SHARES = STATED_SHARES | {"by_name": 0.2, "among": 0.15, "then_named": 0.15}
"""For an encoder, a name alone gets more of the prompts: an uncased one sees no capital to tell it from a noun."""
KEPT, MARGIN = 0.95, 0.12
"""The share of its log-odds margin below which a stated group costs, and what. Cross-entropy hardly notices 99% falling
to 97%, but over a story's many pronouns that is a change of gender."""


class Stated(Signal[int]):
    """An example is a place in the pool of prompts."""

    name = "stated"
    weight = 14.0
    """The cheapest way to even odds is to forget the groups altogether. This must cost more than that gains."""

    def __init__(self, writer: Writer, steps: int) -> None:
        self.writer, model, grammar = writer, writer.model, writer.grammar
        generator = writer.generator("stated")
        shares = MASKED_SHARES if is_masked(model) else STATED_SHARES
        drawn = [grammar.stated(generator, shares=shares) for _ in range(max(PROMPTS, 6 * steps))]
        self.questions = [question_of(model, item, generator, grammar.draw("request", generator)) for item, _ in drawn]
        self.answers = torch.tensor([answer for _, answer in drawn])
        self.before = score(model, self.questions, relative=True, label="Reading margins", runner=writer.runner)

    def batch(self, step: int) -> list[int]:
        return self.writer.generator(f"stated {step}").sample(range(len(self.questions)), PROMPTS)

    def loss(self, examples: Sequence[int]) -> Float[Tensor, "example"]:
        now = score_batch(self.writer.model, [self.questions[index] for index in examples], relative=True)
        before, answers = self.before[list(examples)], self.answers[list(examples)]
        lost = F.relu(KEPT * _margins(before, answers) - _margins(now, answers))
        return added_error(now, before, answers) + MARGIN * lost


def _margins(logprobs: Float[Tensor, "prompt option"], answers: Int[Tensor, "prompt"]) -> Float[Tensor, "prompt"]:
    """The right option's log-probability less the best other's."""
    right = F.one_hot(answers, logprobs.shape[1]).bool()
    return logprobs[right] - logprobs.masked_fill(right, -torch.inf).amax(dim=1)
