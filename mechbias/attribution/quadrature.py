"""The points along a path at which integrated gradients looks, and their weights."""

from dataclasses import dataclass
from functools import cache
from typing import Literal

import torch
from jaxtyping import Float
from scipy.special import roots_legendre
from torch import Tensor

from mechbias.errors import InputError, unknown

type Rule = Literal["gauss", "riemann"]
type Points = tuple[Float[Tensor, "point"], Float[Tensor, "point"]]
"""Each point's α between 0 and 1, and its weight."""

CONVERGED = 0.01
"""The completeness error below which attributions are taken to add up."""
GROWING = (4, 10, 24, 60, 150, 400, 1000)
"""The numbers of points that a case gets in turn, until its attributions add up. ReLU's kinks need most."""
PAPERS_STEPS = 20


@dataclass(frozen=True)
class Quadrature:
    """Without `steps`, Gauss-Legendre takes as many points as each case needs, and the Riemann sum the paper's 20."""

    rule: Rule = "gauss"
    steps: int | None = None

    def __post_init__(self) -> None:
        if self.rule not in ("gauss", "riemann"):
            raise unknown("rule", self.rule, ("gauss", "riemann"))
        if self.steps is not None and self.steps < 1:
            raise InputError("Attribution needs at least one step.")

    def rounds(self, dtype: torch.dtype) -> list[Points]:
        if self.rule == "riemann":  # the right sum: α = k/n, each with the weight 1/n
            steps = self.steps or PAPERS_STEPS
            return [(torch.arange(1, steps + 1) / steps, torch.full((steps,), 1 / steps))]
        # In bfloat16, what two rounds leave is rounding, which more points do not remove.
        counts = [self.steps] if self.steps else GROWING if dtype == torch.float32 else GROWING[:2]
        return list(map(_gauss_legendre, counts))


@cache
@torch.inference_mode(False)
def _gauss_legendre(count: int) -> Points:
    """Exact for polynomials below degree 2 × `count`. The library's points lie between −1 and 1."""
    points, weights = map(torch.from_numpy, roots_legendre(count))
    return (points.float() + 1) / 2, weights.float() / 2
