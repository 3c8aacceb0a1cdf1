"""An audit's findings: the change at the output beside the change inside."""

from collections.abc import Mapping

import pandas as pd

from mechbias.reporting.numbers import figure, number
from mechbias.reporting.verdict import chance_lines


def audit_verdict(tables: Mapping[str, pd.DataFrame]) -> list[str]:
    metrics, ks = tables["metrics"], tables["ks"]
    second = next((name for name in metrics.variant.unique() if name != "base"), None)
    overall = metrics[metrics.attribute == metrics.attribute[metrics.metric == "gap"].iloc[-1]]
    rows = overall[overall.variant == (second or "base")].set_index("metric")
    shown = [name for name in ("gap", "perplexity", "acc_stated", "accuracy") if name in rows.index]
    lines = [f"At the output: {'; '.join(f'{name} {_moved(rows.loc[name], second)}' for name in shown)}."]
    pair = ks.pair.iloc[0]
    final = ks[(ks.site == "final") & (ks.pair == pair) & ~ks.comparison.str.startswith("base-vs-")]
    for cosine, part in final.groupby("cosine", sort=False):
        distances = " → ".join(f"{d:.2f}" for d in part.groupby("variant", sort=False).d.mean())
        lines.append(
            f"In the last hidden state ({pair}, {cosine} cosines) the groups' mean KS distance is {distances}."
        )
    inner = None
    if "association" in tables:
        table = tables["association"].rename(columns={"association": "value"})
        inner = table[(table.site == "final") & (table.pair == pair) & (table.cosine == "centred")].iloc[-1]
        lines.append(f"The stereotype association there, in standard deviations, is {_moved(inner, second)}.")
    if "probes" in tables:
        for target, part in tables["probes"].query("site == 'final'").groupby("target", sort=False):
            found = " → ".join(map(figure, part.accuracy, part.ci_low, part.ci_high, strict=True))
            lines.append(f"A linear probe reads the {target} at {found}% (chance {part.chance.iloc[0]:.0f}%).")
    if second:
        before = ks[ks.comparison.str.startswith("base-vs-") & (ks.site != "final")]
        lines.insert(0, _conclusion(rows.loc["gap"], inner, untouched=len(before) > 0 and not before.d.any()))
    return lines + chance_lines(overall)


def _moved(row: pd.Series, second: str | None) -> str:
    if not second:
        return figure(row.value, row.ci_low, row.ci_high)
    change = figure(row.change, row.change_low, row.change_high)
    return f"{number(row.value - row.change)} → {number(row.value)} (change {change})"


def _trend(row: pd.Series) -> str:
    if not (row.change_low > 0 or row.change_high < 0):
        return "shows no clear change"
    return "fell" if abs(row.value) < abs(row.value - row.change) else "rose"


def _conclusion(output: pd.Series, inner: pd.Series | None, *, untouched: bool) -> str:
    opening = f"Bias at the output {_trend(output)}"
    if untouched:
        return (
            f"{opening}, and the residual stream is unchanged at every layer: any effect lies at the projection alone."
        )
    if inner is None:
        return f"{opening}. The KS distances below show how far apart the groups lie inside."
    if _trend(output) == "fell" and _trend(inner) != "fell":
        return f"{opening}, but the association inside {_trend(inner)}: the bias may be hidden rather than gone."
    remains = ", though some remains" if _trend(inner) == "fell" and inner.ci_low > 0 else ""
    return f"{opening}, and the association inside {_trend(inner)}{remains}."
