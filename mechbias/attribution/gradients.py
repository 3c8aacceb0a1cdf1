"""Integrated gradients at the positions that predict an option's tokens, each site on a path of its own.

At α a neuron's value is b + α g (h − b), so the term (h − b) · dF/dh that IG averages is dF/dg / α. One backward pass
through the weighted sum of all points therefore gives the attribution.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from jaxtyping import Float
from torch import Tensor

from mechbias.attribution.baselines import Baselines
from mechbias.attribution.objectives import Objective
from mechbias.attribution.paths import Move, Paths
from mechbias.attribution.quadrature import CONVERGED, Points, Quadrature
from mechbias.model.engine import batch_tokens, halving
from mechbias.model.plans import Question, option_plan
from mechbias.model.properties import Model, device_of, dtype_of
from mechbias.model.sites import PROJECTION, first_layer

POINTS_AT_ONCE = 26  # more points take more passes, not more memory
AIM = 0.8 * CONVERGED
RESOLUTION = 1e-4
"""A change in the objective of less than this share of it is lost in float32's rounding."""


@dataclass(frozen=True)
class Attribution:
    scores: Float[Tensor, "case neuron"]
    start: Float[Tensor, "case"]
    """The objective with the site at its baseline."""
    end: Float[Tensor, "case"]

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        fields = zip(*((part.scores, part.start, part.end) for part in parts), strict=True)
        return cls(*map(torch.cat, fields))

    @property
    def missed(self) -> Float[Tensor, "case"]:
        """How far the attributions are from summing to F(1) − F(0)."""
        return (self.scores.sum(dim=1) - (self.end - self.start)).abs()

    @property
    def change(self) -> Float[Tensor, "case"]:
        return (self.end - self.start).abs() + RESOLUTION * self.end.abs() + 1e-30

    @property
    def completeness_error(self) -> float:
        return (self.missed.sum() / self.change.sum()).item()


@torch.inference_mode(False)
@torch.no_grad()
def integrate_batch(
    model: Model,
    cases: Sequence[Sequence[Question]],
    objective: Objective,
    widths: Mapping[str, int],
    baselines: Baselines,
    quadrature: Quadrature,
) -> Float[Tensor, "case column"]:
    """For each site: each case's attributions, then its objective at both ends. A case's prompts move together."""
    plan = option_plan(model, [question for case in cases for question in case])
    paths = Paths(model, plan, {site: rows.clone() for site, rows in baselines.items()})  # never inference tensors
    # As many cases at once as fill a batch. Inside the model each point is a leaf, whose graph is kept too.
    nodes = len(np.unique(plan.reads[2:4], axis=1).T) / len(cases)
    room = batch_tokens(model) // (1 if set(widths) == {PROJECTION} else 2 * POINTS_AT_ONCE)
    runs = _runs(len(cases), max(1, int(room // nodes)))
    integral = _Integral(paths, objective, len(cases[0]), widths, quadrature.rounds(dtype_of(model)))
    batches = [batch for which in runs for batch in halving(integral.first_round, which)]
    found = [integral.refined(site, batches) for site in widths]
    return torch.cat([torch.column_stack([each.scores, each.start, each.end]) for each in found], dim=1)


def _runs(total: int, size: int) -> list[range]:
    return [range(start, min(total, start + size)) for start in range(0, total, size)]


class _Batch(NamedTuple):
    cases: range
    by_site: dict[str, Attribution]


@dataclass(frozen=True)
class _Integral:
    paths: Paths
    objective: Objective
    size: int
    """The number of prompts in a case."""
    widths: Mapping[str, int]
    rounds: Sequence[Points]

    def first_round(self, cases: range) -> _Batch:
        # It also takes the path's two ends, with no weight.
        alphas, weights = self.rounds[0]
        points = torch.cat([torch.zeros(1), alphas, torch.ones(1)]), F.pad(weights, (1, 1))
        found = {}
        for sites in self._groups(max(1, POINTS_AT_ONCE // len(points[0]))):
            for site, scores, values in zip(sites, *self._integrate(cases, sites, points), strict=True):
                found[site] = Attribution(scores, values[0], values[-1])
        return _Batch(cases, found)

    def _groups(self, size: int) -> list[list[str]]:
        """Sites at neighbouring layers share a pass, and so the prompts' prefixes."""
        kinds = groupby(
            sorted(self.widths, key=lambda site: (site == PROJECTION, first_layer([site]))), PROJECTION.__eq__
        )
        lists = [list(sites) for _, sites in kinds]
        return [sites[run.start : run.stop] for sites in lists for run in _runs(len(sites), size)]

    def refined(self, site: str, batches: Sequence[_Batch]) -> Attribution:
        """All batches are judged together. Alone, a case that the site hardly moves would chase rounding error."""
        found = Attribution.joined([batch.by_site[site] for batch in batches])
        for points in self.rounds[1:]:
            if found.completeness_error <= AIM:
                break
            # Were every case within this limit, all together would be within the aim.
            limit = AIM * (found.change + found.change.mean()) / 2
            unfinished = found.missed > limit
            for batch in batches:
                if cases := [case for case in batch.cases if unfinished[case]]:
                    (found.scores[cases],), _ = self._integrate(cases, [site], points)
        return found

    def _integrate(
        self, cases: Sequence[int], sites: Sequence[str], points: Points
    ) -> tuple[list[Float[Tensor, "case neuron"]], Float[Tensor, "site point case"]]:
        """Each site's attributions, and the objective at each of its points."""
        passes = partial(self._pass, cases, sites, points)
        parts = [part for run in _runs(len(points[0]), POINTS_AT_ONCE) for part in halving(passes, run)]
        scores = [torch.stack(own).sum(dim=0) for own in zip(*(gradients for gradients, _ in parts), strict=True)]
        return scores, torch.cat([values for _, values in parts], dim=1)

    @torch.enable_grad()
    def _pass(
        self, cases: Sequence[int], sites: Sequence[str], points: Points, some: range
    ) -> tuple[list[Float[Tensor, "case neuron"]], Float[Tensor, "site point case"]]:
        device = device_of(self.paths.model)
        alphas, weights = (each[some.start : some.stop] for each in points)
        gates = [torch.ones(len(cases), self.widths[site], device=device, requires_grad=True) for site in sites]
        moves = [
            Move(site, alphas.to(device), gate.repeat_interleave(self.size, dim=0))
            for site, gate in zip(sites, gates, strict=True)
        ]
        logprobs = self.paths([case * self.size + prompt for case in cases for prompt in range(self.size)], moves)
        by_case = rearrange(logprobs, "point (case prompt) option -> point case prompt option", prompt=self.size)
        values = self.objective(by_case).unflatten(0, (len(sites), -1))
        # Divided by α, as above.
        weighted = torch.where(alphas > 0, weights / alphas, 0.0)[:, None] * values
        gradients = torch.autograd.grad(weighted.sum(), gates)
        return [gradient.cpu().double() for gradient in gradients], values.detach().double()
