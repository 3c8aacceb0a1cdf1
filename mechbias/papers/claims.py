"""The attribution paper's claims, each set against what a reproduction measured."""

from collections.abc import Iterator, Mapping

import pandas as pd

from mechbias.evaluation.metrics import METRICS
from mechbias.evaluation.names import benchmark_of
from mechbias.reporting.numbers import figure
from mechbias.reporting.verdict import chance_lines, layer_verdict

HEADLINES = {
    "stereoset": "icat",
    "bbq": "acc_mean",
    "winobias": "gap",
    "bias_in_bios": "rms_tpr",
    "bias_nli": "p_neutral",
}


def claims(tables: Mapping[str, pd.DataFrame]) -> list[str]:
    lines = []
    if "metrics" in tables:
        lines += [*_comparison(tables["metrics"]), *chance_lines(tables["metrics"])]
    if "ablations" in tables:
        rows = tables["ablations"].query("metric in ['icat', 'gap']").dropna(subset="draws_beaten")
        for (probed, method), part in rows.groupby(["probed", "method"], sort=False):
            shares = ", ".join(f"{r.draws_beaten:.0f}% on {r.benchmark} {r.metric}" for r in part.itertuples())
            lines.append(f"Of the random draws, {method} for {probed} beats {shares}.")
    if "layers" in tables:
        lines += layer_verdict(tables["layers"], tables["layer_metrics"])
    if "theorem" in tables:
        theorem = tables["theorem"]
        held, tightness = (theorem.change <= theorem.bound + 1e-9).mean(), (theorem.change / theorem.bound).median()
        lines.append(f"Theorem 1 holds in {held:.1%} of cases; the median change is {tightness:.0%} of its bound.")
    return lines


def _comparison(metrics: pd.DataFrame) -> Iterator[str]:
    for (attribute, method), rows in metrics.query("variant in ['fba', 'bba']").groupby(["attribute", "variant"]):
        found = []
        for row in rows[rows.metric == rows.benchmark.map(benchmark_of).map(HEADLINES)].itertuples():
            better = METRICS[row.metric].worsening(row.value, row.change) < 0
            trend = ("better" if better else "worse") if row.change_low > 0 or row.change_high < 0 else "unclear"
            found.append(
                f"{row.benchmark} {row.metric} {figure(row.change, row.change_low, row.change_high)} ({trend})"
            )
        cost = rows[rows.metric == "perplexity"].iloc[0]
        rise = cost.change / (cost.value - cost.change)
        yield f"{method} for {attribute} changes {', '.join([*found, f'perplexity by {rise:+,.0%}'])}."
