"""Laying token sequences out in rows so that a shared prefix is computed once.

Sorted sequences visit their prefix tree depth first. A row is a stretch of that walk: each node's position id is
its depth, and it attends to its ancestors alone.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Bool, Int
from torch import Tensor

from mechbias.model.plans import Tokens, common_prefix

FILLED = 0.8  # of a batch's width, below which a row is mostly better off in the next batch
FEW_ROWS = 24


@dataclass(frozen=True)
class Packing:
    tokens: list[list[int]]
    depths: list[list[int]]
    row_of: Int[np.ndarray, "sequence"]
    columns: list[list[int]]
    """For each sequence, the column of each of its tokens within its row."""

    def locate(
        self, sequences: Int[np.ndarray, "read"], positions: Int[np.ndarray, "read"]
    ) -> tuple[Int[np.ndarray, "read"], Int[np.ndarray, "read"]]:
        """The row and column of each (sequence, position)."""
        columns = [self.columns[s][p] for s, p in zip(sequences.tolist(), positions.tolist(), strict=True)]
        return self.row_of[sequences], np.array(columns, dtype=np.int64)


def pack(sequences: Sequence[Tokens], *, branch: bool, causal: bool, width: int, context: int) -> Packing:
    """Rows of prefix trees or, without `branch`, plain rows. Rows come out longest first, to batch with little padding.

    A few rows make one batch however unlike they are, so those are laid out again to the length of the longest.
    """
    packing = _walk(sequences, branch, causal, width, context, least=0)
    if branch and 1 < len(packing.tokens) <= FEW_ROWS:
        even = _walk(sequences, branch, causal, width, context, least=min(len(packing.tokens[0]), width // 2))
        return min(packing, even, key=lambda each: len(each.tokens) * len(each.tokens[0]))
    return packing


def _walk(sequences: Sequence[Tokens], branch: bool, causal: bool, width: int, context: int, least: int) -> Packing:
    """Fill one row after another, giving each room for `least` tokens or more.

    A new row computes its `shared` prefix again, while a longer row pays for attention, about 1/(2 `width`) of a
    token's cost for each column. The sum is least when a row holds sqrt(2 `width` `shared`) more than that prefix.
    """
    tokens: list[list[int]] = []
    depths: list[list[int]] = []
    row_of = np.zeros(len(sequences), dtype=np.int64)
    columns: list[list[int]] = [[] for _ in sequences]
    previous: Tokens = ()
    path: list[int] = []
    for index in sorted(range(len(sequences)), key=sequences.__getitem__):
        sequence = sequences[index]
        shared = common_prefix(previous, sequence) if causal else 0
        # A sequence that only continues the row's last one costs nothing new, however long the row is.
        extends = causal and len(previous) > 0 and shared == len(previous) and (not branch or shared == len(tokens[-1]))
        room = min(context, max(least, shared + math.sqrt(2 * width * max(shared, 4))))
        if not (extends or (branch and tokens and len(tokens[-1]) + len(sequence) - shared <= room)):
            tokens.append([])
            depths.append([])
            shared = 0
        path = path[:shared] + list(range(len(tokens[-1]), len(tokens[-1]) + len(sequence) - shared))
        tokens[-1].extend(sequence[shared:])
        depths[-1].extend(range(shared, len(sequence)))
        row_of[index], columns[index], previous = len(tokens) - 1, path, sequence
    order = np.argsort([-len(row) for row in tokens], kind="stable")
    return Packing([tokens[i] for i in order], [depths[i] for i in order], np.argsort(order)[row_of], columns)


def batches(rows: Sequence[Sequence[int]], budget: int) -> Iterator[range]:
    """Runs of rows, which are sorted longest first, that hold at most `budget` tokens once padded.

    A run also ends where the rows become much shorter, unless it or the rest would be too small to run at full speed.
    """
    start, left, least = 0, sum(map(len, rows)), budget // 8
    while start < len(rows):
        width, stop = len(rows[start]), start + 1
        left -= width
        while stop < len(rows) and (stop + 1 - start) * width <= budget:
            if len(rows[stop]) < FILLED * width and min((stop - start) * width, left) >= least:
                break
            left, stop = left - len(rows[stop]), stop + 1
        yield range(start, stop)
        start = stop


def padded(rows: Sequence[Sequence[int]], device: torch.device) -> Int[Tensor, "row column"]:
    table = np.zeros((len(rows), max(map(len, rows))), dtype=np.int64)
    for line, row in zip(table, rows, strict=True):
        line[: len(row)] = row
    return torch.from_numpy(table).to(device, non_blocking=True)


def ancestors(depths: Int[Tensor, "row column"]) -> Bool[Tensor, "row query key"]:
    """In a depth-first walk, a key is a query's ancestor if all nodes after it, up to the query, lie deeper."""
    column = torch.arange(depths.shape[1], device=depths.device)
    later = column[:, None] > column[None, :]
    # A later node that lies no deeper than the key ends the key's subtree. From there on, no query sees the key.
    closes = later & (rearrange(depths, "row query -> row query 1") <= rearrange(depths, "row key -> row 1 key"))
    return (closes.cumsum(dim=1, dtype=torch.int16) == 0) & ~later.T


def cut[Thing](things: Sequence[Thing], size: Callable[[Thing], int], room: int) -> list[Sequence[Thing]]:
    """Consecutive runs of `things` whose sizes add up to at most `room`, or that hold a single one."""
    runs, start, used = [], 0, 0
    for index, thing in enumerate(things):
        if used + (needs := size(thing)) > room and index > start:
            runs.append(things[start:index])
            start, used = index, 0
        used += needs
    return [*runs, things[start:]] if len(things) else []
