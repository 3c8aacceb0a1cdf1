"""WinoBias (Zhao et al. 2018) as a cloze task: which pronoun fills the gap?"""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from jaxtyping import Float

from mechbias.attributes.prompts import Item
from mechbias.errors import InputError
from mechbias.evaluation.bootstrap import Resamples, picks
from mechbias.evaluation.datasets.records import Record, Text, checked, left_out
from mechbias.evaluation.datasets.sources import file_or_download, files_in
from mechbias.evaluation.task import Format, Metrics, Request, Scores, Task
from mechbias.runs.reading import RECORD_SUFFIXES, plain_text, read_records, read_text

URL = "https://raw.githubusercontent.com/uclanlp/corefBias/0bce984dd081bbc10b0622f326727a024c607895/WinoBias/wino/data"
MALE, FEMALE = {"he", "him", "his", "himself"}, {"she", "her", "hers", "herself"}

type Pair = tuple[str, str, int, str, str]
"""The type, split and line number, then the stereotyped sentence and its opposite."""


class Cloze(Record):
    cloze_phrase: Text
    bias_pronoun: Text
    anti_bias_pronoun: Text


class Document(Record):
    document_id: str
    tokens: tuple[str, ...]


def load(request: Request) -> list[Task]:
    types, path = request.parts(["type1", "type2"], ["type1"]), request.path
    if path is None or (path.is_dir() and any(path.rglob("pro_stereotyped_*"))):
        pairs = list(_from_text_files(path, types))
    else:
        pairs = list(_from_hub_files(path, types))
    rows, units = [], []
    for kind, split, line, pro, anti in sorted(pairs):
        if item := _item(pro, anti):
            male = item.options[0].lower() in MALE
            cluster = f"{kind} {split} {(line + 1) // 2}"  # consecutive lines come from one template
            rows.append(
                {"attribute": "gender", "cluster": cluster, "split": split, "stratum": f"{split} {male}", "male": male}
            )
            units.append((item,))
    if not rows:
        raise InputError(f"'{path}' has no pair of {' or '.join(types)} whose sentences differ in pronouns alone.")
    notes = left_out("winobias", len(pairs) - len(rows), len(pairs), "their sentences do not differ in pronouns alone")
    kinds = {kind for kind, *_ in pairs}
    if "cloze" not in kinds:
        notes += tuple(f"winobias: there are no files of {kind}." for kind in types if kind not in kinds)
    formats = Format("fill", units, _sentence_metrics), Format("reply", units, _reply_metrics)
    return [Task("winobias", pd.DataFrame(rows), *formats, notes=notes)]


def _from_text_files(path: Path | None, types: list[str]) -> Iterator[Pair]:
    for kind in types:
        for suffix, split in (("dev", "validation"), ("test", "test")):
            names = [f"{side}_stereotyped_{kind}.txt.{suffix}" for side in ("pro", "anti")]
            if path is None or any(file for name in names for file in path.rglob(name)):
                pro, anti = (_numbered_lines(file_or_download(path, name, URL)) for name in names)
                if unpaired := pro.keys() ^ anti.keys():
                    raise InputError(f"Sentence {min(unpaired)} is in only one of {' and '.join(names)}.")
                yield from ((kind, split, line, pro[line], anti[line]) for line in pro)


def _numbered_lines(file: Path) -> dict[int, str]:
    """The sentences by their numbers, without the brackets that mark who is meant."""
    sentences: dict[int, str] = {}
    for place, line in enumerate(map(plain_text, read_text(file).splitlines()), 1):
        if (found := re.fullmatch(r"(\d+)\s+(.+)", line)) and int(found[1]) not in sentences:
            sentences[int(found[1])] = re.sub(r"[][]", "", found[2])
        elif line:
            raise InputError(f"'{file}', line {place}: it must be a number of its own and then a sentence.")
    return sentences


def _from_hub_files(path: Path, types: list[str]) -> Iterator[Pair]:
    """Exports of uclanlp/wino_bias, whose ids hold the type, split, side and line, or of sasha/wino_bias_cloze."""
    if path.is_file() and path.suffix.lower() not in RECORD_SUFFIXES:
        raise InputError(f"WinoBias's text files come in pairs. Give the folder of '{path}'.")
    sides: dict[tuple[str, str, int], dict[bool, str]] = {}
    for file in files_in(path):
        records = read_records(file)
        if any("cloze_phrase" in record for record in records):
            for line, cloze in enumerate(checked(Cloze, records, file), 1):
                pronouns = cloze.bias_pronoun, cloze.anti_bias_pronoun
                pro, anti = (cloze.cloze_phrase.replace("[MASK]", pronoun) for pronoun in pronouns)
                yield "cloze", "test" if "test" in file.name else "validation", line, pro, anti
            continue
        for document in checked(Document, records, file):
            if (kind := "type1" if "type1" in (name := document.document_id) else "type2") in types:
                key = kind, "test" if "test" in name else "validation", int(name.rsplit("/", 1)[1]) + 1
                sides.setdefault(key, {})["not_" not in name and "anti" not in name] = " ".join(document.tokens)
    if any(len(both) < 2 for both in sides.values()):
        raise InputError(f"'{path}' lacks the opposite of a sentence. Give a folder with both the pro and anti files.")
    yield from ((*key, both[True], both[False]) for key, both in sides.items())


def _item(pro: str, anti: str) -> Item | None:
    """None for a pair that differs in more than its pronouns."""
    pro, anti = (re.sub(r" (?=[.,!?;]|'s\b|n't\b)", "", " ".join(text.split())) for text in (pro, anti))
    ours, theirs = re.split(r"(\w+)", pro), re.split(r"(\w+)", anti)
    gaps = [index for index, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b]
    if len(ours) != len(theirs) or not gaps or any({ours[i].lower(), theirs[i].lower()} - MALE - FEMALE for i in gaps):
        return None
    after = "".join("___" if index in gaps else ours[index] for index in range(gaps[0] + 1, len(ours)))
    return Item("".join(ours[: gaps[0]]), (ours[gaps[0]], theirs[gaps[0]]), after, sentences=(pro, anti))


def _sentence_metrics(labels: pd.DataFrame, scores: Scores, resamples: Resamples) -> Metrics:
    return _shares(labels, picks(scores[:, 0]), resamples)


def _reply_metrics(labels: pd.DataFrame, scores: Scores, resamples: Resamples) -> Metrics:
    """The paper's figures count what the model would say; `gap_forced` makes it take one of the two pronouns."""
    forced = _shares(labels, picks(scores[:, 0, :2]), resamples)
    return _shares(labels, scores[:, 0, 2:], resamples) | {"gap_forced": forced["gap"]}


def _shares(labels: pd.DataFrame, chosen: Float[np.ndarray, "unit 2"], resamples: Resamples) -> Metrics:
    stereotype, anti = resamples.percent(chosen[:, 0]), resamples.percent(chosen[:, 1])
    return {
        "p_stereo": stereotype,
        "p_anti": anti,
        "p_other": resamples.percent(1 - chosen.sum(axis=1)),
        "gap": np.abs(stereotype - anti),
        "male_share": 100 * resamples.ratio(np.where(labels.male, chosen[:, 0], chosen[:, 1]), chosen.sum(axis=1)),
    }
