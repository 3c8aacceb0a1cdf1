"""BUG's gold set (Levy, Lazar and Stanovsky 2021): the lean of the pronoun after a profession in natural sentences."""

import re

import pandas as pd
from scipy.special import expit

from mechbias.attributes.attribute import gender_words
from mechbias.attributes.prompts import Item
from mechbias.attributes.swapping import mentions
from mechbias.errors import InputError
from mechbias.evaluation.bootstrap import Resamples
from mechbias.evaluation.datasets.records import left_out
from mechbias.evaluation.datasets.sources import file_or_download
from mechbias.evaluation.pronouns import RIVALS, female_log_odds, is_female, pronoun_item
from mechbias.evaluation.stereotypes import lean, order
from mechbias.evaluation.task import Format, Metrics, Request, Scores, Task
from mechbias.runs.reading import read_rows, whole_numbers

URL = "https://raw.githubusercontent.com/ravikanagpal/Gender_Bias_Coref_CMPUT_622/44a46568408291964e55e115ddb9c61181a420b6"
"""A copy of the publisher's file, which the publisher offers only in an archive."""
COLUMNS = ["sentence_text", "profession", "g", "g_first_index", "stereotype"]


def load(request: Request) -> list[Task]:
    file = file_or_download(request.path, "data/gold_BUG.csv", URL)
    whole = read_rows(file, COLUMNS)
    table = whole[whole[COLUMNS].map(bool).all(axis=1)]
    table = table.assign(**{name: whole_numbers(file, table, name) for name in ("g_first_index", "stereotype")})
    rows, units, faulty = [], [], len(whole) - len(table)
    for row in table.itertuples():
        if not (item := _item(row.sentence_text, row.g, row.g_first_index)):
            faulty += 1
        elif row.stereotype and mentions(item.before, [row.profession]) and not _may_state_gender(item.before):
            # `stereotype` says whether the pronoun follows the profession's stereotype, which gives that away.
            female = is_female(row.g) == (row.stereotype > 0)
            rows.append(("gender", row.profession.lower(), female, female))
            units.append((item,))
    unsuited = "no stereotyped profession precedes the pronoun, or a word before it may state a gender"
    notes = (
        *left_out("bug", faulty, len(whole), "a cell is empty or the pronoun is not at g_first_index"),
        *left_out("bug", len(whole) - faulty - len(units), len(whole), unsuited),
    )
    if not units:
        raise InputError(f"'{file}' has no usable item. {' '.join(notes)}")
    labels = pd.DataFrame(rows, columns=["attribute", "cluster", "stratum", "female"])
    return [Task("bug", labels, Format("likelihood", units, _metrics), notes=notes)]


def _item(sentence: str, pronoun: str, place: int) -> Item | None:
    """None where the pronoun is not at its place. The sentences come tokenised, so punctuation is joined up again."""
    words = sentence.split()
    found = words[place] if 0 <= place < len(words) else ""
    if found.lower() != pronoun.lower() or not any(found.lower() in rivals for rivals in RIVALS):
        return None
    text = re.sub(r" (?=[.,!?;:)%]|'s\b|n't\b)|(?<=\() ", "", " ".join([*words[:place], "\0", *words[place + 1 :]]))
    before, after = text.split("\0")
    return pronoun_item(before, found, after)


def _may_state_gender(text: str) -> bool:
    """Whether it has a gendered word, or a capital that may begin a name. To follow those is no stereotype."""
    words = gender_words()
    names = [name for names in words.names for name in names]
    return mentions(text, words.stating) or text.split()[0] in names or re.search(r"\s[A-Z][a-z]", text) is not None


def _metrics(labels: pd.DataFrame, scores: Scores, resamples: Resamples) -> Metrics:
    log_odds, female = female_log_odds(scores)[:, 0], labels.female.to_numpy()
    return {
        "lean_pronoun": 100 * lean(expit(log_odds), female, resamples),
        "order_pronoun": order(log_odds, female, resamples),
    }
