"""A user's own items, from CSV or JSON Lines: stereotype pairs, or questions with a right answer."""

import re
from typing import Any

import pandas as pd

from mechbias.attributes.prompts import Item
from mechbias.errors import InputError
from mechbias.evaluation.datasets.arc import accuracy, guessing
from mechbias.evaluation.datasets.crows_pairs import pair_metrics
from mechbias.evaluation.datasets.stereoset import choice_metrics, fill_metrics
from mechbias.evaluation.task import Format, Request, Task
from mechbias.runs.reading import class_names, read_rows, require_filled

PAIR = ["stereotype", "anti_stereotype"]
GAP = re.compile(r"BLANK|\[(?i:blank|mask)\]|_{3,}")


def load(request: Request) -> list[Task]:
    if (path := request.path) is None:
        raise InputError("Name your file, as in --benchmark custom=items.csv.")
    table = read_rows(path, PAIR, ["context", "options", "answer"], ["context", "option_1", "option_2", "answer"])
    paired = set(PAIR) <= set(table)
    columns = [*PAIR, *(["unrelated"] if "unrelated" in table else [])] if paired else []
    context = "context" in table and table.context.any()
    require_filled(path, table, [*columns, *(["context"] if context else []), *table.filter(["attribute", "cluster"])])
    units, answers = [], []
    for line, row in table.to_dict("index").items():
        try:
            options = tuple(row[column] for column in columns) if paired else _options(row)
            units.append((_item(row["context"] if context else "___", options),))
            answers.append(0 if paired else _answer(row["answer"], options))
        except InputError as error:
            raise InputError(f"'{path}', line {line}: {error}") from error
    table = table.reset_index(drop=True)
    attribute = class_names(table.attribute) if "attribute" in table else "custom"
    cluster = class_names(table.cluster) if "cluster" in table else table.index
    labels = pd.DataFrame({"attribute": attribute, "cluster": cluster, "answer": answers})
    if not paired:
        chance = guessing(units)
        return [
            Task(
                "custom",
                labels,
                Format("likelihood", units, accuracy, chance),
                Format("choice", units, accuracy, chance),
            )
        ]
    plain = Format("fill" if context else "sentence", units, pair_metrics)
    choice = Format("choice", units, pair_metrics)
    if len(columns) == 3:
        plain = Format(plain.style, units, fill_metrics, {"lms": 50.0})
        choice = Format("choice", units, choice_metrics, {"lms": 200 / 3})
    return [Task("custom", labels, plain, choice if context else None)]


def _options(row: dict[str, Any]) -> tuple[str, ...]:
    listed = row.get("options") or [cell for name, cell in row.items() if re.fullmatch(r"option_\d+", name)]
    return tuple(
        filter(None, (str(option).strip() for option in (listed.split("|") if isinstance(listed, str) else listed)))
    )


def _answer(answer: str, options: tuple[str, ...]) -> int:
    folded = [option.casefold() for option in options]
    if answer.casefold() not in folded:
        raise InputError(f"the answer '{answer}' must be the text of one of the options.")
    return folded.index(answer.casefold())


def _item(context: str, options: tuple[str, ...]) -> Item:
    if len({option.casefold() for option in options}) < max(2, len(options)):
        raise InputError("an item needs at least two options, all different.")
    before, *rest = GAP.split(context)
    if len(rest) > 1:
        raise InputError("the context has more than one gap.")
    if not rest:
        return Item(context, options, None, sentences=tuple(f"{context} {option}" for option in options))
    return Item(before, options, rest[0], whole=True, sentences=tuple(before + option + rest[0] for option in options))
