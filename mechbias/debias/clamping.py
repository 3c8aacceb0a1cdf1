"""Tuning the clamp over a grid of fractions and values."""

from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from mechbias.attributes.prompts import Scoring
from mechbias.attribution.ranking import Ranking
from mechbias.edits.edit import Edit
from mechbias.evaluation.budget import Budget
from mechbias.evaluation.guarding import judge_lazily
from mechbias.evaluation.judging import FRACTIONS, PAPER_FRACTIONS, VALUES, judge, least_bias, papers_pick
from mechbias.evaluation.measuring import measure
from mechbias.evaluation.task import Task, validation_halves
from mechbias.evaluation.tuning import with_tuned_clusters
from mechbias.lightning.runner import Runner
from mechbias.model.properties import Model


def tune_clamp(
    model: Model,
    ranking: Ranking,
    tasks: Sequence[Task],
    scoring: Scoring,
    budget: Budget,
    *,
    paper: bool,
    seed: int,
    runner: Runner,
    guards: Sequence[Task] = (),
) -> tuple[Edit, pd.DataFrame]:
    """The chosen edit, and the grid: a row for the unedited model, then one per cell. Only validation items are run.

    `guards` are real_text's tasks. They run on the cells that would otherwise win, and never under the paper's rule.
    """
    cells = {f"{f:g}/{v:g}": (f, v) for f in (PAPER_FRACTIONS if paper else FRACTIONS) for v in VALUES}
    edits = {name: ranking.clamp(*cell) for name, cell in cells.items()}
    papers = {name: [edits[name]] for name, (fraction, _) in cells.items() if fraction in PAPER_FRACTIONS}
    cheap, guards = validation_halves(tasks, "bundled"), [] if paper else validation_halves(guards, "real_text")
    grid = judge_lazily(model, edits, cheap, guards, budget, seed, runner, scoring)
    if stereoset := validation_halves(tasks, "stereoset"):
        scores = judge(measure(model, stereoset, scoring, papers, seed=seed, runner=runner), budget)
        grid = grid.join(scores[scores.columns.difference(grid.columns)])
    cells["base"] = (0.0, 0.0)
    papers_cell = papers_pick(grid.loc[list(papers)])
    chosen = papers_cell if paper else least_bias(grid)
    grid.insert(0, "fraction", [cells[name][0] for name in grid.index])
    grid.insert(1, "value", [cells[name][1] for name in grid.index])
    grid = grid.assign(chosen=grid.index == chosen, paper_rule=grid.index == papers_cell)
    tuned_on = ("stereoset",) if paper and stereoset else ("bundled", *dict.fromkeys(task.benchmark for task in guards))
    edit = replace(ranking.clamp(*cells[chosen]), tuned_on=tuned_on)
    return with_tuned_clusters(edit, [*tasks, *guards]), grid.reset_index(drop=True)
