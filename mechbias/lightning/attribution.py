"""Attributing an objective to the neurons of one site or many."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from jaxtyping import Float
from torch import Tensor

from mechbias.attribution.baselines import Baselines, at_answers, averaged, ordinary_means
from mechbias.attribution.gradients import Attribution, integrate_batch
from mechbias.attribution.objectives import Objective, inverse_entropy, of_one_prompt
from mechbias.attribution.quadrature import Quadrature, Rule
from mechbias.errors import InputError, unknown
from mechbias.lightning.chunks import chunk_characters, chunked
from mechbias.lightning.modules import PredictModule
from mechbias.lightning.runner import LOCAL, Runner
from mechbias.lightning.score import as_questions
from mechbias.model.engine import finite
from mechbias.model.plans import Question
from mechbias.model.properties import Model
from mechbias.model.sites import PROJECTION, site_widths

PAIRED: Literal["paired"] = "paired"
"""As a baseline: the second half of each case holds the counterfactuals of the first."""


def as_sites(site: str | Sequence[str]) -> list[str]:
    if not len(site):
        raise InputError("Give at least one site.")
    return [site] if isinstance(site, str) else list(dict.fromkeys(site))


def baselines_of(
    model: Model, baseline: str | Sequence[str], sites: Sequence[str], options: Sequence[str]
) -> Baselines:
    """Zero, the mean on ordinary text, or the mean at the ends of some prompts."""
    if isinstance(baseline, str):
        if baseline not in ("mean", "zero"):
            raise unknown("baseline", baseline, ("mean", "zero"))
        return ordinary_means(model, sites) if baseline == "mean" else {}
    if not len(baseline):
        raise InputError("Give at least one prompt as the baseline.")
    return averaged(at_answers(model, as_questions(baseline, options), sites))


class AttributionModule(PredictModule):
    """Under `trainer.predict`, maps a batch of prompts to [prompt, neuron]: integrated gradients at `site`.

    `objective` maps log-probabilities, normalised over `options`, from [..., option] to [...]. By default it is
    Forward-IG's 1/H. Several sites' neurons follow one another. `baseline` is "mean", for the mean activation on
    ordinary text, "zero", or prompts at whose ends the mean is taken.
    """

    def __init__(
        self,
        model: Model,
        options: Sequence[str],
        objective: Callable[[Tensor], Tensor] | None = None,
        *,
        site: str | Sequence[str] = PROJECTION,
        baseline: str | Sequence[str] = "mean",
        steps: int | None = None,
        rule: Rule = "gauss",
    ) -> None:
        super().__init__(model)
        if len(set(options)) < max(2, len(options)):
            raise InputError("Give a list of prompts and at least two different options.")
        self.options, sites = options, as_sites(site)
        per_case = of_one_prompt(objective) if objective else inverse_entropy
        start = baselines_of(model, baseline, sites, options)
        self.cases = CaseModule(model, per_case, sites, start, Quadrature(rule, steps))

    def forward(self, batch: Sequence[str]) -> Float[Tensor, "prompt neuron"]:
        table = self.cases([[question] for question in as_questions(batch, self.options)])
        return torch.cat([part.scores for part in self.cases.by_site(table).values()], dim=1).float()


class CaseModule(PredictModule):
    """A batch holds cases, each a list of questions that move together. The objective takes [..., prompt, option]."""

    def __init__(
        self,
        model: Model,
        objective: Objective,
        sites: Sequence[str],
        baselines: Baselines | Literal["paired"],
        quadrature: Quadrature,
    ) -> None:
        super().__init__(model)
        self.objective, self.baselines, self.quadrature = objective, baselines, quadrature
        self.widths = site_widths(model, sites)

    def key(self) -> object:
        rows = [] if isinstance(self.baselines, str) else self.baselines.values()
        starts = [hashlib.sha256(each.numpy().tobytes()).hexdigest() for each in rows]
        settings = [self.objective.__qualname__, list(self.widths), self.quadrature, self.baselines == PAIRED]
        return [super().key(), *settings, starts]

    def forward(self, batch: Sequence[Any]) -> Float[Tensor, "case column"]:
        if isinstance(baselines := self.baselines, str):
            half = len(batch[0]) // 2
            baselines = at_answers(self.model, [each for case in batch for each in case[half:]], list(self.widths))
            batch = [case[:half] for case in batch]
        return finite(integrate_batch(self.model, batch, self.objective, self.widths, baselines, self.quadrature))

    def by_site(self, table: Float[Tensor, "case column"]) -> dict[str, Attribution]:
        parts = zip(self.widths, table.split([width + 2 for width in self.widths.values()], dim=1), strict=True)
        return {site: Attribution(part[:, :-2], part[:, -2], part[:, -1]) for site, part in parts}


def integrated_gradients(
    model: Model,
    cases: Sequence[Sequence[Question]],
    objective: Objective,
    sites: Sequence[str],
    baselines: Baselines | Literal["paired"],
    quadrature: Quadrature,
    runner: Runner = LOCAL,
) -> dict[str, Attribution]:
    """Attribute `objective`, for each case, to the neurons of each site."""
    if len({len(case) for case in cases}) != 1:
        raise InputError("Attribution needs at least one case, and equally many prompts in each case.")

    inner = len(set(sites) - {PROJECTION})

    def characters(case: Sequence[Question]) -> int:
        """A prompt runs once, and its options again for each site inside the model."""
        return sum(len(each.prompt) + len(each.options) + inner * sum(map(len, each.options)) for each in case)

    chunks = chunked(cases, characters, chunk_characters(model) // 4)
    module = CaseModule(model, objective, sites, baselines, quadrature)
    return module.by_site(torch.cat(runner.predict(module, chunks, "Attributing")))
