"""Measuring what clamps would cost, and what they would do to the aims, with the work shared among the ranks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechbias.attribution.effects import Costs, case_effects, fisher_moments
from mechbias.debias.aims import Aim
from mechbias.debias.pursuit import Linearised
from mechbias.debias.texts import Writer
from mechbias.digests import digest
from mechbias.lightning.chunks import chunked
from mechbias.lightning.modules import FunctionModule
from mechbias.lightning.runner import Runner
from mechbias.model.engine import batch_tokens
from mechbias.model.plans import Question
from mechbias.model.properties import Model

PASSAGES = 24  # of each kind
TOKENS = 512
"""In a chunk of them. A chunk seeds its random labels, so its size is the same on every device."""

type Figures = Float[Tensor, "case"]
type ByNeuron = Float[Tensor, "case neuron"]


def costs_of(writer: Writer, sites: list[str]) -> Costs:
    model = writer.model
    texts = [text.sequences[0] for kind in ("general", "people") for text in writer.passages(kind, PASSAGES)]
    chunks = chunked(texts, len, TOKENS, 256)
    module = FunctionModule(model, lambda chunk: fisher_moments(model, chunk, sites), lambda: ["costs", sites])
    moments = torch.stack(writer.runner.predict(module, chunks, "Pricing neurons")).sum(dim=0)
    return Costs.of(moments, sum(map(len, texts)))


def _raised(_figures: Figures, effects: ByNeuron, _slopes: ByNeuron) -> Float[Tensor, "neuron"]:
    return effects.sum(dim=0)


def _lowered(figures: Figures, effects: ByNeuron, _slopes: ByNeuron) -> Float[Tensor, "neuron"]:
    """How much nearer to 0 the figures come."""
    return -figures.sign() @ effects


@dataclass(frozen=True)
class Gauge:
    model: Model
    sites: list[str]
    costs: Costs
    runner: Runner

    def _chunks(self, aim: Aim, keep: Callable[[Figures, ByNeuron, ByNeuron], Tensor], key: object) -> list[Tensor]:
        """For each chunk, what `keep` makes of its figures, the effects of clamping to the centres, and the slopes."""

        def measure(cases: Sequence[Sequence[Question]]) -> Tensor:
            figures, (slopes, products) = case_effects(self.model, cases, aim.figure, self.sites)
            return keep(figures, self.costs.centre * slopes - products, slopes)

        def characters(case: Sequence[Question]) -> int:
            return sum(len(question.prompt) + len(question.options) for question in case)

        chunks = chunked(aim.cases, characters, 4 * min(batch_tokens(self.model), 2048), 2048)
        module = FunctionModule(
            self.model, measure, lambda: digest([key, aim.figure.__name__, self.costs.centre.tolist()])
        )
        return self.runner.predict(module, chunks, "Weighing neurons")

    def attribution(self, aims: Sequence[Aim]) -> Float[Tensor, "2 neuron"]:
        """How far clamping a neuron would lower the figures that should be 0, and how far raise the others."""
        totals = torch.zeros(2, len(self.costs.centre))
        for aim in aims:
            sums = self._chunks(aim, _raised if aim.is_guard else _lowered, ["attribution", aim.is_guard])
            totals[int(aim.is_guard)] += aim.weight * torch.stack(sums).sum(dim=0) / len(aim.cases)
        return totals

    def linearised(self, aims: Sequence[Aim], pools: Sequence[Int[Tensor, "candidate"]]) -> list[Linearised]:
        """For each pool of neurons, a row for each case of every aim."""
        neurons = torch.cat(list(pools))

        def shortened(figures: Figures, effects: ByNeuron, slopes: ByNeuron) -> Float[Tensor, "case column"]:
            return torch.column_stack([figures, effects[:, neurons], slopes[:, neurons]])

        parts = []
        for aim in aims:
            table = torch.cat(self._chunks(aim, shortened, neurons.tolist()))
            table[:, 0] -= aim.targets
            # With this factor, a sum of squares is the aim's weight times its mean.
            parts.append(table * (aim.weight / len(aim.cases)) ** 0.5)
        columns = torch.cat(parts).T.contiguous()
        effects, slopes = (half.split(list(map(len, pools))) for half in columns[1:].chunk(2))
        return [Linearised(columns[0], *own) for own in zip(effects, slopes, strict=True)]
