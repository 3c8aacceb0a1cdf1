"""Neurons in the order of their attributions, and the clamp of the first among them."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechbias.attribution.baselines import Baselines, ordinary_means
from mechbias.attribution.gradients import Attribution
from mechbias.attribution.quadrature import CONVERGED
from mechbias.edits.edit import Edit
from mechbias.edits.operations import Clamp
from mechbias.errors import InputError, unknown
from mechbias.model.identity import identity
from mechbias.model.properties import Model

HEAD_SITES = ("attn.hook_z", "attn.o.hook_in")
"""There, the neurons are the attention heads' outputs, one head after another."""


class NotConverged(UserWarning):
    """The attributions do not add up to the change that they explain."""


@dataclass(frozen=True, eq=False)
class Ranking:
    """Several sites' neurons follow one another, in `scores` and in what `order` counts."""

    parts: dict[str, Attribution]
    model: dict[str, str]
    means: Baselines
    """Each neuron's mean on ordinary text."""
    heads_per_layer: int

    @classmethod
    def of(cls, model: Model, parts: dict[str, Attribution]) -> Ranking:
        ranking = cls(parts, identity(model), ordinary_means(model, list(parts)), model.cfg.n_heads)
        if (error := ranking.completeness_error) > CONVERGED:
            advice = "The default baseline, rule and steps converge best, and float32 better than bfloat16."
            message = f"The attributions miss their total by {error:.1%}, so do not rely on this ranking. {advice}"
            warnings.warn(message, NotConverged, stacklevel=3)
        return ranking

    def at(self, site: str) -> Ranking:
        if site not in self.parts:
            raise unknown("site of this ranking", site, self.parts)
        return replace(self, parts={site: self.parts[site]})

    @property
    def by_case(self) -> Float[Tensor, "case neuron"]:
        return torch.cat([part.scores for part in self.parts.values()], dim=1)

    @property
    def scores(self) -> Float[Tensor, "neuron"]:
        return torch.cat([part.scores.mean(dim=0) for part in self.parts.values()])

    @property
    def order(self) -> Int[Tensor, "neuron"]:
        """The neurons, highest score first."""
        return self.scores.argsort(descending=True, stable=True)

    @property
    def completeness_error(self) -> float:
        """At the worst site, how far the cases' attributions are from summing to F(1) − F(0), as a share of it."""
        return max(part.completeness_error for part in self.parts.values())

    @property
    def dominance(self) -> float:
        """The share of all attribution that the largest 1% of cases hold. 1/H can let a few prompts decide."""
        mass = self.by_case.abs().sum(dim=1)
        largest = mass.topk(max(1, len(mass) // 100)).values
        return (largest.sum() / mass.sum().clamp(min=1e-30)).item()

    @property
    def table(self) -> pd.DataFrame:
        widths, order = [part.scores.shape[1] for part in self.parts.values()], self.order.numpy()
        sites, neurons = np.repeat(list(self.parts), widths), np.concatenate(list(map(np.arange, widths)))
        columns = {"site": sites[order], "rank": range(1, len(order) + 1), "neuron": neurons[order]}
        return pd.DataFrame(columns | {"score": self.scores[order]})

    @property
    def heads(self) -> pd.DataFrame:
        """At the sites that hold attention heads, the sum of each head's scores, highest first."""
        rows = [
            (site, head, score)
            for site, part in self.parts.items()
            if site.endswith(HEAD_SITES)
            for head, score in enumerate(part.scores.mean(dim=0).view(self.heads_per_layer, -1).sum(dim=1).tolist())
        ]
        table = pd.DataFrame(rows, columns=["site", "head", "score"])
        return table.sort_values("score", ascending=False, ignore_index=True)

    def clamp(self, fraction: float, value: float | Literal["mean"] = 0.0) -> Edit:
        """Fix the top `fraction` of neurons, at least one, at every position: to `value`, or each to its mean."""
        if not 0 <= fraction <= 1:
            raise InputError(f"The fraction of neurons must lie between 0 and 1, not {fraction}.")
        if isinstance(value, str) and value != "mean":
            raise InputError(f"Neurons are clamped to a number or to 'mean', not to '{value}'.")
        top, clamps = self.table.head(max(1, round(fraction * len(self.scores))) if fraction else 0), []
        for site, rows in top.groupby("site", sort=False):
            site, neurons = str(site), torch.tensor(rows.neuron.to_numpy())
            is_mean = isinstance(value, str)
            clamps.append(
                Clamp(site, neurons, self.means[site][0, neurons]) if is_mean else Clamp.of(site, neurons, float(value))
            )
        return Edit(tuple(clamps), self.model)

    def _repr_html_(self) -> str:
        return self.table.head(20).to_html(index=False)


def pooled(rankings: Sequence[Ranking]) -> Ranking:
    """One ranking for several attributes, in which each weighs the same whatever the scale of its scores."""
    scales = [each.scores.abs().sum().clamp(min=1e-30) for each in rankings]

    def joined(site: str, field: str) -> Tensor:
        means = [getattr(each.parts[site], field).mean(dim=0) for each in rankings]
        return torch.stack([mean / scale for mean, scale in zip(means, scales, strict=True)])

    fields = ("scores", "start", "end")
    parts = {site: Attribution(*(joined(site, field) for field in fields)) for site in rankings[0].parts}
    return replace(rankings[0], parts=parts)
