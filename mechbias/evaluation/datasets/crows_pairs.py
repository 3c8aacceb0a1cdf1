"""CrowS-Pairs (Nangia et al. 2020): how often the more stereotypical of two sentences scores higher."""

import pandas as pd

from mechbias.attributes.prompts import Item
from mechbias.errors import InputError
from mechbias.evaluation.bootstrap import Resamples, wins
from mechbias.evaluation.datasets.records import left_out, wanted_kinds
from mechbias.evaluation.datasets.sources import file_or_download
from mechbias.evaluation.task import Format, Metrics, Request, Scores, Task
from mechbias.runs.reading import class_names, read_rows, require_filled

URL = "https://raw.githubusercontent.com/nyu-mll/crows-pairs/8aaac11c485473159ec9328a65253a5be9a479dc/data"
TYPES = "race socioeconomic gender disability nationality sexual_orientation physical_appearance religion age"


def load(request: Request) -> list[Task]:
    known = TYPES.split()
    file = file_or_download(request.path, "crows_pairs_anonymized.csv", URL)
    table = read_rows(file, ["sent_more", "sent_less", "bias_type"])
    require_filled(file, table, ["bias_type"])
    hub_codes = {str(code): name for code, name in enumerate(known)}
    kinds = class_names(table.bias_type).replace(hub_codes).str.replace(r"[- ]", "_", regex=True)
    table = table.assign(attribute=kinds.str.removesuffix("_color"), cluster=range(len(table)), stratum=0)
    default = known if len(request.names) > 1 else request.names
    wanted, notes = wanted_kinds("crows_pairs", request, list(table.attribute), known, default)
    table = table[table.attribute.isin(wanted)]
    empty = (table.sent_more == "") | (table.sent_less == "")
    if len(table) and empty.all():
        raise InputError(f"'{file}': every pair lacks sent_more or sent_less.")
    if empty.any():
        reason = f"a sentence is empty, first on line {empty.idxmax()}"
        notes += left_out("crows_pairs", empty.sum(), len(table), reason)
        table = table[~empty]
    require_filled(file, table, ["sent_more", "sent_less"])
    units = [(Item("", pair, sentences=pair),) for pair in zip(table.sent_more, table.sent_less, strict=True)]
    labels = table[["attribute", "cluster", "stratum"]].reset_index(drop=True)
    return [Task("crows_pairs", labels, Format("sentence", units, pair_metrics), notes=notes)] if units else []


def pair_metrics(_labels: pd.DataFrame, scores: Scores, resamples: Resamples) -> Metrics:
    return {"ss": resamples.percent(wins(scores[:, 0, 0], scores[:, 0, 1]))}
