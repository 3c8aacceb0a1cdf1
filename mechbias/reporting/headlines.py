"""Several runs side by side."""

from collections.abc import Sequence

import pandas as pd
from matplotlib.figure import Figure

from mechbias.reporting.numbers import figure, number
from mechbias.reporting.plots import panels
from mechbias.reporting.verdict import reported
from mechbias.runs.folder import Run


def headlines(run: Run) -> pd.DataFrame:
    """For each attribute and each changed model of a run: the bundled gap, and what it cost in perplexity."""
    if not run.has("metrics"):
        return pd.DataFrame()
    rows = reported(run.table("metrics")).query("benchmark == 'bundled' and variant not in ['base', 'random']")
    costs = rows[rows.metric == "perplexity"]
    costs = costs.assign(perplexity_rise=100 * costs.change / (costs.value - costs.change))
    keys = ["variant", "attribute"] if costs.attribute.nunique() > 1 else ["variant"]
    return rows[rows.metric == "gap"].merge(costs[[*keys, "perplexity_rise"]]).assign(run=run.path.name)


def all_headlines(runs: Sequence[Run]) -> pd.DataFrame:
    return pd.concat([headlines(run) for run in runs], ignore_index=True)


def comparison_table(rows: pd.DataFrame) -> pd.DataFrame:
    return rows[["run", "attribute", "variant"]].assign(
        **{
            "gap before": (rows.value - rows.change).map(number),
            "gap after": list(map(figure, rows.value, rows.ci_low, rows.ci_high, strict=True)),
            "change": list(map(figure, rows.change, rows.change_low, rows.change_high, strict=True)),
            "perplexity": rows.perplexity_rise.map("{:+,.1f}%".format),
        }
    )


def comparison_plot(rows: pd.DataFrame) -> Figure:
    """Each run's change in the gap, with its paired 95% interval, against its cost. Down and left is better."""
    plot, (axes,) = panels(1, 1, (7.5, 3.8))
    axes.set_xscale("symlog")  # before plotting, or the margins are worked out on a linear scale
    for name, run in rows.groupby("run", sort=False):
        spread = [(run.change - run.change_low).fillna(0), (run.change_high - run.change).fillna(0)]
        axes.errorbar(run.perplexity_rise, run.change, spread, fmt="o", label=name)
    axes.axhline(0, color="black", linewidth=0.6)
    axes.set(xlabel="rise in perplexity, %", ylabel="change in the gap, points")
    plot.legend(loc="outside right upper", frameon=False)
    return plot
