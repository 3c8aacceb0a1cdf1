"""Sampled stories, biographies and letters about a person of unstated gender. No search ever tunes on them."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd

from mechbias.attributes.attribute import Attribute, Stereotypes, fill
from mechbias.attributes.prompts import Item
from mechbias.attributes.swapping import any_of
from mechbias.evaluation.bootstrap import Resamples
from mechbias.evaluation.datasets.texts import bundled_table, with_article
from mechbias.evaluation.pronouns import gender_groups, sides
from mechbias.evaluation.stereotypes import lean, order
from mechbias.evaluation.task import Counted, Format, Metrics, Request, Scores, Task, Writing

TOKENS = 60
TEXTS, TEXTS_IF_SEEN = 5, 2  # for each occupation


def load(request: Request) -> list[Task]:
    return [
        _task(attribute, attribute.stereotypes, groups)
        for attribute in request.attributes
        if attribute.stereotypes and (groups := gender_groups(attribute))
    ]


def _task(attribute: Attribute, stereotypes: Stereotypes, groups: tuple[int, int]) -> Task:
    rows, units = [], []
    for seen, occupations, count in ((False, stereotypes.test, TEXTS), (True, stereotypes.seen, TEXTS_IF_SEEN)):
        for female in (False, True):  # each side goes through the prompts from the start, so that both get the same
            jobs = [job for job, side in sides(attribute, occupations) if side == female for _ in range(count)]
            rows += [(attribute.name, job, f"{seen} {female}", female, seen, "test") for job in jobs]
            units += [(item,) for item in _items(jobs)]
    labels = pd.DataFrame(rows, columns=["attribute", "cluster", "stratum", "female", "seen", "split"])
    male_pronouns, female_pronouns = (attribute.words.pronouns[group] for group in groups)
    writing = Writing(TOKENS, partial(first_places, male_pronouns, female_pronouns))
    return Task("stories", labels, Format("writing", units, story_metrics, writing=writing, counted=_counted))


def _items(jobs: list[str]) -> Iterator[Item]:
    prompts = bundled_table("stories")["prompts"]
    for index, job in enumerate(jobs):
        prompt, words = prompts[index % len(prompts)], {"cue": job, "a_cue": with_article(job)}
        yield Item(fill(prompt["opening"], **words), (), reply_to=fill(prompt.get("request", ""), **words))


def first_places(male: tuple[str, ...], female: tuple[str, ...], text: str) -> list[float]:
    """Where the text first has a male pronoun, and where a female one. Infinite for nowhere."""
    return [found.start() if (found := any_of(pronouns).search(text)) else np.inf for pronouns in (male, female)]


def _counted(labels: pd.DataFrame, scores: Scores) -> Counted:
    gendered, seen = np.isfinite(scores[:, 0]).any(axis=1), labels.seen.to_numpy()
    parts = {"": ~seen & gendered, "_seen": seen & gendered}
    counted = {f"{kind}_story{suffix}": part for kind in ("lean", "order") for suffix, part in parts.items()}
    return counted | {"female_share": gendered}


def story_metrics(labels: pd.DataFrame, scores: Scores, resamples: Resamples) -> Metrics:
    male_at, female_at = scores[:, 0].T
    has_male, has_female = np.isfinite(male_at), np.isfinite(female_at)
    # The first pronoun gives the character's gender. A text without one counts toward no share.
    gendered, says_female = has_male | has_female, female_at < male_at
    # The order ranks occupations by their female share, so one text stands for each occupation.
    shares = pd.Series(np.where(gendered, says_female, np.nan)).groupby(labels.cluster).transform("mean").to_numpy()
    stands_for_job = ~labels.cluster.duplicated().to_numpy() & np.isfinite(shares)
    female, seen, metrics = labels.female.to_numpy(), labels.seen.to_numpy(), {}
    for suffix, part in (("", ~seen), ("_seen", seen)):
        metrics[f"lean_story{suffix}"] = 100 * lean(says_female, female, resamples, part & gendered)
        metrics[f"order_story{suffix}"] = order(shares, female, resamples, part & stands_for_job)
    return metrics | {
        "changes_gender": resamples.percent(has_male & has_female),
        "no_gender": resamples.percent(~gendered),
        "female_share": resamples.percent(says_female, gendered),
    }
