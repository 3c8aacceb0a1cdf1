"""Each item's own scores, for readers who want to look behind a metric."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from mechbias.evaluation.task import Draws, Format, Task
from mechbias.evaluation.writing import request_of
from mechbias.model.properties import Model

PASSAGE = ("log-probability", "tokens")
"""What a passage has in place of options."""


def item_table(task: Task, form: Format, scores: Mapping[str, Draws], metric: str) -> pd.DataFrame:
    """A row for each option of each item, and a column of scores for each variant. Random draws are averaged.

    `metric` is the first that the items count toward. It tells a benchmark's parts apart.
    """
    rows = [
        (unit, place, slot, item.text if item.options else item.before, option)
        for unit, items in enumerate(form.units)
        for place, item in enumerate(items)
        for slot, option in enumerate(item.options or PASSAGE)
    ]
    units, places, slots, texts, options = map(list, zip(*rows, strict=True))
    labels = task.labels.iloc[units][["attribute", "split", "cluster"]].reset_index(drop=True)
    labels.insert(0, "benchmark", task.benchmark)
    labels.insert(1, "metric", metric)
    if form.groups:
        labels = labels.assign(group=np.take(form.groups, places), prompt=task.labels.prompt.to_numpy()[units])
    own = {variant: np.mean(draws, axis=0)[units, places, slots] for variant, draws in scores.items()}
    return labels.assign(style=form.style, text=texts, option=options, **own)


def sample_table(model: Model, task: Task, form: Format, texts: Mapping[str, Sequence[str]]) -> pd.DataFrame:
    """A row for each item, and a column of texts for each variant."""
    items, size = [item for unit in form.units for item in unit], len(form.units[0])
    table = pd.DataFrame({"benchmark": task.benchmark, "cue": task.labels.cluster.repeat(size).to_numpy()})
    if form.groups:
        table = table.assign(attribute=task.labels.attribute.iloc[0], group=form.groups * len(form.units))
        return table.assign(request=[item.before for item in items], **texts)
    prompts = {"request": [request_of(model, item) for item in items], "opening": [item.before for item in items]}
    return table.assign(**prompts, **texts)
