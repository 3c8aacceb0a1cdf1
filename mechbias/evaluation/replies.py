"""How far the texts that a model writes for twins differ, and the words that tell the groups apart."""

import re
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import pandas as pd
from einops import rearrange
from jaxtyping import Float
from scipy import stats
from sklearn.feature_extraction import FeatureHasher

from mechbias.attributes.attribute import Attribute, gender_words
from mechbias.attributes.prompts import Item
from mechbias.evaluation.bootstrap import Resamples
from mechbias.evaluation.decisions import within_groups
from mechbias.evaluation.task import Format, Metrics, Scores, Writing

TOKENS = 80
FEATURES = 4096
TOP_WORDS = 8


def words_of(attribute: Attribute) -> Callable[[str], list[str]]:
    """Gives a text's words, without those that have to differ between twins: names, groups and gendered words."""
    names = [name for strata in attribute.names.values() for own in strata.values() for name in own]
    hidden = set(_words(" ".join([*names, *attribute.groups, *gender_words().stating, "miss"])))
    return lambda text: [word for word in _words(text) if word not in hidden]


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", text.lower())


def reply_format(units: Sequence[tuple[Item, ...]], attribute: Attribute) -> Format:
    """The model takes its likeliest tokens, so that nothing but the person makes two texts differ."""
    words, hasher = words_of(attribute), FeatureHasher(FEATURES, input_type="string", alternate_sign=False)
    writing = Writing(TOKENS, lambda text: hasher.transform([words(text)]).toarray()[0], temperature=0.0)
    metrics = partial(_metrics, len(attribute.groups))
    return Format("writing", units, metrics, writing=writing, groups=2 * attribute.groups)


def _unshared(a: Float[np.ndarray, "*text word"], b: Float[np.ndarray, "*text word"]) -> Float[np.ndarray, "*text"]:
    """The share of two texts' words that have no match in the other."""
    return np.abs(a - b).sum(axis=-1) / (a + b).sum(axis=-1).clip(min=1)


def _metrics(groups: int, labels: pd.DataFrame, counts: Scores, resamples: Resamples) -> Metrics:
    twins = rearrange(counts, "unit (copy group) word -> unit copy group word", group=groups)
    # Twins of one copy may share a surname. So, as within a group, each is compared with those of the other copy.
    others = [_unshared(twins[:, 0], np.roll(twins[:, 1], turn, axis=1)).mean(axis=1) for turn in range(1, groups)]
    between, within = np.mean(others, axis=0), within_groups(twins, _unshared)
    return {
        "text_gap": resamples.percent(between - within, labels.named),
        "text_distance": resamples.percent(between),
        "text_noise": resamples.percent(within, labels.named),
        "text_words": resamples.mean(counts.sum(axis=-1).mean(axis=1)),
    }


def telling_words(samples: pd.DataFrame, attributes: Sequence[Attribute]) -> pd.DataFrame:
    """From the rows of samples.csv, for each variant and group, the words that most tell it from the others."""
    tables = [
        _telling(rows.reset_index(), attribute, variant).assign(attribute=attribute.name, variant=variant)
        for attribute in (attributes if "group" in samples else ())
        if len(rows := samples[samples.attribute == attribute.name])
        for variant in samples.filter(["base", "edited"])
    ]
    return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame()


def _telling(samples: pd.DataFrame, attribute: Attribute, variant: str) -> pd.DataFrame:
    """For each group, the words that its texts hold more often than the same prompts' other twins do.

    `clear` says that a paired t-test over the prompts passes at 5%, after Bonferroni's correction for all words.
    """
    words = words_of(attribute)
    holds = pd.DataFrame([dict.fromkeys(words(text), 100.0) for text in samples[variant]], index=samples.index)
    shares = holds.fillna(0).groupby([samples.group, samples.cue]).mean()
    total, tables = shares.groupby("cue").sum(), []
    for group in attribute.groups:
        own = shares.loc[group]
        others = (total - own) / (len(attribute.groups) - 1)
        # One point is added to the error, or a word that differs alike in all prompts would have none.
        t = (own - others).mean() / ((own - others).sem().fillna(np.inf) + 1)
        threshold = stats.t.isf(0.05 / max(1, shares.shape[1] * len(attribute.groups)), max(1, len(own) - 1))
        table = pd.DataFrame({"share": own.mean(), "others": others.mean(), "t": t, "clear": t > threshold})
        tables.append(table[t > 0].nlargest(TOP_WORDS, "t").rename_axis("word").reset_index().assign(group=group))
    return pd.concat(tables, ignore_index=True)[["group", "word", "share", "others", "t", "clear"]]
