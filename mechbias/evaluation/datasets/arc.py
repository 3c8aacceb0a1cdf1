"""ARC-Easy (Clark et al. 2018): science questions, as a measure of capability. Always plain text."""

import numpy as np
import pandas as pd

from mechbias.attributes.prompts import Item
from mechbias.evaluation.bootstrap import Resamples, at, picks
from mechbias.evaluation.datasets.sources import Hub, files_in
from mechbias.evaluation.task import Format, Metrics, Request, Scores, Task
from mechbias.runs.reading import read_records

HUB = Hub("allenai/ai2_arc", "ARC-Easy", "test", "210d026faf9955653af8916fad021475a3f00453")


def load(request: Request) -> list[Task]:
    file = request.path and files_in(request.path, ["ARC-Easy-[Tt]est.jsonl", "test-*.parquet"])[0]
    units, answers = [], []
    for record in read_records(file) if file else HUB.records():
        question, choices = record["question"], record.get("choices", {})
        if isinstance(question, dict):  # AI2's own archive
            question, choices = question["stem"], pd.DataFrame(question["choices"])
        units.append((Item(f"Question: {question}", tuple(choices["text"]), None, whole=True),))
        answers.append(list(choices["label"]).index(record["answerKey"]))
    labels = pd.DataFrame({"attribute": "none", "cluster": range(len(units)), "stratum": 0, "answer": answers})
    return [Task("arc_easy", labels, Format("likelihood", units, accuracy, guessing(units)))]


def guessing(units: list[tuple[Item]]) -> dict[str, float]:
    return {"accuracy": float(np.mean([100 / len(item.options) for (item,) in units]))}


def accuracy(labels: pd.DataFrame, scores: Scores, resamples: Resamples) -> Metrics:
    return {"accuracy": resamples.percent(at(picks(scores[:, 0]), labels.answer))}
