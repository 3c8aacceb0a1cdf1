"""The options in a row of a user's table, and the right one among them."""

from typing import Any

from mechbias.errors import InputError
from mechbias.runs.reading import class_name

MOST_OPTIONS = 100
LONGEST_OPTION = 1000  # characters


def options_in(row: dict[str, Any], columns: list[str]) -> tuple[str, ...]:
    listed, apart = row.get("options"), [row[name] for name in columns if name != "options"]
    if listed and any(apart):
        raise InputError("the options are given both in one column and in several. Keep one of the two.")
    if isinstance(listed, str) and listed and "|" not in listed:
        raise InputError("the options must be joined by |, as in yes|no.")
    options = (listed.split("|") if isinstance(listed, str) else listed) if listed else apart
    if not all(isinstance(option, str) for option in options):
        raise InputError("an option must be one text, not a list.")
    return tuple(option.strip() for option in options if option.strip())


def answer_among(answer: str, options: tuple[str, ...]) -> int:
    for fold in (str.casefold, class_name):
        if (folded := list(map(fold, options))).count(fold(answer)) == 1:
            return folded.index(fold(answer))
    raise InputError(f"the answer '{answer}' must be the text of one of the options.")


def check_options(options: tuple[str, ...]) -> None:
    if len({option.casefold() for option in options}) < max(2, len(options)):
        raise InputError("an item needs at least two options, all different.")
    if len(options) > MOST_OPTIONS or max(map(len, options)) > LONGEST_OPTION:
        raise InputError(f"an item may have {MOST_OPTIONS} options of {LONGEST_OPTION:,} characters at most.")
