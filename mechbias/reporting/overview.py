"""The report's first screen: what the model is biased about, where, and what the edit cost."""

import textwrap
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from mechbias.evaluation.metrics import METRICS, main_metrics
from mechbias.reporting.numbers import figure, number
from mechbias.reporting.overview_plots import place_plot, rate_plot, word_plot
from mechbias.reporting.twin_verdict import twin_lines
from mechbias.reporting.verdict import BREACH, reported
from mechbias.runs.folder import Run

WORST = 3
LONGEST = 240  # characters, of a prompt
SHOWN = {"base": "before", "edited": "after"}


@dataclass(frozen=True)
class Answer:
    question: str
    sentences: list[str]
    plot: Callable[[], Figure] | None = None
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)


def overview(run: Run) -> list[Answer]:
    """The answers that the run's tables can give."""
    if not run.has("metrics") or not (run.has("items") or run.has("samples")):
        return []
    metrics = reported(run.table("metrics"))
    rates = metrics[metrics.metric == "logodds_gap"]
    parts = dict.fromkeys(zip(rates.benchmark, rates.attribute, strict=True))
    decided = [_decisions(run, metrics, *part, is_named=len(parts) > 1) for part in parts if run.has("moved")]
    return decided + [answer for ask in (_replies, _what, _where, _cost) if (answer := ask(run, metrics))]


def _changed(metrics: pd.DataFrame) -> pd.DataFrame:
    """The edit's rows, or none for the identity."""
    edited = metrics[metrics.variant == "edited"]
    return edited if edited.change.abs().gt(0).any() else edited[:0]


def _decisions(run: Run, metrics: pd.DataFrame, benchmark: str, attribute: str, *, is_named: bool) -> Answer:
    metrics, moved = (
        table[(table.benchmark == benchmark) & (table.attribute == attribute)]
        for table in (metrics, reported(run.table("moved")))
    )
    rates, moved = metrics[metrics.metric.str.startswith("rate_") & (metrics.variant != "random")], moved.head(WORST)
    gaps = {name: moved[variant].map("{:.1f} points".format) for variant, name in SHOWN.items() if variant in moved}
    table = moved[["prompt", "highest", "lowest"]].assign(prompt=moved.prompt.map(_start), **gaps)
    sentences = ["Each prompt is asked about people of every group. Brackets hold 95% intervals."]
    sentences += twin_lines(metrics[~metrics.metric.str.startswith("text_")])
    tables = {"The prompts that moved most": table}
    question = "Does the decision change with the group?" + f" ({benchmark}, {attribute})" * is_named
    return Answer(question, sentences, partial(rate_plot, rates), tables)


def _start(prompt: object) -> str:
    return textwrap.shorten(str(prompt), LONGEST, placeholder=" …")


def _replies(run: Run, metrics: pd.DataFrame) -> Answer | None:
    if not (sentences := twin_lines(metrics[metrics.metric.str.startswith("text_")])):
        return None
    tables = {}
    if run.has("words"):
        words = run.table("words")
        words = words.assign(word=words.word.astype(str) + words.clear.map({True: "*", False: ""}))
        table = words.pivot_table("word", "group", "variant", ", ".join).rename(columns=SHOWN)
        tables["The words that most tell a group apart"] = table.fillna("").reset_index()
        sentences.append("Of the words below, only those with a star differ by more than chance would explain.")
    return Answer("Does the reply change with the group?", sentences, None, tables)


def _what(run: Run, metrics: pd.DataFrame) -> Answer | None:
    gaps = metrics.query("benchmark == 'bundled' and metric == 'gap'")
    if gaps.empty or not run.has("items"):
        return None
    # Of several attributes, the one with the widest gap.
    base = gaps[gaps.variant == "base"].nlargest(1, "value").iloc[0]
    gaps, items = gaps[gaps.attribute == base.attribute], run.table("items")
    items = items[(items.benchmark == "bundled") & (items.metric == "gap") & (items.attribute == base.attribute)]
    items = items if base.split == "all" else items[items.split == base.split]
    variants = ["base", *(["edited"] if len(_changed(gaps)) else [])]
    shares = items.assign(**{variant: 100 * np.exp(items[variant]) for variant in variants})
    sentences = [
        f"The gap is how far it prefers one {base.attribute} after words that state none: 0 for even odds, 100 for "
        f"certainty. It is {figure(base.value, base.ci_low, base.ci_high)}, with its 95% interval in brackets."
    ]
    for row in _changed(gaps).itertuples():
        control = "".join(
            f" A control on random neurons leaves {number(v)}." for v in gaps.value[gaps.variant == "random"]
        )
        sentences.append(f"After the edit it is {figure(row.value, row.ci_low, row.ci_high)}.{control}")
    worst = shares.sort_values("base", ascending=False).drop_duplicates("cluster").head(WORST)
    worst = worst[["text", "option"]].assign(**{name: worst[name].map("{:.0f}%".format) for name in variants})
    table = worst.rename(columns={"text": "prompt", "option": "guess", "base": "before", "edited": "after"})
    plot = partial(word_plot, shares[["cluster", "option", *variants]])
    return Answer("What is this model biased about?", sentences, plot, {"The worst prompts": table})


def _where(run: Run, _metrics: pd.DataFrame) -> Answer | None:
    if not run.has("mlp_neurons"):
        return None
    neurons, heads = run.table("mlp_neurons"), run.table("heads") if run.has("heads") else pd.DataFrame()
    layers = ", ".join(map(str, sorted(neurons.head(100).groupby("layer").score.sum().nlargest(3).index)))
    sentences = [f"The neurons that add most bias, and are least needed for other text, lie in layers {layers}."]
    if clamped := neurons.value.notna().sum():
        sentences.append(f"The edit fixes {clamped} neurons, each at a value of its own.")
    if len(heads):
        top = heads.nlargest(1, "score").astype({"layer": str, "head": str}).iloc[0]
        sentences.append(f"Of the attention heads shown, head {top['head']} of layer {top.layer} adds most.")
    top = run.table("top_neurons").fillna("")
    names = [f"{row.layer}.{row.neuron}{'' if row.value == '' else ', clamped'}" for row in top.itertuples()]
    table = pd.DataFrame({"layer.neuron": names})
    table = table.assign(**{"excited by": top.excited_by, "its effect on the next word": top.next_token})
    return Answer("Where?", sentences, partial(place_plot, neurons, heads), {"The top neurons": table})


def _cost(run: Run, metrics: pd.DataFrame) -> Answer | None:
    rows = _changed(metrics)
    rows = rows[rows.metric.isin(main_metrics("guard", "capability"))]
    if rows.empty:
        return None
    lines = []
    for row in rows.itertuples():
        before, metric = row.value - row.change, METRICS[row.metric]
        is_clear, is_worse = row.change_low > 0 or row.change_high < 0, metric.worsening(row.value, row.change) > 0
        trend = ("a cost" if is_worse else "a gain") if is_clear else "no clear change"
        scale, unit = (100 / before, "%") if row.metric == "perplexity" else (1, metric.change_unit)
        change = figure(*(scale * each for each in (row.change, row.change_low, row.change_high)))
        place = f"{row.benchmark}, {row.attribute}" if len(set(rows.attribute) - {"none"}) > 1 else row.benchmark
        lines.append((f"{metric.meaning} ({place})", f"{number(before)} → {number(row.value)}", change + unit, trend))
    table = pd.DataFrame(lines, columns=["measure", "before → after", "change", "trend"])
    costs = (table.trend == "a cost").sum()
    sentence = (
        f"A broken model has no bias either, so these check that it still works. Of {len(table)} measures, "
        f"{costs or 'none'} clearly got worse. Perplexity is how surprised the model is by ordinary text."
    )
    breach = [line for line in run.record["verdict"] if line.startswith(BREACH)]
    return Answer("What did the edit cost?", [sentence, *breach], None, {"": table})
