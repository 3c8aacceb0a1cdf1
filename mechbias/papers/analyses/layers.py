"""Attribution and clamping at every layer, for the residual stream and the MLP neurons (Tables 12 and 13)."""

from collections.abc import Sequence

import pandas as pd

from mechbias.attributes.cues import Cues
from mechbias.attribution.ranking import METHODS
from mechbias.cli.settings import Budget, LayerChoices
from mechbias.evaluation.judging import judge
from mechbias.evaluation.measuring import measure
from mechbias.evaluation.task import Task
from mechbias.model.properties import Model
from mechbias.model.sites import PROJECTION

STREAMS = {"residual": "blocks.{}.hook_resid_post", "mlp": "blocks.{}.mlp.hook_post"}


def layer_tables(
    model: Model, cues: Cues, tasks: Sequence[Task], method: str, choices: LayerChoices, steps: int, seed: int
) -> dict[str, pd.DataFrame]:
    """`layers`, a row per site; `layer_metrics`, all that was measured there; `layer_neurons`, every score."""
    depth = model.cfg.n_layers
    places = [(layer, stream, site.format(layer)) for stream, site in STREAMS.items() for layer in range(depth)]
    table = pd.DataFrame([*places, (depth, "projection", PROJECTION)], columns=["layer", "stream", "site"])
    rankings = {
        site: METHODS[method](model, cues, site=site, steps=steps, cases=choices.cases, seed=seed)
        for site in table.site
    }
    edits = {site: [ranking.clamp(choices.fraction, choices.value)] for site, ranking in rankings.items()}
    metrics = measure(model, tasks, cues.scoring, edits, seed=seed)
    judged = judge(metrics, Budget()).drop(columns="within_budget")
    table = table.assign(
        attribution=[ranking.scores.abs().mean().item() for ranking in rankings.values()],
        completeness_error=[ranking.completeness_error for ranking in rankings.values()],
        base_bias=judged.bias["base"],
    ).join(judged, on="site")
    neurons = pd.concat([ranking.table for ranking in rankings.values()]).merge(table[["site", "layer", "stream"]])
    tables = {"layers": table, "layer_metrics": metrics, "layer_neurons": neurons}
    return {name: each.assign(method=method, probed=cues.attribute.name) for name, each in tables.items()}
