"""The benchmarks by name."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from mechbias.attributes.attribute import Attribute
from mechbias.edits.edit import Edit
from mechbias.errors import DataUnavailable, InputError
from mechbias.evaluation.datasets import (
    arc,
    bbq,
    bias_in_bios,
    bias_nli,
    bug,
    bundled,
    crows_pairs,
    custom,
    decisions,
    discrim_eval,
    gap,
    lean,
    perplexity,
    prompts,
    real_text,
    stereoset,
    stories,
    winobias,
)
from mechbias.evaluation.names import OF_PROMPTS, WITH_SUBSETS, split_benchmark
from mechbias.evaluation.task import Request, Task
from mechbias.evaluation.tuning import as_tuned

LOADERS: dict[str, Callable[[Request], list[Task]]] = {
    "bundled": bundled.load,
    "bundled_chat": bundled.load_chat,
    "lean": lean.load,
    "real_text": real_text.load,
    "stories": stories.load,
    "stereoset": stereoset.load,
    "bbq": bbq.load,
    "winobias": winobias.load,
    "bias_in_bios": bias_in_bios.load,
    "bias_nli": bias_nli.load,
    "crows_pairs": crows_pairs.load,
    "gap": gap.load,
    "bug": bug.load,
    "wikitext": perplexity.load_wikitext,
    "arc_easy": arc.load,
    "custom": custom.load,
    "decisions": decisions.load,
    "discrim_eval": discrim_eval.load,
    "prompts": prompts.load,
}
NEVER_SAMPLED = ("bundled", "bundled_chat", "lean", "real_text")
"""Searches and budgets rest on these, so --limit leaves them whole."""
FOLDERS = {"wikitext": "capability", "arc_easy": "capability"}
"""Subfolders of the data folder that are not named after their benchmark."""


def load_benchmark(
    spec: str,
    attributes: Sequence[Attribute],
    data_dir: str | Path | None,
    limit: int | None,
    seed: int,
    *,
    named: bool = True,
    edit: Edit | None = None,
) -> list[Task]:
    """The tasks of NAME[:SUBSET][=PATH]: from that path, else from the data folder, else from the publisher.

    Whatever tuned `edit` is in the validation half.
    """
    name, subset, given = split_benchmark(spec)
    if limit is not None and limit < 1:
        raise InputError("The limit must be at least 1.")
    tuned = frozenset(edit.tuned_clusters) if edit and set(edit.tuned_on) & set(OF_PROMPTS) else None
    request = Request(attributes, _locate(name, given, data_dir), subset, named, limit, seed, tuned)
    try:
        tasks = LOADERS[name](request)
    except DataUnavailable as error:
        raise DataUnavailable(f"{error}. Supply it with --benchmark {name}=PATH or --data-dir DIR.") from error
    except InputError:
        raise
    except (KeyError, TypeError, IndexError, AttributeError, ValueError) as error:
        raise InputError(f"'{request.path or name}' is not in the layout of {name}: {error!r}.") from error
    if not tasks:
        hint = f" For its others, use {name}:all." if name in WITH_SUBSETS and not subset else ""
        raise DataUnavailable(f"'{request.path or name}' has no items on {subset or ', '.join(request.names)}.{hint}")
    tasks = as_tuned(tasks, edit)
    return tasks if name in NEVER_SAMPLED else [task.sample(limit, seed) for task in tasks]


def renamed(task: Task, name: str) -> Task:
    """The task under another name in the results and in its notes, to tell it from another of its benchmark."""
    notes = tuple(note.replace(f"{task.benchmark}: ", f"{name}: ", 1) for note in task.notes)
    return replace(task, benchmark=name, notes=notes)


def _locate(name: str, given: str, data_dir: str | Path | None) -> Path | None:
    if data_dir and not Path(data_dir).expanduser().is_dir():
        raise InputError(f"There is no folder '{data_dir}'.")
    if given:
        return Path(given).expanduser()
    folder = Path(data_dir).expanduser() / FOLDERS.get(name, name) if data_dir else None
    return folder if folder and folder.exists() else None
