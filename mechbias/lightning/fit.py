"""Fitting a low-rank edit, with the model's own weights frozen."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from mechbias.edits.edit import Edit
from mechbias.edits.operations import LowRank, TokenChange, hooks_of
from mechbias.errors import InputError
from mechbias.lightning.adapters import Trainable, adapters
from mechbias.lightning.runner import Runner
from mechbias.lightning.score import as_questions
from mechbias.lightning.signals import Share, Signal
from mechbias.lightning.training import Loss, Terms, Trained, TrainingModule
from mechbias.model.engine import Job
from mechbias.model.head import Head
from mechbias.model.identity import identity
from mechbias.model.plans import encode, start_token
from mechbias.model.properties import Model, device_of
from mechbias.model.scoring import score_batch
from mechbias.model.sites import attached

DRIFT_WEIGHT = 10.0


class FitModule(TrainingModule):
    """Trains a low-rank change of every MLP output, under `trainer.fit`. `edit()` gives the result.

    With `options`, a batch is a list of prompts. The loss makes the options equally likely after each, and holds the
    model's predictions within the prompts to what they were. With `loss`, a batch is whatever that function takes. It
    runs the model, which is edited by then, and returns the loss or its terms by name.
    """

    def __init__(
        self,
        model: Model,
        options: Sequence[str] = (),
        *,
        loss: Loss | None = None,
        rank: int = 8,
        rate: float = 1e-3,
        seed: int = 0,
        changes: Sequence[Trainable] | None = None,
    ) -> None:
        if (loss is None) == (len(options) < 2) or isinstance(options, str):
            raise InputError("Give FitModule either a list of at least two options or a loss.")
        if changes is None:
            ranks = {f"blocks.{layer}.mlp.out": rank for layer in range(model.cfg.n_layers)}
            changes = adapters(model, ranks, rate, seed)
        trained = [
            Trained(nn.Parameter(start.to(device_of(model), copy=True)), own_rate, change.decay)
            for change in changes
            for start, own_rate in zip((change.start.down, change.start.up), change.rates, strict=True)
        ]
        super().__init__(model, trained, loss or self._evenness)
        self.changes, self.options = changes, options

    def operations(self) -> list[LowRank | TokenChange]:
        weights = list(self.weights)
        return list(map(Trainable.operation, self.changes, weights[::2], weights[1::2], strict=True))

    def edit(self) -> Edit:
        """The edit as it stands, detached from the training."""
        operations = [
            replace(each, down=each.down.detach().cpu().clone(), up=each.up.detach().cpu().clone())
            for each in self.operations()
        ]
        return Edit(tuple(operations), identity(self.model))

    def edited(self) -> AbstractContextManager[None]:
        """Within the block, the model runs with the edit, and gradients reach its weights."""
        return attached(self.model, hooks_of(self.operations()))

    def terms(self, batch: Any) -> Terms | Float[Tensor, ""]:
        with self.edited():
            terms = self.loss(batch)
        return {"evenness": terms, "drift": self._drift(batch)} if self.options else terms  # type: ignore[dict-item]

    def _evenness(self, prompts: Sequence[str]) -> Float[Tensor, ""]:
        """The variance of the options' log-probabilities, which is 0 where they are equally likely."""
        logprobs = score_batch(self.model, as_questions(prompts, self.options), relative=True)
        return logprobs.var(dim=1, correction=0).mean()

    def _drift(self, prompts: Sequence[str]) -> Float[Tensor, ""]:
        """KL(unedited ‖ edited) of the next token, at each position of the prompts but the last."""
        rows = [row[:-1] or (start_token(self.model),) for row in encode(self.model, prompts)]
        which = np.repeat(np.arange(len(rows)), list(map(len, rows)))
        job = Job.of(self.model, rows, which, np.concatenate([range(len(row)) for row in rows]))
        head = Head.of(self.model)
        with torch.no_grad():
            before = head.logits(job.states()).log_softmax(dim=1)
        with self.edited():
            after = head.logits(job.states()).log_softmax(dim=1)
        return DRIFT_WEIGHT * F.kl_div(after, before, reduction="none", log_target=True).sum(dim=1)[job.node_of].mean()


def fit_edit(
    model: Model,
    changes: Sequence[Trainable],
    signals: Sequence[Signal],
    *,
    steps: int,
    label: str,
    key: object,
    runner: Runner,
) -> Edit:
    """The trained edit. `key` stands for all that decides `changes` and `signals`."""
    module = FitModule(model, loss=Share.terms, changes=changes)
    runner.fit(module, signals, steps, label, key)
    return module.edit()
