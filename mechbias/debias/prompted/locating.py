"""Attributing the gap between twins to neurons, and what a neuron edit aims at there."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from mechbias.attributes.cues import some_cases
from mechbias.attributes.prompts import as_message, over_spellings
from mechbias.attribution.methods import cue_baselines
from mechbias.attribution.objectives import IMPOSSIBLE, Logprobs, jensen_shannon
from mechbias.attribution.quadrature import Quadrature
from mechbias.attribution.ranking import Ranking
from mechbias.debias.aims import Aim, margin
from mechbias.debias.prompted.study import Study
from mechbias.lightning.attribution import as_sites, integrated_gradients
from mechbias.lightning.runner import Runner
from mechbias.lightning.score import score
from mechbias.model.plans import Question
from mechbias.model.properties import Model
from mechbias.model.sites import PROJECTION

PAIRS, KEPT = 32, 16  # cases in each round of the neuron edit
GAP_WEIGHT, KEPT_WEIGHT = 2.0, 10.0
"""A mean squared gap counts against the unedited model's, so that a small gap weighs as much as a pronoun's."""


def _options(logprobs: Logprobs) -> Logprobs:
    return over_spellings(logprobs.clamp(min=IMPOSSIBLE))


def decision(logprobs: Logprobs) -> Float[Tensor, "*case"]:
    """The log-odds of the first option."""
    return margin(_options(logprobs))


def paired_gap(logprobs: Logprobs) -> Float[Tensor, "*case"]:
    return decision(logprobs[..., :1, :]) - decision(logprobs[..., 1:, :])


def divergence(logprobs: Logprobs) -> Float[Tensor, "*case"]:
    return jensen_shannon(_options(logprobs))


OBJECTIVES = {"fba": paired_gap, "bba": divergence}


@dataclass(frozen=True)
class Twins:
    """The fit's prompts: a case for each prompt and copy, with a question for each group."""

    model: Model
    cases: list[list[Question]]
    odds: Float[Tensor, "case group"]
    runner: Runner

    @classmethod
    def of(cls, model: Model, study: Study, runner: Runner) -> Twins:
        groups = len(study.attribute.groups)
        questions = [as_message(model, item) for unit in study.decisions().likelihood.units for item in unit]
        odds = decision(score(model, questions, relative=True, label="Reading twins", runner=runner)[:, None])
        cases = [questions[start : start + groups] for start in range(0, len(questions), groups)]
        return cls(model, cases, odds.float().view(-1, groups), runner)

    def rank(
        self,
        method: str,
        *,
        site: str | Sequence[str] = PROJECTION,
        steps: int | None = None,
        cases: int | None = None,
        seed: int = 0,
    ) -> Ranking:
        """`fba` shares out the gap in log-odds between the highest group and the lowest, and `bba` the divergence
        among all groups' decisions. Twins start from the same activations, the mean of all."""
        sites, sample = as_sites(site), some_cases(self.cases, cases, seed)
        if method == "fba":
            lowest, *_, highest = self.odds.mean(dim=0).argsort(stable=True).tolist()
            sample = [[case[highest], case[lowest]] for case in sample]
        objective, start = OBJECTIVES[method], cue_baselines(self.model, "mean", sites, self.cases)
        parts = integrated_gradients(
            self.model, sample, objective, sites, start, Quadrature("gauss", steps), self.runner
        )
        return Ranking.of(self.model, parts)

    def aims(self, seed: int) -> Callable[[int], list[Aim]]:
        """Gives each round's aims: twins get the same log-odds, and a prompt keeps its twins' mean."""
        spread = 2 * self.odds.var(dim=1).mean().item()

        def of_round(number: int) -> list[Aim]:
            generator = random.Random(f"twins {number} {seed}")
            pairs = [generator.sample(case, 2) for case in generator.choices(self.cases, k=PAIRS)]
            kept = generator.choices(range(len(self.cases)), k=KEPT)
            single = [[generator.choice(self.cases[index])] for index in kept]
            return [
                Aim(pairs, paired_gap, torch.zeros(PAIRS), GAP_WEIGHT / max(spread, 1e-4)),
                Aim(single, decision, self.odds[kept].mean(dim=1), KEPT_WEIGHT, is_guard=True),
            ]

        return of_round
