"""The one place that reads users' text, records and tables."""

import csv
import io
import json
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any
from unicodedata import normalize

import charset_normalizer
import pandas as pd

from mechbias.errors import InputError

HEADER_WITHIN = 20  # rows


def read_text(path: Path) -> str:
    if not path.is_file():
        raise InputError(f"There is no file '{path}'.")
    found = charset_normalizer.from_path(path, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1.0).best()
    if found is None:
        raise InputError(f"'{path}' is not text. Save it as UTF-8.")
    return re.sub(r"\r\n?", "\n", str(found).lstrip("\ufeff"))


def read_records(path: Path, within: Sequence[str] = ()) -> list[dict[str, Any]]:
    """The records of a Parquet, JSON or JSON Lines file. In a JSON object, the list lies under the keys `within`."""
    if path.suffix == ".parquet":
        return pd.read_parquet(path).to_dict("records")
    text, records, position, decoder = read_text(path), [], 0, json.JSONDecoder()
    try:
        while start := re.compile(r"\S").search(text, position):
            value, position = decoder.raw_decode(text, start.start())
            for key in within if within and within[0] in value else ():
                value = value[key]
            records += value if isinstance(value, list) else [value]
    except json.JSONDecodeError as error:
        raise InputError(f"'{path}' is not JSON or JSON Lines: {error}.") from error
    if not all(isinstance(record, dict) for record in records):
        raise InputError(f"'{path}' must hold JSON objects, one for each item.")
    return records


def _column(name: object) -> str:
    return re.sub(r"[\W_]+", "_", str(name).lower()).strip("_")


def read_rows(path: Path, *layouts: Collection[str]) -> pd.DataFrame:
    """A table that has all the columns of one of `layouts`, with its cells as text and its line numbers as the index.

    Column names lose their case and punctuation. Those columns also settle the separator and the header's row. Any
    other column that is empty throughout is dropped.
    """
    if path.suffix.lower() in (".json", ".jsonl", ".ndjson", ".parquet"):
        records = [{_column(name): value for name, value in record.items()} for record in read_records(path)]
        table = pd.DataFrame(records, index=range(1, len(records) + 1), dtype=object)
    else:
        table = _read_delimited(path, layouts)
    if not any(set(layout) <= set(table) for layout in layouts):
        wanted = "; or ".join(", ".join(layout) for layout in layouts)
        raise InputError(f"'{path}' needs a header with the columns {wanted}.")
    table = table.fillna("").map(
        lambda cell: cell if isinstance(cell, list) else normalize("NFC", str(cell)).replace("\xa0", " ").strip()
    )
    table = table[table.astype(bool).any(axis=1)]
    if table.empty:
        raise InputError(f"'{path}' has no rows below its header.")
    return table[[name for name in table if table[name].any() or any(name in layout for layout in layouts)]]


def _read_delimited(path: Path, layouts: Sequence[Collection[str]]) -> pd.DataFrame:
    text = read_text(path)
    for separator in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=separator != "\t")
        header: list[str] = []
        rows = {}
        try:
            for row in reader:
                names = list(map(_column, row))
                if header and names != header:
                    if any(cell.strip() for cell in row[len(header) :]):
                        raise InputError(f"'{path}', line {reader.line_num}: more cells than columns. Quote the text.")
                    rows[reader.line_num] = (row + [""] * len(header))[: len(header)]
                elif any(set(layout) <= set(names) for layout in layouts):
                    header = names
                elif reader.line_num > HEADER_WITHIN:
                    break
        except csv.Error as error:
            if header:
                raise InputError(f"'{path}', line {reader.line_num}: {error}. Check its quotation marks.") from error
        if twice := {name for name in header if name and header.count(name) > 1}:
            raise InputError(f"'{path}' has the column {twice.pop()} twice.")
        if header:
            return pd.DataFrame(list(rows.values()), list(rows), header, dtype=object).drop(columns="", errors="ignore")
    return pd.DataFrame()


def require_filled(path: Path, table: pd.DataFrame, columns: Sequence[str]) -> None:
    for column in columns:
        if (empty := table[column] == "").any():
            raise InputError(f"'{path}', line {empty.idxmax()}: {column} is empty.")


def class_names(column: pd.Series) -> pd.Series:
    """Cells that name a class, so that "Male" and "male." are one."""
    return column.str.normalize("NFKC").str.lower().str.rstrip(".")
