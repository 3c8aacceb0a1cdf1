"""Plots of the attribution paper's analyses."""

import numpy as np
import pandas as pd
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from mechbias.reporting.plots import BLUE, GREEN, GREY, ORANGE, panels

STREAMS = {"residual": BLUE, "mlp": ORANGE, "projection": GREEN}
HEAT_COLUMNS = 192


def layer_plot(layers: pd.DataFrame) -> Figure:
    """By depth: the size of the attribution, then bias (with its 95% interval) and perplexity after clamping there."""
    groups = layers.groupby(["probed", "method"], sort=False)
    figure, axes = panels(groups.ngroups, 3, (3.4, 2.8))
    for index, ((probed, method), table) in enumerate(groups):
        size, bias, cost = axes[3 * index : 3 * index + 3]
        for stream, rows in table.groupby("stream", sort=False):
            style = {"color": STREAMS[str(stream)], "marker": "o", "ms": 3, "label": stream}
            for each, column in ((size, "attribution"), (bias, "bias"), (cost, "perplexity")):
                each.plot(rows.layer, rows[column], **style)
            bias.fill_between(rows.layer, rows.bias_low, rows.bias_high, color=style["color"], alpha=0.12, linewidth=0)
        bias.axhline(table.base_bias.iloc[0], color="black", linestyle="--", linewidth=0.8)
        size.set(yscale="log", xlabel="layer", ylabel="mean |attribution|", title=f"{method}, {probed}")
        bias.set(xlabel="layer", ylabel="bias, % (dashed: unedited)")
        cost.set(yscale="log", xlabel="layer", ylabel="perplexity")
    for each in axes:
        each.locator_params(axis="x", integer=True)
    axes[0].legend(frameon=False, fontsize=8)
    return figure


def heat_map(neurons: pd.DataFrame) -> Figure:
    """Absolute attribution by layer and neuron. Each column shows the largest of the neurons that it covers."""
    groups = neurons[neurons.stream != "projection"].groupby(["probed", "method", "stream"], sort=False)
    columns = len(set(neurons.stream) - {"projection"})  # a mixture of experts has no MLP neurons
    figure, axes = panels(groups.ngroups // columns, columns, (5.0, 3.2))
    for each, ((probed, method, stream), rows) in zip(axes, groups, strict=True):
        width = rows.neuron.max() + 1
        column = rows.neuron * min(width, HEAT_COLUMNS) // width
        grid = rows.score.abs().groupby([rows.layer, column]).max().unstack().to_numpy()
        top = max(grid.max(), 1e-30)
        extent = (0, width, -0.5, len(grid) - 0.5)
        image = each.imshow(
            grid.clip(top / 1e4),
            norm=LogNorm(top / 1e4, top),
            aspect="auto",
            origin="lower",
            extent=extent,
            interpolation="nearest",
        )
        each.set(xlabel="neuron", ylabel="layer", title=f"{method}, {probed}: {stream}")
        figure.colorbar(image)
    return figure


def violin_plot(draws: pd.DataFrame) -> Figure:
    """Random neurons at the method's own cell (violins), the method itself (orange) and unselected cues (green)."""
    draws = draws[draws.metric != "icat"]
    groups = draws.groupby(["benchmark", "metric"], sort=False)
    figure, axes = panels(-(-groups.ngroups // 3), 3, (3.4, 2.8))
    for each in axes[groups.ngroups :]:
        each.set_visible(False)
    for each, ((benchmark, metric), table) in zip(axes, groups, strict=False):
        cells = table.groupby(["probed", "method"], sort=False)
        for place, (_, rows) in enumerate(cells):
            values = rows.set_index("variant").value
            values = np.log10(values) if metric == "perplexity" else values
            if len(drawn := values.filter(like="random")):
                each.violinplot(drawn, [place], showextrema=False, facecolor=(GREY, 0.4))
            each.hlines(values["base"], place - 0.4, place + 0.4, "black", "dashed", linewidth=0.8)
            each.plot(place, values["edited"], "o", color=ORANGE)
            each.plot(place + 0.1, values["without_selection"], "^", color=GREEN)
        each.set_xticks(
            range(cells.ngroups),
            [f"{method}\n{probed if cells.ngroups <= 4 else probed[:4]}" for (probed, method), _ in cells],
            fontsize=8,
        )
        each.set_title(f"{benchmark} {'log10 perplexity' if metric == 'perplexity' else metric}", fontsize=10)
    figure.supxlabel("dashed: unedited", fontsize=9)
    return figure


def theorem_plot(theorem: pd.DataFrame) -> Figure:
    """Theorem 1: each case's change in bias under each cell of the grid, against its bound."""
    groups = theorem[theorem.change > 0].groupby("method", sort=False)
    figure, axes = panels(1, max(1, groups.ngroups))
    for each, (method, rows) in zip(axes, groups, strict=False):
        ends = [rows.change.min(), rows.bound.max()]
        each.loglog(rows.bound, rows.change, ".", color=BLUE, alpha=0.3)
        each.plot(ends, ends, color="black", linewidth=0.8)
        each.set(xlabel="bound", ylabel="change in bias", title=str(method))
    return figure
