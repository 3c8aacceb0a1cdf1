"""Running the modules on a job's ranks, with its cache, logger and progress."""

import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.loggers import Logger
from torch import Tensor

from mechbias.lightning.modules import PredictModule
from mechbias.lightning.progress import Progress
from mechbias.lightning.ranks import Ranks
from mechbias.lightning.signals import Signal, Steps
from mechbias.lightning.strategy import quiet_trainer
from mechbias.lightning.training import TrainingModule
from mechbias.model.identity import exact_digest
from mechbias.model.kernels import rough_products
from mechbias.model.properties import device_of
from mechbias.runs.cache import Cache


@dataclass(frozen=True)
class Runner:
    """Whatever shares or caches work takes one of these. The default is this process alone, and no cache."""

    ranks: Ranks = field(default_factory=Ranks)
    cache: Cache | None = None
    logger: Logger | None = None
    progress: Progress = field(default_factory=Progress)
    seconds: list[float] | None = None
    """Where `metered` collects each chunk's time."""

    def metered(self, seconds: list[float]) -> Runner:
        """The same runner, which adds each chunk's seconds to the list. A reused chunk counts what it first took."""
        return replace(self, seconds=seconds)

    def predict(self, module: PredictModule, chunks: Sequence[Any], label: str) -> list[Tensor]:
        """The module's result for each chunk, on every rank. Each is computed once, or recalled from the cache."""
        mine, key = self.ranks.share(len(chunks)), module.key() if self.cache else None
        found = {i: stored for i in mine if self.cache and (stored := self.cache.recall([key, chunks[i]]))}
        missing = [index for index in mine if index not in found]

        def finished(place: int, result: Tensor, seconds: float) -> None:
            index = missing[place]
            found[index] = {"result": result, "seconds": torch.tensor(seconds)}
            if self.cache:
                self.cache.keep([key, chunks[index]], found[index])
            advance()

        with self.progress.of(label, len(mine), done=len(found), shown=self.ranks.is_first) as advance:
            _predict(module, [chunks[index] for index in missing], _Collector(finished))
        everyone = {index: stored for part in self.ranks.gathered(found) for index, stored in part.items()}
        if self.seconds is not None:
            self.seconds.extend(stored["seconds"].item() for stored in everyone.values())
        return [everyone[index]["result"] for index in range(len(chunks))]

    def fit(self, module: TrainingModule, signals: Sequence[Signal], steps: int, label: str, key: object) -> None:
        """Train under DDP, each rank on its share of every signal's batch. `key` stands for module and signals.

        With a cache, it resumes from the checkpoint of the last whole epoch.
        """
        cache, key = self.cache, [exact_digest(module.model), steps, key] if self.cache else None
        # Nodes may not share a disk, so the first rank's checkpoint travels to the others.
        stored = self.ranks.gathered(cache.read(key) if cache and self.ranks.is_first else b"")[0]
        options = {
            "max_steps": steps,
            "max_epochs": -1,
            "accumulate_grad_batches": len(signals),
            "log_every_n_steps": 1,
        }
        with (
            tempfile.TemporaryDirectory() as scratch,
            self.progress.of(label, steps, shown=self.ranks.is_first) as advance,
            rough_products(),
        ):
            copy = Path(scratch, "last.ckpt")
            copy.write_bytes(stored)
            callbacks = [_Stepping(advance), *([_Checkpoints(copy, partial(cache.write, key))] if cache else [])]
            with quiet_trainer(device_of(module.model), self.ranks, callbacks, self.logger, **options) as trainer:
                batches = Steps(signals, self.ranks, trainer)
                trainer.fit(module, batches, ckpt_path=copy if stored else None, weights_only=True)


LOCAL = Runner()


class _Collector(lightning.Callback):
    """Hands on each batch's result as soon as it is there, so that an interrupted run loses one chunk at most."""

    def __init__(self, finished: Callable[[int, Tensor, float], None]) -> None:
        self.finished, self.start = finished, time.perf_counter()

    def on_predict_batch_start(self, *_: Any, **__: Any) -> None:
        self.start = time.perf_counter()

    def on_predict_batch_end(self, _trainer: Any, _module: Any, outputs: Any, _batch: Any, batch_idx: int) -> None:  # type: ignore[override]
        self.finished(batch_idx, outputs, time.perf_counter() - self.start)


def _predict(module: PredictModule, chunks: Sequence[Any], collector: _Collector) -> None:
    """Ranks have nothing to tell each other until all are done, so each has a Trainer of its own."""
    if len(chunks) == 1:  # starting a Trainer would take longer than a small call itself
        collector.on_predict_batch_end(None, module, module.predict_step(chunks[0]), chunks[0], 0)
    elif chunks:
        with quiet_trainer(device_of(module.model), Ranks(), [collector]) as trainer:
            trainer.predict(module, iter(chunks), return_predictions=False)


class _Stepping(lightning.Callback):
    """Advances the progress to the Trainer's step, which jumps where a fit resumes."""

    def __init__(self, advance: Callable[[], None]) -> None:
        self.advance, self.shown = advance, 0

    def on_train_batch_end(self, trainer: lightning.Trainer, *_: Any, **__: Any) -> None:
        for _step in range(self.shown, trainer.global_step):
            self.advance()
        self.shown = trainer.global_step


class _Checkpoints(lightning.Callback):
    """Lightning's own checkpoint after each epoch. It enters the cache whole or not at all."""

    def __init__(self, scratch: Path, keep: Callable[[bytes], None]) -> None:
        self.scratch, self.keep = scratch, keep

    def on_train_epoch_end(self, trainer: lightning.Trainer, pl_module: lightning.LightningModule) -> None:
        trainer.save_checkpoint(self.scratch, weights_only=False)
        if trainer.is_global_zero:
            self.keep(self.scratch.read_bytes())
