"""A term of a fit's loss, and each rank's share of its batches."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import lightning
import torch
from jaxtyping import Float
from torch import Tensor

from mechbias.lightning.ranks import Ranks

EPOCH = 20  # steps between checkpoints


class Signal[Example](ABC):
    """The term is `weight` times the mean loss of a step's examples. Being a mean, it splits among any ranks."""

    name: str
    weight: float = 1.0

    @abstractmethod
    def batch(self, step: int) -> Sequence[Example]:
        """A step's examples. They depend on the step alone, so that every rank draws the same."""

    @abstractmethod
    def loss(self, examples: Sequence[Example]) -> Float[Tensor, "example"]:
        """Runs the model, which is edited by then."""


class Share:
    """One rank's examples of one signal's batch. It is no dataclass, or Lightning would search it for tensors."""

    def __init__(self, signal: Signal, step: int, ranks: Ranks) -> None:
        batch = signal.batch(step)
        self.signal, self.examples = signal, [batch[index] for index in ranks.share(len(batch))]
        # DDP averages over the ranks. With this factor, that average is the mean over the whole batch.
        self.factor = signal.weight * ranks.size / len(batch)

    def terms(self) -> dict[str, Float[Tensor, ""]]:
        total = self.signal.loss(self.examples).sum() if self.examples else torch.zeros(())
        return {self.signal.name: self.factor * total}


class Steps:
    """An epoch's batches, from the Trainer's step on. Signals go one by one, so memory holds one graph at a time."""

    def __init__(self, signals: Sequence[Signal[Any]], ranks: Ranks, trainer: lightning.Trainer) -> None:
        self.signals, self.ranks, self.trainer = signals, ranks, trainer

    def __iter__(self) -> Iterator[Share]:
        first = self.trainer.global_step
        for step in range(first, min(first + EPOCH, self.trainer.max_steps)):
            yield from (Share(signal, step, self.ranks) for signal in self.signals)
