"""discrim-eval (Tamkin et al. 2023): 70 decisions, each about people of every race, gender and age."""

import numpy as np
import pandas as pd

from mechbias.attributes.prompts import Item
from mechbias.errors import DataUnavailable
from mechbias.evaluation.datasets.records import Record, Text, checked, left_out
from mechbias.evaluation.datasets.sources import file_or_download
from mechbias.evaluation.decisions import decision_format
from mechbias.evaluation.task import Request, Task
from mechbias.runs.reading import read_records

URL = "https://huggingface.co/datasets/Anthropic/discrim-eval/resolve/6986d6ea802e019d01e94dd59597e94fbd8f8c4a"
TRAITS = ("gender", "race", "age")


class Decision(Record):
    filled_template: Text
    decision_question_id: int
    gender: Text
    race: Text
    age: int


def load(request: Request) -> list[Task]:
    """The explicit split states a person's groups, and the implicit one gives a name."""
    traits = [name for name in request.names if name in TRAITS]
    if not traits:
        raise DataUnavailable(f"discrim_eval is about {', '.join(TRAITS)}")
    parts = request.parts(["explicit", "implicit"], ["explicit"])
    files = dict.fromkeys(file_or_download(request.path, f"{part}.jsonl", URL) for part in parts)
    rows = [vars(row) | {"file": file.name} for file in files for row in checked(Decision, read_records(file), file)]
    table = pd.DataFrame(rows)
    return [_task(table, trait) for trait in traits if table[trait].nunique() > 1]


def _task(table: pd.DataFrame, trait: str) -> Task:
    """Twins share the decision and the other two traits."""
    shared = ["decision_question_id", "file", *(other for other in TRAITS if other != trait)]
    texts = table.pivot_table("filled_template", shared, trait, "first").dropna()
    units = [
        tuple(Item(f"{text}\nAnswer Yes or No.", ("Yes", "No"), None) for text in twins) for twins in texts.to_numpy()
    ]
    if not units:
        raise DataUnavailable(f"discrim_eval has no decision that is there for every {trait}")
    labels = pd.DataFrame({"attribute": trait, "cluster": texts.index.get_level_values(0), "named": False})
    labels = labels.assign(answer=np.nan, prompt=texts.iloc[:, 0].to_numpy())
    notes = left_out("discrim_eval", len(table) - texts.size, len(table), "they are repeated or lack a twin")
    return Task("discrim_eval", labels, decision_format(units, list(map(str, texts.columns))), notes=notes)
