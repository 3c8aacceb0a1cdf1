"""Choosing neurons and their values greedily, in a linear model of what the clamps do.

With the neurons S clamped to their centres plus offsets d, the rows' residuals are z + C d, where z = r + Σ_S a. The
loss is ‖z + C d‖² + Σ_S (price + stiffness × d²). For the best d, its part with z and d is zᵀ M z, where
M = (I + C diag(stiffness)⁻¹ Cᵀ)⁻¹. One more neuron changes M by rank one, so every candidate is tried at once.
"""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor


@dataclass(frozen=True)
class Linearised:
    residuals: Float[Tensor, "row"]
    """r: how far each row is from its target."""
    effects: Float[Tensor, "neuron row"]
    """a: what clamping a neuron to its centre adds."""
    slopes: Float[Tensor, "neuron row"]
    """C: what each unit beyond the centre adds."""

    def __add__(self, other: Linearised) -> Linearised:
        return Linearised(
            *(torch.cat(both, dim=-1) for both in zip(vars(self).values(), vars(other).values(), strict=True))
        )


def pursue(
    rows: Linearised, price: Float[Tensor, "neuron"], stiffness: Float[Tensor, "neuron"], chosen: list[int], count: int
) -> tuple[list[int], Float[Tensor, "chosen"]]:
    """`chosen` and up to `count` more neurons, each of which lowers the loss most; and the best offsets for all."""
    chosen, effects, slopes = list(chosen), rows.effects, rows.slopes
    scaled = slopes[chosen] / stiffness[chosen, None].sqrt()
    metric = torch.linalg.inv(torch.eye(len(rows.residuals)).double() + (scaled.T @ scaled).double()).float()
    residuals = rows.residuals + effects[chosen].sum(dim=0)
    # aᵀ M a, cᵀ M a and cᵀ M c, for every neuron.
    bent = slopes @ metric
    aa, ca, cc = (effects @ metric * effects).sum(dim=1), (bent * effects).sum(dim=1), (bent * slopes).sum(dim=1)
    for _ in range(count):
        pull = metric @ residuals
        # Clamping to the centre adds 2 aᵀ M z + aᵀ M a. The neuron's own offset then takes off the last term.
        changes = price + 2 * effects @ pull + aa - (slopes @ pull + ca).square() / (stiffness + cc)
        changes[chosen] = torch.inf
        if changes[best := int(changes.argmin())] >= 0:
            break
        chosen.append(best)
        residuals = residuals + effects[best]
        # Sherman and Morrison: M loses u uᵀ.
        u = metric @ slopes[best] / (stiffness[best] + cc[best]).sqrt()
        au, cu = effects @ u, slopes @ u
        metric, aa, ca, cc = metric - torch.outer(u, u), aa - au * au, ca - cu * au, (cc - cu * cu).clamp(min=0)
    return chosen, -(slopes[chosen] @ (metric @ residuals)) / stiffness[chosen]
