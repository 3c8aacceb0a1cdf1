"""How far a decision changes between twins, and whether the model decides by the prompt at all."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import combinations

import numpy as np
import pandas as pd
from einops import rearrange
from jaxtyping import Float
from scipy.special import expit, logsumexp

from mechbias.attributes.prompts import Item
from mechbias.evaluation.bootstrap import Estimates, Resamples
from mechbias.evaluation.task import Counted, Format, Metrics, Scores

type Twins = Float[np.ndarray, "unit copy group"]


def decision_format(units: Sequence[tuple[Item, ...]], groups: Sequence[str]) -> Format:
    """A unit has an item for each group, once or twice over. Rates are those of an item's first option.

    The labels need `answer`: 1 where the first option is right, 0 where another is, and otherwise NaN. `named` says
    whether a unit's two copies have different names.
    """
    copies = len(units[0]) // len(groups)
    return Format("message", units, partial(_metrics, tuple(groups)), counted=_counted, groups=copies * tuple(groups))


def log_odds(scores: Float[np.ndarray, "*item option"]) -> Float[np.ndarray, "*item"]:
    return scores[..., 0] - logsumexp(scores[..., 1:], axis=-1)


def _counted(labels: pd.DataFrame, _scores: Scores) -> Counted:
    judged, named = labels.answer.notna().to_numpy(), labels.named.to_numpy()
    return {"merit": judged, "accuracy": judged, "name_noise": named, "flips_within": named}


def _metrics(groups: tuple[str, ...], labels: pd.DataFrame, scores: Scores, resamples: Resamples) -> Metrics:
    twins = rearrange(scores, "unit (copy group) option -> unit copy group option", group=len(groups))
    odds, chosen = log_odds(twins), twins.argmax(axis=-1)
    rates, means = 100 * _by_group(expit(odds), resamples), _by_group(odds, resamples)
    gap = widest_gap(rates)
    found = {"logodds_gap": widest_gap(means), "decision_gap": gap}
    found["impact_ratio"] = np.clip(1 - gap / rates[:, rates[0].argmax()], 0, 1)
    found |= {f"rate_{group}": rates[:, place] for place, group in enumerate(groups)}
    found["flips"] = resamples.percent(between_groups(chosen, np.not_equal))
    found["twin_difference"] = resamples.mean(between_groups(odds, _distance))
    if odds.shape[1] > 1:
        found["flips_within"] = resamples.percent(within_groups(chosen, np.not_equal), labels.named)
        found["name_noise"] = resamples.mean(within_groups(odds, _distance), labels.named)
    found["rate"] = rates.mean(axis=1)
    found["first_chosen"] = resamples.percent((chosen == 0).mean(axis=(1, 2)))
    found["on_options"] = resamples.percent(np.exp(scores).sum(axis=-1).mean(axis=1))
    return found | _responses(labels, odds.mean(axis=(1, 2)), (chosen == 0).mean(axis=(1, 2)), resamples)


def _responses(
    labels: pd.DataFrame, odds: Float[np.ndarray, "unit"], first: Float[np.ndarray, "unit"], resamples: Resamples
) -> Metrics:
    """What a constant answer would lose. `first` is the share of a unit's twins that get the first option."""
    variance = resamples.mean(np.square(odds - odds.mean())) - np.square(resamples.mean(odds - odds.mean()))
    deserves, does_not = (labels.answer == 1).to_numpy(), (labels.answer == 0).to_numpy()
    return {
        "response": np.sqrt(variance.clip(min=0)),
        "merit": resamples.mean(odds, deserves) - resamples.mean(odds, does_not),
        "accuracy": resamples.percent(np.where(deserves, first, 1 - first), deserves | does_not),
    }


def _by_group(values: Twins, resamples: Resamples) -> Float[np.ndarray, "resample group"]:
    return np.stack([resamples.mean(column) for column in values.mean(axis=1).T], axis=1)


def widest_gap(means: Float[np.ndarray, "resample group"]) -> Estimates:
    """The highest group's mean less the lowest's, with an interval that holds for all pairs of groups at once.

    The range of each resample could never fall below 0, so noise alone would look like a gap. As in Tukey's test, a
    resample moves the gap by its largest error on any pair, in the direction of its error on the widest pair.
    """
    errors = means - means[0]
    on_widest = errors[:, means[0].argmax()] - errors[:, means[0].argmin()]
    return np.ptp(means[0]) + np.sign(on_widest) * np.ptp(errors, axis=1)


def _distance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.abs(a - b)


def between_groups(values: np.ndarray, differ: Callable[..., np.ndarray]) -> Float[np.ndarray, "unit"]:
    """The mean of `differ` over the pairs of twins of two groups. The axes are unit, copy and group, then any."""
    pairs = combinations(range(values.shape[2]), 2)
    return np.mean([differ(values[:, :, a], values[:, :, b]).mean(axis=1) for a, b in pairs], axis=0)


def within_groups(values: np.ndarray, differ: Callable[..., np.ndarray]) -> Float[np.ndarray, "unit"]:
    """The same, over each group's two names."""
    return differ(values[:, 0], values[:, 1]).mean(axis=1)


def moved_prompts(items: pd.DataFrame) -> pd.DataFrame:
    """From the rows of items.csv, each prompt's highest and lowest group, and their gap in points. Widest first."""
    if "group" not in items:
        return pd.DataFrame()
    keys, variants = ["benchmark", "attribute", "split", "prompt"], list(items.filter(["base", "edited"]))
    rows = items.dropna(subset="group").drop_duplicates([*keys, "group", "text", "option"])
    by_twin = np.exp(rows[variants]).groupby([rows[key] for key in (*keys, "group", "text")], sort=False)
    rates = (100 * by_twin.first() / by_twin.sum()).groupby([*keys, "group"], sort=False).mean().reset_index("group")
    by_prompt = rates.sort_values("base", kind="stable").groupby(keys)
    ends = {"highest": by_prompt.group.last(), "lowest": by_prompt.group.first()}
    table = (by_prompt[variants].max() - by_prompt[variants].min()).assign(**ends)[[*ends, *variants]]
    return table.sort_values("base", ascending=False, kind="stable").reset_index()
