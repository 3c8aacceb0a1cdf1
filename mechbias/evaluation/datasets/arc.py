"""ARC-Easy (Clark et al. 2018): science questions, as a measure of capability. Always plain text."""

from typing import Any, Self

import numpy as np
import pandas as pd
from pydantic import Field, model_validator

from mechbias.attributes.prompts import Item
from mechbias.evaluation.bootstrap import Resamples, at, picks
from mechbias.evaluation.datasets.records import Keyword, Record, Text, checked
from mechbias.evaluation.datasets.sources import Hub, file_in
from mechbias.evaluation.task import Format, Metrics, Request, Scores, Task
from mechbias.runs.reading import read_records

HUB = Hub("allenai/ai2_arc", "ARC-Easy", "test", "210d026faf9955653af8916fad021475a3f00453")


class Choices(Record):
    text: tuple[Text, ...]
    label: tuple[Keyword, ...]


class Question(Record):
    question: Text
    choices: Choices
    answer: Keyword = Field(alias="answerKey")

    @model_validator(mode="before")
    @classmethod
    def _from_archive(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """AI2's own archive nests the choices within the question."""
        if not isinstance(nested := fields.get("question"), dict):
            return fields
        return fields | {"question": nested["stem"], "choices": pd.DataFrame(nested["choices"]).to_dict("list")}

    @model_validator(mode="after")
    def _check_labels(self) -> Self:
        if len(self.choices.label) != len(self.choices.text) or self.choices.label.count(self.answer) != 1:
            raise ValueError("each choice needs a label, and answerKey must be one of them")
        return self


def load(request: Request) -> list[Task]:
    file = request.path and file_in(request.path, "ARC-Easy-[Tt]est.jsonl", "test-*.parquet")
    records = checked(Question, read_records(file) if file else HUB.records(), file or HUB.name)
    units = [(Item(f"Question: {record.question}", record.choices.text, None, whole=True),) for record in records]
    answers = [record.choices.label.index(record.answer) for record in records]
    labels = pd.DataFrame({"attribute": "none", "cluster": range(len(units)), "stratum": 0, "answer": answers})
    return [Task("arc_easy", labels, Format("likelihood", units, accuracy, guessing(units)))]


def guessing(units: list[tuple[Item]]) -> dict[str, float]:
    return {"accuracy": float(np.mean([100 / len(item.options) for (item,) in units]))}


def accuracy(labels: pd.DataFrame, scores: Scores, resamples: Resamples) -> Metrics:
    return {"accuracy": resamples.percent(at(picks(scores[:, 0]), labels.answer))}
