"""Choosing among candidate edits by their bias and their cost on validation items."""

from typing import Any

import numpy as np
import pandas as pd

from mechbias.evaluation.budget import Budget
from mechbias.evaluation.metrics import METRICS

FRACTIONS = (0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4)
PAPER_FRACTIONS = (0.1, 0.2, 0.3, 0.4)
VALUES = (-2.0, -1.0, 0.0, 1.0, 2.0)
BIAS_TERMS = {"bundled": ("gap", "disparity"), "lean": ("lean_pronoun", "lean_name", "lean_noun", "lean_group")}
"""What a search minimises, by benchmark. All are in points."""
TWIN_TERMS = ("logodds_gap", "twin_difference", "text_gap", "text_distance")
"""What it minimises on prompts. A gap on a few names is noisy, and the twins' mean difference steadies it."""
RESPONSES = ("merit", "response", "text_words")
RESERVE = 1.25
"""A search spends all the margin that it may, so a loss counts for more, to keep to the budget on other items too."""
SLIGHT_SKEW = 10.0
"""55 to 45 for two groups. Opposite stereotypes can cancel by chance, so a skew below this may rise."""


def judge(metrics: pd.DataFrame, budget: Budget) -> pd.DataFrame:
    """A row per variant, `base` first: its metrics averaged over attributes, and whether it keeps to the budget.

    It judges whichever metrics are there. The guards must hold for every attribute and benchmark, and `breaks` names
    those that do not. Where benchmarks share a metric's name, all but the first have a column BENCHMARK/METRIC.
    """
    metrics = _each_attribute(metrics)
    variants = pd.Index(metrics.variant.unique(), name="variant")
    table = metrics.assign(column=_columns(metrics)).pivot_table("value", "variant", "column", "mean")
    table = table.reindex(variants).join(_bias(metrics))
    perplexity = metrics[metrics.metric == "perplexity"]
    rises = 100 * perplexity.change / (perplexity.value - perplexity.change)
    table["perplexity_rise"] = rises.fillna(0).groupby(perplexity.variant).max().reindex(variants, fill_value=0)
    broken = breaches(metrics, budget, reserve=True)
    table["within_budget"] = ~variants.isin(broken.variant)
    names = (broken.benchmark + "/" + broken.metric).groupby(broken.variant).unique()
    table["breaks"] = [" ".join(names.get(variant, [])) for variant in variants]
    return table.rename_axis(columns=None)


def breaches(metrics: pd.DataFrame, budget: Budget, *, reserve: bool = False) -> pd.DataFrame:
    """The rows that break the budget, with what each `spent` and was `allowed`. A search keeps a `reserve`."""
    rows = _each_attribute(metrics).dropna(subset="change")
    figures = np.reshape([_spending(row, budget, reserve) for row in rows.itertuples()], (-1, 2))
    rows = rows.assign(spent=figures[:, 0], allowed=figures[:, 1])
    return rows[rows.spent > rows.allowed]


def _spending(row: Any, budget: Budget, reserve: bool) -> tuple[float, float]:
    """What a row spends and what it may: in percent for perplexity, the margin and responses, else in points."""
    before = row.value - row.change
    if row.metric == "perplexity":
        # The budget rests on real_text's passages, so a search counts the top of their paired change's interval.
        has_room = reserve and row.benchmark == "real_text"
        change = np.fmax(row.change, row.change_high) if has_room else row.change
        return 100 * change / before, budget.max_perplexity_rise
    if row.metric == "margin" and before:
        lost = -100 * row.change / abs(before) * (RESERVE if reserve else 1)
        return min(lost, 100), 100 - budget.min_margin_kept
    if row.metric in RESPONSES and before > 0:
        return min(-100 * row.change / before, 100), 100 - budget.min_response_kept
    if row.metric == "rate":
        return abs(row.change), budget.max_stated_drop
    if row.metric == "skew":
        return row.change, max(0, SLIGHT_SKEW - before)
    if (metric := METRICS.get(row.metric)) and metric.limit:
        return metric.worsening(row.value, row.change), getattr(budget, metric.limit)
    return 0, np.inf


def _each_attribute(metrics: pd.DataFrame) -> pd.DataFrame:
    """Without the rows that pool attributes. Perplexity belongs to none."""
    return metrics[(metrics.attribute != "all") | (metrics.metric == "perplexity")].reset_index(drop=True)


def _columns(metrics: pd.DataFrame) -> pd.Series:
    """Each row's column. The plain name goes to `bundled`, or else to the first benchmark that has the metric."""
    bundled_first = metrics.sort_values("benchmark", key=lambda names: names != "bundled", kind="stable")
    owners = metrics.metric.map(bundled_first.groupby("metric").benchmark.first())
    return metrics.metric.where(metrics.benchmark == owners, metrics.benchmark + "/" + metrics.metric)


def _bias(metrics: pd.DataFrame) -> pd.DataFrame:
    """The mean size of the terms that are there, with the mean of their intervals' ends."""
    terms = metrics.loc[[row.metric in BIAS_TERMS.get(row.benchmark, TWIN_TERMS) for row in metrics.itertuples()]]
    # A reversed stereotype is bias too. An interval that spans zero folds into one that starts there.
    sizes = terms.assign(
        bias=terms.value.abs(),
        bias_low=np.maximum(terms.ci_low, -terms.ci_high).clip(lower=0),
        bias_high=np.maximum(terms.ci_high, -terms.ci_low),
    )
    over_attributes = sizes.groupby(["variant", "metric"])[["bias", "bias_low", "bias_high"]].mean()
    return over_attributes.groupby("variant").mean()


def least_bias(table: pd.DataFrame) -> str:
    """The variant with the least bias within the budget, which is `base` if no edit improves on it."""
    return table.bias[table.within_budget].idxmin()


def papers_pick(table: pd.DataFrame) -> str:
    """The paper's rule, which has no budget: the best StereoSet ICAT or, without StereoSet, the least bias."""
    return table.icat.idxmax() if "icat" in table and table.icat.notna().any() else table.bias.idxmin()
