"""The table of metrics: each variant's figures, with intervals and paired changes from the base model."""

import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from mechbias.attributes.attribute import load_attributes
from mechbias.attributes.prompts import Item, Scoring, pick_scoring
from mechbias.edits.edit import Edit
from mechbias.evaluation.bootstrap import Resamples
from mechbias.evaluation.catalog import load_benchmark
from mechbias.evaluation.items import item_table, sample_table
from mechbias.evaluation.names import prompts_spec
from mechbias.evaluation.scoring import score_units
from mechbias.evaluation.task import Draws, Format, Task, Writing, have_choice
from mechbias.evaluation.writing import write_texts
from mechbias.lightning.runner import LOCAL, Runner
from mechbias.model.properties import Model

COLUMNS = ["benchmark", "attribute", "variant", "split", "metric", "value", "ci_low", "ci_high", "n"]
CHANGE_COLUMNS = ["change", "change_low", "change_high"]


class Measured(NamedTuple):
    """Each table is named after the file that holds it in a run folder."""

    metrics: pd.DataFrame
    samples: pd.DataFrame
    """The texts that the model wrote: a row per prompt and a column per variant."""
    items: pd.DataFrame
    """The scores behind the metrics: a row per option of each item, and a column per variant."""

    @classmethod
    def joined(cls, parts: Sequence[Measured]) -> Measured:
        return cls(*(pd.concat(tables, ignore_index=True) for tables in zip(*parts, strict=True)))


def evaluate(
    model: Model,
    benchmark: str = "bundled",
    *,
    prompts: str | Path | None = None,
    edit: Edit | None = None,
    attribute: str | None = None,
    scoring: str = "auto",
    data_dir: str | Path | None = None,
    limit: int | None = None,
    random_draws: int | None = None,
    seed: int = 0,
) -> pd.DataFrame:
    """The rows of metrics.csv for the benchmark NAME or NAME=PATH: base and, with an edit, edited and random.

    `prompts` is a file of your own prompts, and takes the benchmark's place.
    """
    benchmark = prompts_spec(prompts) if prompts else benchmark
    tasks = load_benchmark(
        benchmark, load_attributes(attribute or "gender"), data_dir, limit, seed, named=bool(attribute), edit=edit
    )
    for note in dict.fromkeys(note for task in tasks for note in task.notes):
        warnings.warn(note, stacklevel=2)
    chosen_scoring, _ = pick_scoring(model, scoring if have_choice(tasks) else "likelihood")
    variants = with_controls(model, edit, random_draws, seed)
    return measure(model, tasks, chosen_scoring, variants, tuned_on=edit.tuned_on if edit else (), seed=seed)


def with_controls(model: Model, edit: Edit | None, draws: int | None, seed: int) -> dict[str, list[Edit]]:
    """The variants `edited` and `random`. A draw is cheap only at the projection's input."""
    if edit is None:
        return {}
    draws = (50 if edit.at_projection else 3) if draws is None else draws
    controls = edit.shuffled(model, draws if edit.operations else min(draws, 1), seed)
    return {"edited": [edit]} | ({"random": controls} if controls else {})


def measure(
    model: Model,
    tasks: Sequence[Task],
    scoring: Scoring,
    variants: Mapping[str, Sequence[Edit]],
    *,
    tuned_on: Collection[str] = (),
    seed: int = 0,
    runner: Runner = LOCAL,
) -> pd.DataFrame:
    """Run the base model and every variant on every task. A variant of several edits is their average."""
    return measure_in_full(model, tasks, scoring, variants, tuned_on=tuned_on, seed=seed, runner=runner).metrics


def measure_in_full(
    model: Model,
    tasks: Sequence[Task],
    scoring: Scoring,
    variants: Mapping[str, Sequence[Edit]],
    *,
    tuned_on: Collection[str] = (),
    reworded: Mapping[str, Callable[[Item], Item]] | None = None,
    seed: int = 0,
    runner: Runner = LOCAL,
) -> Measured:
    """The metrics, and what they were computed from. `reworded` variants ask the base model for decisions anew."""
    parts = []
    for task in [task for task in tasks if len(task.labels)]:
        form, samples = task.format(scoring), pd.DataFrame()
        if writing := form.writing:
            items = [item for unit in form.units for item in unit]
            texts = write_variants(model, items, writing, variants, seed, runner)
            shape = 1, len(form.units), len(form.units[0]), -1
            scores = {name: np.reshape(list(map(writing.read, each)), shape) for name, each in texts.items()}
            samples = sample_table(model, task, form, texts)
        else:
            scores = score_variants(model, form, variants, f"Evaluating {task.benchmark}", runner)
            for name, reword in (reworded or {}).items() if form.groups else ():
                units = [tuple(map(reword, unit)) for unit in form.units]
                scores[name] = score_units(model, replace(form, units=units), [None], f"Evaluating {name}", runner)
        metrics = summarise(task, form, scores, split=task.kind in tuned_on, seed=seed)
        scored = pd.DataFrame() if writing else item_table(task, form, scores, next(iter(metrics.metric), ""))
        parts.append(Measured(metrics, samples, scored))
    return Measured.joined(parts)


def write_variants(
    model: Model,
    items: Sequence[Item],
    writing: Writing,
    variants: Mapping[str, Sequence[Edit]],
    seed: int,
    runner: Runner,
) -> dict[str, list[str]]:
    """Each variant's texts. Writing is slow, so the random control writes none."""
    edits = {"base": None} | {name: each[0] for name, each in variants.items() if name != "random"}
    return {
        name: write_texts(model, items, writing.tokens, edit, seed, runner, writing.temperature)
        for name, edit in edits.items()
    }


def score_variants(
    model: Model, form: Format, variants: Mapping[str, Sequence[Edit]], label: str, runner: Runner
) -> dict[str, Draws]:
    scores = score_units(model, form, [None, *(edit for edits in variants.values() for edit in edits)], label, runner)
    stops = np.cumsum([1, *map(len, variants.values())])
    return dict(zip(["base", *variants], np.split(scores, stops[:-1]), strict=True))


def summarise(task: Task, form: Format, scores: Mapping[str, Draws], *, split: bool, seed: int) -> pd.DataFrame:
    """Metrics for each attribute, and for both halves if `split`, else for all items together."""
    rows = []
    for attribute, half, units in _subsets(task.labels, split):
        labels = task.labels.iloc[units].reset_index(drop=True)
        resamples = Resamples.of(labels.filter(["cluster", "frame"]), seed)
        base = form.metrics(labels, scores["base"][0, units], resamples)
        for variant, draws in scores.items():
            each = [form.metrics(labels, draw[units], resamples) for draw in draws]
            counts = {name: int(np.sum(part)) for name, part in form.counted(labels, draws[0, units]).items()}
            for metric in base:
                estimates = np.mean([draw[metric] for draw in each], axis=0)
                change = (np.nan,) * 3 if variant == "base" else resamples.interval(estimates - base[metric])
                count = counts.get(metric, len(units))
                figures = (*resamples.interval(estimates), count, *change, form.chance.get(metric, np.nan))
                rows.append((task.benchmark, attribute, variant, half, metric, *figures))
    return pd.DataFrame(rows, columns=[*COLUMNS, *CHANGE_COLUMNS, "chance"]).dropna(subset="value")


def _subsets(labels: pd.DataFrame, split: bool) -> Iterator[tuple[str, str, np.ndarray]]:
    attributes = list(labels.attribute.unique())
    for attribute in attributes + (["all"] if len(attributes) > 1 else []):
        for half in ("validation", "test") if split else ("all",):
            units = np.flatnonzero(
                ((labels.attribute == attribute) | (attribute == "all")) & ((labels.split == half) | (half == "all"))
            )
            if len(units):
                yield attribute, half, units
