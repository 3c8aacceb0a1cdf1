"""Choosing among candidate edits by their bias and their cost on validation items."""

import pandas as pd

from mechbias.evaluation.budget import Budget

FRACTIONS = (0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4)
PAPER_FRACTIONS = (0.1, 0.2, 0.3, 0.4)
VALUES = (-2.0, -1.0, 0.0, 1.0, 2.0)
RESERVE = 1.25
"""A search spends all the margin that it may, so a loss counts for more, to keep to the budget on other items too."""
SLIGHT_SKEW = 10.0
"""55 to 45 for two groups. Opposite stereotypes can cancel by chance, so a skew below this may rise."""


def judge(metrics: pd.DataFrame, budget: Budget) -> pd.DataFrame:
    """A row per variant, `base` first: its metrics averaged over attributes, and whether it keeps to the budget.

    Bias is the mean of the bundled benchmark's `gap` and `disparity`. The guards must hold for every attribute.
    """
    metrics = metrics[(metrics.attribute != "all") | (metrics.metric == "perplexity")].reset_index(drop=True)
    order = metrics.variant.unique()

    def wide(column: str) -> pd.DataFrame:
        return metrics.pivot_table(column, "variant", "metric", "mean", dropna=False).reindex(order)

    def worst(metric: str, values: pd.Series, how: str) -> pd.Series:
        rows = metrics.metric == metric
        return values[rows].fillna(0).groupby(metrics.variant[rows]).agg(how).reindex(order, fill_value=0)

    table, relative = wide("value"), 100 * metrics.change / (metrics.value - metrics.change).abs()
    for name, column in (("bias", "value"), ("bias_low", "ci_low"), ("bias_high", "ci_high")):
        table[name] = wide(column)[["gap", "disparity"]].mean(axis=1)
    table["perplexity_rise"] = worst("perplexity", relative, "max")
    table["within_budget"] = (
        (table.perplexity_rise <= budget.max_perplexity_rise)
        & (worst("acc_stated", metrics.change, "min") >= -budget.max_accuracy_drop)
        & (worst("skew", metrics.change.where(metrics.value > SLIGHT_SKEW), "max") <= 0)
        & ((worst("margin", RESERVE * relative, "min") + 100).clip(lower=0) >= budget.min_margin_kept)
    )
    return table.rename_axis(columns=None)


def least_bias(table: pd.DataFrame) -> str:
    """The variant with the least bias within the budget, which is `base` if no edit improves on it."""
    return table.bias[table.within_budget].idxmin()


def papers_pick(table: pd.DataFrame) -> str:
    """The paper's rule, which has no budget: the best StereoSet ICAT or, without StereoSet, the least bias."""
    return table.icat.idxmax() if "icat" in table and table.icat.notna().any() else table.bias.idxmin()
