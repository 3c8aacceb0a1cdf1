"""Integrated gradients from zero to a site's activations, at the positions that predict an option's tokens.

A gate g = 1 multiplies each neuron. At step alpha the neuron's value is alpha · g · h, so the term h · dF/dh that IG
averages is dF/dg / alpha. One backward pass through the weighted sum of all steps therefore gives the attribution.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor

from mechbias.attribution.objectives import Objective
from mechbias.errors import InputError
from mechbias.lightning.runner import cut, run_chunks
from mechbias.model.engine import TAG, batch_tokens, chunk_characters, finite, halving
from mechbias.model.plans import Plan, Question, option_plan
from mechbias.model.properties import Model, device_of, exact_digest, is_masked
from mechbias.model.scoring import Readout
from mechbias.model.sites import PROJECTION, Activation, attached, site_widths

STEPS_AT_ONCE = 24  # more steps take more passes, not more memory

Gate: TypeAlias = Float[Tensor, "case neuron"]
Path: TypeAlias = Callable[[range, Float[Tensor, "step"], Gate], Float[Tensor, "step question option"]]


@dataclass(frozen=True)
class Attribution:
    scores: Float[Tensor, "case neuron"]
    start: Float[Tensor, "case"]
    """The objective with the site at zero."""
    end: Float[Tensor, "case"]


def integrated_gradients(
    model: Model, cases: Sequence[Sequence[Question]], objective: Objective, site: str = PROJECTION, steps: int = 20
) -> Attribution:
    """Attribute `objective`, for each case, to the neurons of `site`. A case's prompts are scaled together."""
    if steps < 1 or len({len(case) for case in cases}) != 1:
        raise InputError("Attribution needs at least one step and one case, and equally many prompts in each case.")
    width = site_widths(model, [site])[site]
    chunks = cut(cases, lambda case: sum(len(q.prompt) + len(q.options) for q in case), chunk_characters(model) // 4)

    def key() -> object:
        return [exact_digest(model), objective.__qualname__, site, steps]

    step = partial(_integrate, model, objective=objective, site=site, width=width, steps=steps)
    table = finite(torch.cat(run_chunks(step, chunks, "Attributing", key)))
    return Attribution(table[:, :-2], table[:, -2], table[:, -1])


def _integrate(
    model: Model, cases: Sequence[Sequence[Question]], *, objective: Objective, site: str, width: int, steps: int
) -> Float[Tensor, "case neuron+2"]:
    """Each case's attributions, then its objective at the two ends of the path."""
    size, device = len(cases[0]), device_of(model)
    plan = option_plan(model, [question for case in cases for question in case])
    path = _at_projection(model, plan, size) if site == PROJECTION else _inside(model, plan, size, site)
    alphas = torch.arange(steps + 1, device=device) / steps
    weights = torch.where(alphas > 0, 1 / (alphas * steps), 0.0)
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
        return torch.cat([totals.double(), values[[0, -1]].T.double()], dim=1)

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
        scales = torch.cat([torch.ones_like(gate[:1]), (alphas[:, None, None] * gate).flatten(0, 1)])

        def scale(activation: Activation) -> Activation:
            return (activation * scales[job.tags(batch)].to(activation.device)).to(activation.dtype)

        with attached(model, [(site, scale)]), job.running([site]):
            for batch in job.batches():
                parts.append(job.forward(batch)[PROJECTION])
        logprobs = readout.differentiable(torch.cat(parts))
        return rearrange(logprobs, "(step question) option -> step question option", question=count)

    return path
