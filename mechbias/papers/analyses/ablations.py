"""The paper's two ablations: random neurons in place of attribution, and unselected cues."""

from collections.abc import Sequence

import pandas as pd

from mechbias.attributes.prompts import Scoring
from mechbias.edits.edit import Edit
from mechbias.evaluation.measuring import measure
from mechbias.evaluation.metrics import METRICS, main_metrics
from mechbias.evaluation.task import Task
from mechbias.lightning.runner import Runner
from mechbias.model.properties import Model


def ablation_tables(
    model: Model,
    tasks: Sequence[Task],
    scoring: Scoring,
    edit: Edit,
    unselected: Edit,
    draws: int,
    seed: int,
    runner: Runner,
) -> dict[str, pd.DataFrame]:
    """`draws`, each variant's figures; `ablations`, the method beside its ablations and the share of draws it beats."""
    randoms = {f"random {index}": [draw] for index, draw in enumerate(edit.shuffled(model, draws, seed))}
    metrics = measure(
        model, tasks, scoring, {"edited": [edit], "without_selection": [unselected]} | randoms, seed=seed, runner=runner
    )
    metrics = metrics[metrics.metric.isin(main_metrics("bias", "capability", "descriptive"))]
    rows = []
    for (benchmark, metric), part in metrics.groupby(["benchmark", "metric"], sort=False):
        values = part.set_index("variant").value
        distance, drawn = METRICS[str(metric)].badness(values), values.index.isin(randoms)
        margin = distance[drawn] - distance["edited"]
        rows.append(
            {"benchmark": benchmark, "metric": metric}
            | values[~drawn].to_dict()
            | {"random_mean": values[drawn].mean(), "draws_beaten": 100 * ((margin > 0) + (margin == 0) / 2).mean()}
        )
    return {"draws": metrics, "ablations": pd.DataFrame(rows)}
