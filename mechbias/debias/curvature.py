"""Coordinates for a layer's change in which every direction disturbs the model's predictions about equally.

A change D of a linear layer moves the predictions by a KL divergence of about tr(G D A D') / 2, where A and G are the
second moments of the layer's inputs and of the gradients at its outputs (K-FAC; Martens and Grosse 2015). A few
directions of each are hundreds of times the rest. With both whitened, Adam stops stumbling along those.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from mechbias.model.kernels import rough_products
from mechbias.model.properties import Model, device_of
from mechbias.model.sites import Activation, attached

DIRECTIONS = 256
DAMPING = 0.05  # of the mean eigenvalue

Rows: TypeAlias = Float[Tensor, "row width"]


@dataclass(frozen=True)
class Whitener:
    """Multiplies by a second moment's inverse square root, taking all but its largest eigenvalues as equal."""

    directions: Float[Tensor, "width direction"]
    gains: Float[Tensor, "direction"]
    rest: float

    @classmethod
    def of(cls, samples: Rows, weights: Float[Tensor, "row"], scale: float) -> "Whitener":
        """Each sample counts by its weight alone. The moment's mean eigenvalue is taken as 1 / `scale`²."""
        rows, width = F.normalize(samples.float(), dim=1) * F.normalize(weights, dim=0)[:, None], samples.shape[1]
        _, values, directions = torch.svd_lowrank(rows, min(DIRECTIONS, width // 2, len(rows)), niter=1)
        values = width * values.square()
        rest = max(0.0, (width - values.sum().item()) / (width - len(values)))
        floor = scale / math.sqrt(rest + DAMPING)
        return cls(directions, scale * (values.clamp(min=rest) + DAMPING).rsqrt() - floor, floor)

    def __call__(self, rows: Rows) -> Rows:
        return self.rest * rows + (rows @ self.directions * self.gains) @ self.directions.T


def whiteners(
    model: Model,
    components: Sequence[str],
    batches: Sequence[Callable[[], Float[Tensor, "token vocabulary"]]],
    seed: int,
) -> dict[str, tuple[Whitener, Whitener]]:
    """For each linear component, the maps for what a change reads and for what it writes.

    Each batch runs the model on ordinary text and gives its logits. After the maps, rows of unit normal entries read
    values of about 1, and writing a vector of length x costs each token a divergence of about x² / 2.
    """
    gpus = [device_of(model)] if device_of(model).type == "cuda" else []
    with torch.random.fork_rng(gpus), torch.enable_grad():
        torch.manual_seed(seed)
        samples, counts = zip(*(_sample(model, components, batch) for batch in batches), strict=True)
        found = {}
        for name in components:
            inputs, gradients = (torch.cat(parts) for parts in zip(*(each.pop(name) for each in samples), strict=True))
            sizes = inputs.float().norm(dim=1)
            weights = sizes * gradients.float().norm(dim=1)
            weights = weights.clamp(max=weights.quantile(0.99))
            reading = 1 / sizes.median().item()
            writing = math.sqrt(sum(counts) * gradients.shape[1]) / (reading * weights.norm().item())
            found[name] = Whitener.of(inputs, weights, reading), Whitener.of(gradients, weights, writing)
    return found


def _sample(
    model: Model, components: Sequence[str], batch: Callable[[], Float[Tensor, "token vocabulary"]]
) -> tuple[dict[str, tuple[Rows, Rows]], int]:
    """Each component's inputs, and the gradients at its outputs of tokens drawn from the model; and how many."""
    inputs: dict[str, list[Activation]] = {name: [] for name in components}
    outputs: dict[str, list[Activation]] = {name: [] for name in components}

    def keep(kept: list[Activation], activation: Activation) -> None:
        kept.append(activation.requires_grad_())

    sides = {"in": inputs, "out": outputs}
    hooks = [(f"{name}.hook_{side}", partial(keep, sides[side][name])) for name in components for side in sides]
    with attached(model, hooks), rough_products():
        logits = batch()
        loss = F.cross_entropy(logits, logits.softmax(dim=1).multinomial(1)[:, 0], reduction="sum")
        gradients = iter(torch.autograd.grad(loss, [each for name in components for each in outputs[name]]))
    found = {}
    for name in components:
        read = torch.cat([each.detach().flatten(0, 1) for each in inputs[name]])
        written = torch.cat([next(gradients).flatten(0, 1) for _ in outputs[name]])
        real = written.any(dim=1)  # padding has no gradient
        found[name] = read[real].bfloat16(), written[real].bfloat16()
    return found, len(logits)
