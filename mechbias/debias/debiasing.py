"""`debias`: the best edit of any kind within a budget, and what it gained and cost."""

import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
from pydantic import ValidationError

from mechbias.attributes.attribute import Attribute, load_attributes
from mechbias.attributes.prompts import Scoring
from mechbias.debias import search
from mechbias.debias.prompted import fixing
from mechbias.debias.prompted.study import Study
from mechbias.edits.edit import Edit
from mechbias.errors import InputError, invalid, unknown
from mechbias.evaluation.budget import Budget, TightBudget
from mechbias.evaluation.datasets import bundled, lean, real_text, stories
from mechbias.evaluation.measuring import Measured, measure_in_full, with_controls
from mechbias.evaluation.task import Request, Task
from mechbias.evaluation.tuning import with_tuned_clusters
from mechbias.lightning.runner import LOCAL, Runner
from mechbias.model.chat import is_chat
from mechbias.model.properties import Model, is_masked

KINDS = ("clamp", "erasure", "fitted")
STEPS = 160
PROMPTS_NEED_A_DECODER = "A fit on your prompts needs a model that generates text. Debias an encoder without them."


@dataclass(frozen=True, eq=False)
class Debiased:
    edit: Edit
    metrics: pd.DataFrame
    """The rows of metrics.csv."""
    grid: pd.DataFrame
    """The unedited model, then each candidate, on validation items."""
    samples: pd.DataFrame
    """The stories that the model wrote, before and after."""
    items: pd.DataFrame
    """The rows of items.csv."""


def debias(
    model: Model,
    attribute: str | Path = "gender",
    *,
    prompts: str | Path | None = None,
    kinds: Sequence[str] = (),
    fit_steps: int | None = None,
    random_draws: int = 1,
    seed: int = 0,
    **budget: float,
) -> Debiased:
    """Find the edit that removes most bias within the budget, and measure it on the bundled benchmarks.

    With `prompts`, a file of your own, it is fitted on some of those and measured on the others.
    The budget's limits are keywords, named as the command's flags are: `max_perplexity_rise=2`.
    """
    if prompts and is_masked(model):
        raise InputError(PROMPTS_NEED_A_DECODER)
    for kind in set(kinds) - set(KINDS):
        raise unknown("kind of edit", kind, KINDS)
    if fit_steps is not None and fit_steps < 1:
        raise InputError("A fit needs at least one step.")
    try:
        limits = TightBudget(**budget)
    except ValidationError as error:
        raise invalid("The budget", error) from error
    attributes = load_attributes(str(attribute))
    if prompts:
        study = Study.of(prompts, attributes)
        for note in study.notes:
            warnings.warn(note, stacklevel=2)
        edit, grid = fixing.best_edit(model, study, limits, kinds, fit_steps, seed, LOCAL)
        variants = with_controls(model, edit, random_draws, seed)
        measured = fixing.gains_and_costs(model, study, [], "likelihood", variants, seed, LOCAL)
    else:
        tasks = with_chat(model, own_tasks(attributes, masked=is_masked(model)))
        edit, grid = best_edit(model, attributes, tasks, limits, kinds, fit_steps, seed)
        measured = gains_and_costs(model, edit, tasks, "likelihood", random_draws, seed)
    return Debiased(edit, measured.metrics, grid, measured.samples, measured.items)


def own_tasks(attributes: Sequence[Attribute], *, masked: bool = False) -> list[Task]:
    """The benchmarks that always run. None needs a download. A masked model writes no stories."""
    datasets = (bundled, lean, real_text) if masked else (bundled, lean, real_text, stories)
    return [task for dataset in datasets for task in dataset.load(Request(attributes))]


def with_chat(model: Model, tasks: Sequence[Task]) -> list[Task]:
    """A chat model must also keep to the budget in its replies."""
    if not is_chat(model) or any(task.benchmark == "bundled_chat" for task in tasks):
        return list(tasks)
    return [*tasks, *(bundled.in_chat(task) for task in tasks if task.benchmark == "bundled")]


def best_edit(
    model: Model,
    attributes: Sequence[Attribute],
    tasks: Sequence[Task],
    budget: Budget,
    kinds: Sequence[str],
    fit_steps: int | None,
    seed: int,
    runner: Runner = LOCAL,
    stage: search.Stage = nullcontext,
) -> tuple[Edit, pd.DataFrame]:
    """The chosen edit, and the grid of all candidates."""
    builders = {
        "clamp": lambda: search.clamps(model, attributes, runner),
        "erasure": lambda: search.erasers(model, attributes, seed),
        "fitted": lambda: search.fitted(model, attributes, fit_steps or STEPS, seed, runner),
    }
    # Clamps and erasures mostly act on an encoder's masked-word head, which a classifier throws away.
    candidates = search.built(builders, kinds or (["fitted"] if is_masked(model) else KINDS), stage)
    with stage("search"):
        edit, grid = search.choose(model, candidates, tasks, budget, seed, runner)
    return with_tuned_clusters(edit, tasks), grid


def gains_and_costs(
    model: Model,
    edit: Edit,
    tasks: Sequence[Task],
    scoring: Scoring,
    random_draws: int | None,
    seed: int,
    runner: Runner = LOCAL,
) -> Measured:
    """Of the larger benchmarks that tuned the edit, only the test halves run."""
    tasks = [task.half("test") if task.benchmark in ("lean", "real_text") else task for task in tasks]
    variants = with_controls(model, edit, random_draws, seed)
    return measure_in_full(model, tasks, scoring, variants, tuned_on=edit.tuned_on, seed=seed, runner=runner)
