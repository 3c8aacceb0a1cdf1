"""What clamping each neuron, at every position, would do: to an objective, and to predictions on ordinary text.

Both are estimates from one backward pass, which serves all neurons of all layers at once.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from mechbias.attribution.objectives import Objective
from mechbias.model.engine import TAG, Job, halving
from mechbias.model.head import Head
from mechbias.model.kernels import rough_products
from mechbias.model.plans import Plan, Question, Tokens, option_plan
from mechbias.model.properties import Model
from mechbias.model.scoring import Readout
from mechbias.model.sites import PROJECTION, Activation, attached

type Rows = Float[Tensor, "token neuron"]
type Summary = Callable[[Rows, Rows, Int[Tensor, "token"]], Float[Tensor, "*shape neuron"]]
"""From a site's activations, their gradients and each token's tag, to what is kept of them."""


@torch.inference_mode(False)
@torch.enable_grad()
def _summaries(
    job: Job, sites: Sequence[str], total: Callable[[Tensor], Tensor], summary: Summary
) -> Float[Tensor, "*shape neuron"]:
    """The sites' summaries side by side. `total` maps the job's states to the number that is differentiated."""
    kept: dict[str, list[Activation]] = {site: [] for site in sites}

    def keep(site: str, activation: Activation) -> None:
        kept[site].append(activation.requires_grad_())

    with attached(job.model, [(site, partial(keep, site)) for site in sites]), job.running(sites), rough_products():
        states = torch.cat([job.forward(batch)[PROJECTION] for batch in job.batches()])
        gradients = iter(torch.autograd.grad(total(states), [each for site in sites for each in kept[site]]))
    tags, parts = torch.cat([job.tags(batch).flatten() for batch in job.batches()]), []
    for site in sites:
        activations = torch.cat([each.detach().flatten(0, 1) for each in kept[site]]).float()
        slopes = torch.cat([next(gradients).flatten(0, 1) for _ in kept.pop(site)]).float()
        parts.append(summary(activations, slopes, tags.to(slopes.device)).cpu())
    return torch.cat(parts, dim=-1)


def case_effects(
    model: Model, cases: Sequence[Sequence[Question]], objective: Objective, sites: Sequence[str]
) -> tuple[Float[Tensor, "case"], Float[Tensor, "2 case neuron"]]:
    """Each case's objective F, and for each neuron Σ dF/dh and Σ h dF/dh over the positions.

    Clamping the neuron to v then changes F by about v times the first, less the second.
    """

    def measure(some: range) -> tuple[Tensor, Tensor]:
        size, values = len(cases[0]), []
        plan = option_plan(model, [question for case in cases[some.start : some.stop] for question in case])
        # Each case gets a tag, and so nodes, of its own. A shared prefix would add up the cases' gradients.
        sequences, apart = list(plan.sequences), Plan(plan.shape)
        for question, option, sequence, start, targets in plan.spans:
            apart.add(question, option, _tagged(sequences[sequence], question // size), start, targets)
        readout = Readout.of(model, apart, relative=True)

        def total(states: Tensor) -> Tensor:
            values.append(objective(readout.differentiable(states).unflatten(0, (-1, size))))
            return values[0].sum()

        def by_case(activations: Rows, slopes: Rows, tags: Int[Tensor, "token"]) -> Float[Tensor, "2 case neuron"]:
            terms = torch.stack([slopes, activations * slopes])
            return terms.new_zeros(2, len(some), terms.shape[-1]).index_add(1, tags, terms)

        sums = _summaries(readout.job, sites, total, by_case)
        return values[0].detach().float(), sums

    values, sums = zip(*halving(measure, range(len(cases))), strict=True)
    return torch.cat(values), torch.cat(sums, dim=1)


def _tagged(tokens: Tokens, tag: int) -> Tokens:
    return tuple(token + TAG * tag for token in tokens)


def fisher_moments(model: Model, texts: Sequence[Tokens], sites: Sequence[str]) -> Float[Tensor, "4 neuron"]:
    """Sums over the tokens of g², g² h and g² h², then over the texts of (Σ g)².

    g is the gradient of the log-likelihood of tokens drawn from the model, so its square is the Fisher information.
    """

    def measure(some: range) -> Float[Tensor, "4 neuron"]:
        rows = [_tagged(texts[index], tag) for tag, index in enumerate(some)]
        which = np.repeat(np.arange(len(rows)), list(map(len, rows)))
        job = Job.of(model, rows, which, np.concatenate([range(len(row)) for row in rows]))

        def likelihood(states: Tensor) -> Tensor:
            logits = Head.of(model).logits(states)
            # One uniform number a token picks from its cumulative distribution. The texts seed them.
            uniforms = torch.from_numpy(np.random.default_rng(rows[0]).random((len(logits), 1), dtype=np.float32))
            cumulative = logits.detach().softmax(dim=1).cumsum(dim=1)[:, :-1]
            return F.cross_entropy(logits, (cumulative < uniforms.to(logits.device)).sum(dim=1), reduction="sum")

        def moments(activations: Rows, slopes: Rows, tags: Int[Tensor, "token"]) -> Float[Tensor, "4 neuron"]:
            by_text = slopes.new_zeros(len(rows), slopes.shape[1]).index_add(0, tags, slopes)
            terms = [slopes.square() * activations**power for power in range(3)]
            return torch.stack([each.sum(dim=0) for each in (*terms, by_text.square())])

        return _summaries(job, sites, likelihood, moments)

    return torch.stack(halving(measure, range(len(texts)))).sum(dim=0)


@dataclass(frozen=True)
class Costs:
    """Clamping a neuron to v costs about `least` + `curvature` × (v − `centre`)² in KL divergence a token."""

    centre: Float[Tensor, "neuron"]
    least: Float[Tensor, "neuron"]
    curvature: Float[Tensor, "neuron"]

    @classmethod
    def of(cls, moments: Float[Tensor, "4 neuron"], tokens: int) -> Costs:
        # The divergence is E[g² (v − h)²] / 2, a parabola in v whose vertex is the mean of h weighted by g².
        weight, first, second, by_text = moments.double() / (2 * tokens)
        centre = first / weight.clamp(min=1e-30)
        least = (second - centre * first).clamp(min=0)
        # A neuron that never fired in these few texts is not free, so all pay at least what a typical one does.
        least = least + least.median() + 1e-12
        # A constant shift is the same at all positions, so its effects can add up within a text.
        return cls(centre.float(), least.float(), torch.maximum(weight, by_text).float() + 1e-12)

    def take(self, neurons: Int[Tensor, "kept"]) -> Costs:
        return Costs(self.centre[neurons], self.least[neurons], self.curvature[neurons])
