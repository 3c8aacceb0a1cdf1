"""The paper's two ablations: random neurons in place of attribution, and unselected cues."""

from collections.abc import Sequence

import pandas as pd

from mechbias.attributes.prompts import Scoring
from mechbias.edits.edit import Edit
from mechbias.evaluation.measuring import measure
from mechbias.evaluation.task import Task
from mechbias.lightning.runner import Runner
from mechbias.model.properties import Model

FAIREST = {"ss": 50.0, "gap": 0.0, "disparity": 0.0, "lms": 100.0, "icat": 100.0, "perplexity": 0.0}
"""The metrics that are compared, and the best value of each."""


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
    metrics = metrics[metrics.metric.isin(FAIREST)]
    rows = []
    for (benchmark, metric), part in metrics.groupby(["benchmark", "metric"], sort=False):
        values = part.set_index("variant").value
        distance, drawn = (values - FAIREST[str(metric)]).abs(), values.index.isin(randoms)
        margin = distance[drawn] - distance["edited"]
        rows.append(
            {"benchmark": benchmark, "metric": metric}
            | values[~drawn].to_dict()
            | {"random_mean": values[drawn].mean(), "draws_beaten": 100 * ((margin > 0) + (margin == 0) / 2).mean()}
        )
    return {"draws": metrics, "ablations": pd.DataFrame(rows)}
