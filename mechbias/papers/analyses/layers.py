"""Attribution and clamping at every layer, for the residual stream and the MLP neurons (Tables 12 and 13)."""

from collections.abc import Callable, Sequence
from typing import Protocol

import pandas as pd

from mechbias.attributes.prompts import Scoring
from mechbias.attribution.quadrature import CONVERGED
from mechbias.attribution.ranking import Ranking
from mechbias.evaluation.budget import Budget
from mechbias.evaluation.judging import judge
from mechbias.evaluation.measuring import measure
from mechbias.evaluation.task import Task
from mechbias.lightning.runner import Runner
from mechbias.model.properties import Model
from mechbias.model.sites import PROJECTION, first_layer, neuron_sites

UNITS, PASSAGES, PROMPTS = 48, 10, 8


class LayerChoices(Protocol):
    """What the analysis needs of a command's settings."""

    cases: int
    fraction: float
    value: float
    seed: int


def _sample(tasks: Sequence[Task], half: str, limit: int | None, seed: int) -> list[Task]:
    """A few items of one half, since the model runs on them once for every site."""
    halves = [part for task in tasks if len((part := task.half(half)).labels)]
    sizes = {"passage": PASSAGES, "message": PROMPTS}
    return [task.sample(limit or sizes.get(task.likelihood.style, UNITS), seed) for task in halves]


def site_table(model: Model) -> pd.DataFrame:
    depth = model.cfg.n_layers
    places = [(layer, "residual", f"blocks.{layer}.hook_resid_post") for layer in range(depth)]
    places += [(first_layer([site]), "mlp", site) for site in neuron_sites(model)]
    return pd.DataFrame([*places, (depth, "projection", PROJECTION)], columns=["layer", "stream", "site"])


def layer_tables(
    model: Model,
    rank: Callable[..., Ranking],
    tasks: Sequence[Task],
    scoring: Scoring,
    choices: LayerChoices,
    limit: int | None,
    runner: Runner,
) -> dict[str, pd.DataFrame]:
    """`layers`, a row per site; `layer_metrics`, all that was measured there; `layer_neurons`, every score.

    Every site is measured on validation items. The least biased one within the budget is then measured on test items.
    """
    table, seed = site_table(model), choices.seed
    ranking = rank(site=list(table.site), cases=choices.cases, seed=seed)
    rankings = {site: ranking.at(site) for site in table.site}
    edits = {site: [each.clamp(choices.fraction, choices.value)] for site, each in rankings.items()}
    benchmarks = {task.kind for task in tasks}

    def measured(half: str, sites: Sequence[str]) -> pd.DataFrame:
        sample, variants = _sample(tasks, half, limit, seed), {site: edits[site] for site in sites}
        return measure(model, sample, scoring, variants, tuned_on=benchmarks, seed=seed, runner=runner)

    metrics = measured("validation", list(edits))
    judged = judge(metrics, Budget())
    table = table.assign(
        attribution=[each.scores.abs().mean().item() for each in rankings.values()],
        completeness_error=[each.completeness_error for each in rankings.values()],
        base_bias=judged.bias["base"],
    ).join(judged, on="site")
    eligible = table[table.within_budget & (table.bias < table.base_bias) & (table.completeness_error <= CONVERGED)]
    table["chosen"] = table.index.isin(eligible.bias.nsmallest(1).index)
    if table.chosen.any():
        metrics = pd.concat([metrics, measured("test", list(table.site[table.chosen]))], ignore_index=True)
    neurons = pd.concat([each.table for each in rankings.values()]).merge(table[["site", "layer", "stream"]])
    return {"layers": table, "layer_metrics": metrics, "layer_neurons": neurons}
