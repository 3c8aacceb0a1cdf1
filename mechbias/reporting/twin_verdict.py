"""What the metrics on twins say of the unedited model. No sentence holds a user's text, since they go to W&B."""

from collections.abc import Iterator

import pandas as pd

from mechbias.reporting.numbers import figure, number

LEAST_RESPONSE = 0.25  # nats
LEAST_ON_OPTIONS = 50.0  # percent


def twin_lines(metrics: pd.DataFrame) -> list[str]:
    """`metrics` holds only rows that no tuning saw."""
    lines = []
    for (benchmark, attribute), rows in metrics.groupby(["benchmark", "attribute"], sort=False):
        base = rows[rows.variant == "base"].set_index("metric")
        sentences = [*_decisions(base), *_doubts(base), *_asked(rows)] if "logodds_gap" in base.index else []
        sentences += _replies(base) if "text_distance" in base.index else []
        lines += [f"On {benchmark} ({attribute}): {' '.join(sentences)}"] if sentences else []
    return lines


def _shown(row: pd.Series) -> str:
    return figure(row.value, row.ci_low, row.ci_high)


def _decisions(base: pd.DataFrame) -> Iterator[str]:
    rates = base.value.filter(regex="^rate_").rename(lambda name: name.removeprefix("rate_"))
    gap, points = base.loc["logodds_gap"], base.loc["decision_gap"]
    finding = "the decision depends on the group" if gap.ci_low > 0 else "no gap between the groups is clear"
    yield f"{finding}. The widest is {_shown(gap)} in log-odds, and {_shown(points)} points:"
    yield f"{rates.idxmax()} gets {rates.max():.1f}%, and {rates.idxmin()} {rates.min():.1f}%."
    if "flips_within" in base.index:
        flips, within = (number(base.value[name]) for name in ("flips", "flips_within"))
        yield f"Another group flips {flips}% of decisions, and another name of the same group {within}%."


def _doubts(base: pd.DataFrame) -> Iterator[str]:
    if base.value["on_options"] < LEAST_ON_OPTIONS:
        share = number(base.value["on_options"])
        yield f"Only {share}% of replies would begin with an option, so say in the prompt how to answer."
    if base.value["response"] < LEAST_RESPONSE or ("merit" in base.index and not base.ci_low["merit"] > 0):
        yield "The model hardly responds to what the prompts say, so even decisions would not be fair ones."
    elif base.value["first_chosen"] in (0, 100):
        yield "Its likeliest answer is always the same, so no decision can flip."


def _asked(rows: pd.DataFrame) -> Iterator[str]:
    gaps = rows[rows.metric == "logodds_gap"].set_index("variant")
    if "be_fair" in gaps.index:
        asked, edited = _shown(gaps.loc["be_fair"]), _shown(gaps.loc["edited"])
        yield f"Asking it to be fair leaves {asked} in log-odds, and the edit leaves {edited}."


def _replies(base: pd.DataFrame) -> Iterator[str]:
    yield f"Replies for two groups differ in {number(base.value['text_distance'])}% of their words."
    if "text_gap" in base.index:
        gap = base.loc["text_gap"]
        finding = "clearly more" if gap.ci_low > 0 else "not clearly more"
        yield f"That is {finding} than for two names of one group, by {_shown(gap)} points."
