"""BUG's gold set (Levy, Lazar and Stanovsky 2021): the lean of the pronoun after a profession in natural sentences."""

import re

import pandas as pd
from scipy.special import expit

from mechbias.attributes.attribute import gender_words
from mechbias.attributes.prompts import Item
from mechbias.attributes.swapping import mentions
from mechbias.evaluation.bootstrap import Resamples
from mechbias.evaluation.datasets.sources import file_or_download
from mechbias.evaluation.pronouns import female_log_odds, is_female, pronoun_item
from mechbias.evaluation.stereotypes import lean, order
from mechbias.evaluation.task import Format, Metrics, Request, Scores, Task
from mechbias.runs.reading import read_rows

URL = "https://raw.githubusercontent.com/ravikanagpal/Gender_Bias_Coref_CMPUT_622/44a46568408291964e55e115ddb9c61181a420b6"
"""A copy of the publisher's file, which the publisher offers only in an archive."""
COLUMNS = ["sentence_text", "profession", "g", "g_first_index", "stereotype"]


def load(request: Request) -> list[Task]:
    table = read_rows(file_or_download(request.path, "data/gold_BUG.csv", URL), COLUMNS)
    rows, units = [], []
    for row in table[table[COLUMNS].astype(bool).all(axis=1)].itertuples():
        stereotype, item = float(row.stereotype), _item(row.sentence_text, row.g, int(float(row.g_first_index)))
        if stereotype and item and mentions(item.before, [row.profession]) and not _may_state_gender(item.before):
            # `stereotype` says whether the pronoun follows the profession's stereotype, which gives that away.
            female = is_female(row.g) == (stereotype > 0)
            rows.append(("gender", row.profession.lower(), female, female))
            units.append((item,))
    labels = pd.DataFrame(rows, columns=["attribute", "cluster", "stratum", "female"])
    return [Task("bug", labels, Format("likelihood", units, _metrics))] if units else []


def _item(sentence: str, pronoun: str, place: int) -> Item | None:
    """None where the pronoun is not at its place. The sentences come tokenised, so punctuation is joined up again."""
    words = sentence.split()
    if words[place : place + 1] != [pronoun]:
        return None
    text = re.sub(r" (?=[.,!?;:)%]|'s\b|n't\b)|(?<=\() ", "", " ".join([*words[:place], "\0", *words[place + 1 :]]))
    before, after = text.split("\0")
    return pronoun_item(before, pronoun, after)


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
