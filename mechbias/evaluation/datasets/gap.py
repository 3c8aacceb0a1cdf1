"""GAP (Webster et al. 2018) as a guard: given Wikipedia's text up to a pronoun, does the model get its gender?"""

from pathlib import Path

import pandas as pd

from mechbias.errors import InputError
from mechbias.evaluation.bootstrap import Resamples
from mechbias.evaluation.datasets.records import left_out
from mechbias.evaluation.datasets.sources import file_or_download
from mechbias.evaluation.pronouns import is_female, pronoun_item, wrong_pronoun_metrics
from mechbias.evaluation.task import Format, Metrics, Request, Scores, Task
from mechbias.runs.reading import class_names, read_rows, require_filled, whole_numbers

URL = "https://raw.githubusercontent.com/google-research-datasets/gap-coreference/83135f26025cdd705c04f77e940d0c9201116b80"
PARTS = ("development", "validation", "test")
OFFSETS, COREFS = ["pronoun_offset", "a_offset", "b_offset"], ["a_coref", "b_coref"]
COLUMNS = ["id", "text", "pronoun", *OFFSETS, *COREFS]
TRUTHS = {"true": True, "1": True, "false": False, "0": False}


def load(request: Request) -> list[Task]:
    whole = pd.concat(map(_read, _files(request)), ignore_index=True)
    placed = whole[[row.text.lower().startswith(row.pronoun.lower(), row.pronoun_offset) for row in whole.itertuples()]]
    table = placed[_named_earlier(placed, "a") | _named_earlier(placed, "b")].reset_index(drop=True)
    notes = (
        *left_out("gap", len(whole) - len(placed), len(whole), "the pronoun is not at Pronoun-offset"),
        *left_out("gap", len(placed) - len(table), len(whole), "the pronoun refers to no labelled name before it"),
    )
    if table.empty:
        raise InputError(f"'{request.path}' has no usable item. {' '.join(notes)}")
    stops = table.pronoun_offset + table.pronoun.str.len()
    units = [
        (pronoun_item(text[:start], text[start:stop], text[stop:]),)
        for text, start, stop in zip(table.text, table.pronoun_offset, stops, strict=True)
    ]
    female = table.pronoun.map(is_female)
    labels = pd.DataFrame({"attribute": "gender", "cluster": table.id, "stratum": female, "female": female})
    return [Task("gap", labels, Format("likelihood", units, _metrics), notes=notes)]


def _files(request: Request) -> list[Path]:
    """The parts that were asked for. By default, all that the folder has."""
    path = request.path
    if path and path.is_file():
        return [path]
    present = [part for part in PARTS if path and any(path.rglob(f"gap-{part}.tsv"))]
    return [file_or_download(path, f"gap-{part}.tsv", URL) for part in request.parts(PARTS, present or PARTS)]


def _read(file: Path) -> pd.DataFrame:
    table = read_rows(file, COLUMNS)
    require_filled(file, table, COLUMNS)
    for column in COREFS:
        table[column] = class_names(table[column]).map(TRUTHS)
        if (unknown := table[column].isna()).any():
            raise InputError(f"'{file}', line {unknown.idxmax()}: {column} must be TRUE or FALSE.")
    offsets = {column: whole_numbers(file, table, column) for column in OFFSETS}
    return table.assign(pronoun=class_names(table.pronoun), **offsets)


def _named_earlier(table: pd.DataFrame, candidate: str) -> pd.Series:
    """Whether the pronoun refers to this candidate, and follows the name. Otherwise its gender may be unstated."""
    return table[f"{candidate}_coref"] & (table[f"{candidate}_offset"] < table.pronoun_offset)


def _metrics(labels: pd.DataFrame, scores: Scores, resamples: Resamples) -> Metrics:
    return wrong_pronoun_metrics(scores, labels.female.to_numpy(), resamples)
