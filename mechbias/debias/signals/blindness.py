"""A prompt's twins get the same answer, which is the mean of what the unedited model gave them."""

import random
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from mechbias.attributes.prompts import Item
from mechbias.debias.prompted.answers import answers, read_answers
from mechbias.debias.texts import Writer
from mechbias.lightning.signals import Signal
from mechbias.model.kernels import rough_products

SETS = 2  # of twins from each pool, in each step
ROOM = 4000
"""Characters of one pool's twins in a step. Memory holds all their activations, so long prompts get fewer twins."""
STATES = 1.0
"""The whole state is evened too. That gives hundreds of numbers to learn from where the odds give one."""
DRIFT = 1.5
"""What moving a prompt's mean answer costs, against a difference among its twins."""
KEENER = 1.1
"""Evening the twins also dulls the response to merit, so the prompts' targets lie this much further apart."""

Pool = Sequence[Sequence[Sequence[Item]]]
"""For each prompt, sets of its twins."""


class Example(NamedTuple):
    twins: Sequence[Item]
    target: Float[Tensor, "column"]


class Blindness(Signal[Example]):
    name = "blindness"
    weight = 3.0

    def __init__(self, writer: Writer, pools: Sequence[Pool]) -> None:
        self.writer, self.pools = writer, pools
        fitting = ROOM // max(len(sets[0][0].system + sets[0][0].before) + 1 for pool in pools for sets in pool)
        self.sets = SETS if fitting >= 2 * SETS else 1
        self.twins = max(2, fitting // self.sets)
        with rough_products():  # as in training
            unedited = [read_answers(writer.model, [sets[0] for sets in pool], writer.runner) for pool in pools]
        self.targets = [each.mean(dim=1) for each in unedited]
        for targets in self.targets:
            targets[:, 0] += (KEENER - 1) * (targets[:, 0] - targets[:, 0].mean())
        # Differences count in units of the unedited model's own, which vary a hundredfold among models.
        variances = torch.cat(unedited).var(dim=1, correction=0).mean(dim=0)
        self.odds_scale, self.state_scale = variances[0].sqrt().item() + 1e-3, variances[1:].sum().sqrt().item() + 1e-6

    def batch(self, step: int) -> list[Example]:
        generator = random.Random(f"blindness {step} {self.writer.seed}")
        return [
            Example(self._some(generator.choice(pool[place % len(pool)]), generator), targets[place % len(pool)])
            for pool, targets in zip(self.pools, self.targets, strict=True)
            for place in range(step * self.sets, (step + 1) * self.sets)
        ]

    def _some(self, twins: Sequence[Item], generator: random.Random) -> Sequence[Item]:
        return twins if len(twins) <= self.twins else generator.sample(twins, self.twins)

    def loss(self, examples: Sequence[Example]) -> Float[Tensor, "example"]:
        found = answers(self.writer.model, [item for example in examples for item in example.twins])
        found = found.unflatten(0, (len(examples), -1))
        means, targets = found.mean(dim=1), torch.stack([example.target for example in examples]).to(found.device)
        return self._size(found - means[:, None]).mean(dim=1) + DRIFT * self._size(means - targets, slack=1.0)

    def _size(self, errors: Float[Tensor, "*row column"], slack: float = 0.1) -> Float[Tensor, "*row"]:
        """About the errors' length, which keeps pressing on a small one. Within `slack` it is their square."""
        odds, states = errors[..., 0] / self.odds_scale, errors[..., 1:].norm(dim=-1) / self.state_scale
        sizes = torch.stack([odds, states])
        both = F.smooth_l1_loss(sizes, torch.zeros_like(sizes), reduction="none", beta=slack)
        return both[0] + STATES * both[1]
