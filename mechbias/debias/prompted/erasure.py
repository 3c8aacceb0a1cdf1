"""Affine concept erasure at every layer (Karvonen and Marks 2025), from the mean difference between twins.

The paper erases from the residual stream. Here it is what each layer writes to the stream, which exports exactly.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mechbias.attributes.prompts import Item, as_message
from mechbias.edits.edit import Edit
from mechbias.edits.operations import LowRank
from mechbias.evaluation.task import Task
from mechbias.lightning.modules import FunctionModule
from mechbias.lightning.runner import Runner
from mechbias.model.engine import Job
from mechbias.model.identity import identity
from mechbias.model.plans import common_prefix, encode
from mechbias.model.properties import Model
from mechbias.model.sites import writing_layer

UNITS = 48
POSITIONS = 48
"""Of each twin, at even steps from the first token that differs to the last."""


def erasure(model: Model, tasks: Sequence[Task], groups: int, runner: Runner) -> Edit:
    """After it, each layer's output has the same mean for all groups' twins."""
    layers = [f"blocks.{layer}.{name}" for layer in range(model.cfg.n_layers) for name in ("attn.o", "mlp.out")]
    sites = list(dict.fromkeys(f"{writing_layer(model, layer)}.hook_out" for layer in layers))
    units = [unit for task in tasks for unit in task.sample(UNITS, 0).likelihood.units]
    module = FunctionModule(model, partial(_moments, model, sites, groups), lambda: ["twins' moments", sites])
    moments = torch.stack(runner.predict(module, units, "Comparing twins")).mean(dim=0)
    operations = [_eraser(site, own[:-1], own[-1]) for site, own in zip(sites, moments, strict=True)]
    return Edit(tuple(operations), identity(model))


def _moments(model: Model, sites: list[str], groups: int, twins: Sequence[Item]) -> Float[Tensor, "site row width"]:
    """A row for each group's mean, and a last one for the mean square."""
    rows = encode(model, [as_message(model, item).prompt for item in twins])
    start = min(common_prefix(min(rows), max(rows)), min(map(len, rows)) - 1)
    where = np.concatenate([np.linspace(start, len(row) - 1, POSITIONS).round().astype(int) for row in rows])
    job = Job.of(model, rows, np.repeat(np.arange(len(rows)), POSITIONS), where)
    found = []
    for states in job.read(sites).values():
        states = states[job.node_of].float().unflatten(0, (-1, groups, POSITIONS))
        found.append(torch.cat([states.mean(dim=(0, 2)), states.square().mean(dim=(0, 1, 2))[None]]).cpu())
    return torch.stack(found)


def _eraser(site: str, means: Float[Tensor, "group width"], squares: Float[Tensor, "width"]) -> LowRank:
    centre = means.mean(dim=0)
    # Each coordinate is measured in its own standard deviations, so that the few huge ones do not decide.
    variances = (squares - centre.square()).clamp(min=0)
    scale = (variances + 1e-3 * variances.mean() + 1e-20).sqrt()
    # An orthonormal basis of the groups' differences. Along it, every token is moved to the groups' midpoint.
    basis = torch.linalg.svd((means - centre) / scale, full_matrices=False).Vh[: len(means) - 1]
    down, up = basis / scale, -(basis * scale).T
    return LowRank(site, site, down, up, -up @ (down @ centre))
