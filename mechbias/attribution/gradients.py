"""Integrated gradients from zero to a site's activations, at the positions that predict an option's tokens.

A gate g = 1 multiplies each neuron. At step alpha the neuron's value is alpha · g · h, so the term h · dF/dh that IG
averages is dF/dg / alpha. One backward pass through the weighted sum of all steps therefore gives the attribution.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor

from mechbias.attribution.objectives import Objective
from mechbias.model.engine import TAG, batch_tokens, halving
from mechbias.model.plans import Plan, Question, option_plan
from mechbias.model.properties import Model, device_of, is_masked
from mechbias.model.scoring import Readout
from mechbias.model.sites import PROJECTION, Activation, attached

STEPS_AT_ONCE = 24  # more steps take more passes, not more memory

Gate: TypeAlias = Float[Tensor, "case neuron"]
Path: TypeAlias = Callable[[range, Float[Tensor, "step"], Gate], Float[Tensor, "step question option"]]


@dataclass(frozen=True)
class Attribution:
    scores: Float[Tensor, "case neuron"]
    start: Float[Tensor, "case"]
    """The objective with the site at zero."""
    end: Float[Tensor, "case"]


@torch.inference_mode(False)
@torch.no_grad()
def integrate_batch(
    model: Model, cases: Sequence[Sequence[Question]], *, objective: Objective, site: str, width: int, steps: int
) -> Float[Tensor, "case neuron+2"]:
    """Each case's attributions, then its objective at the two ends of the path. A case's prompts scale together."""
    size, device = len(cases[0]), device_of(model)
    plan = option_plan(model, [question for case in cases for question in case])
    path = _at_projection(model, plan, size) if site == PROJECTION else _inside(model, plan, size, site)
    # The right Riemann sum: α = k/n, each with the weight 1/n, and divided by α as above. α = 0 only gives F(0).
    alphas = torch.arange(steps + 1, device=device) / steps
    weights = torch.where(alphas > 0, 1 / (alphas * steps), 0.0).cpu()
    # As many cases at once as fill a batch. Inside the model each step is a leaf, whose graph is kept too.
    nodes = len(np.unique(plan.reads[2:4], axis=1).T) / len(cases)
    room = batch_tokens(model) // (1 if site == PROJECTION else 2 * min(steps + 1, STEPS_AT_ONCE))

    def integrate(which: range) -> Float[Tensor, "case neuron+2"]:
        gate = torch.ones(len(which), width, device=device, requires_grad=True)
        totals = torch.zeros_like(gate)

        def advance(some: range) -> Float[Tensor, "step case"]:
            logprobs = path(which, alphas[some.start : some.stop], gate)
            values = objective(rearrange(logprobs, "step (case prompt) option -> step case prompt option", prompt=size))
            totals.add_(torch.autograd.grad((weights[some.start : some.stop, None] * values).sum(), gate)[0])
            return values.detach()

        with torch.enable_grad():
            values = torch.cat([part for some in _runs(steps + 1, STEPS_AT_ONCE) for part in halving(advance, some)])
        return torch.cat([totals.cpu().double(), values[[0, -1]].T.double()], dim=1)

    runs = _runs(len(cases), max(1, int(room // nodes)))
    return torch.cat([part for which in runs for part in halving(integrate, which)])


def _runs(total: int, size: int) -> list[range]:
    return [range(start, min(total, start + size)) for start in range(0, total, size)]


def _at_projection(model: Model, plan: Plan, size: int) -> Path:
    """Logits are affine in the projection's input, so the model runs once, for all cases and steps."""
    readout = Readout.of(model, plan, relative=True)
    states = readout.job.states()

    def path(which: range, alphas: Float[Tensor, "step"], gate: Gate) -> Float[Tensor, "step question option"]:
        part, nodes, questions = readout.questions(which.start * size, which.stop * size)
        return part.scaled(states[nodes].float() * gate[questions // size], alphas)

    return path


def _inside(model: Model, plan: Plan, size: int, site: str) -> Path:
    """Each step is a tagged copy of the answer's tokens: a sibling leaf on the prompt's shared prefix."""
    sequences, masked = list(plan.sequences), is_masked(model)
    spans: list[list[tuple[int, int, int, list[int]]]] = [[] for _ in range(plan.shape[0])]
    for question, option, sequence, start, targets in plan.spans:
        spans[question].append((option, sequence, start, list(targets)))

    def path(which: range, alphas: Float[Tensor, "step"], gate: Gate) -> Float[Tensor, "step question option"]:
        count = len(which) * size
        stepped = Plan((len(alphas) * count, plan.shape[1]))
        for step in range(len(alphas)):
            for question in range(count):
                tag = TAG * (1 + step * len(which) + question // size)
                for option, sequence, start, targets in spans[which.start * size + question]:
                    tokens, stop = sequences[sequence], start + 1 if masked else None
                    tagged = tuple(token + tag for token in tokens[start:stop])
                    row = tokens[:start] + tagged + tokens[start + len(tagged) :]
                    stepped.add(step * count + question, option, row, start, targets)
        readout = Readout.of(model, stepped, relative=True)
        job, parts = readout.job, []
        # Tag 0 is the shared prefix, which stays as it is. Each other tag has its step's α times its case's gate.
        scales = torch.cat([torch.ones_like(gate[:1]), (alphas[:, None, None] * gate).flatten(0, 1)])

        def scale(activation: Activation) -> Activation:
            return (activation * scales[job.tags(batch)].to(activation.device)).to(activation.dtype)

        with attached(model, [(site, scale)]), job.running([site]):
            for batch in job.batches():
                parts.append(job.forward(batch)[PROJECTION])
        logprobs = readout.differentiable(torch.cat(parts))
        return rearrange(logprobs, "(step question) option -> step question option", question=count)

    return path
