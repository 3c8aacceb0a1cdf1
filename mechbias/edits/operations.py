"""The changes to activations that edits are made of."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import ClassVar

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from mechbias.errors import InputError
from mechbias.model.sites import Activation, Hook


@dataclass(frozen=True, eq=False)
class Clamp:
    """Fixes some neurons of a site to constants, at every position."""

    site: str
    neurons: Int[Tensor, "clamped"]
    values: Float[Tensor, "clamped"]
    strength: float = 1.0
    """The share of the way from its own value to the constant that each neuron is moved."""

    @classmethod
    def of(cls, site: str, neurons: Int[Tensor, "clamped"], value: float) -> Clamp:
        values = torch.full((len(neurons),), float(value))
        if not values.isfinite().all():
            raise InputError(f"Neurons cannot be clamped to {value}.")
        return cls(site, neurons.clone(), values)

    def __call__(self, activation: Float[Tensor, "*token neuron"]) -> Float[Tensor, "*token neuron"]:
        changed, neurons, values = activation.clone(), self.neurons.to(activation.device), self.values.to(activation)
        changed[..., neurons] = values if self.strength == 1 else activation[..., neurons].lerp(values, self.strength)
        return changed

    def hooks(self) -> list[tuple[str, Hook]]:
        return [(self.site, self)]

    def describe(self) -> str:
        to = f"{self.values[0]:g}" if len(self.values.unique()) == 1 else "values of their own"
        partly = "" if self.strength == 1 else f", at strength {self.strength:g}"
        return f"{len(self.neurons)} neurons of {self.site} clamped to {to}{partly}"


@dataclass(frozen=True, eq=False)
class LowRank:
    """Adds `up @ down @ x + bias` to a site, where x is the activation at `source`: that site or an earlier one."""

    site: str
    source: str
    down: Float[Tensor, "rank source"]
    up: Float[Tensor, "neuron rank"]
    bias: Float[Tensor, "neuron"]

    def __call__(self, activation: Float[Tensor, "*token neuron"]) -> Float[Tensor, "*token neuron"]:
        """Apply an operation whose source is its site."""
        down, up, bias = (tensor.to(activation) for tensor in (self.down, self.up, self.bias))
        return activation + activation @ down.T @ up.T + bias

    def hooks(self) -> list[tuple[str, Hook]]:
        pending: list[Float[Tensor, "batch position rank"]] = []

        @cache
        def like(device: torch.device, dtype: torch.dtype) -> tuple[Tensor, ...]:
            """In the model's precision, or a fit would keep a float32 copy of every layer's input."""
            return tuple(tensor.to(device, dtype) for tensor in (self.down, self.up, self.bias))

        def read(activation: Activation) -> None:
            pending[:] = [activation @ like(activation.device, activation.dtype)[0].T]

        def write(activation: Activation) -> Activation:
            _, up, bias = like(activation.device, activation.dtype)
            return activation + F.linear(pending.pop().to(up), up, bias)

        return [(self.source, read), (self.site, write)]

    def describe(self) -> str:
        return f"a rank-{len(self.down)} change of {self.site}"


@dataclass(frozen=True, eq=False)
class TokenChange:
    """Adds `up @ down @ e` to the input embedding e of each token whose `gate` is 1."""

    down: Float[Tensor, "rank width"]
    up: Float[Tensor, "width rank"]
    gate: Float[Tensor, "vocabulary"]
    site: ClassVar[str] = "embed.hook_out"

    def hooks(self) -> list[tuple[str, Hook]]:
        gates: list[Float[Tensor, "batch position 1"]] = []

        def read(tokens: Int[Tensor, "batch position"]) -> None:
            gates[:] = [self.gate.to(tokens.device)[tokens, None]]

        def write(activation: Activation) -> Activation:
            down, up = self.down.to(activation.device), self.up.to(activation.device)
            return (activation + gates.pop() * (activation.float() @ down.T @ up.T)).to(activation.dtype)

        return [("embed.hook_in", read), (self.site, write)]

    def describe(self) -> str:
        return f"a rank-{len(self.down)} change of {int(self.gate.sum()):,} tokens' embeddings"


type Operation = Clamp | LowRank | TokenChange


def hooks_of(operations: Iterable[Operation]) -> list[tuple[str, Hook]]:
    return [hook for operation in operations for hook in operation.hooks()]
