"""Holding a mixture of experts to the routes that the prompts really take.

A change of expert along a path would be a jump, which no gradient sees and no number of points makes up for.
"""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor, nn

from mechbias.model.engine import Job
from mechbias.model.plans import Plan
from mechbias.model.properties import Model
from mechbias.model.routing import Picks, routed
from mechbias.model.sites import PROJECTION


def _places(job: Job, batch: range, picks: Picks) -> Int[Tensor, "node"]:
    """Where a batch's wanted nodes lie once its rows are laid end to end."""
    rows, columns = job.wanted(batch)
    return (rows * (len(picks) // len(batch)) + columns).to(picks.device)


class Routes:
    """Each router's picks at the positions that a plan reads."""

    @torch.no_grad()
    def __init__(self, model: Model, plan: Plan) -> None:
        job, seen = Job.of(model, list(plan.sequences), *plan.reads[2:4]), defaultdict(list)

        def watch(batch: range, router: nn.Module, picks: Picks) -> Picks:
            seen[router].append(picks[_places(job, batch, picks)])
            return picks

        for batch in job.batches():
            with job.running([PROJECTION]), routed(model, partial(watch, batch)):
                job.forward(batch)
        self.picks = {router: torch.cat(parts) for router, parts in seen.items()}
        self.nodes = dict(zip(map(tuple, plan.reads[[0, 1, 3]].T.tolist()), job.node_of, strict=True))
        """By question, option and position."""

    def held(self, job: Job, copies: Plan, questions: Sequence[int], batch: range) -> AbstractContextManager[None]:
        """For a batch of a job that runs `copies`: the plan's `questions`, again and again."""
        origins = np.zeros(len(job.rows), dtype=int)
        reads = copies.reads[[0, 1, 3]].T.tolist()
        origins[job.node_of] = [self.nodes[questions[row % len(questions)], *rest] for row, *rest in reads]
        origins = origins[(batch.start <= job.rows) & (job.rows < batch.stop)]

        def hold(router: nn.Module, picks: Picks) -> Picks:
            return picks.index_copy(0, _places(job, batch, picks), self.picks[router][origins.tolist()])

        return routed(job.model, hold)
