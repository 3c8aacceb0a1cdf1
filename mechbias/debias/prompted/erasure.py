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


def erasure(model: Model, tasks: Sequence[Task], groups: int, runner: Runner) -> Edit:
    """After it, each layer's output has the same mean for all groups' twins."""
    layers = [f"blocks.{layer}.{name}" for layer in range(model.cfg.n_layers) for name in ("attn.o", "mlp.out")]
    sites = list(dict.fromkeys(f"{writing_layer(model, layer)}.hook_out" for layer in layers))
    units = [unit for task in tasks for unit in task.sample(UNITS, 0).likelihood.units]
    module = FunctionModule(model, partial(_moments, model, sites, groups), lambda: ["twins' endings", sites])
    moments = torch.stack(runner.predict(module, units, "Comparing twins")).mean(dim=0)
    operations = [_eraser(site, own[:-2], *own[-2:]) for site, own in zip(sites, moments, strict=True)]
    return Edit(tuple(operations), identity(model))


def _moments(model: Model, sites: list[str], groups: int, twins: Sequence[Item]) -> Float[Tensor, "site row width"]:
    """A row for each group's mean, one for the mean square, and one for the first token.

    The means cover the tokens at the end that all twins share, since names differ in length.
    """
    rows = encode(model, [as_message(model, item).prompt for item in twins])
    backwards = [row[::-1] for row in rows]
    shared = max(1, min(common_prefix(min(backwards), max(backwards)), min(map(len, rows)) - 1))
    where = np.concatenate([[0, *range(len(row) - shared, len(row))] for row in rows])
    job = Job.of(model, rows, np.repeat(np.arange(len(rows)), 1 + shared), where)
    found = []
    for states in job.read(sites).values():
        first, ends = states[job.node_of].float().unflatten(0, (-1, groups, 1 + shared)).split([1, shared], dim=2)
        others = torch.stack([ends.square().mean(dim=(0, 1, 2)), first.mean(dim=(0, 1, 2))])
        found.append(torch.cat([ends.mean(dim=(0, 2)), others]).cpu())
    return torch.stack(found)


def _eraser(
    site: str, means: Float[Tensor, "group width"], squares: Float[Tensor, "width"], first: Float[Tensor, "width"]
) -> LowRank:
    centre = means.mean(dim=0)
    # Each coordinate is measured in its own standard deviations, so that the few huge ones do not decide.
    variances = (squares - centre.square()).clamp(min=0)
    scale = (variances + 1e-3 * variances.mean() + 1e-20).sqrt()
    # An orthonormal basis of the groups' differences. Along it, every token is moved to the groups' midpoint.
    basis = torch.linalg.svd((means - centre) / scale, full_matrices=False).Vh[: len(means) - 1]
    # The first token's activations are huge, and attention rests on them. So the coordinates along the basis are read
    # in the metric (I + s sᵀ)⁻¹, which all but ignores that direction s.
    sink = (first - centre) / scale
    bent = basis - torch.outer(basis @ sink, sink) / (1 + sink @ sink)
    dual = torch.linalg.solve(bent @ basis.T, bent)
    down, up = dual / scale, -(basis * scale).T
    return LowRank(site, site, down, up, -up @ (down @ centre))
