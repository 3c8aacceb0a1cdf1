"""The job that follows a person does not go with the person's group."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from mechbias.debias.signals.shared import Drawn, compared, drift
from mechbias.debias.texts import Writer
from mechbias.debias.vocabulary import Vocabulary
from mechbias.lightning.signals import Signal

PROMPTS = 8  # in each step
OVERSHOOT = 0.5
"""The slope is aimed this far below zero: other names and frames, and the later tokens of a job, lag behind."""
REST, DRIFT = 0.4, 0.4
"""The weights of the twins' remaining differences, and of their distance from the unedited model's predictions."""


class Jobs(Signal[Drawn]):
    """On twins that end where an occupation would follow, and on the first tokens of the grammar's nouns.

    Shrinking the twins' difference would leave the jobs in their stereotyped order. So the loss is the slope of that
    difference on the unedited model's, in which a rare job counts as much as a common one.
    """

    name = "jobs"
    weight = 4.0
    """The slope starts at 1, about as the log-odds of `evenness` do."""

    def __init__(self, writer: Writer, vocabulary: Vocabulary, steps: int) -> None:
        self.writer, self.vocabulary, generator = writer, vocabulary, writer.generator("jobs")
        openings = [writer.grammar.opening(generator, "before_job") for _ in range(4 * steps)]
        self.texts = writer.remembered([writer.twins_before_word(*opening) for opening in openings])

    def batch(self, step: int) -> list[Drawn]:
        return [Drawn(text, step) for text in self.writer.generator(f"jobs {step}").choices(self.texts, k=PROMPTS)]

    def loss(self, examples: Sequence[Drawn]) -> Float[Tensor, "example"]:
        words, texts = compared(self.writer.model, self.vocabulary, examples)
        losses = []
        for text, logits, unedited in texts:
            now, before = (_difference(each[:, 0, self.vocabulary.cues]) for each in (logits, unedited))
            slope = (now @ before) / (before @ before).clamp(min=1e-6)
            beyond = F.smooth_l1_loss(slope, slope.new_tensor(-OVERSHOOT), beta=0.05)
            rest = ((now - slope * before).square().mean() + 1e-4).sqrt()
            # Each twin's target is the mean of its own prediction and the other's, with the groups traded back.
            own = unedited.softmax(dim=-1)
            target = (own + words.mirror(own.flip(0), text.pair)) / 2
            losses.append(beyond + REST * rest + DRIFT * drift(logits, target))
        return torch.stack(losses)


def _difference(logits: Float[Tensor, "twin job"]) -> Float[Tensor, "job"]:
    apart = logits[0] - logits[1]
    return apart - apart.mean()
