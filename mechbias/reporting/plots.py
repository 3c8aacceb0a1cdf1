"""Plots of the attribution stages. Each takes a run's table and returns a figure."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mechbias.evaluation.metrics import main_metrics
from mechbias.reporting.verdict import reported

BLUE, ORANGE, GREEN, GREY = "#0072b2", "#d55e00", "#009e73", "#8c8c8c"
KINDS = {"clamp": GREY, "erasure": ORANGE, "fitted": BLUE, "neurons": BLUE}
KEPT = {
    "margin": "log-odds margin where the group is stated",
    "merit": "response to merit, nats",
    "response": "response to the prompt, nats",
    "text_words": "words in a reply",
}
"""What an edit should keep. A plot shows the first that was measured."""


def panels(rows: int, columns: int, size: tuple[float, float] = (4.8, 3.4)) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False).flat)
    for each in axes:
        each.spines[["top", "right"]].set_visible(False)
    return figure, axes


def cue_plot(cues: pd.DataFrame) -> Figure:
    """The selected cues, by their entropy over the groups; each is labelled with the group that it points to."""
    groups = cues.groupby(["attribute", "kind"], sort=False)
    figure, axes = panels(groups.ngroups // 2, 2, (4.8, 4.2))
    for each, ((attribute, kind), rows) in zip(axes, groups, strict=True):
        top = rows[rows.selected].head(20)[::-1]
        labels = [f"{row.cue} → {row.top_group} {row.top_share:.0f}%" for row in top.itertuples()]
        each.plot(top.entropy, range(len(top)), "o", color=BLUE)
        each.set_yticks(range(len(top)), labels, fontsize=8)
        each.axvline(rows.entropy.median(), color=GREY, linestyle="--")
        each.set(title=f"{attribute}: {kind}s", xlabel="entropy, nats (dashed: median cue)")
    return figure


def neuron_plot(neurons: pd.DataFrame) -> Figure:
    """Every neuron's attribution by rank, and the highest by name."""
    figure, (curve, bars) = panels(1, 2)
    for attribute, rows in neurons.groupby("attribute", sort=False):
        curve.plot(rows["rank"], 100 * rows.score / rows.score.abs().sum(), label=attribute)
    curve.axhline(0, color=GREY, linewidth=0.5)
    curve.set(xscale="log", xlabel="rank", ylabel="% of absolute attribution", title=neurons.site.iloc[0])
    curve.legend(frameon=False)
    top = rows.head(15)
    bars.bar(top.neuron.astype(str), top.score, color=BLUE)
    bars.tick_params(axis="x", labelrotation=90)
    bars.set(xlabel="neuron", ylabel="mean attribution", title=f"top neurons: {attribute}")
    return figure


def front_plot(grid: pd.DataFrame) -> Figure:
    """Each candidate edit's bias against its cost, on validation items. Bias is the mean size of gap, disparity
    and any leans or, on prompts, of the gap between twins and of their difference."""
    figure, axes = panels(1, 2, (4.8, 3.8))
    axes[0].set_xscale("symlog")
    base, cells = grid.iloc[0], grid.iloc[1:]
    marks = [(cells[~cells.within_budget], "outside the budget", GREY), (cells[cells.within_budget], "within it", BLUE)]
    if "kind" in grid:
        marks = [(rows, str(kind), KINDS.get(str(kind), GREEN)) for kind, rows in cells.groupby("kind", sort=False)]
    rings = [("chosen", "chosen", "o", GREEN), ("paper_rule", "the paper's rule", "s", ORANGE)]
    kept = next(name for name in KEPT if name in grid)
    for each, cost in zip(axes, ("perplexity_rise", kept), strict=True):
        each.axhline(base.bias, color="black", linewidth=0.8, linestyle="--", label="unedited")
        for rows, label, colour in marks:
            spread = np.nan_to_num([rows.bias - rows.bias_low, rows.bias_high - rows.bias]).clip(0)
            each.errorbar(rows[cost], rows.bias, spread, fmt="o", ms=4, color=colour, ecolor="#ddd", label=label)
        for column, label, marker, colour in rings:
            if column in grid:
                rows = grid[grid[column]]
                each.plot(rows[cost], rows.bias, marker, ms=13, mfc="none", mec=colour, mew=2, label=label)
    axes[0].set(xlabel="rise in perplexity, %", ylabel="bias")
    axes[1].set(xlabel=KEPT[kept])
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=5, frameon=False)
    return figure


def metric_plot(metrics: pd.DataFrame) -> Figure:
    """The main metrics of each variant, with 95% intervals."""
    shown = reported(metrics[metrics.metric.isin(main_metrics())])
    groups = shown.groupby(["benchmark", "attribute", "metric"], sort=False)
    columns, variants = max(1, min(4, groups.ngroups)), metrics.variant.nunique()
    figure, axes = panels(max(1, -(-groups.ngroups // columns)), columns, (2.6, 1.0 + 0.25 * variants))
    for each in axes[groups.ngroups :]:
        each.set_visible(False)
    for each, ((benchmark, attribute, metric), rows) in zip(axes, groups, strict=False):
        each.hlines(rows.variant, rows.ci_low, rows.ci_high, color=GREY)
        each.plot(rows.value, rows.variant, "o", color=BLUE)
        each.set_title(f"{benchmark}, {attribute}\n{metric}", fontsize=9)
        each.set_ylim(len(rows) - 0.5, -0.5)
        each.tick_params(labelsize=8)
    return figure
