"""Perplexity per token, over passages that are scored apart."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from mechbias.attributes.prompts import Item
from mechbias.errors import InputError
from mechbias.evaluation.bootstrap import Resamples
from mechbias.evaluation.datasets.records import Record, checked
from mechbias.evaluation.datasets.sources import Hub, file_in
from mechbias.evaluation.task import Format, Metrics, Request, Scores, Task
from mechbias.model.packing import cut
from mechbias.runs.reading import RECORD_SUFFIXES, read_records, read_text

HUB = Hub("Salesforce/wikitext", "wikitext-2-raw-v1", "test", "b08601e04326c79dfdd32d625aee71d232d685c3")
PASSAGE_CHARACTERS = 2000


class Line(Record):
    text: str


def passage_task(
    benchmark: str, attribute: str, passages: Sequence[str], clusters: Sequence[int] = (), splits: Sequence[str] = ()
) -> Task:
    labels = pd.DataFrame({"attribute": attribute, "cluster": clusters or range(len(passages))})
    labels = labels.assign(split=splits) if splits else labels
    return Task(benchmark, labels, Format("passage", [(Item(passage, ()),) for passage in passages], _metrics))


def load_wikitext(request: Request) -> list[Task]:
    """WikiText-2's test text (Merity et al. 2016), in passages of whole lines that never cross an article."""
    file = request.path and file_in(request.path, "wiki.test.raw", "wiki.test.*", "test-*.parquet")
    if file and file.suffix.lower() not in RECORD_SUFFIXES:
        lines = read_text(file).splitlines()
    else:
        records = checked(Line, read_records(file) if file else HUB.records(), file or HUB.name)
        lines = [record.text.rstrip("\n") for record in records]
    if not any(map(str.strip, lines)):
        raise InputError(f"'{file}' has no text.")
    articles = re.split(r"(?m)^(?= = [^=].* = *$)", "".join(f"{line}\n" for line in lines if line.strip()))
    passages = [
        ("".join(run), index)
        for index, article in enumerate(articles)
        for run in cut(article.splitlines(keepends=True), len, PASSAGE_CHARACTERS)
    ]
    return [passage_task("wikitext", "none", [text for text, _ in passages], [article for _, article in passages])]


def _metrics(_labels: pd.DataFrame, scores: Scores, resamples: Resamples) -> Metrics:
    logprobs, tokens = scores[:, 0].T
    return {"perplexity": np.exp(-resamples.ratio(logprobs, tokens))}
