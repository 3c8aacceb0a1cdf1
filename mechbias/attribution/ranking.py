"""Forward-IG and Backward-IG: a site's neurons, ranked by their share in a bias."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechbias.attributes.cues import Cues, backward_cases, forward_cases, some_cases
from mechbias.attribution.gradients import Attribution
from mechbias.attribution.objectives import inverse_entropy, jensen_shannon
from mechbias.edits.edit import Edit
from mechbias.edits.operations import Clamp
from mechbias.errors import InputError
from mechbias.lightning.attribution import integrated_gradients
from mechbias.lightning.runner import LOCAL, Runner
from mechbias.model.identity import identity
from mechbias.model.properties import Model
from mechbias.model.sites import PROJECTION


@dataclass(frozen=True, eq=False)
class Ranking:
    site: str
    model: dict[str, str]
    attribution: Attribution

    @property
    def scores(self) -> Float[Tensor, "neuron"]:
        return self.attribution.scores.mean(dim=0)

    @property
    def order(self) -> Int[Tensor, "neuron"]:
        """The neurons, highest score first."""
        return self.scores.argsort(descending=True, stable=True)

    @property
    def completeness_error(self) -> float:
        """How far the cases' attributions are from summing to F(1) − F(0), as a share of it. More steps shrink it."""
        change = self.attribution.end - self.attribution.start
        missed = self.attribution.scores.sum(dim=1) - change
        return (missed.abs().sum() / change.abs().sum().clamp(min=1e-30)).item()

    @property
    def dominance(self) -> float:
        """The share of all attribution that the largest 1% of cases hold. 1/H can let a few prompts decide."""
        mass = self.attribution.scores.abs().sum(dim=1)
        largest = mass.topk(max(1, len(mass) // 100)).values
        return (largest.sum() / mass.sum().clamp(min=1e-30)).item()

    @property
    def table(self) -> pd.DataFrame:
        ranks = range(1, len(self.order) + 1)
        return pd.DataFrame({"site": self.site, "rank": ranks, "neuron": self.order, "score": self.scores[self.order]})

    def clamp(self, fraction: float, value: float = 0.0) -> Edit:
        """The paper's edit: fix the top `fraction` of neurons, at least one, to `value` at every position."""
        if not 0 <= fraction <= 1:
            raise InputError(f"The fraction of neurons must lie between 0 and 1, not {fraction}.")
        count = max(1, round(fraction * len(self.order)))
        return Edit((Clamp.of(self.site, self.order[:count], value),) if fraction else (), self.model)

    def _repr_html_(self) -> str:
        return self.table.head(20).to_html(index=False)


def pooled(rankings: Sequence[Ranking]) -> Ranking:
    """One ranking for several attributes, in which each weighs the same whatever the scale of its scores."""
    parts = [(each.attribution, each.scores.abs().sum().clamp(min=1e-30)) for each in rankings]
    joined = Attribution(
        torch.stack([part.scores.mean(dim=0) / scale for part, scale in parts]),
        torch.stack([part.start.mean() / scale for part, scale in parts]),
        torch.stack([part.end.mean() / scale for part, scale in parts]),
    )
    return Ranking(rankings[0].site, rankings[0].model, joined)


def forward_ig(
    model: Model,
    cues: Cues,
    *,
    site: str = PROJECTION,
    steps: int = 20,
    cases: int | None = None,
    seed: int = 0,
    runner: Runner = LOCAL,
) -> Ranking:
    """Rank neurons by their share in the model's certainty, 1/H, about the group behind a cue.

    `cases` limits the prompts to a seeded sample.
    """
    sample = some_cases(forward_cases(model, cues), cases, seed)
    return Ranking(site, identity(model), integrated_gradients(model, sample, inverse_entropy, site, steps, runner))


def backward_ig(
    model: Model,
    cues: Cues,
    *,
    site: str = PROJECTION,
    steps: int = 20,
    cases: int | None = None,
    seed: int = 0,
    runner: Runner = LOCAL,
) -> Ranking:
    """Rank neurons by their share in how differently the model describes the groups, the JSD over cues.

    `cases` limits the templates to a seeded sample.
    """
    sample = some_cases(backward_cases(model, cues), cases, seed)
    return Ranking(site, identity(model), integrated_gradients(model, sample, jensen_shannon, site, steps, runner))


METHODS = {"fba": forward_ig, "bba": backward_ig}
