"""The stages that `fba`, `bba` and `layers` have in common, whether they run on cues or on a user's prompts."""

from collections.abc import Callable, Mapping, Sequence

import pandas as pd

from mechbias.attribution.quadrature import CONVERGED
from mechbias.attribution.ranking import Ranking, pooled
from mechbias.cli.job import Running
from mechbias.cli.settings import ClampSettings
from mechbias.debias.findings import head_table, mlp_table, top_neurons
from mechbias.debias.neuron_edit import NeuronEdits
from mechbias.edits.edit import Edit
from mechbias.evaluation.measuring import with_controls
from mechbias.model.properties import is_masked
from mechbias.model.sites import PROJECTION, neuron_sites

DOMINATED = 0.25

Ranks = Mapping[str, Callable[..., Ranking]]
"""For each attribute, the method with its model and its prompts."""


def rank_neurons(job: Running, ranks: Ranks, settings: ClampSettings) -> Ranking:
    """One ranking: the attribute's own, or for several attributes their pooled one."""
    with job.run.stage("attribution"):
        rankings = {name: rank(site=settings.site, steps=settings.steps) for name, rank in ranks.items()}
        job.run.record["attribution"] = {
            name: {"completeness_error": ranking.completeness_error, "dominance": ranking.dominance}
            for name, ranking in rankings.items()
        }
        for name, ranking in rankings.items():
            doubt = ", so do not rely on the ranking" if ranking.completeness_error > CONVERGED else ""
            warning = ", so a few prompts decide the ranking" if ranking.dominance > DOMINATED else ""
            job.note(
                f"Attribution for {name}: completeness error {ranking.completeness_error:.1%}{doubt}; "
                f"the largest 1% of cases hold {ranking.dominance:.0%} of it{warning}."
            )
        if len(rankings) > 1:
            rankings["all"] = pooled(list(rankings.values()))
        tables = [ranking.table.assign(attribute=name) for name, ranking in rankings.items()]
        job.run.write("neurons", pd.concat(tables))
    return list(rankings.values())[-1]


def search_all_layers(
    job: Running, settings: ClampSettings, search: Callable[[int], NeuronEdits]
) -> NeuronEdits | None:
    """`search` takes the number of random controls."""
    if not settings.neuron_edit or settings.protocol == "paper" or settings.site != PROJECTION:
        return None
    if is_masked(job.model) or not neuron_sites(job.model):
        job.note("Skipped the neuron edit: it needs a model that generates text, with dense MLPs.")
        return None
    with job.run.stage("neurons"):
        return search(1 if settings.random_draws is None else settings.random_draws)


def variants_of(job: Running, edit: Edit, found: NeuronEdits | None, settings: ClampSettings) -> dict[str, list[Edit]]:
    """The neuron edit has controls of its own."""
    controls = found.controls_of(edit) if found else None
    variants = with_controls(job.model, edit, settings.random_draws if controls is None else 0, settings.seed)
    return variants | ({"random": controls} if controls else {})


def locate(job: Running, found: NeuronEdits, edit: Edit, ranks: Ranks, words: Sequence[str], seed: int) -> None:
    """What the report shows of where the bias lies."""
    model, run = job.model, job.run
    with run.stage("findings"):
        run.write("mlp_neurons", neurons := mlp_table(found.neurons, edit))
        run.write("top_neurons", top_neurons(model, neurons, words))
        if len(heads := head_table(model, list(ranks.values()), seed)):
            run.write("heads", heads)
        if missing := model.cfg.n_layers - (heads.layer.nunique() if len(heads) else 0):
            job.note(f"The map of heads leaves out {missing} layers, at which the attributions do not add up.")
