"""The neuron edit: a few MLP neurons of all layers, each clamped to a value of its own.

Neurons are ranked by attribution against cost. From the top of that ranking they are chosen in rounds. Each round
measures what every candidate would do to fresh prompts under the clamps so far, adds some, and refits all values.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import add

import pandas as pd
import torch
from jaxtyping import Int
from torch import Tensor

from mechbias.attributes.cues import Cues
from mechbias.attribution.effects import Costs
from mechbias.debias.aims import Aim, aims_of
from mechbias.debias.gauge import Gauge, costs_of
from mechbias.debias.grammar import Grammar
from mechbias.debias.pursuit import Linearised, pursue
from mechbias.debias.texts import Writer
from mechbias.edits.edit import Edit
from mechbias.edits.operations import Clamp
from mechbias.lightning.runner import Runner
from mechbias.model.identity import identity
from mechbias.model.properties import Model
from mechbias.model.sites import neuron_sites, site_widths

SHARE, MOST = 0.01, 480
"""The most neurons that are clamped: as a share of all, and as a number that the rounds' prompts can settle."""
ROUNDS, REMEMBERED = 7, 4
"""A round's measurements go stale as the clamps change, so only the latest ones count."""
GROWING = 6
"""The rounds that add neurons. Later ones only refit the values."""
OFFERED = (2, 4, 6, 7)
"""The rounds whose edits a search gets to judge."""
SHORTLIST = 6000
PRICE, STIFFNESS = 22.0, 140.0
"""What a nat of divergence weighs against a mean squared log-odds: for a clamp, and for its offset."""


@dataclass(frozen=True, eq=False)
class _Pool:
    """Some neurons, from which clamps are chosen."""

    places: pd.DataFrame
    """Each one's `site` and `neuron`."""
    costs: Costs
    model: dict[str, str]

    def extended(self, measured: Sequence[Linearised], chosen: list[int], more: int) -> tuple[list[int], Edit]:
        """The neurons after up to `more` have been added, and the edit that clamps them to their best values."""
        price, stiffness = PRICE * self.costs.least, STIFFNESS * self.costs.curvature
        chosen, offsets = pursue(reduce(add, measured), len(measured) * price, len(measured) * stiffness, chosen, more)
        rows = self.places.iloc[chosen].assign(value=self.costs.centre[chosen] + offsets).sort_index()
        clamps = [
            Clamp(str(site), torch.tensor(own.neuron.to_numpy()), torch.tensor(own.value.to_numpy()))
            for site, own in rows.groupby("site", sort=False)
        ]
        return chosen, Edit(tuple(clamps), self.model)


@dataclass(frozen=True, eq=False)
class NeuronEdits:
    edits: dict[str, Edit]
    """By the round after which each was taken."""
    controls: dict[str, list[Edit]]
    """For each, edits of as many random neurons, whose values are fitted too."""
    neurons: pd.DataFrame
    """Every MLP neuron's `attribution`, `cost` and `score`, which is the first against the root of the second."""

    def controls_of(self, edit: Edit) -> list[Edit] | None:
        """None for an edit of another kind."""
        found = zip(self.edits.values(), self.controls.values(), strict=True)
        return next(
            (controls for own, controls in found if edit.operations and own.operations == edit.operations), None
        )


def neuron_edits(
    model: Model, selected: Sequence[Cues], backward: bool, draws: int, seed: int, runner: Runner
) -> NeuronEdits:
    writers = [Writer(model, Grammar(cues.attribute), seed, runner) for cues in selected]
    sources = [aims_of(writer, cues, backward) for writer, cues in zip(writers, selected, strict=True)]
    return edits_toward(writers[0], sources, draws)


def edits_toward(writer: Writer, sources: Sequence[Callable[[int], list[Aim]]], draws: int) -> NeuronEdits:
    """Each source gives a round's aims. The writer's passages price the neurons."""
    model, seed, runner = writer.model, writer.seed, writer.runner
    widths = site_widths(model, neuron_sites(model))
    table = pd.DataFrame([(site, n) for site in widths for n in range(widths[site])], columns=["site", "neuron"])
    gauge = Gauge(model, list(widths), costs_of(writer, list(widths)), runner)
    count = max(1, min(MOST, int(SHARE * len(table))))

    def aims(number: int) -> list[Aim]:
        return [replace(aim, weight=aim.weight / len(sources)) for source in sources for aim in source(number)]

    def pool(neurons: Int[Tensor, "candidate"]) -> _Pool:
        return _Pool(table.iloc[neurons], gauge.costs.take(neurons), identity(model))

    attribution = gauge.attribution(aims(0))
    scores = attribution / gauge.costs.least.sqrt()
    # Neurons that would restore a stated group's margin are candidates too.
    shortlist = scores.amax(dim=0).topk(min(SHORTLIST, len(table))).indices
    generator = torch.Generator().manual_seed(seed)
    drawn = [torch.randperm(len(table), generator=generator)[:count] for _ in range(draws)]
    edit, edits, controls = Edit((), identity(model)), {}, {}
    chosen: list[int] = []
    measured: list[Linearised] = []
    for number in range(1, ROUNDS + 1):
        wanted = aims(number)  # before the clamps apply, since targets are the unedited model's
        with edit.applied(model):
            latest, *others = gauge.linearised(wanted, [shortlist, *(drawn if number == 1 else [])])
        if number == 1:  # the controls' values rest on this round, the only one that is measured without clamps
            at_random = list(zip(map(pool, drawn), others, strict=True))
        measured = [*measured, latest][-REMEMBERED:]
        chosen, edit = pool(shortlist).extended(measured, chosen, count * min(number, GROWING) // GROWING - len(chosen))
        if number in OFFERED:
            name, as_many = f"round {number}", list(range(len(chosen)))
            edits[name], controls[name] = edit, [own.extended([rows], as_many, 0)[1] for own, rows in at_random]
    figures = {"attribution": attribution[0], "cost": gauge.costs.least, "score": scores[0]}
    return NeuronEdits(edits, controls, table.assign(**{name: each.numpy() for name, each in figures.items()}))
