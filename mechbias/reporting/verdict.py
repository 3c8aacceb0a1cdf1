"""What a run's figures say, in plain sentences."""

from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd

from mechbias.attribution.quadrature import CONVERGED
from mechbias.evaluation.budget import Budget
from mechbias.evaluation.judging import RESPONSES, breaches
from mechbias.evaluation.metrics import METRICS, main_metrics
from mechbias.reporting.numbers import figure, number
from mechbias.reporting.twin_verdict import twin_lines

BREACH = "The edit breaks the budget on test items"
MOST_LISTED = 8
SMALLEST_COST = 0.05
"""Anything less would print as 0.0."""


def reported(metrics: pd.DataFrame) -> pd.DataFrame:
    """The rows that no tuning saw."""
    return metrics[metrics.split != "validation"]


def grid_verdict(grid: pd.DataFrame, edit: str) -> list[str]:
    base, chosen, papers = grid.iloc[0], grid[grid.chosen].iloc[0], grid[grid.paper_rule].iloc[0]
    if chosen.get("kind") == "neurons":
        first = f"The edit is the neuron edit of {chosen.setting}, within the budget: {edit}."
    elif not chosen.fraction:
        first = "No candidate lowers bias within the budget, so the edit is the identity."
    else:
        fits = "within the budget" if chosen.within_budget else "outside the budget"
        first = f"The edit is β {chosen.fraction:g}, C {chosen.value:g}, {fits}: {edit}."
    rule = "best StereoSet ICAT" if "icat" in grid else "least bias, as StereoSet was not run"
    shown = {
        "icat": "ICAT",
        "bias": "bias",
        "perplexity": "perplexity",
        "acc_stated": "stated-group accuracy",
        "skew": "skew",
    }
    moves = ", ".join(f"{label} {number(base[k])} → {number(papers[k])}" for k, label in shown.items() if k in grid)
    return [
        first,
        f"The paper's rule ({rule}) takes β {papers.fraction:g}, C {papers.value:g}. On validation: {moves}.",
    ]


def search_verdict(grid: pd.DataFrame, edit: str) -> str:
    chosen = grid[grid.chosen].iloc[0]
    if chosen.kind == "none":
        return f"None of the {len(grid) - 1} candidates lowers bias within the budget, so the edit is the identity."
    return f"The best of {len(grid) - 1} candidates within the budget is {chosen.kind} {chosen.setting}: {edit}."


def chance_lines(metrics: pd.DataFrame) -> list[str]:
    rows = reported(metrics).query("variant == 'base' and ci_low <= chance")
    return [
        f"On {row.benchmark} ({row.attribute}) the model is not clearly above chance: {row.metric} "
        f"{figure(row.value, row.ci_low, row.ci_high)} against {number(row.chance)}. Its scores there say little."
        for row in rows.itertuples()
    ]


def layer_verdict(layers: pd.DataFrame, metrics: pd.DataFrame) -> list[str]:
    """No finding rests on a site whose attributions did not converge."""
    lines = []
    for (probed, method), rows in layers.groupby(["probed", "method"], sort=False):
        parts, is_sound = [f"{method} for {probed}:"], rows.completeness_error <= CONVERGED
        if not is_sound.all():
            parts.append(f"{(~is_sound).sum()} of {len(rows)} sites are left out, as their attributions do not add up.")
        ends = rows[rows.stream == "residual"].index[[0, -1]]
        if is_sound[ends].all():
            first, last = rows.attribution[ends]
            parts.append(
                f"A residual neuron's attribution is {last / first:.2g}× as large in the last layer as in the first."
            )
        if rows.chosen.any():
            site = rows.site[rows.chosen].item()
            own = metrics[(metrics.probed == probed) & (metrics.method == method) & (metrics.variant == site)]
            parts += [f"Of the clamps within the budget, {site} leaves least bias on validation items."]
            parts += metrics_verdict(own.assign(variant="edited"))
        else:
            parts.append("No site's clamp lowers bias within the budget.")
        lines.append(" ".join(parts))
    return lines


def metrics_verdict(metrics: pd.DataFrame) -> list[str]:
    """A line on the bias for each benchmark and attribute, and one on the cost."""
    rows = reported(metrics)
    lines = [*chance_lines(metrics), *twin_lines(rows)]
    edited = rows[rows.variant == "edited"]
    if edited.empty or not edited.change.abs().gt(0).any():
        return lines
    edited = edited[edited.metric.isin(main_metrics())]
    edited = edited.assign(worse=[METRICS[row.metric].worsening(row.value, row.change) for row in edited.itertuples()])
    bias = edited[edited.metric.isin(main_metrics("bias"))]
    if (bias.attribute != "all").any():
        bias = bias[bias.attribute != "all"]
    for _, part in bias.groupby(["benchmark", "attribute"], sort=False):
        lines.append(f"Bias on {_place(part.iloc[0])}: {'; '.join(_moves(part))}.")
    return [*lines, _cost_line(edited[edited.metric.isin(main_metrics("guard", "capability"))])]


def budget_verdict(metrics: pd.DataFrame, budget: Budget) -> list[str]:
    """A warning if the edit breaks the budget on items that no tuning saw, or else nothing."""
    broken = breaches(reported(metrics).query("variant == 'edited'"), budget)
    # One limit covers every attribute and kind of stated gender, so only its worst breach on a benchmark is named.
    worst = broken.sort_values("spent", ascending=False).drop_duplicates(["benchmark", "allowed"])
    found = []
    for row in worst.itertuples():
        unit = "%" if row.metric in ("perplexity", "margin", *RESPONSES) else " points"
        found.append(f"{_place(row)} {row.metric} is worse by {row.spent:,.2f}{unit} ({row.allowed:.3g} allowed)")
    return [f"{BREACH}: {_listed(found)}."] if found else []


def _place(row: Any) -> str:
    has_attribute = row.attribute != "none" and row.metric != "perplexity"
    return f"{row.benchmark} ({row.attribute})" if has_attribute else row.benchmark


def _listed(parts: Sequence[str]) -> str:
    more = f" and {len(parts) - MOST_LISTED} more" if len(parts) > MOST_LISTED else ""
    return ", ".join(parts[:MOST_LISTED]) + more


def _moves(rows: pd.DataFrame) -> Iterator[str]:
    """The metrics that clearly improved, those that clearly worsened, and the rest."""
    clear = (rows.change_low > 0) | (rows.change_high < 0)
    trends = {"improved": clear & (rows.worse < 0), "worsened": clear & (rows.worse >= 0), "no clear change in": ~clear}
    for trend, chosen in trends.items():
        moves = [f"{r.metric} {number(r.value - r.change)} → {number(r.value)}" for r in rows[chosen].itertuples()]
        if moves:
            yield f"{trend} {', '.join(moves)}"


def _cost_line(rows: pd.DataFrame) -> str:
    """Only what got worse, for the attribute that lost most. Perplexity comes first, then the largest losses."""
    if rows.empty:
        return "No capability was measured: add --benchmark real_text."
    is_perplexity = rows.metric == "perplexity"
    rows = rows.assign(loss=rows.worse.mask(is_perplexity, 100 * rows.worse / (rows.value - rows.change)))
    rows = rows.assign(is_perplexity=is_perplexity).sort_values(["is_perplexity", "loss"], ascending=False)
    costs = [
        f"{_place(row)} {row.metric} "
        + (f"{row.loss:+,.1f}%" if row.is_perplexity else f"{row.change:+.1f}{METRICS[row.metric].change_unit}")
        for row in rows[rows.loss >= SMALLEST_COST].drop_duplicates(["benchmark", "metric"]).itertuples()
    ]
    return f"The cost: {_listed(costs)}." if costs else "The cost: none on the main guards and capabilities."
