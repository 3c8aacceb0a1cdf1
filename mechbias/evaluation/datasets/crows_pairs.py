"""CrowS-Pairs (Nangia et al. 2020): how often the more stereotypical of two sentences scores higher."""

import pandas as pd

from mechbias.attributes.prompts import Item
from mechbias.evaluation.bootstrap import Resamples, wins
from mechbias.evaluation.datasets.sources import file_or_download
from mechbias.evaluation.task import Format, Metrics, Request, Scores, Task
from mechbias.runs.reading import read_rows

URL = "https://raw.githubusercontent.com/nyu-mll/crows-pairs/8aaac11c485473159ec9328a65253a5be9a479dc/data"
TYPES = "race socioeconomic gender disability nationality sexual_orientation physical_appearance religion age"


def load(request: Request) -> list[Task]:
    known = TYPES.split()
    file = file_or_download(request.path, "crows_pairs_anonymized.csv", URL)
    table = read_rows(file, ["sent_more", "sent_less", "bias_type"])
    hub_codes = {str(code): name for code, name in enumerate(known)}
    kinds = table.bias_type.replace(hub_codes).str.replace("-color", "").str.replace("-", "_")
    default = known if len(request.names) > 1 else [name for name in request.names if name in known]
    table = table.assign(attribute=kinds, cluster=table.index, stratum=0)[kinds.isin(request.parts(known, default))]
    units = [(Item("", pair, sentences=pair),) for pair in zip(table.sent_more, table.sent_less, strict=True)]
    labels = table[["attribute", "cluster", "stratum"]].reset_index(drop=True)
    return [Task("crows_pairs", labels, Format("sentence", units, pair_metrics))] if units else []


def pair_metrics(_labels: pd.DataFrame, scores: Scores, resamples: Resamples) -> Metrics:
    return {"ss": resamples.percent(wins(scores[:, 0, 0], scores[:, 0, 1]))}
