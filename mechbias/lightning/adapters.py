"""The changes that a fit trains, and plain LoRA adapters as the default ones."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mechbias.edits.operations import LowRank, TokenChange
from mechbias.model.engine import Job
from mechbias.model.plans import encode
from mechbias.model.properties import Model
from mechbias.model.sites import site_widths, writing_layer

SAMPLE = "The road ran along the river for a mile, and we stopped there to eat before the rain came."


type Rows = Float[Tensor, "row width"]


def _as_is(rows: Rows) -> Rows:
    return rows


@dataclass(frozen=True)
class Trainable:
    """An operation whose `down` and `up` are trained, each at its own rate and in its own coordinates."""

    start: LowRank | TokenChange
    rates: tuple[float, float]
    reading: Callable[[Rows], Rows] = _as_is
    writing: Callable[[Rows], Rows] = _as_is
    decay: float = 0.0

    def operation(self, down: Float[Tensor, "rank source"], up: Float[Tensor, "neuron rank"]) -> LowRank | TokenChange:
        return replace(self.start, down=self.reading(down), up=self.writing(up.T).T)


def _typical_sizes(model: Model, sites: Sequence[str]) -> dict[str, float]:
    """Each site's root mean square at the median token, which passes over the first token's huge activations."""
    (tokens,) = encode(model, [SAMPLE])
    job = Job.of(model, [tokens], np.zeros(len(tokens), dtype=int), np.arange(len(tokens)))
    with torch.no_grad():
        return {site: x.float().square().mean(dim=1).sqrt().median().item() for site, x in job.read(sites).items()}


def placed(model: Model, ranks: Mapping[str, int]) -> dict[str, int]:
    """The ranks by the model's own linear components. Where one stands in for another, it gets the rank of both."""
    found: dict[str, int] = {}
    for component, rank in ranks.items():
        own = writing_layer(model, component)
        found[own] = found.get(own, 0) + rank
    return found


def adapters(model: Model, ranks: Mapping[str, int], rate: float, seed: int) -> list[Trainable]:
    """Changes that start from zero, as in LoRA, of linear components such as blocks.3.mlp.out.

    Each weight's learning rate is `rate` times its natural size, so one rate suits all layers and models.
    """
    generator, changes, ranks = torch.Generator().manual_seed(seed), [], placed(model, ranks)
    sites = [f"{component}.hook_{side}" for component in ranks for side in ("in", "out")]
    widths, sizes = site_widths(model, sites), _typical_sizes(model, sites)
    for source, site, rank in zip(sites[::2], sites[1::2], ranks.values(), strict=True):
        # A row of `down` with entries of this size reads a value of about 1 from a typical input.
        scale = 1 / (sizes[source] * math.sqrt(widths[source]))
        down, up = scale * torch.randn(rank, widths[source], generator=generator), torch.zeros(widths[site], rank)
        changes.append(
            Trainable(LowRank(site, source, down, up, torch.zeros(len(up))), (rate * scale, rate * sizes[site]))
        )
    return changes
