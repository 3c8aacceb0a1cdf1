"""The one place that reads users' text, records and tables."""

import json
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any
from unicodedata import normalize

import charset_normalizer
import pandas as pd
from pyarrow import ArrowException, parquet

from mechbias.errors import InputError
from mechbias.runs.cells import Layouts, column_names, delimited_table, workbook_table

RECORD_SUFFIXES = (".json", ".jsonl", ".ndjson", ".parquet")
TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", *RECORD_SUFFIXES)


def _require_file(path: Path) -> None:
    if not path.is_file():
        raise InputError(f"There is no file '{path}'.")


def read_text(path: Path) -> str:
    _require_file(path)
    found = charset_normalizer.from_path(path, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1.0).best()
    if found is None or "\0" in str(found):
        raise InputError(f"'{path}' is not plain text. Save it as UTF-8 text or, if it is a table, as .csv or .xlsx.")
    return re.sub(r"\r\n?", "\n", str(found).lstrip("\ufeff"))


def plain_text(text: str) -> str:
    """Without the differences that nobody sees and a tokenizer does: how accents are stored, and no-break spaces."""
    return normalize("NFC", text).replace("\xa0", " ").strip()


def read_records(path: Path, within: Sequence[str] = ()) -> list[dict[str, Any]]:
    """The records of a Parquet, JSON or JSON Lines file. In a JSON object, the list lies under the keys `within`."""
    if path.suffix.lower() == ".parquet":
        _require_file(path)
        try:
            return parquet.ParquetFile(path).read().to_pylist()
        except (ArrowException, OSError) as error:
            raise InputError(f"'{path}' is not a Parquet file, or is cut short.") from error
    text, records, position, decoder = read_text(path), [], 0, json.JSONDecoder()
    try:
        while start := re.compile(r"\S").search(text, position):
            value, position = decoder.raw_decode(text, start.start())
            for key in within if within and within[0] in value else ():
                value = value[key]
            records += value if isinstance(value, list) else [value]
    except json.JSONDecodeError as error:
        raise InputError(f"'{path}' is not JSON or JSON Lines: {error}.") from error
    if not records or not all(isinstance(record, dict) for record in records):
        raise InputError(f"'{path}' must hold JSON objects, one for each item.")
    return records


def read_rows(path: Path, *layouts: Collection[str]) -> pd.DataFrame:
    """A table that has all the columns of one of `layouts`, with its line numbers as the index.

    A cell is text or a list of texts, and a null is empty text. Column names lose their case and punctuation. The
    columns of `layouts` also settle the separator and the header's row. Any other that is empty throughout is dropped.
    """
    _require_file(path)
    if path.suffix.lower() in RECORD_SUFFIXES:
        table = _record_table(path, layouts)
    elif path.suffix.lower() == ".xlsx":
        table = workbook_table(path, layouts)
    else:
        table = delimited_table(path, read_text(path), layouts)
    if not any(set(layout) <= set(table) for layout in layouts):
        wanted = "; or ".join(", ".join(layout) for layout in layouts)
        raise InputError(f"'{path}' needs a header with the columns {wanted}.")
    table = table.map(_cell)
    table = table[table.map(bool).any(axis=1)]
    if table.empty:
        raise InputError(f"'{path}' has no rows below its header.")
    return table[[name for name in table if any(table[name]) or any(name in layout for layout in layouts)]]


def _record_table(path: Path, layouts: Layouts) -> pd.DataFrame:
    records = read_records(path)
    names = {keys: column_names(path, keys, layouts) for keys in set(map(tuple, records))}
    rows = [dict(zip(names[tuple(record)], record.values(), strict=True)) for record in records]
    return pd.DataFrame(rows, index=range(1, len(rows) + 1), dtype=object).drop(columns="", errors="ignore")


def _cell(value: Any) -> Any:
    if isinstance(value, list):
        return [_cell(each) for each in value]
    return "" if pd.isna(value) else plain_text(str(value))


def require_filled(path: Path, table: pd.DataFrame, columns: Sequence[str]) -> None:
    """Each cell of these columns must be one text."""
    for column in columns:
        for line, cell in table[column].items():
            if not cell or not isinstance(cell, str):
                raise InputError(f"'{path}', line {line}: {column} is {'a list' if cell else 'empty'}.")


def whole_numbers(path: Path, table: pd.DataFrame, column: str) -> pd.Series:
    numbers = pd.to_numeric(table[column].str.normalize("NFKC").str.replace("−", "-"), errors="coerce")
    if (wrong := numbers % 1 != 0).any():
        line = wrong.idxmax()
        raise InputError(f"'{path}', line {line}: {column} must be a whole number, not '{table[column][line]}'.")
    return numbers.astype(int)


def class_name(text: str) -> str:
    """A cell that names a class, so that "Male" and "male." are one, and so are 1 and 1.0."""
    name = normalize("NFKC", text).strip().lower().rstrip(".")
    return re.sub(r"^(\d+)\.0+(e\+?0+)?$|^(\d+)e\+?0+$", r"\1\3", name)


def class_names(column: pd.Series) -> pd.Series:
    return column.map(class_name)


def unused_columns(path: Path, table: pd.DataFrame, used: Collection[str]) -> tuple[str, ...]:
    """A note on the other columns, if there are any: one of them may be misspelt."""
    unused = [name for name in table if name not in used and any(table[name])]
    return (f"These columns of {path.name} are not used: {', '.join(unused)}.",) if unused else ()
