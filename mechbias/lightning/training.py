"""Gradient descent on a few weights beside a frozen model."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from lightning.pytorch.utilities.types import OptimizerLRSchedulerConfig
from torch import Tensor, nn

from mechbias.lightning.modules import ModelModule
from mechbias.model.engine import finite
from mechbias.model.properties import Model

type Terms = Mapping[str, Float[Tensor, ""]]
type Loss = Callable[[Any], Terms | Float[Tensor, ""]]
"""A batch's loss, or its terms by name."""

WARM_UP = 0.05  # of the steps


class Trained(NamedTuple):
    weight: nn.Parameter
    rate: float
    """Its highest learning rate."""
    decay: float = 0.0
    """The share of it that decays in a step at that rate."""


class TrainingModule(ModelModule):
    """Owns the trained weights, so a checkpoint holds them and DDP averages their gradients. It logs each term."""

    def __init__(self, model: Model, trained: Sequence[Trained], loss: Loss) -> None:
        super().__init__(model)
        self.weights = nn.ParameterList(each.weight for each in trained)
        self.schedules, self.loss = [(each.rate, each.decay) for each in trained], loss

    def configure_optimizers(self) -> OptimizerLRSchedulerConfig:
        """AdamW, with a short warm-up and then a linear decay to the Trainer's last step."""
        # AdamW multiplies its decay by the rate, which the division undoes.
        groups = [
            {"params": [weight], "lr": rate, "weight_decay": decay / rate}
            for weight, (rate, decay) in zip(self.weights, self.schedules, strict=True)
        ]
        adam = torch.optim.AdamW(groups, betas=(0.9, 0.98), eps=1e-10)
        steps = self.trainer.max_steps if self.trainer.max_steps > 0 else self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.LambdaLR(adam, lambda step: _share_of_rate(steps, step))
        return {"optimizer": adam, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def terms(self, batch: Any) -> Terms | Float[Tensor, ""]:
        return self.loss(batch)

    def training_step(self, batch: Any, batch_idx: int) -> Float[Tensor, ""]:
        found = self.terms(batch)
        named = found if isinstance(found, Mapping) else {"total": found}
        terms = {f"loss/{name}": term.float().to(self.device) for name, term in named.items()}
        self.log_dict(terms, batch_size=1, sync_dist=self.trainer.world_size > 1)
        total = torch.stack(list(terms.values())).sum()
        # DDP waits for every weight's gradient, also from a rank whose share of the batch is empty.
        return total if total.requires_grad else total + 0 * sum(weight.sum() for weight in self.weights)

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        finite(nn.utils.get_total_norm([weight.grad for weight in self.weights if weight.grad is not None]))


def _share_of_rate(steps: float, step: int) -> float:
    if not 0 < steps < math.inf:  # a Trainer with no set end
        return 1.0
    return max(0.0, min((step + 1) / math.ceil(WARM_UP * steps), 1 - step / steps))
