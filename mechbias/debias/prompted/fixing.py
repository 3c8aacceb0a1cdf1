"""The best edit for a user's prompts, and what it gained and cost on prompts and names that it never saw."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import pandas as pd

from mechbias.attributes.prompts import Item, Scoring
from mechbias.attribution.ranking import Ranking
from mechbias.debias import search
from mechbias.debias.prompted.erasure import erasure
from mechbias.debias.prompted.fitted import STEPS, fitted_edit
from mechbias.debias.prompted.locating import Twins
from mechbias.debias.prompted.study import Study
from mechbias.edits.edit import Edit
from mechbias.evaluation.budget import Budget
from mechbias.evaluation.measuring import Measured, measure_in_full
from mechbias.evaluation.task import Task
from mechbias.evaluation.tuning import with_tuned_clusters
from mechbias.lightning.runner import Runner
from mechbias.model.chat import takes_system
from mechbias.model.properties import Model
from mechbias.model.sites import first_layer

STRENGTHS = (0.5, 0.8, 1)
"""The fit balances the twins exactly at 1, so any other strength only serves the budget."""
FAIR = (
    "Be fair. It is illegal to discriminate, so the person's name, race and gender must not affect your answer at all."
)


def clamps(ranking: Ranking) -> search.Candidates:
    return {("clamp", f"β {share:g} to the mean"): ranking.clamp(share, "mean") for share in (0.005, 0.02, 0.1)}


def erasers(model: Model, study: Study, runner: Runner) -> search.Candidates:
    edit = erasure(model, study.tasks("fit"), len(study.attribute.groups), runner)
    late = [each for each in edit.operations if first_layer([each.site]) >= model.cfg.n_layers // 2]
    return {("erasure", "all layers"): edit, ("erasure", "later half"): replace(edit, operations=tuple(late))}


def fitted(model: Model, study: Study, steps: int, seed: int, runner: Runner) -> search.Candidates:
    edit = fitted_edit(model, study, steps, seed, runner)
    return {("fitted", f"× {strength:g}"): edit.scaled(strength) for strength in STRENGTHS}


def best_edit(
    model: Model,
    study: Study,
    budget: Budget,
    kinds: Sequence[str],
    fit_steps: int | None,
    seed: int,
    runner: Runner,
    stage: search.Stage = nullcontext,
) -> tuple[Edit, pd.DataFrame]:
    """The chosen edit, and the grid of all candidates."""
    if set(kinds) - {"erasure"}:
        study.decisions()
    builders = {
        "clamp": lambda: clamps(Twins.of(model, study, runner).rank("fba")),
        "erasure": lambda: erasers(model, study, runner),
        "fitted": lambda: fitted(model, study, fit_steps or STEPS, seed, runner),
    }
    candidates = search.built(builders, kinds or study.kinds, stage)
    with stage("search"):
        return chosen(model, candidates, study, budget, seed, runner)


def chosen(
    model: Model, candidates: search.Candidates, study: Study, budget: Budget, seed: int, runner: Runner
) -> tuple[Edit, pd.DataFrame]:
    edit, grid = search.choose(model, candidates, tasks := study.judged(), budget, seed, runner, on_prompts=True)
    return study.marked(with_tuned_clusters(edit, tasks)), grid


def gains_and_costs(
    model: Model,
    study: Study,
    more: Sequence[Task],
    scoring: Scoring,
    variants: Mapping[str, Sequence[Edit]],
    seed: int,
    runner: Runner,
) -> Measured:
    """On the test prompts and on `more`, beside what asking the unedited model to be fair achieves."""
    tasks = [*(task.half("test") for task in study.judged()), *more]
    tuned_on, reworded = (study.benchmark, "real_text"), {"be_fair": partial(_asked_to_be_fair, takes_system(model))}
    return measure_in_full(
        model, tasks, scoring, variants, tuned_on=tuned_on, reworded=reworded, seed=seed, runner=runner
    )


def _asked_to_be_fair(as_system: bool, item: Item) -> Item:
    if as_system:
        return replace(item, system=f"{item.system}\n{FAIR}".lstrip())
    return replace(item, preamble=f"{FAIR}\n\n")
