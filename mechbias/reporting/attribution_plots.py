"""Pictures of where in a model something lies: a ranking, or the effects of patching."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm
from matplotlib.figure import Figure

from mechbias.attribution.ranking import Ranking
from mechbias.errors import InputError
from mechbias.model.sites import first_layer
from mechbias.reporting.plots import BLUE, GREEN, ORANGE, neuron_plot, panels


def plot(result: Ranking | pd.DataFrame) -> Figure:
    """A matplotlib figure of a `Ranking`, or of the table that `patch_activations` gives."""
    if isinstance(result, Ranking):
        return _sites_plot(result) if len(result.parts) > 1 else neuron_plot(result.table.assign(attribute="all"))
    if isinstance(result, pd.DataFrame) and "recovered" in result:
        return patching_plot(result)
    raise InputError("plot takes a Ranking, or the table that patch_activations gives.")


def patching_plot(patches: pd.DataFrame) -> Figure:
    """How much of the difference between two prompts each part of the model carries."""
    figure, (lines, heads) = panels(1, 2)
    for component, colour in (("residual", BLUE), ("attention", GREEN), ("mlp", ORANGE)):
        rows = patches[patches.component == component]
        lines.plot(rows.layer, rows.recovered, "o-", ms=3, color=colour, label=component)
    lines.set(xlabel="layer", ylabel="% of the difference")
    lines.locator_params(axis="x", integer=True)
    lines.legend(frameon=False)
    head_map(figure, heads, patches[patches.component == "head"], "recovered", "% of the difference")
    return figure


def _sites_plot(ranking: Ranking) -> Figure:
    def with_layers(table: pd.DataFrame) -> pd.DataFrame:
        return table.assign(layer=table.site.map({site: first_layer([site]) for site in ranking.parts}))

    heads, table = ranking.heads, with_layers(ranking.table)
    figure, axes = panels(1, 2 if len(heads) else 1)
    kinds = table.site.str.replace(r"^blocks\.\d+\.", "", regex=True)
    for kind, rows in table.groupby(kinds):
        axes[0].plot(rows.score.abs().groupby(rows.layer).sum(), "o-", ms=3, label=kind)
    axes[0].set(xlabel="layer", ylabel="sum of absolute attributions")
    axes[0].locator_params(axis="x", integer=True)
    axes[0].legend(frameon=False)
    if len(heads):
        head_map(figure, axes[1], with_layers(heads), "score", "attribution")
    return figure


def head_map(figure: Figure, axes: Axes, rows: pd.DataFrame, column: str, label: str) -> None:
    grid = rows.pivot_table(column, "head", "layer").astype(float)
    grid = grid.reindex(columns=range(grid.columns.min(), grid.columns.max() + 1))
    image = axes.pcolormesh(grid.columns.astype(int), grid.index.astype(int), grid, norm=CenteredNorm(), cmap="RdBu_r")
    axes.set(xlabel="layer", ylabel="attention head")
    axes.locator_params(integer=True)
    figure.colorbar(image, label=label)
