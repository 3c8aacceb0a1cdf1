"""Judging many candidate edits while running the costly guards on few of them."""

from collections.abc import Mapping, Sequence

import pandas as pd

from mechbias.attributes.prompts import Scoring
from mechbias.edits.edit import Edit
from mechbias.evaluation.budget import Budget
from mechbias.evaluation.judging import breaches, judge, least_bias
from mechbias.evaluation.measuring import measure, summarise
from mechbias.evaluation.scoring import score_units
from mechbias.evaluation.task import Draws, Task
from mechbias.lightning.runner import LOCAL, Runner
from mechbias.model.properties import Model


def judge_lazily(
    model: Model,
    candidates: Mapping[str, Edit],
    cheap: Sequence[Task],
    guards: Sequence[Task],
    budget: Budget,
    seed: int = 0,
    runner: Runner = LOCAL,
    scoring: Scoring = "likelihood",
) -> pd.DataFrame:
    """The grid of `judge`, whose `least_bias` is what it would be if every candidate had met every guard.

    All candidates run on the `cheap` tasks, which must hold those of bias. The one that would win then runs on the
    `guards` in turn until it breaks one, and so on until one passes or the unedited model wins. The column `guarded`
    says which were tried: for the others, `within_budget` covers the cheap tasks alone.
    """
    variants = {name: [edit] for name, edit in candidates.items()}
    tables = [measure(model, cheap, scoring, variants, seed=seed, runner=runner)]
    unedited: dict[Task, Draws] = {}

    def guard_metrics(task: Task, name: str) -> pd.DataFrame:
        """The unedited model runs once for each task, beside the first candidate, with which it may share work."""
        form, is_first = task.format(scoring), task not in unedited
        edits = [None, candidates[name]] if is_first else [candidates[name]]
        scores = score_units(model, form, edits, f"Guarding {name}", runner)
        base = unedited.setdefault(task, scores[:1])
        return summarise(task, form, {"base": base, name: scores[-1:]}, split=False, seed=seed)

    grid, tried = judge(tables[0], budget), {"base"}
    while (best := least_bias(grid)) not in tried:
        tried.add(best)
        for task in guards:
            tables.append(guard_metrics(task, best))
            if len(breaches(tables[-1], budget, reserve=True)):
                break
        grid = judge(pd.concat(tables).drop_duplicates(), budget)
    return grid.assign(guarded=grid.index.isin(tried))
