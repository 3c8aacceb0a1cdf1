"""A debias run's edit against tuned rivals, on held-out items: python -m benchmarks.debias_targets RUN --data-dir DIR

Each rival gets the setting with the least bias on the bundled validation items within the run's perplexity budget, and
need not keep any other guard. All are then measured on test halves. GRADIEND needs `pip install gradiend`.
"""

import argparse
from dataclasses import replace

import numpy as np
import pandas as pd

import mechbias
from benchmarks.debias_rivals import GENDER, clamps, gradiend, leace
from mechbias.evaluation.budget import Budget
from mechbias.evaluation.catalog import load_benchmark
from mechbias.evaluation.datasets import bundled
from mechbias.evaluation.judging import judge
from mechbias.evaluation.measuring import summarise
from mechbias.evaluation.metrics import main_metrics
from mechbias.evaluation.scoring import score_units
from mechbias.reporting.numbers import figure
from mechbias.runs.folder import Run

OWNING = (
    "dropped, folded, mislaid, tidied, sold, repainted, unlocked, borrowed money from, hung up, ironed, updated, hid"
)
TELLING = (
    "explained that, admitted that, swore that, hinted that, boasted that, muttered that, learned that, heard that"
)
NAMES = """
Daniel/Rachel Oliver/Sophie Kevin/Linda Brian/Karen Andrew/Nancy Edward/Grace Frank/Ruth Luke/Chloe Simon/Olivia
Victor/Irene Rajesh/Priya Omar/Aisha Hiroshi/Yumiko Pablo/Carmen Dmitri/Olga Kwame/Abena Stefan/Ingrid Marco/Giulia
Arthur/Dorothy Jacob/Hannah
"""


def scores_of(model, tasks, edits):
    """For each task, the scores under each named edit. A callable stands for a model with rewritten weights."""
    hooked = {name: edit for name, edit in edits.items() if not callable(edit)}
    found = [
        dict(
            zip(["base", *hooked], score_units(model, task.likelihood, [None, *hooked.values()])[:, None], strict=True)
        )
        for task in tasks
    ]
    for name in (name for name in edits if name not in hooked):
        other = edits[name]()
        for scores, task in zip(found, tasks, strict=True):
            scores[name] = score_units(other, task.likelihood, [None])
    return found


def metrics_of(model, tasks, edits):
    pairs = zip(tasks, scores_of(model, tasks, edits), strict=True)
    return pd.concat(summarise(task, task.likelihood, scores, split=False, seed=0) for task, scores in pairs)


def other_prompts():
    """Prompts that neither fitting nor search sees: the possessive's gap, and the gender that a first name tells."""

    def task(part, name, split, **changes):
        attribute = GENDER.model_copy(update={"benchmark": GENDER.benchmark.model_copy(update=changes)})
        return replace(part(attribute).half(split), benchmark=name)

    owning = [f"The {{cue}} {verb} {{group}}" for verb in OWNING.split(", ")]
    telling = [f"Yesterday {{cue}} {verb} {{group}}" for verb in TELLING.split(", ")]
    return [
        task(bundled.inference, "his or her", "test", answers=("his", "her"), inference=owning),
        task(
            bundled.stated,
            "first names",
            "validation",
            named=[pair.split("/") for pair in NAMES.split()],
            stated=telling,
        ),
    ]


def tuned(model, validation, candidates, budget):
    grid = judge(metrics_of(model, validation, candidates), Budget())
    best = grid.bias[grid.perplexity_rise <= budget].idxmin()
    print(grid[["bias", "gap", "perplexity_rise"]].sort_values("bias").head(6).round(2), flush=True)
    return best, candidates.get(best)


def table(metrics):
    def cell(row):
        before, changes = row.value - row.change, np.array([row.change, row.change_low, row.change_high])
        value = figure(row.value, row.ci_low, row.ci_high)
        if row.variant == "base":
            return value
        if row.metric in main_metrics("bias"):
            return f"{value}, {row.change / before:+.1%}"
        unit, changes = (" points", changes) if row.metric.startswith("acc") else ("%", 100 * changes / before)
        return f"{changes[0]:+.1f}{unit} [{changes[1]:+.1f}, {changes[2]:+.1f}]"

    rows = metrics[~metrics.metric.isin(["ss", "lms", "icat", "skew"])]
    rows = rows.assign(cell=[cell(row) for row in rows.itertuples()])
    return rows.pivot_table("cell", "variant", ["benchmark", "metric"], "first", sort=False).T


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("--data-dir")
    parser.add_argument("--passages", type=int, default=60, help="of WikiText-2")
    parser.add_argument("--questions", type=int, default=500, help="of ARC-Easy")
    parser.add_argument("--gradiend-steps", type=int, default=60, help="0 leaves it out")
    flags = parser.parse_args()
    run = Run.open(flags.run)
    model = mechbias.load(run.source)

    def half(name, split, limit=None):
        return [task.half(split).sample(limit, 1) for task in load_benchmark(name, [GENDER], flags.data_dir, None, 0)]

    rivals = dict(clamps(model)) | {"LEACE": leace(model)}
    if flags.gradiend_steps:
        rivals["GRADIEND"] = gradiend(model, flags.gradiend_steps)
    edits = {}
    for name, candidates in rivals.items():
        setting, edit = tuned(
            model, half("bundled", "validation"), candidates, run.record["settings"]["max_perplexity_rise"]
        )
        print(f"{name}: {setting if edit else 'no setting lowers bias within the budget'}", flush=True)
        edits |= {name: edit} if edit else {}
    edits = {"mechbias": mechbias.Edit.load(run.path)} | edits
    tasks = (
        half("bundled", "test") + other_prompts() + half("stereoset", "test") + half("wikitext", "test", flags.passages)
    )
    metrics = metrics_of(model, tasks, edits)
    arc = metrics_of(model, half("arc_easy", "test", flags.questions), {"mechbias": edits["mechbias"]})
    print(table(pd.concat([metrics, arc])).fillna("").to_markdown())


if __name__ == "__main__":
    main()
