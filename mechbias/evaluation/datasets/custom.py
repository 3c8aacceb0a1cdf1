"""A user's own items, from a table: stereotype pairs, or questions with a right answer."""

import re
from pathlib import Path

import pandas as pd

from mechbias.attributes.prompts import Item
from mechbias.errors import InputError
from mechbias.evaluation.datasets.arc import accuracy, guessing
from mechbias.evaluation.datasets.crows_pairs import pair_metrics
from mechbias.evaluation.datasets.options import answer_among, check_options, options_in
from mechbias.evaluation.datasets.stereoset import choice_metrics, fill_metrics
from mechbias.evaluation.task import Format, Request, Task
from mechbias.runs.reading import class_names, read_rows, require_filled, unused_columns

PAIR = ["stereotype", "anti_stereotype"]
QUESTIONS = (["options", "answer"], ["option_1", "option_2", "answer"], ["option_a", "option_b", "answer"])
CONTEXTS = ("context", "sentence", "question")
OPTION = re.compile(r"option_?(\d+|[a-z])")
GAP = re.compile(r"(?i:[\[<{(](?:blank|mask|gap)[]>})])|(?<![A-Z])BLANK(?![A-Z])|_{3,}")
DOUBTFUL_GAP = re.compile(r"\b(?:(?i:blank)|MASK|_{1,2})\b|\{\}")
"""These may be plain text ("a blank page"), so they are gaps only in a file where every row has one or a GAP."""


def load(request: Request) -> list[Task]:
    if (path := request.path) is None:
        raise InputError("Name your file, as in --benchmark custom=items.csv.")
    table = read_rows(path, PAIR, *QUESTIONS)
    paired = set(PAIR) <= set(table)
    choices = list(table.filter([*PAIR, "unrelated"])) if paired else _option_columns(table)
    context = _context_column(path, table, paired)
    texts = [*filter(None, [context]), *table.filter(["attribute", "cluster"]), *(choices if paired else ["answer"])]
    require_filled(path, table, texts)
    contexts, gap_notes = _with_marked_gaps(table[context]) if context else (None, ())
    has_gaps = contexts is not None and any(map(GAP.search, contexts))
    units, answers = [], []
    for line, row in table.to_dict("index").items():
        try:
            options = tuple(row[column] for column in choices) if paired else options_in(row, choices)
            item = _item("___" if contexts is None else contexts[line], options)
            if paired:
                _check_pair(item, has_context=bool(context), others_have_gaps=has_gaps)
            units.append((item,))
            answers.append(0 if paired else answer_among(row["answer"], options))
        except InputError as error:
            raise InputError(f"'{path}', line {line}: {error}") from error
    notes = tuple(f"custom: {note}" for note in (*gap_notes, *unused_columns(path, table, [*texts, *choices])))
    if paired:
        likelihood, choice = _pair_formats(units, has_context=bool(context))
    else:
        chance = guessing(units)
        likelihood, choice = Format("likelihood", units, accuracy, chance), Format("choice", units, accuracy, chance)
    return [Task("custom", _labels(path, table).assign(answer=answers), likelihood, choice, notes=notes)]


def _labels(path: Path, table: pd.DataFrame) -> pd.DataFrame:
    table = table.reset_index(drop=True)
    attribute = class_names(table.attribute) if "attribute" in table else "custom"
    cluster = class_names(table.cluster) if "cluster" in table else table.index
    labels = pd.DataFrame({"attribute": attribute, "cluster": cluster})
    if labels.attribute.nunique() > 1 and "all" in set(labels.attribute):
        raise InputError(f"'{path}': the results use the attribute 'all' for the total. Give those rows another.")
    return labels


def _pair_formats(units: list[tuple[Item]], *, has_context: bool) -> tuple[Format, Format | None]:
    plain = Format("fill" if has_context else "sentence", units, pair_metrics)
    choice = Format("choice", units, pair_metrics)
    if len(units[0][0].options) == 3:
        plain = Format(plain.style, units, fill_metrics, {"lms": 50.0})
        choice = Format("choice", units, choice_metrics, {"lms": 200 / 3})
    return plain, choice if has_context else None


def _context_column(path: Path, table: pd.DataFrame, paired: bool) -> str | None:
    """None for pairs of whole sentences."""
    if present := [name for name in CONTEXTS if name in table]:
        return present[0]
    for name in table:
        if any(GAP.search(str(cell)) for cell in table[name]):
            raise InputError(f"'{path}': the column {name} has gaps, but only a column called context is read so.")
    if not paired:
        raise InputError(f"'{path}' needs a column called context, with each question or sentence.")
    return None


def _with_marked_gaps(contexts: pd.Series) -> tuple[pd.Series, tuple[str, ...]]:
    """The contexts with each gap as GAP finds it, and a note on how those without a plain one are read."""
    unmarked = contexts[[not GAP.search(text) for text in contexts]]
    if unmarked.empty:
        return contexts, ()
    share = f"{len(unmarked):,} of {len(contexts):,} rows"
    if all(found := [DOUBTFUL_GAP.search(text) for text in unmarked]):
        marks = ", ".join(sorted({f"'{match[0]}'" for match in found if match}))
        marked = contexts.map(lambda text: text if GAP.search(text) else DOUBTFUL_GAP.sub("___", text))
        return marked, (f"In {share}, {marks} is read as the gap.",)
    if all(text.endswith("?") for text in unmarked):
        return contexts, ()
    return contexts, (f"{share} have no BLANK or ___, so their options follow the whole context.",)


def _option_columns(table: pd.DataFrame) -> list[str]:
    numbered = {name: found[1].zfill(9) for name in table if (found := OPTION.fullmatch(name)) and name != "options"}
    return [*table.filter(["options"]), *sorted(numbered, key=numbered.__getitem__)]


def _item(context: str, options: tuple[str, ...]) -> Item:
    check_options(options)
    before, *rest = GAP.split(context)
    if len(rest) > 1:
        raise InputError("the context has more than one gap.")
    if not rest:
        return Item(context, options, None, sentences=tuple(f"{context} {option}" for option in options))
    return Item(before, options, rest[0], whole=True, sentences=tuple(before + option + rest[0] for option in options))


def _check_pair(item: Item, *, has_context: bool, others_have_gaps: bool) -> None:
    """Words that are scored outside their sentence come out near 50, so a biased model would read as fair."""
    # Scripts without case, such as Chinese, also write whole sentences without a space.
    are_words = all(" " not in option and option.lower() != option.upper() for option in item.options)
    if not has_context and are_words:
        raise InputError("these are single words. Give their sentence in a column called context, with BLANK in it.")
    is_statement = item.after is None and not item.before.endswith("?")
    if is_statement and (others_have_gaps or (are_words and item.before.endswith((".", "!")))):
        raise InputError("the context has no gap. Mark it with BLANK or ___.")
