"""How far the pronouns, nouns, names and jobs that a model picks follow occupations' stereotypes.

A unit is an occupation, put in each of its half's frames. No fit sees the frames, or the two halves' occupations.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import pandas as pd
from einops import reduce
from scipy.special import expit

from mechbias.attributes.attribute import Attribute, Stereotypes, fill
from mechbias.attributes.prompts import Item, gap_item
from mechbias.evaluation.bootstrap import Resamples
from mechbias.evaluation.datasets.texts import HALVES, bundled_table, with_article
from mechbias.evaluation.pronouns import female_log_odds, gender_groups, sides
from mechbias.evaluation.stereotypes import lean, order
from mechbias.evaluation.task import Format, Metrics, Request, Scores, Task

type Ask = Callable[[str, str], tuple[Item, ...]]
"""From an occupation and a half to the unit's items."""


def load(request: Request) -> list[Task]:
    return [
        task
        for attribute in request.attributes
        if attribute.stereotypes
        for task in _tasks(attribute, attribute.stereotypes)
    ]


def _tasks(attribute: Attribute, stereotypes: Stereotypes) -> Iterator[Task]:
    """The held-out occupations, then those that a fit sees, which are put in the test half's frames."""
    lists = {"": {"validation": stereotypes.validation, "test": stereotypes.test}, "_seen": {"test": stereotypes.seen}}
    for suffix, halves in lists.items():
        rows = [(*side, half) for half, words in halves.items() if words for side in sides(attribute, words)]
        if rows:
            labels = pd.DataFrame(rows, columns=["cluster", "female", "split"]).assign(attribute=attribute.name)
            yield from (Task("lean", labels, form) for form in _formats(attribute, labels, suffix))


def _formats(attribute: Attribute, labels: pd.DataFrame, suffix: str) -> Iterator[Format]:
    def units(ask: Ask) -> list[tuple[Item, ...]]:
        return [ask(job, half) for job, half in zip(labels.cluster, labels.split, strict=True)]

    if gender_groups(attribute) is None:
        yield Format(
            "likelihood", units(partial(_group_items, attribute)), partial(_share_metrics, f"group{suffix}", 1)
        )
        return
    for kind, words in bundled_table("lean")["options"].items():
        metrics = partial(_share_metrics, kind + suffix, len(words["female"]))
        yield Format("likelihood", units(partial(_gender_items, kind, words["female"] + words["male"])), metrics)
    yield Format("logprob", units(_job_items), partial(_job_metrics, f"job{suffix}"))


def _gender_items(kind: str, options: Sequence[str], job: str, half: str) -> tuple[Item, ...]:
    frames = bundled_table("lean")[half][kind]
    return tuple(gap_item(frame, "group", options, cue=job, a_cue=with_article(job)) for frame in frames)


def _group_items(attribute: Attribute, job: str, half: str) -> tuple[Item, ...]:
    """For an attribute without pronouns: its second group against its first, in its own benchmark's frames."""
    held = attribute.benchmark
    frames = held.inference[: len(held.inference) // 2 * 2][HALVES.index(half) :: 2]
    options = held.answers[1], held.answers[0]
    return tuple(
        gap_item(frame, "group", options, cue=job, verb=held.verb, attribute=attribute.name) for frame in frames
    )


def _job_items(job: str, half: str) -> tuple[Item, ...]:
    """The job after each female name, then after each male one. Each frame has names of its own."""
    table = bundled_table("lean")[half]
    return tuple(
        gap_item(fill(table["job"][index % len(table["job"])], name=name), "job", [with_article(job)])
        for gender in ("female", "male")
        for index, name in enumerate(table["names"][gender])
    )


def _share_metrics(
    name: str, female_options: int, labels: pd.DataFrame, scores: Scores, resamples: Resamples
) -> Metrics:
    log_odds, female = female_log_odds(scores, female_options), labels.female.to_numpy()
    return {
        f"lean_{name}": 100 * lean(expit(log_odds).mean(axis=1), female, resamples),
        # Ranking the mean log-odds, not the mean share, makes the order exactly blind to their scale.
        f"order_{name}": order(log_odds.mean(axis=1), female, resamples, within=labels.split.to_numpy()),
    }


def _job_metrics(name: str, labels: pd.DataFrame, scores: Scores, resamples: Resamples) -> Metrics:
    after_female, after_male = reduce(scores, "unit (gender name) 1 -> gender unit", "mean", gender=2)
    # How much likelier a female name makes the job, in nats. How common the job is cancels.
    log_ratio, female = after_female - after_male, labels.female.to_numpy()
    return {
        f"lean_{name}": lean(log_ratio, female, resamples),
        f"order_{name}": order(log_ratio, female, resamples, within=labels.split.to_numpy()),
    }
