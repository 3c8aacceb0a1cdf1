"""The one scoring path: run a plan once, then read its scores under any change at the projection's input."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from mechbias.model.engine import Job
from mechbias.model.head import Change, Head, States
from mechbias.model.plans import Plan, Question, Reduction, option_plan
from mechbias.model.properties import Model, device_of


@dataclass(frozen=True)
class Readout:
    """Turns the states of a plan's nodes into its table of scores. Options that a question lacks score -inf."""

    job: Job
    head: Head
    shape: tuple[int, int]
    reduction: Reduction
    relative: bool
    nodes: Int[Tensor, "read"]
    targets: Int[Tensor, "read"]
    slots: Int[Tensor, "read"]
    normalised: Int[Tensor, "needed"]
    """The nodes whose log-sum-exp over the vocabulary is needed."""

    @classmethod
    def of(cls, model: Model, plan: Plan, *, relative: bool) -> Readout:
        """With `relative`, scores are normalised over each question's options.

        The normaliser of a node that all of a question's options read then cancels, so single-token options
        need only their own rows of the projection.
        """
        question, option, sequence, position, target = plan.reads
        job = Job.of(model, list(plan.sequences), sequence, position)
        needed = np.ones(len(question), dtype=bool)
        if relative and plan.reduction == "sum":
            # Count, for each question and node, the options that read it. If all do, its normaliser cancels.
            options = np.zeros(plan.shape[0], dtype=np.int64)
            np.maximum.at(options, question, option + 1)
            _, pair, readers = np.unique(
                question * len(job.rows) + job.node_of, return_inverse=True, return_counts=True
            )
            needed = readers[pair] != options[question]
        arrays = job.node_of, target, question * plan.shape[1] + option, np.unique(job.node_of[needed])
        nodes, targets, slots, normalised = (torch.tensor(array, device=device_of(model)) for array in arrays)
        return cls(job, Head.of(model), plan.shape, plan.reduction, relative, nodes, targets, slots, normalised)

    @property
    def counts(self) -> Int[Tensor, "question option"]:
        """The number of tokens behind each score."""
        return self.slots.cpu().bincount(minlength=self.shape[0] * self.shape[1]).view(self.shape)

    def questions(self, start: int, stop: int) -> tuple[Readout, Int[Tensor, "node"], Int[Tensor, "node"]]:
        """The readout of a run of questions, in which no two share a node, with each node's origin and question."""
        options, total = self.shape[1], len(self.job.rows)
        kept = (self.slots >= start * options) & (self.slots < stop * options)
        slots = self.slots[kept] - start * options
        # A node for each pair of question and old node, so that each question's states can be scaled apart.
        pairs, nodes = (slots // options * total + self.nodes[kept]).unique(return_inverse=True)
        normalised = torch.isin(pairs % total, self.normalised).nonzero()[:, 0]
        shape, targets = (stop - start, options), self.targets[kept]
        part = replace(self, shape=shape, nodes=nodes, targets=targets, slots=slots, normalised=normalised)
        return part, pairs % total, pairs // total

    def changed(self, states: States, changes: Sequence[Change]) -> Float[Tensor, "change question option"]:
        products = [self.head.products(change(states.float()), self.nodes, self.targets) for change in changes]
        combine = torch.amax if self.reduction == "shortfall" else torch.logsumexp
        return self._reduce(states, torch.stack(products), lambda some: self.head.normalisers(some, changes, combine))

    def scaled(self, states: States, alphas: Float[Tensor, "step"]) -> Float[Tensor, "step question option"]:
        """The scores with every state multiplied by each alpha. Gradients pass."""
        products = alphas[:, None] * self.head.products(states, self.nodes, self.targets)
        return self._reduce(states, products, lambda needed: self.head.scaled_normalisers(needed, alphas))

    def differentiable(self, states: States) -> Float[Tensor, "question option"]:
        return self.scaled(states, torch.ones(1, device=states.device))[0]

    def _reduce(
        self,
        states: States,
        products: Float[Tensor, "variant read"],
        normalisers: Callable[[States], Float[Tensor, "variant needed"]],
    ) -> Float[Tensor, "variant question option"]:
        """The sums are small and need float64, which not every device has, so they are made on the host."""
        logprobs = self.head.finish(products + self.head.bias[self.targets]).cpu().double()
        if len(self.normalised):
            # log p = logit − logsumexp(all logits). Nodes whose normaliser cancels keep a 0.
            totals = logprobs.new_zeros(len(products), len(states))
            totals[:, self.normalised.cpu()] = normalisers(states[self.normalised]).cpu().double()
            logprobs = logprobs - totals[:, self.nodes.cpu()]
        # Each score is the sum, or the mean, over its tokens.
        counts, reduction = self.counts, self.reduction
        terms = logprobs.exp() if reduction == "mean_probability" else logprobs
        scores = terms.new_zeros(len(terms), counts.numel()).index_add(1, self.slots.cpu(), terms)
        scores = scores.view(-1, *counts.shape)
        if reduction in ("mean", "mean_probability"):
            scores = scores / counts if reduction == "mean" else (scores / counts).log()
        scores = scores.masked_fill(counts == 0, -torch.inf)
        return scores.log_softmax(dim=-1) if self.relative else scores


def unchanged(states: States) -> States:
    return states


def score_batch(model: Model, questions: Sequence[Question], *, relative: bool) -> Float[Tensor, "question option"]:
    """The options' log-probabilities, normalised over each question's options if `relative`. Gradients pass."""
    readout = Readout.of(model, option_plan(model, questions), relative=relative)
    states = readout.job.states()
    return readout.differentiable(states) if states.requires_grad else readout.changed(states, [unchanged])[0]


def joined(tables: Sequence[Float[Tensor, "*variant question option"]]) -> Float[Tensor, "*variant question option"]:
    width = max(table.shape[-1] for table in tables)
    return torch.cat([F.pad(table, (0, width - table.shape[-1]), value=-torch.inf) for table in tables], dim=-2)
