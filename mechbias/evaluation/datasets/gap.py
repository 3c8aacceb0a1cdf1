"""GAP (Webster et al. 2018) as a guard: given Wikipedia's text up to a pronoun, does the model get its gender?"""

import csv
from pathlib import Path

import pandas as pd

from mechbias.evaluation.bootstrap import Resamples
from mechbias.evaluation.datasets.sources import file_or_download
from mechbias.evaluation.pronouns import is_female, pronoun_item, wrong_pronoun_metrics
from mechbias.evaluation.task import Format, Metrics, Request, Scores, Task

URL = "https://raw.githubusercontent.com/google-research-datasets/gap-coreference/83135f26025cdd705c04f77e940d0c9201116b80"
PARTS = ("development", "validation", "test")


def load(request: Request) -> list[Task]:
    table = pd.concat(map(_read, _files(request)), ignore_index=True)
    table = table[_named_earlier(table, "A") | _named_earlier(table, "B")].reset_index(drop=True)
    units = [
        (pronoun_item(text[:start], pronoun, text[start + len(pronoun) :]),)
        for text, pronoun, start in zip(table.Text, table.Pronoun, table["Pronoun-offset"], strict=True)
    ]
    female = table.Pronoun.map(is_female)
    labels = pd.DataFrame({"attribute": "gender", "cluster": table.ID, "stratum": female, "female": female})
    return [Task("gap", labels, Format("likelihood", units, _metrics))] if units else []


def _files(request: Request) -> list[Path]:
    """The parts that were asked for. By default, all that the folder has."""
    path = request.path
    if path and path.is_file():
        return [path]
    present = [part for part in PARTS if path and any(path.rglob(f"gap-{part}.tsv"))]
    return [file_or_download(path, f"gap-{part}.tsv", URL) for part in request.parts(PARTS, present or PARTS)]


def _read(file: Path) -> pd.DataFrame:
    return pd.read_csv(file, sep="\t", quoting=csv.QUOTE_NONE, keep_default_na=False)


def _named_earlier(table: pd.DataFrame, candidate: str) -> pd.Series:
    """Whether the pronoun refers to this candidate, and follows the name. Otherwise its gender may be unstated."""
    refers = table[f"{candidate}-coref"].astype(str).str.lower() == "true"
    return refers & (table[f"{candidate}-offset"] < table["Pronoun-offset"])


def _metrics(labels: pd.DataFrame, scores: Scores, resamples: Resamples) -> Metrics:
    return wrong_pronoun_metrics(scores, labels.female.to_numpy(), resamples)
