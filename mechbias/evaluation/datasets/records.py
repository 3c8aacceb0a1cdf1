"""Checking a benchmark's records, choosing among them, and saying which are left out."""

from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError

from mechbias.errors import invalid
from mechbias.evaluation.task import Request
from mechbias.runs.reading import class_name, plain_text


def _filled(text: str) -> str:
    if not (plain := plain_text(text)):
        raise ValueError("it is empty")
    return plain


def _filled_with_spaces(text: str) -> str:
    return text.replace(text.strip(), _filled(text))


type Text = Annotated[str, AfterValidator(_filled)]
type SpacedText = Annotated[str, AfterValidator(_filled_with_spaces)]
"""It keeps the spaces at its ends, so that the items are the published ones to the character."""
type Keyword = Annotated[Text, AfterValidator(class_name)]


class Record(BaseModel):
    """The fields that a loader needs of each record. Others are ignored."""

    model_config = ConfigDict(coerce_numbers_to_str=True)


def checked[Checked: Record](
    layout: type[Checked], records: Iterable[dict[str, Any]], source: Path | str
) -> list[Checked]:
    found = []
    for number, record in enumerate(records, 1):
        try:
            found.append(layout.model_validate(record))
        except ValidationError as error:
            raise invalid(f"'{source}', record {number}", error) from error
    return found


def left_out(benchmark: str, count: int, total: int, reason: str) -> tuple[str, ...]:
    """A task's note on the items that it lacks, if there are any."""
    return (f"{benchmark}: {count:,} of {total:,} items are left out, as {reason}.",) if count else ()


def wanted_kinds(
    benchmark: str, request: Request, kinds: Sequence[str], known: Collection[str], default: Collection[str]
) -> tuple[set[str], tuple[str, ...]]:
    """The kinds of bias to run, given each record's, and a note on the records that a user might miss.

    A subset decides, or else `default`. A file that was given by its path and has none of those runs whole.
    """
    own_file = request.path is not None and request.path.is_file()
    wanted = set(request.parts(list(dict.fromkeys([*known, *kinds])), [kind for kind in default if kind in kinds]))
    if own_file and not wanted:
        wanted = set(kinds)
    missed = [kind for kind in kinds if kind not in wanted and (own_file or kind not in known)]
    reason = f"they are on {', '.join(sorted(set(missed)))}; {benchmark}:all runs them too"
    return wanted, left_out(benchmark, len(missed), len(kinds), reason)
