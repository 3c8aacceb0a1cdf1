"""Showing that work goes on: a bar on a terminal, and a line now and then in a log file."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import rich.progress
from rich.console import Console

console = Console(stderr=True, markup=False, highlight=False)

LINE_EVERY = 30.0  # seconds of work


@dataclass
class Progress:
    """It counts the time across loops, so that a long stage of short loops is not silent either."""

    silent_for: float = 0.0

    @contextmanager
    def of(self, label: str, total: int, *, done: int = 0, shown: bool = True) -> Iterator[Callable[[], None]]:
        """Yields the function to call after each of `total` pieces of work."""
        bars = rich.progress
        columns = (*bars.Progress.get_default_columns(), bars.MofNCompleteColumn(), bars.TimeElapsedColumn())
        last = time.monotonic()

        def advance() -> None:
            nonlocal last, done
            now = time.monotonic()
            self.silent_for += now - last
            last, done = now, done + 1
            bar.advance(task)
            if shown and not console.is_terminal and self.silent_for >= LINE_EVERY:
                console.print(f"{time.strftime('%H:%M:%S')} {label}: {done} of {total}", soft_wrap=True)
                self.silent_for = 0.0

        with bars.Progress(
            *columns, console=console, transient=True, disable=not (shown and console.is_terminal)
        ) as bar:
            task = bar.add_task(label, total=total, completed=done)
            yield advance
