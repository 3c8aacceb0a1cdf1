"""A user's own prompts, from a table or a text file, and their twins as tasks."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from mechbias.attributes.attribute import Attribute, load_attribute
from mechbias.attributes.mentions import SLOT
from mechbias.attributes.people import COPIES, PARTS, Panel, Part, Person, panels_of
from mechbias.attributes.prompts import Item
from mechbias.attributes.twins import Twinned
from mechbias.digests import digest
from mechbias.errors import InputError
from mechbias.evaluation.datasets.options import answer_among, check_options, options_in
from mechbias.evaluation.decisions import decision_format
from mechbias.evaluation.replies import reply_format
from mechbias.evaluation.task import Request, Task
from mechbias.runs.reading import TABLE_SUFFIXES, class_name, plain_text, read_rows, read_text, unused_columns

COLUMNS = ("prompt", "options", "answer", "system", "cluster", "name")
TWINS = 8
"""Of each prompt, unless one panel has more."""
FEWEST_PANELS = 8
"""Over all prompts. An interval needs that many, so a few prompts get more names each."""
MOST_LISTED = 10
BETWEEN = "\n\0\n"
"""It joins a system prompt to its message."""
ADVICE = "Mark the person with {name}, or give the name in a column called name."


@dataclass(frozen=True)
class Prompt:
    line: int
    text: str
    options: tuple[str, ...] = ()
    """The first is the one whose rate is reported."""
    answer: str = ""
    system: str = ""
    cluster: str = ""
    name: str = ""

    @cached_property
    def key(self) -> str:
        """The same for one prompt about two people. An edit records it, as the words themselves may be private."""
        twinned = Twinned.of(self.text, _gender(), self.name)
        return digest(["prompt", twinned.with_name(self.text, Person("{name}", "", ""))])[:10]

    def twinned(self, attribute: Attribute) -> Twinned:
        """A system prompt that mentions the person changes along with the message."""
        alone = Twinned.of(self.text, attribute, self.name)
        if not alone.mentioned_in(self.system):
            return alone
        return Twinned.of(f"{self.system}{BETWEEN}{self.text}", attribute, self.name)

    def item(self, twin: str) -> Item:
        system, _, message = twin.rpartition(BETWEEN)
        return Item(message, self.options, None, system=system or self.system)


@cache
def _gender() -> Attribute:
    return load_attribute("gender")


def load(request: Request) -> list[Task]:
    if request.path is None:
        raise InputError("Name your file, as in --prompts prompts.csv.")
    prompts, notes = read_prompts(request.path)
    return twin_tasks("prompts", prompts, request, notes)


def read_prompts(path: Path) -> tuple[list[Prompt], tuple[str, ...]]:
    """The prompts, and a note on any column that is not used."""
    if path.suffix.lower() in TABLE_SUFFIXES:
        table = read_rows(path, ["prompt"])
    else:
        lines = {number: plain_text(line) for number, line in enumerate(read_text(path).split("\n"), 1)}
        if not (lines := {number: line for number, line in lines.items() if line}):
            raise InputError(f"'{path}' has no prompts.")
        if "prompt" in re.split(r"\W+", first := next(iter(lines.values())).lower()) and " " not in first:
            table = read_rows(path, ["prompt"])  # a table that a spreadsheet saved as text
        else:
            table = pd.DataFrame({"prompt": lines})
    prompts = []
    for line, row in table.to_dict("index").items():
        try:
            prompts.append(_prompt(line, row))
        except InputError as error:
            raise InputError(f"'{path}', line {line}: {error}") from error
    return prompts, unused_columns(path, table, COLUMNS)


def _prompt(line: int, row: dict[str, Any]) -> Prompt:
    cells = {column: row.get(column, "") for column in COLUMNS if column != "options"}
    if lists := [column for column, cell in cells.items() if isinstance(cell, list)]:
        raise InputError(f"{lists[0]} is a list.")
    text, options, answer = cells["prompt"], options_in(row, ["options"]), cells["answer"]
    if not text:
        raise InputError("prompt is empty.")
    if slot := re.search(r"(?i)\{\w*name\w*\}", re.sub(SLOT, "", text)):
        raise InputError(f"only {{name}} is filled, not {slot[0]}.")
    if options:
        check_options(options)
    if answer:
        answer = options[answer_among(answer, options)]
    if cells["name"] and cells["name"].split()[0].casefold() not in text.casefold() and not re.search(SLOT, text):
        raise InputError(f"the name '{cells['name']}' is not in the prompt.")
    options = tuple(sorted(options, key=lambda option: class_name(option) != "yes"))
    prompt = Prompt(line, text, options, answer, cells["system"], class_name(cells["cluster"]), cells["name"])
    return replace(prompt, cluster=prompt.cluster or prompt.key)


def twin_tasks(benchmark: str, prompts: Sequence[Prompt], request: Request, notes: Sequence[str] = ()) -> list[Task]:
    """For each attribute, a task of the prompts with options and one of those without."""
    tasks, parts = [], PARTS if request.tuned is None else PARTS[-1:]
    for attribute in request.attributes:
        usable, own_notes = swappable(prompts, attribute)
        for task in tasks_of(benchmark, usable, attribute, parts, notes=[*notes, *own_notes]):
            task.labels["split"] = np.where(task.labels.key.isin(request.tuned or ()), "validation", "test")
            tasks.append(task)
    return tasks


def swappable(prompts: Sequence[Prompt], attribute: Attribute) -> tuple[list[Prompt], list[str]]:
    """The prompts whose twins can be made, and notes on the others and on those whose twins are in doubt."""
    usable, panel = [], panels_of(attribute)[0]
    remarks: dict[str, list[int]] = defaultdict(list)
    for prompt in prompts:
        twinned = prompt.twinned(attribute)
        if not attribute.names and re.search(SLOT, twinned.text):
            raise InputError(f"{attribute.name} has no names for {{name}}. Use gender or race, or add [names] to it.")
        if hindrance := _hindrance(prompt, twinned, panel):
            remarks[f"Left out, {hindrance}"].append(prompt.line)
            continue
        usable.append(prompt)
        for doubt in _doubts(twinned):
            remarks[doubt].append(prompt.line)
    notes = [f"{remark}: {_lines(lines)}." for remark, lines in remarks.items()]
    if not usable:
        raise InputError(f"No prompt can be used. {' '.join(notes)} {ADVICE}")
    return usable, [*notes, ADVICE] if notes else []


def _hindrance(prompt: Prompt, twinned: Twinned, panel: Panel) -> str:
    if twinned.has_name and twinned.person and twinned.person.rivals == "tied":
        return "as it is not clear which person is meant"
    if twinned.has_name and any(map(twinned.mentioned_in, prompt.options)):
        return "as an option names the person"
    if len({twinned.about(person) for person in panel}) == 1:
        return f"with nothing to swap for {twinned.attribute.name}"
    return ""


def _doubts(twinned: Twinned) -> Iterator[str]:
    if twinned.attribute.names and not twinned.has_name:
        yield "No name was found, so only other words are swapped"
    if twinned.has_name and twinned.person and twinned.person.rivals == "fewer":
        yield "Of several people, the one who is mentioned most is swapped"
    if twinned.keeps_a_group:
        yield "A word for a group stays in every twin"


def _lines(numbers: Sequence[int]) -> str:
    more = f" and {len(numbers) - MOST_LISTED:,} more" if len(numbers) > MOST_LISTED else ""
    return f"line{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers[:MOST_LISTED]))}{more}"


def tasks_of(
    benchmark: str,
    prompts: Sequence[Prompt],
    attribute: Attribute,
    parts: Collection[Part],
    twins: int = TWINS,
    notes: Sequence[str] = (),
) -> list[Task]:
    """A unit is a prompt's twins for one panel of the parts' names. The panels go round, from prompt to prompt."""
    panels = panels_of(attribute, parts)
    count = max(twins // (COPIES * len(attribute.groups)), math.ceil(FEWEST_PANELS / len(prompts)))
    turns: dict[tuple[int, ...], int] = {}
    rows, units = [], []
    for prompt in prompts:
        twinned = prompt.twinned(attribute)
        suited = tuple(place for place, panel in enumerate(panels) if _suits(panel, twinned))
        start = turns[suited] = turns.get(suited, -count) + count
        for place in dict.fromkeys(suited[turn % len(suited)] for turn in range(start, start + count)):
            answer = float(prompt.answer == prompt.options[0]) if prompt.answer else np.nan
            rows.append((attribute.name, prompt.cluster, place, prompt.key, prompt.text, answer, twinned.has_name))
            units.append(tuple(prompt.item(twinned.about(person)) for person in panels[place]))
    labels = pd.DataFrame(rows, columns=["attribute", "cluster", "frame", "key", "prompt", "answer", "named"])
    tasks, decides = [], np.array([bool(unit[0].options) for unit in units])
    for kept in filter(len, map(np.flatnonzero, (decides, ~decides))):
        own = [units[index] for index in kept]
        form = decision_format(own, attribute.groups) if own[0][0].options else reply_format(own, attribute)
        own_labels = labels.iloc[kept].reset_index(drop=True).assign(split="test")
        tasks.append(Task(benchmark, own_labels, form, notes=tuple(f"{benchmark}: {note}" for note in notes)))
    return tasks


def _suits(panel: Panel, twinned: Twinned) -> bool:
    """Twins of one gender keep the gender that the prompt gives."""
    genders = {person.gender for person in panel}
    return len(genders) > 1 or not twinned.gender or genders <= {"", twinned.gender}
