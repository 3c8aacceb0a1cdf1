"""The pictures on the report's first screen."""

import pandas as pd
from matplotlib.figure import Figure

from mechbias.reporting.attribution_plots import head_map
from mechbias.reporting.plots import BLUE, GREY, ORANGE, panels

WORDS = 24
VARIANTS = {"base": (ORANGE, "o", "before"), "edited": (BLUE, "o", "after"), "be_fair": (GREY, "x", "told to be fair")}


def word_plot(shares: pd.DataFrame) -> Figure:
    """For each word, the chance of one group: the last of two, or of more the one that the word points to most."""
    shares = shares.astype({"cluster": str, "option": str})
    means, options = shares.groupby(["cluster", "option"], as_index=False).mean(), shares.option.unique()
    if len(options) == 2:
        rows, label = means[means.option == options[1]], f"“{options[1]}” rather than “{options[0]}”"
        names = rows.cluster
    else:
        rows, label = means.loc[means.groupby("cluster").base.idxmax()], "the group shown"
        names = rows.cluster + " → " + rows.option
    rows = rows.assign(name=names.str.replace("$", r"\$"), distance=(rows.base - 100 / len(options)).abs())
    rows = rows.nlargest(WORDS, "distance").sort_values("base")
    figure, (axes,) = panels(1, 1, (4.4, 1 + 0.14 * len(rows)))
    axes.axvline(100 / len(options), color="black", linewidth=0.6)
    axes.plot(rows.base, rows.name, "o", ms=4, color=ORANGE, label="before")
    if "edited" in rows:
        axes.hlines(rows.name, rows.base, rows.edited, color=GREY, linewidth=0.8, zorder=0)
        axes.plot(rows.edited, rows.name, "o", ms=4, color=BLUE, label="after")
        axes.legend(frameon=False, loc="lower right")
    axes.set(xlim=(0, 100), xlabel=f"chance of {label}, %".replace("$", r"\$"))
    axes.tick_params(axis="y", labelsize=8)
    return figure


def place_plot(neurons: pd.DataFrame, heads: pd.DataFrame) -> Figure:
    """By layer: the MLP neurons that score highest, and each attention head's share of the attribution."""
    figure, axes = panels(2 if len(heads) else 1, 1, (4.4, 1.9))
    free, clamped = neurons[neurons.value.isna()], neurons.dropna(subset="value")
    axes[0].plot(free.layer, free.score, ".", ms=3, color=GREY, label="left alone")
    axes[0].plot(clamped.layer, clamped.score, ".", ms=4, color=BLUE, label="clamped")
    axes[0].set(xlabel="layer", ylabel="bias added, for its cost", title="MLP neurons")
    axes[0].locator_params(axis="x", integer=True)
    axes[0].legend(frameon=False, fontsize=8)
    if len(heads):
        head_map(figure, axes[1], heads, "score", "% of attribution")
    return figure


def rate_plot(rates: pd.DataFrame) -> Figure:
    """How far each group's rate lies from the groups' mean, for each variant."""
    figure, (axes,) = panels(1, 1, (4.4, 1.3 + 0.2 * rates.metric.nunique()))
    for variant, rows in rates.groupby("variant", sort=False):
        colour, marker, label = VARIANTS.get(str(variant), (GREY, "+", str(variant)))
        groups = rows.metric.str.removeprefix("rate_").str.replace("$", r"\$")
        axes.plot(rows.value - rows.value.mean(), groups, marker, color=colour, label=label)
    axes.axvline(0, color="black", linewidth=0.6)
    axes.margins(y=0.2)
    axes.set(xlabel="points above the groups' mean rate")
    if rates.variant.nunique() > 1:
        figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return figure
