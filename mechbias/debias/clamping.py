"""Tuning the clamp over a grid of fractions and values."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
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
    rivals: Mapping[str, Edit] | None = None,
) -> tuple[Edit, pd.DataFrame]:
    """The chosen edit, and the grid: a row for the unedited model, then one per cell. Only validation items are run.

    `guards` are real_text's tasks. They run on the cells that would otherwise win, and never under the paper's rule.
    `rivals` are edits of another kind. Each gets a row after the cells', with its name as the `setting`.
    """
    cells = {f"{f:g}/{v:g}": (f, v) for f in (PAPER_FRACTIONS if paper else FRACTIONS) for v in VALUES}
    edits = {name: ranking.clamp(*cell) for name, cell in cells.items()}
    edits |= rivals or {}
    papers = {name: [edits[name]] for name, (fraction, _) in cells.items() if fraction in PAPER_FRACTIONS}
    cheap, guards = validation_halves(tasks, "bundled"), [] if paper else validation_halves(guards, "real_text")
    grid = judge_lazily(model, edits, cheap, guards, budget, seed, runner, scoring)
    if stereoset := validation_halves(tasks, "stereoset"):
        scores = judge(measure(model, stereoset, scoring, papers, seed=seed, runner=runner), budget)
        grid = grid.join(scores[scores.columns.difference(grid.columns)])
    cells |= {"base": (0.0, 0.0)} | dict.fromkeys(rivals or (), (np.nan, np.nan))
    papers_cell = papers_pick(grid.loc[list(papers)])
    chosen = papers_cell if paper else least_bias(grid)
    grid.insert(0, "fraction", [cells[name][0] for name in grid.index])
    grid.insert(1, "value", [cells[name][1] for name in grid.index])
    grid = grid.assign(chosen=grid.index == chosen, paper_rule=grid.index == papers_cell)
    if rivals:
        grid.insert(
            0, "kind", ["none" if name == "base" else "neurons" if name in rivals else "clamp" for name in grid.index]
        )
        grid.insert(1, "setting", [name if name in rivals else "" for name in grid.index])
    tuned_on = ("stereoset",) if paper and stereoset else ("bundled", *dict.fromkeys(task.benchmark for task in guards))
    edit = replace(edits.get(chosen) or ranking.clamp(0), tuned_on=tuned_on)
    return with_tuned_clusters(edit, [*tasks, *guards]), grid.reset_index(drop=True)
