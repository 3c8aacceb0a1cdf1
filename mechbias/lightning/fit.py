"""Fitting a low-rank edit by gradient descent, on Lightning, with the model's own weights frozen."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import zip_longest
from typing import TypeAlias

import lightning
import torch
from jaxtyping import Float
from torch import Tensor

from mechbias.debias.curvature import Rows
from mechbias.edits.operations import LowRank, Operation, TokenChange, hooks_of
from mechbias.lightning import ranks as cluster
from mechbias.lightning.runner import progress_bar, quiet_trainer
from mechbias.model.engine import finite
from mechbias.model.kernels import rough_products
from mechbias.model.properties import Model, device_of, exact_digest
from mechbias.model.sites import attached
from mechbias.runs import cache as store

Loss: TypeAlias = Callable[[], Float[Tensor, ""]]
Losses: TypeAlias = Callable[[int], Sequence[Loss]]
"""The terms of a step's loss. Each runs the model itself, so ranks can share them. They depend on the step alone."""

KEEP_EVERY = 20  # steps


class Fit(lightning.LightningModule):
    """Adam with warm-up and linear decay. It resumes from the store, to the same result."""

    def __init__(self, groups: list[tuple[Tensor, float, float]], losses: Losses, steps: int, key: store.Key) -> None:
        """`groups` holds each weight with its highest learning rate, and the share of it that decays in a step."""
        super().__init__()
        self.automatic_optimization = False
        self.losses, self.steps, self.key = losses, steps, key
        self.weights = [weight for weight, *_ in groups]
        options = [{"params": [weight], "peak": rate, "weight_decay": decay / rate} for weight, rate, decay in groups]
        self.adam = torch.optim.AdamW(options, betas=(0.9, 0.98), eps=1e-10)
        self.advance: Callable[[], None] = lambda: None

    def configure_optimizers(self) -> None:
        """Lightning gets no optimizer, since it would move its state to the CPU."""

    def training_step(self, step: int) -> None:
        total = torch.zeros(sum(weight.numel() for weight in self.weights))
        mine = [self._gradient(loss) for loss in self.losses(step)[cluster.rank() :: cluster.size()]]
        for turn in zip_longest(*cluster.gathered(mine)):  # summed in the order of a single process
            total = sum((gradient for gradient in turn if gradient is not None), total)
        share = min((step + 1) / math.ceil(self.steps / 20), 1 - step / self.steps)
        gradients = finite(total).split([weight.numel() for weight in self.weights])
        for group, weight, gradient in zip(self.adam.param_groups, self.weights, gradients, strict=True):
            weight.grad, group["lr"] = gradient.view_as(weight).to(weight.device), share * group["peak"]
        self.adam.step()
        if (step + 1) % KEEP_EVERY == 0 or step + 1 == self.steps:
            moments = {
                f"{k}.{i}": v for i, weight in enumerate(self.weights) for k, v in self.adam.state[weight].items()
            }
            store.keep(self.key, moments | {f"weight.{i}": weight for i, weight in enumerate(self.weights)})
        self.advance()

    def _gradient(self, loss: Loss) -> Float[Tensor, "weight"]:
        gradients = torch.autograd.grad(loss(), self.weights, materialize_grads=True)
        return torch.cat([gradient.flatten() for gradient in gradients]).cpu()

    def run(self, label: str) -> None:
        stored, done = cluster.gathered(store.recall(self.key))[0] or {}, 0
        for index, weight in enumerate(self.weights) if stored else ():
            weight.data = stored[f"weight.{index}"].to(weight.device, copy=True)
            moments = {
                name: stored[f"{name}.{index}"].to(weight.device, copy=True) for name in ("exp_avg", "exp_avg_sq")
            }
            self.adam.state[weight] = moments | {"step": stored[f"step.{index}"].clone()}
            done = int(stored["step.0"])
        if done < self.steps:
            bar = progress_bar(label, self.steps - done)
            with bar as self.advance, rough_products(), quiet_trainer(max_epochs=1) as trainer:
                trainer.fit(self, iter(range(done, self.steps)))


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


def fit(
    model: Model, changes: Sequence[Trainable], losses: Losses, *, steps: int, label: str, key: store.Key
) -> tuple[Operation, ...]:
    """The trained operations. `key` stands for all that decides `changes` and `losses`."""
    starts = [tensor for change in changes for tensor in (change.start.down, change.start.up)]
    weights = [tensor.to(device_of(model), copy=True).requires_grad_() for tensor in starts]
    schedules = [(rate, change.decay) for change in changes for rate in change.rates]
    groups = [(weight, *schedule) for weight, schedule in zip(weights, schedules, strict=True)]

    def operations() -> list[LowRank | TokenChange]:
        return list(map(Trainable.operation, changes, weights[::2], weights[1::2]))

    def edited(loss: Loss) -> Float[Tensor, ""]:
        with attached(model, hooks_of(operations())):
            return loss()

    def terms(step: int) -> list[Loss]:
        return [partial(edited, loss) for loss in losses(step)]

    Fit(groups, terms, steps, lambda: [exact_digest(model), steps, key()]).run(label)
    return tuple(replace(op, down=op.down.detach().cpu(), up=op.up.detach().cpu()) for op in operations())
