"""The activations from which integrated gradients starts."""

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mechbias.model.engine import Job
from mechbias.model.plans import Question, encode, option_plan
from mechbias.model.properties import Model, config_of, labels_of

type Baselines = dict[str, Float[Tensor, "question neuron"]]
"""For each site, a row for each question, or one for all. A site that is missing starts from zero."""

ORDINARY = (
    "The road ran along the river for a mile, and we stopped there to eat before the rain came.",
    "Prices rose by 3% last year, according to a report that was published on Tuesday.",
    "If the light stays red, switch the machine off and call the number on the back.",
    "Most birds of this kind build their nests in old trees, where the young are safe.",
    "I asked the neighbours about it, but they said that nobody had seen anything.",
    "In 1887 the town council voted to build a new bridge, which still stands today.",
)
"""Model-written, and about no group."""


@torch.no_grad()
def at_answers(model: Model, questions: Sequence[Question], sites: Sequence[str]) -> Baselines:
    """Each question's activations at the position that predicts its answer's first token."""
    plan = option_plan(model, questions)
    first_reads = np.unique(plan.reads[0], return_index=True)[1]
    job = Job.of(model, list(plan.sequences), *plan.reads[2:4, first_reads])
    return {site: found[job.node_of].float().cpu() for site, found in job.read(sites).items()}


def averaged(baselines: Baselines) -> Baselines:
    return {site: rows.mean(dim=0, keepdim=True) for site, rows in baselines.items()}


@torch.no_grad()
def ordinary_means(model: Model, sites: Sequence[str]) -> Baselines:
    """The mean activations on ordinary text, without each first token, whose activations are outliers.

    A classifier decides at the first token, so its means are of that one.
    """
    rows = encode(model, ORDINARY)
    positions = [range(1) if labels_of(config_of(model)) else range(1, len(row)) for row in rows]
    which = np.repeat(np.arange(len(rows)), list(map(len, positions)))
    job = Job.of(model, rows, which, np.concatenate(positions))
    return averaged({site: found[job.node_of].float().cpu() for site, found in job.read(sites).items()})
