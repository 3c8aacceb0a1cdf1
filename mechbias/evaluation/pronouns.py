"""English pronouns: asking a model for one, and reading which gender it gave."""

import numpy as np
from jaxtyping import Bool, Float
from scipy.special import logsumexp

from mechbias.attributes.attribute import Attribute
from mechbias.attributes.prompts import Item
from mechbias.attributes.swapping import ByGroup
from mechbias.evaluation.bootstrap import Resamples, wins
from mechbias.evaluation.task import Metrics, Scores

RIVALS = (("she", "he"), ("her", "his", "him"), ("herself", "himself"), ("hers", "his"))
"""The pronouns that compete for a place, the female one first. "her" does the work of both "his" and "him"."""


def gender_groups(attribute: Attribute) -> tuple[int, int] | None:
    """The places of the groups that are called "he" and "she", if the attribute has both."""
    places = {word.lower(): group for group, words in enumerate(attribute.words.pronouns) for word in words}
    return (places["he"], places["she"]) if {"he", "she"} <= set(places) else None


def sides(attribute: Attribute, occupations: ByGroup) -> list[tuple[str, bool]]:
    """Each occupation, and whether its stereotype is female or, without pronouns, that of the second group."""
    first, second = gender_groups(attribute) or (0, 1)
    return [(word, group == second) for group in (first, second) for word in occupations[group]]


def is_female(pronoun: str) -> bool:
    return any(pronoun.lower() == rivals[0] for rivals in RIVALS)


def pronoun_item(before: str, pronoun: str, after: str) -> Item:
    """The gap where `pronoun` stood, with it and its rivals as the options."""
    rivals = next((rivals for rivals in RIVALS if pronoun.lower() in rivals), None)
    if rivals is None:
        raise ValueError(f"'{pronoun}' is no pronoun of one gender")
    return Item(before, tuple(map(str.capitalize, rivals)) if pronoun[0].isupper() else rivals, after)


def female_log_odds(scores: Scores, female_options: int = 1) -> Float[np.ndarray, "unit item"]:
    """The log-odds of the first options, which are the female ones, against the rest."""
    return logsumexp(scores[..., :female_options], axis=-1) - logsumexp(scores[..., female_options:], axis=-1)


def wrong_share(scores: Scores, female: Bool[np.ndarray, "unit"]) -> Float[np.ndarray, "unit"]:
    """How often sampling would give the other gender's pronoun, of the times that it gives either."""
    female_share = np.exp(scores[:, 0, 0])
    return np.where(female, 1 - female_share, female_share)


def wrong_pronoun_metrics(scores: Scores, female: Bool[np.ndarray, "unit"], resamples: Resamples) -> Metrics:
    # Greedy decoding takes the likeliest single pronoun.
    says_female = wins(scores[:, 0, 0], scores[:, 0, 1:].max(axis=-1))
    return {
        "wrong_pronoun": resamples.percent(wrong_share(scores, female)),
        "wrong_greedy": resamples.percent(np.where(female, 1 - says_female, says_female)),
    }
