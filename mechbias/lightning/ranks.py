"""The processes that share a job: which one this is, and what the others found."""

from dataclasses import dataclass

import torch.distributed as distributed


@dataclass(frozen=True)
class Ranks:
    """By default this process alone, whatever process group a user may have started."""

    rank: int = 0
    size: int = 1

    @property
    def is_first(self) -> bool:
        """The first rank alone prints, writes and logs."""
        return self.rank == 0

    def share(self, count: int) -> range:
        """This rank's part of `count` things. Ranks take them in turn, so none is padded, dropped or repeated."""
        return range(self.rank, count, self.size)

    def gathered[Value](self, value: Value) -> list[Value]:
        """Every rank's value, in the order of ranks."""
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values
