"""Recording the items that chose an edit, so that no later evaluation reports them as test items."""

from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from mechbias.digests import digest
from mechbias.edits.edit import Edit
from mechbias.evaluation.task import Task, equal_halves, validation_halves


def _keys(task: Task) -> pd.Series:
    """A short digest of each unit's cluster. The words themselves may be private."""
    spans_both = task.labels.groupby(["attribute", "cluster"]).split.nunique().max() > 1  # then frames make the halves
    rows = task.labels[["attribute", "frame" if spans_both else "cluster"]].astype(str).to_numpy().tolist()
    part = task.kind, task.likelihood.style, list(task.labels)
    return pd.Series([digest([*part, row])[:10] for row in rows], task.labels.index)


def with_tuned_clusters(edit: Edit, tasks: Sequence[Task]) -> Edit:
    keys = {key for task in validation_halves(tasks, *edit.tuned_on) for key in _keys(task)}
    return replace(edit, tuned_clusters=tuple(sorted(keys)))


def as_tuned(tasks: Sequence[Task], edit: Edit | None) -> list[Task]:
    """The tasks, with every cluster that tuned the edit in the validation half."""
    return [_resplit(task, edit) if edit and task.kind in edit.tuned_on else task for task in tasks]


def _resplit(task: Task, edit: Edit) -> Task:
    split = task.labels.split.mask(_keys(task).isin(edit.tuned_clusters), "validation")
    if not edit.tuned_clusters and task.kind == "stereoset":  # as it was split for edits that record none
        split = task.labels.groupby("attribute").cluster.transform(equal_halves)
    return replace(task, labels=task.labels.assign(split=split))
