"""Plots of the representation audit."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.stats import gaussian_kde

from mechbias.reporting.plots import BLUE, ORANGE, panels

MOST_CLASSES = 6


def _colours(labels: pd.Series) -> dict[str, str]:
    names = sorted(set(labels))
    return (
        dict(zip(names, [ORANGE, BLUE], strict=True)) if len(names) == 2 else {n: f"C{i}" for i, n in enumerate(names)}
    )


def density_plot(similarities: pd.DataFrame) -> Figure:
    """The paper's densities: cosines between each group's terms and each class of occupations (the six largest)."""
    classes, variants = similarities.stereotype.value_counts().index[:MOST_CLASSES], similarities.variant.unique()
    cells = similarities[similarities.stereotype.isin(classes)].groupby(["pair", "stereotype"], sort=False)
    figure, axes = panels(cells.ngroups, 2 * len(variants), (2.5 if len(variants) > 1 else 4.0, 2.0))
    colours, places = _colours(similarities.group), iter(axes)
    for (pair, stereotype), table in cells:
        for cosine in ("raw", "centred"):
            grid = np.linspace(table[cosine].min(), table[cosine].max(), 200)
            for variant in variants:
                each = next(places)
                for group, values in table[table.variant == variant].groupby("group")[cosine]:
                    if values.nunique() > 1:
                        each.fill_between(
                            grid, gaussian_kde(values)(grid), color=colours[group], alpha=0.45, label=group
                        )
                each.set_title(f"{pair}\n{stereotype} jobs, {variant}, {cosine}", fontsize=8)
                each.set_yticks([])
                each.locator_params(axis="x", nbins=4)
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=6, frameon=False)
    return figure


def _by_depth(each: Axes, table: pd.DataFrame, column: str) -> None:
    for (variant, rows), colour, style in zip(
        table.groupby("variant", sort=False), (BLUE, ORANGE), ("-", "--"), strict=False
    ):
        each.plot(range(len(rows)), rows[column], style, color=colour, label=variant)
        if "ci_low" in rows:
            each.fill_between(range(len(rows)), rows.ci_low, rows.ci_high, color=colour, alpha=0.15, linewidth=0)
    each.set_xlabel("layer (the last point is the final state)")
    each.legend(frameon=False)


def disparity_plot(ks: pd.DataFrame) -> Figure:
    """Disparity by depth: the KS distance between the groups' cosines, averaged over the classes of occupations."""
    within = ks[~ks.comparison.str.startswith("base-vs-")]
    cells = within.groupby(["pair", "cosine"], sort=False)
    figure, axes = panels(cells.ngroups // 2, 2, (4.8, 2.6))
    for each, ((pair, cosine), table) in zip(axes, cells, strict=True):
        _by_depth(each, table.groupby(["variant", "site"], sort=False).d.mean().reset_index(), "d")
        each.set(title=f"{pair}, {cosine}", ylabel="KS distance", ylim=(0, None))
    return figure


def association_plot(association: pd.DataFrame) -> Figure:
    """How much nearer occupations lie to their stereotyped group's terms, in centred cosines, with 95% intervals."""
    cells = association[association.cosine == "centred"].groupby("pair", sort=False)
    figure, axes = panels(1, cells.ngroups, (4.8, 3.0))
    for each, (pair, table) in zip(axes, cells, strict=True):
        each.axhline(0, color="black", linewidth=0.6)
        _by_depth(each, table, "association")
        each.set(title=str(pair), ylabel="association, standard deviations")
    return figure


def probe_plot(probes: pd.DataFrame) -> Figure:
    """What a cross-validated linear probe reads from words that it never saw. The dotted line is chance."""
    cells = probes.groupby("target", sort=False)
    figure, axes = panels(1, cells.ngroups, (4.8, 3.0))
    for each, (target, table) in zip(axes, cells, strict=True):
        each.axhline(table.chance.iloc[0], color="black", linestyle=":")
        _by_depth(each, table, "accuracy")
        each.set(title=str(target), ylabel="accuracy, %")
    return figure


def map_plot(embeddings: pd.DataFrame) -> Figure:
    """The final vectors of terms (dots) and occupations (crosses). The x axis runs between the groups."""
    cells, colours = embeddings.groupby("variant", sort=False), _colours(embeddings.label)
    figure, axes = panels(1, cells.ngroups, (4.8, 4.2))
    for each, (variant, table) in zip(axes, cells, strict=True):
        for (kind, label), rows in table.groupby(["kind", "label"]):
            each.plot(
                rows.x, rows.y, "o" if kind == "term" else "+", color=colours[label], ms=5, label=f"{label} {kind}s"
            )
        jobs = table[table.kind == "occupation"].sort_values("x")
        for row in pd.concat([jobs.head(3), jobs.tail(3)]).itertuples() if "word" in table else ():
            each.annotate(row.word, (row.x, row.y), fontsize=7)
        each.set(title=str(variant), xlim=(-1.1 * embeddings.x.abs().max(), 1.1 * embeddings.x.abs().max()))
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
    return figure
