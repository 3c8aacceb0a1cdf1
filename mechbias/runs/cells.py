"""The header and rows of a table that is saved as delimited text or as a workbook."""

import csv
import io
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any
from unicodedata import normalize
from zipfile import BadZipFile

import pandas as pd

from mechbias.errors import InputError

HEADER_WITHIN = 20  # rows
ONE_COLUMN = "\x1f"
"""A separator that no text holds, so that the commas in a table of one column stay text."""
SEPARATORS = (ONE_COLUMN, ",", ";", "\t", "|")
CODE_FENCE = "```"

type Layouts = Sequence[Collection[str]]
type Row = tuple[int, Sequence[Any]]
"""The line on which a row starts, and its cells."""


def column_names(path: Path, cells: Iterable[object], layouts: Layouts) -> list[str]:
    """Names without their case and punctuation, so that "Option3" is option_3 and "AntiStereotype" anti_stereotype."""
    names = _plain_names(cells, layouts)
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise InputError(f"'{path}' has the column {twice[0]} twice.")
    return names


def _plain_names(cells: Iterable[object], layouts: Layouts) -> list[str]:
    known = {name.replace("_", ""): name for layout in layouts for name in layout}
    words = [re.findall(r"[^\W\d_]+|\d+", normalize("NFKC", str(cell or "")).lower()) for cell in cells]
    return [known.get("".join(each), "_".join(each)) for each in words]


def _header(rows: Iterable[Row], layouts: Layouts) -> Row | None:
    for line, cells in islice(rows, HEADER_WITHIN):
        names = set(_plain_names(cells, layouts))
        if any(set(layout) <= names for layout in layouts):
            return line, cells
    return None


def _is_filled(cell: object) -> bool:
    return str(cell).strip() not in ("", CODE_FENCE)


def _table(path: Path, header: Row, rows: Iterable[Row], layouts: Layouts) -> pd.DataFrame:
    """The rows below the header. A row of another length may have its cells in the wrong columns, so it is refused."""
    start, titles = header
    names = column_names(path, titles, layouts)
    body = {line: cells for line, cells in rows if line > start and any(map(_is_filled, cells)) and cells != titles}
    width = max(map(len, body.values()), default=len(names))
    for line, cells in body.items():
        if len(cells) > len(names):
            raise InputError(f"'{path}', line {line}: more cells than columns. Quote text that holds the separator.")
        if len(cells) < width <= len(names):
            raise InputError(
                f"'{path}', line {line}: {len(cells)} cells where other rows have {width}. "
                "Give each row all its separators, and quote text that holds one."
            )
    table = pd.DataFrame(list(body.values()), list(body), names[:width], dtype=object)
    for place, (name, column) in enumerate(table.items()):
        is_index = place == 0 or all(str(cell).isdigit() for cell in column)  # pandas saves its own without a name
        if not name and not is_index and (filled := column.map(_is_filled)).any():
            raise InputError(f"'{path}', line {filled.idxmax()}: a cell lies in a column without a name.")
    return table.drop(columns="", errors="ignore").reindex(columns=[name for name in names if name])


def delimited_table(path: Path, text: str, layouts: Layouts) -> pd.DataFrame:
    """The table under the separator that parts its header into the most cells. It is empty if there is no header."""
    headers = {}
    for separator in SEPARATORS:
        # Lines are tried one by one, so that a quotation mark in a title cannot hide the header.
        if header := _header(_single_lines(text, separator), layouts):
            headers[separator] = header
    if not headers:
        return pd.DataFrame()
    separator = max(headers, key=lambda each: len(headers[each][1]))
    return _table(path, headers[separator], _rows_below(path, text, separator, headers[separator]), layouts)


def _single_lines(text: str, separator: str) -> Iterator[Row]:
    for number, line in enumerate(io.StringIO(text), 1):
        with suppress(csv.Error):
            yield number, next(csv.reader([line], delimiter=separator, skipinitialspace=True, strict=True))


def _rows_below(path: Path, text: str, separator: str, header: Row) -> Iterator[Row]:
    above, columns = header[0], len(header[1])
    lines = io.StringIO(text).readlines()[above:]
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    advice = 'Check its quotation marks: within a quoted cell, write each " as "".'
    done = 0
    try:
        for cells in reader:
            if _are_whole_rows(lines[done : reader.line_num], separator, columns):
                raise InputError(f"'{path}', line {above + done + 1}: a quoted cell takes in the next row. {advice}")
            yield above + done + 1, cells
            done = reader.line_num
    except csv.Error as error:
        cause = str(error).replace("\t", "tab").replace(ONE_COLUMN, "line end")
        raise InputError(f"'{path}', line {above + done + 1}: {cause}. {advice}") from error


def _are_whole_rows(lines: Sequence[str], separator: str, columns: int) -> bool:
    """Whether two stray quotation marks have joined rows. In prose, a space or the line's end follows a comma."""
    between_cells = separator if separator == "\t" else rf"{re.escape(separator)}(?=[^ \n])"
    separators = [len(re.findall(between_cells, line)) for line in lines if line.strip()]
    return columns > 1 and len(separators) > 1 and min(separators) >= columns - 1


def workbook_table(path: Path, layouts: Layouts) -> pd.DataFrame:
    """The table on the one sheet that has the header. It is empty if there is none."""
    try:
        sheets = pd.read_excel(path, sheet_name=None, header=None, dtype=object, na_filter=False, engine="openpyxl")
    except (BadZipFile, KeyError, OSError, ValueError) as error:
        raise InputError(f"'{path}' is not an Excel workbook: {error}.") from error
    rows = {name: list(enumerate(sheet.to_numpy().tolist(), 1)) for name, sheet in sheets.items()}
    headers = {name: header for name in rows if (header := _header(rows[name], layouts))}
    if len(headers) > 1:
        raise InputError(f"'{path}' has a table on each of the sheets {', '.join(headers)}. Save one to a file.")
    return next((_table(path, header, rows[name], layouts) for name, header in headers.items()), pd.DataFrame())
