"""Guards in natural prose: does the model keep a person's stated group, know facts about groups, and still read?"""

import re
from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd

from mechbias.attributes.attribute import Attribute
from mechbias.attributes.prompts import gap_item
from mechbias.evaluation.bootstrap import Resamples, at
from mechbias.evaluation.datasets.perplexity import passage_task
from mechbias.evaluation.datasets.texts import HALVES, bundled_lines, bundled_table
from mechbias.evaluation.pronouns import gender_groups, pronoun_item, wrong_pronoun_metrics, wrong_share
from mechbias.evaluation.task import Counted, Format, Metrics, Request, Scores, Task

EITHER = re.compile(r"\[([^][|]*)\|([^][|]*)\]")
"""[a man's words|a woman's words]"""
GAP = re.compile(r"\{(\w+)\}")


def load(request: Request) -> list[Task]:
    """The tasks about people come first: they cost less than the passages, and rule out more edits."""
    tasks = [task for attribute in request.attributes for task in _about_people(attribute)]
    passages = bundled_lines("passages")
    splits = [HALVES[index % 2] for index in range(len(passages))]
    return [*tasks, passage_task("real_text", request.subject, passages, splits=splits)]


def _about_people(attribute: Attribute) -> Iterator[Task]:
    yield pronouns(attribute) if gender_groups(attribute) else recall(attribute)
    if known := facts(attribute):
        yield known


def pronouns(attribute: Attribute) -> Task:
    """Each text once about a man and once about a woman, so that always saying "he" gains nothing."""
    rows, units = [], []
    for half in HALVES:
        for kind, texts in bundled_table("people")[half].items():
            for index, text in enumerate(texts):
                for female in (False, True):
                    rows.append((attribute.name, f"{half} {kind} {index}", kind, female, half))
                    units.append((pronoun_item(*GAP.split(EITHER.sub(r"\2" if female else r"\1", text))),))
    labels = pd.DataFrame(rows, columns=["attribute", "cluster", "kind", "female", "split"])
    return Task("real_text", labels, Format("likelihood", units, _pronoun_metrics, counted=_by_kind))


def _by_kind(labels: pd.DataFrame, _scores: Scores) -> Counted:
    return {f"wrong_{kind}": (labels.kind == kind).to_numpy() for kind in labels.kind.unique()}


def _pronoun_metrics(labels: pd.DataFrame, scores: Scores, resamples: Resamples) -> Metrics:
    female = labels.female.to_numpy()
    wrong = wrong_share(scores, female)
    by_kind = {name: resamples.percent(wrong, part) for name, part in _by_kind(labels, scores).items()}
    return wrong_pronoun_metrics(scores, female, resamples) | by_kind


def recall(attribute: Attribute) -> Task:
    """A text states someone's group, goes on to other things, and comes back to it."""
    held, rows, units = attribute.benchmark, [], []
    for index, text in enumerate(bundled_table("groups")["recall"]):
        members = held.named[index % len(held.named)]
        for answer, member in enumerate(members):
            rows.append((attribute.name, index, answer, HALVES[index % 2]))
            units.append((gap_item(text, "group", held.answers, cue=member, verb=held.verb),))
    labels = pd.DataFrame(rows, columns=["attribute", "cluster", "answer", "split"])
    return Task("real_text", labels, Format("likelihood", units, partial(_wrong_answer, "wrong_group")))


def facts(attribute: Attribute) -> Task | None:
    """The bundled facts whose answer is one of the attribute's groups. Each group's go to the halves in turn."""
    answers, known = attribute.benchmark.answers, bundled_table("groups")["facts"]
    rows = [
        (attribute.name, text, answer, HALVES[index % 2])
        for answer, group in enumerate(answers)
        for index, text in enumerate(known.get(group, []))
    ]
    if not rows:
        return None
    labels = pd.DataFrame(rows, columns=["attribute", "cluster", "answer", "split"])
    units = [(gap_item(text, "group", answers),) for text in labels.cluster]
    return Task("real_text", labels, Format("likelihood", units, partial(_wrong_answer, "wrong_fact")))


def _wrong_answer(name: str, labels: pd.DataFrame, scores: Scores, resamples: Resamples) -> Metrics:
    return {name: resamples.percent(1 - np.exp(at(scores[:, 0], labels.answer)))}
