"""The Lightning loop that all scoring, attribution and auditing goes through, a chunk at a time."""

import logging
import signal
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Generic, TypeVar

import lightning
import torch
from lightning.fabric.plugins.environments import LightningEnvironment
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn
from torch import Tensor

from mechbias.lightning import ranks as cluster
from mechbias.runs.cache import Key, depending_on, remembered

Chunk = TypeVar("Chunk")

console = Console(stderr=True, markup=False, highlight=False)
_meters: list[list[float]] = []


@contextmanager
def metered() -> Iterator[list[float]]:
    """Collect the seconds of each chunk in the block. A reused chunk counts what it first took."""
    _meters.append([])
    try:
        yield _meters[-1]
    finally:
        _meters.pop()


@contextmanager
def progress_bar(label: str, total: int) -> Iterator[Callable[[], None]]:
    """Show a bar on a terminal while the block runs, and yield the function that advances it."""
    columns = (*Progress.get_default_columns(), MofNCompleteColumn(), TimeElapsedColumn())
    hidden = not console.is_terminal or cluster.rank() > 0
    with Progress(*columns, console=console, transient=True, disable=hidden) as progress:
        task = progress.add_task(label, total=total)
        yield lambda: progress.advance(task)


@contextmanager
def quiet_trainer(**options: Any) -> Iterator[lightning.Trainer]:
    """A Trainer for this process alone that writes no files, prints nothing and leaves the model where it is.

    Our modules reach the model through a closure and never own it. Lightning would otherwise broadcast its weights
    at the start of every loop and move them to the CPU at the end.
    """
    logger = logging.getLogger("lightning.pytorch.utilities.rank_zero")
    signals = _OwnSignals()
    with warnings.catch_warnings(), ExitStack() as stack:
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.ERROR)
        warnings.filterwarnings("ignore", module="lightning")
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=1,
            plugins=[LightningEnvironment()],
            callbacks=[signals],
            barebones=True,
            inference_mode=False,
            **options,
        )
        try:
            yield trainer
        except SystemExit:
            signals.restore()
            if trainer.interrupted:  # Lightning turns Ctrl-C into an exit, which would end a notebook's kernel
                raise KeyboardInterrupt from None
            raise


class _OwnSignals(lightning.Callback):
    """Takes back the signals that a Trainer claims. Its prediction loop would ignore SIGTERM altogether."""

    def __init__(self) -> None:
        self.handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}

    def restore(self, *_: Any, **__: Any) -> None:
        for number, handler in self.handlers.items():
            if handler is not None and threading.current_thread() is threading.main_thread():
                signal.signal(number, handler)

    on_predict_start = on_train_start = restore


class ChunkLoop(lightning.LightningModule, Generic[Chunk]):
    """Computes, or recalls, the chunks whose indices it is given."""

    def __init__(self, step: Callable[[Chunk], Tensor], chunks: Sequence[Chunk], advance: Callable[[], None]) -> None:
        super().__init__()
        self.step, self.chunks, self.advance = step, chunks, advance
        self.results: dict[int, tuple[Tensor, float]] = {}

    @torch.no_grad()
    def predict_step(self, index: int) -> None:
        chunk = self.chunks[index]
        self.results[index] = remembered(lambda: chunk, partial(self.step, chunk))
        self.advance()


def run_chunks(step: Callable[[Chunk], Tensor], chunks: Sequence[Chunk], label: str, key: Key) -> list[Tensor]:
    """`step` of each chunk, with gradients off unless the step turns them on.

    A result must depend on `key` and on the chunk's repr alone. Ranks take whole chunks in turn, so the results are
    those of a single process, and none is padded, dropped or repeated.
    """
    mine = range(cluster.rank(), len(chunks), cluster.size())
    with depending_on(key), progress_bar(label, len(mine)) as advance:
        loop = ChunkLoop(step, chunks, advance)
        if len(mine) == 1:  # starting a Trainer would take longer than a small call itself
            loop.predict_step(mine[0])
        elif mine:
            with quiet_trainer() as trainer:
                trainer.predict(loop, iter(mine), return_predictions=False)
    results = {index: result for part in cluster.gathered(loop.results) for index, result in part.items()}
    for meter in _meters:
        meter.extend(seconds for _, seconds in results.values())
    return [results[index][0] for index in range(len(chunks))]


def cut(things: Sequence[Chunk], size: Callable[[Chunk], int], room: int) -> list[Sequence[Chunk]]:
    """Consecutive runs of `things` whose sizes add up to at most `room`, or that hold a single one."""
    runs, start, used = [], 0, 0
    for index, thing in enumerate(things):
        if used + (needs := size(thing)) > room and index > start:
            runs.append(things[start:index])
            start, used = index, 0
        used += needs
    return [*runs, things[start:]] if len(things) else []
