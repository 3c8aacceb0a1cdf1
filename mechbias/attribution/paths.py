"""The options' scores along straight paths from a baseline b to the activations h, at the positions of an answer.

A gate g = 1 multiplies each neuron's distance, so that at α its value is b + α g (h − b).
"""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
import torch.nn.functional as F
from einops import rearrange
from jaxtyping import Float
from torch import Tensor

from mechbias.attribution.baselines import Baselines
from mechbias.attribution.routes import Routes
from mechbias.errors import InputError
from mechbias.model.engine import TAG
from mechbias.model.plans import Plan
from mechbias.model.properties import Model, config_of, is_masked, labels_of
from mechbias.model.routing import routers
from mechbias.model.scoring import Readout
from mechbias.model.sites import PROJECTION, Activation, attached, first_layer

type ByTag = Float[Tensor, "tag neuron"]


@dataclass(frozen=True)
class Move:
    """Some points on one site's path."""

    site: str
    alphas: Float[Tensor, "point"]
    gate: Float[Tensor, "question neuron"]


class Paths:
    """For a plan's questions. Each call takes some of them, and gives the scores at every point of every move."""

    def __init__(self, model: Model, plan: Plan, baselines: Baselines) -> None:
        self.model, self.plan, self.baselines = model, plan, baselines
        self.projection: tuple[Readout, Float[Tensor, "node width"]] | None = None
        self.leaves: tuple[object, Plan, Readout] | None = None

    @cached_property
    def routes(self) -> Routes | None:
        return Routes(self.model, self.plan) if routers(self.model) else None

    def __call__(self, questions: Sequence[int], moves: Sequence[Move]) -> Float[Tensor, "point question option"]:
        if moves[0].site == PROJECTION:
            return torch.cat([self._at_projection(questions, move) for move in moves])
        if labels_of(config := config_of(self.model)) and getattr(config, "classifier_pooling", "") == "mean":
            raise InputError(f"This classifier averages its tokens, so it can be attributed at {PROJECTION} alone.")
        return self._inside(questions, moves)

    def _baseline(self, questions: Sequence[int], move: Move) -> Float[Tensor, "question neuron"]:
        rows = self.baselines.get(move.site, torch.zeros(1, move.gate.shape[1]))
        return rows.expand(self.plan.shape[0], -1)[list(questions)].to(move.gate.device)

    def _at_projection(self, questions: Sequence[int], move: Move) -> Float[Tensor, "point question option"]:
        """Logits are affine in the projection's input, so the model runs once, for all questions and points."""
        if self.projection is None:
            with torch.no_grad():
                readout = Readout.of(self.model, self.plan, relative=True)
                self.projection = readout, readout.job.states()
        # The readout takes a whole run of questions. Those that were not asked for get a gate of zero, and are dropped.
        first, count = min(questions), max(questions) - min(questions) + 1
        part, nodes, owners = self.projection[0].questions(first, first + count)
        places = torch.tensor(questions) - first
        gate, baseline = (
            rows.new_zeros(count, rows.shape[1]).index_copy(0, places.to(rows.device), rows)[owners]
            for rows in (move.gate, self._baseline(questions, move))
        )
        distance = gate * (self.projection[1][nodes].float() - baseline)
        if move.site not in self.baselines:  # from zero, one product with the vocabulary serves all points
            return part.scaled(distance, move.alphas)[:, places]
        return torch.stack([part.differentiable(baseline + alpha * distance) for alpha in move.alphas])[:, places]

    def _inside(self, questions: Sequence[int], moves: Sequence[Move]) -> Float[Tensor, "point question option"]:
        """Each point is a tagged copy of the answer's tokens: a sibling leaf on the prompt's shared prefix."""
        counts, layer = [len(move.alphas) for move in moves], first_layer(move.site for move in moves)
        copies, readout = self._leaves(questions, sum(counts), layer)
        job, hooks, parts = readout.job, [], []

        def moved(shares: ByTag, baselines: ByTag, activation: Activation) -> Activation:
            tags = job.tags(batch)
            share, baseline = shares[tags].to(activation.device), baselines[tags].to(activation.device)
            return (activation - share * (activation - baseline)).to(activation.dtype)

        for index, move in enumerate(moves):
            # By tag, the share 1 − α g of the way back to the baseline. It is 0 for the prefix and others' leaves.
            own = 1 - (move.alphas[:, None, None] * move.gate).flatten(0, 1)
            around = (0, 0, 1 + len(questions) * sum(counts[:index]), len(questions) * sum(counts[index + 1 :]))
            baselines = self._baseline(questions, move).repeat(counts[index], 1)
            hooks.append((move.site, partial(moved, *(F.pad(t, around) for t in (own, baselines)))))
        routes = self.routes  # found before the hooks are in place
        with attached(self.model, hooks), job.running([move.site for move in moves]):
            for batch in job.batches():
                with routes.held(job, copies, questions, batch) if routes else nullcontext():
                    parts.append(job.forward(batch)[PROJECTION])
        logprobs = readout.differentiable(torch.cat(parts))
        return rearrange(logprobs, "(point question) option -> point question option", question=len(questions))

    def _leaves(self, questions: Sequence[int], points: int, layer: int) -> tuple[Plan, Readout]:
        """Calls of the same shape, at ever later layers, share a layout and run the blocks before them once."""
        shape = tuple(questions), points
        if self.leaves and self.leaves[0] == shape and self.leaves[2].job.skipped <= layer:
            _, copies, readout = self.leaves
            with torch.no_grad():
                readout = replace(readout, job=readout.job.advanced(layer))
        else:
            copies = self._tagged(questions, points)
            readout = Readout.of(self.model, copies, relative=True)
        self.leaves = shape, copies, readout
        return copies, readout

    def _tagged(self, questions: Sequence[int], points: int) -> Plan:
        sequences, places = list(self.plan.sequences), {question: place for place, question in enumerate(questions)}
        tagged = Plan((points * len(questions), self.plan.shape[1]))
        for question, option, sequence, start, targets in self.plan.spans:
            for point in range(points if question in places else 0):
                row, tokens = point * len(questions) + places[question], list(sequences[sequence])
                for position in range(start, start + 1 if is_masked(self.model) else len(tokens)):
                    tokens[position] += TAG * (1 + row)
                tagged.add(row, option, tuple(tokens), start, targets)
        return tagged
