"""What the Lightning modules share: they use a model without owning it."""

from collections.abc import Callable
from typing import Any

import lightning
import torch
from torch import Tensor

from mechbias.model.identity import exact_digest
from mechbias.model.properties import Model, device_of, is_spread


class ModelModule(lightning.LightningModule):
    """The model is no submodule, so no Trainer broadcasts its weights, checkpoints them or moves them to the CPU."""

    model: Model

    def __init__(self, model: Model) -> None:
        super().__init__()
        vars(self)["model"] = model

    def setup(self, stage: str) -> None:
        """The model goes to the Trainer's device if it is elsewhere, unless it is spread over several."""
        device = self.trainer.strategy.root_device
        if device_of(self.model) != device and not is_spread(self.model):
            self.model.to(device)


class PredictModule(ModelModule):
    """Maps a batch of text to one tensor on the CPU, by `forward`."""

    def key(self) -> object:
        """All that decides a result, other than the batch. A cache files results under it."""
        return [type(self).__name__, exact_digest(self.model)]

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        """A batch holds no tensors, and searching thousands of prompts for some takes long."""
        return batch

    @torch.no_grad()
    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Tensor:
        return self(batch).cpu()


class FunctionModule(PredictModule):
    """Any function of a batch. `key` stands for all that decides it, other than the model."""

    def __init__(self, model: Model, function: Callable[[Any], Tensor], key: Callable[[], object]) -> None:
        super().__init__(model)
        self.function, self.own_key = function, key

    def key(self) -> object:
        return [super().key(), self.own_key()]

    def forward(self, batch: Any) -> Tensor:
        return self.function(batch)
