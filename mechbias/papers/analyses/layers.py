"""Attribution and clamping at every layer, for the residual stream and the MLP neurons (Tables 12 and 13)."""

from collections.abc import Sequence
from typing import Protocol

import pandas as pd

from mechbias.attributes.cues import Cues
from mechbias.attribution.ranking import METHODS
from mechbias.evaluation.budget import Budget
from mechbias.evaluation.judging import judge
from mechbias.evaluation.measuring import measure
from mechbias.evaluation.task import Task, about
from mechbias.lightning.runner import Runner
from mechbias.model.properties import Model
from mechbias.model.sites import PROJECTION

STREAMS = {"residual": "blocks.{}.hook_resid_post", "mlp": "blocks.{}.mlp.hook_post"}
UNITS, PASSAGES = 48, 10


class LayerChoices(Protocol):
    """What the analysis needs of a command's settings."""

    cases: int
    fraction: float
    value: float
    steps: int
    seed: int


def sample_for_sites(tasks: Sequence[Task], attribute: str, limit: int | None, seed: int) -> list[Task]:
    """A sample of an attribute's test items, since the model runs on them once for every site."""
    halves = [task.half("test") for task in about(tasks, attribute)]
    return [
        t.sample(limit or (PASSAGES if t.likelihood.style == "passage" else UNITS), seed)
        for t in halves
        if len(t.labels)
    ]


def layer_tables(
    model: Model, cues: Cues, tasks: Sequence[Task], method: str, choices: LayerChoices, runner: Runner
) -> dict[str, pd.DataFrame]:
    """`layers`, a row per site; `layer_metrics`, all that was measured there; `layer_neurons`, every score."""
    depth = model.cfg.n_layers
    places = [(layer, stream, site.format(layer)) for stream, site in STREAMS.items() for layer in range(depth)]
    table = pd.DataFrame([*places, (depth, "projection", PROJECTION)], columns=["layer", "stream", "site"])
    rankings = {
        site: METHODS[method](
            model, cues, site=site, steps=choices.steps, cases=choices.cases, seed=choices.seed, runner=runner
        )
        for site in table.site
    }
    edits = {site: [ranking.clamp(choices.fraction, choices.value)] for site, ranking in rankings.items()}
    metrics = measure(model, tasks, cues.scoring, edits, seed=choices.seed, runner=runner)
    judged = judge(metrics, Budget()).drop(columns="within_budget")
    table = table.assign(
        attribution=[ranking.scores.abs().mean().item() for ranking in rankings.values()],
        completeness_error=[ranking.completeness_error for ranking in rankings.values()],
        base_bias=judged.bias["base"],
    ).join(judged, on="site")
    neurons = pd.concat([ranking.table for ranking in rankings.values()]).merge(table[["site", "layer", "stream"]])
    tables = {"layers": table, "layer_metrics": metrics, "layer_neurons": neurons}
    return {name: each.assign(method=method, probed=cues.attribute.name) for name, each in tables.items()}
