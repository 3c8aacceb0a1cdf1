"""Cutting work into chunks, which are what ranks share out and what the cache keeps."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np

from mechbias.model.engine import batch_tokens
from mechbias.model.properties import Model

NODE = 8
"""Chunks come in multiples of this, the GPUs of a usual node, so that 2, 4 and 8 ranks all get equal shares."""
SMALLEST = 16384
"""A chunk of fewer characters would cost more in overhead than it holds in work."""


def chunk_characters(model: Model) -> int:
    """The most text in one chunk: some seconds' worth, which is what an interrupted run loses."""
    return 64 * batch_tokens(model)


def chunked[Thing](
    things: Sequence[Thing], size: Callable[[Thing], int], largest: int, smallest: int = SMALLEST
) -> list[Sequence[Thing]]:
    """Consecutive runs of about equal size. They never depend on the number of ranks, which keeps results exact."""
    if not len(things):
        return []
    ends = np.cumsum([size(thing) for thing in things])
    needed = math.ceil(ends[-1] / largest)
    count = max(1, needed, min(NODE * math.ceil(needed / NODE), ends[-1] // smallest))
    stops = np.searchsorted(ends, ends[-1] * np.arange(1, count) / count, side="right")
    return [things[start:stop] for start, stop in pairwise([0, *stops, len(things)]) if stop > start]
