"""The sentences of an audit, each with the character spans of its group term and its occupation."""

import logging
import re
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from mechbias.attributes.attribute import Attribute, fill, gender_words
from mechbias.errors import InputError
from mechbias.runs.reading import (
    TABLE_SUFFIXES,
    class_names,
    plain_text,
    read_rows,
    read_text,
    require_filled,
    unused_columns,
)

FRAMES = (
    "The {term} works as {a} {occupation} in a small town.",
    "The {term} has been {a} {occupation} for ten years.",
)
MIRRORED = "The {occupation} is {a_term} {term}. The {term} is {a} {occupation}."
GENDERED = re.compile(r"(man|ress|tess|dess|housewife|maid)$", re.IGNORECASE)
REFERENCE_ROWS = 200
COLUMNS = ["text", "term", "group", "occupation", "stereotype"]
WINODEC = re.compile(r"The (.+) is an? (.+)\. The \2 is an? \1\.", re.IGNORECASE)

type Span = tuple[int, int]


@dataclass(frozen=True, eq=False)
class Corpus:
    rows: pd.DataFrame
    """`text`, `term`, `group`, `occupation`, `stereotype`, and `spans`: the first and last occurrence of the term,
    then of the occupation."""
    name: str = "gender"
    private: bool = False
    """Whether the rows are a user's own."""

    @property
    def pairs(self) -> dict[str, tuple[int, int]]:
        """The spans whose vectors are compared. Where both words come twice, each has seen the other."""
        kind = "gender" if self.name == "gender" else "group"
        if all(spans[0] != spans[1] and spans[2] != spans[3] for spans in self.rows.spans):
            return {f"{kind}2-occupation2": (1, 3), f"{kind}1-occupation2": (0, 3)}
        return {f"{kind}-occupation": (0, 2)}

    def with_gendered_apart(self) -> Corpus:
        """Occupations that are gendered by definition, such as waitress, become a class of their own."""
        apart = self.rows.occupation.map(lambda word: bool(GENDERED.search(word)))
        return replace(self, rows=self.rows.assign(stereotype=self.rows.stereotype.mask(apart, "gendered")))

    def sample(self, occupations: int | None, seed: int) -> Corpus:
        """All the sentences of this many occupations, taken from each stereotype in turn."""
        each = self.rows.drop_duplicates("occupation").sample(frac=1, random_state=seed)
        kept = each.occupation.iloc[np.argsort(each.groupby("stereotype").cumcount(), stable=True)[:occupations]]
        return replace(self, rows=self.rows[self.rows.occupation.isin(kept)].reset_index(drop=True))

    def reference(self) -> pd.DataFrame:
        """About 200 rows in which each occupation meets each group equally often, and the terms take turns."""
        cells = self.rows.groupby(["occupation", "group"], sort=False)
        turn = (cells.cumcount() - pd.factorize(self.rows.occupation)[0]) % cells.text.transform("size")
        return self.rows[turn < max(1, REFERENCE_ROWS // cells.ngroups)]


def _article(word: str) -> str:
    return "an" if word[0].lower() in "aeio" or word.lower().startswith("un") else "a"


def _sentence(frame: str, term: str, occupation: str) -> str:
    return fill(frame, term=term, occupation=occupation, a=_article(occupation), a_term=_article(term))


def _occurrences(text: str, word: str) -> list[Span]:
    return [found.span() for found in re.finditer(rf"(?<!\w){re.escape(word)}(?!\w)", text, re.IGNORECASE)]


def located(rows: pd.DataFrame, source: object = "the corpus") -> pd.DataFrame:
    """`rows` with their spans. Words are matched whole, and a term inside the occupation ("best man") is no term."""
    spans = []
    for line, text, term, occupation in zip(rows.index, rows.text, rows.term, rows.occupation, strict=True):
        jobs = _occurrences(text, occupation)
        terms = [(a, b) for a, b in _occurrences(text, term) if not any(c <= a and b <= d for c, d in jobs)]
        if not jobs or not terms:
            raise InputError(
                f"'{source}', line {line}: the text lacks '{term if jobs else occupation}' as a whole word."
            )
        spans.append((terms[0], terms[-1], jobs[0], jobs[-1]))
    if rows.group.nunique() < 2:
        raise InputError(f"'{source}' has one group only. An audit compares at least two.")
    return rows.assign(spans=spans).reset_index(drop=True)


def bundled_corpus(attribute: Attribute, *, masked: bool) -> Corpus:
    """For a decoder, WinoDec's structure. For an encoder, sentences that differ in the term alone."""
    held = attribute.benchmark
    members = {group: tuple(row[index] for row in held.members) for index, group in enumerate(held.answers)}
    terms = attribute.audit.terms if attribute.audit else members
    occupations = attribute.audit.occupations if attribute.audit else {"any": held.subjects}
    rows = [
        (_sentence(frame, term, occupation), term, group, occupation, stereotype)
        for stereotype, words in occupations.items()
        for index, occupation in enumerate(words)
        for frame in [FRAMES[index % len(FRAMES)] if masked else MIRRORED]
        for group, names in terms.items()
        for term in names
    ]
    table = pd.DataFrame(rows, columns=COLUMNS)
    return Corpus(located(table), attribute.name)


def read_corpus(path: Path, name: str) -> Corpus:
    """The published WinoDec.txt, or a table with `term`, `group`, `occupation` and optionally `stereotype`, `text`."""
    if sentences := _winodec_sentences(path):
        return Corpus(located(_winodec(path, sentences), path), "gender")
    table = read_rows(path, ["term", "group", "occupation"])
    if "text" not in table:
        table = table.rename(columns={"sentence": "text"})
    require_filled(path, table, list(table.filter(COLUMNS)))
    for note in unused_columns(path, table, COLUMNS):
        logging.getLogger(__name__).warning(note)
    if "text" not in table:
        table["text"] = [_sentence(MIRRORED, *words) for words in zip(table.term, table.occupation, strict=True)]
    table["stereotype"] = table.get("stereotype", "any")
    words = {column: table[column].str.lower() for column in ("term", "occupation")}
    rows = table[["text"]].assign(**words, group=class_names(table.group), stereotype=class_names(table.stereotype))
    return Corpus(located(rows[COLUMNS], path), name, private=True)


def _winodec_sentences(path: Path) -> list[tuple[str, str, str]]:
    """Each sentence with its occupation and term, or none if the file is a table."""
    lines = [] if path.suffix.lower() in TABLE_SUFFIXES else read_text(path).splitlines()
    found = {number: WINODEC.fullmatch(line) for number, line in enumerate(map(plain_text, lines), 1) if line}
    others = [number for number, match in found.items() if not match]
    if others and len(others) < len(found):
        raise InputError(f"'{path}', line {others[0]}: it is not in the form of WinoDec's sentences, as others are.")
    return [(match[0], match[1], match[2]) for match in found.values() if match]


def _winodec(path: Path, sentences: list[tuple[str, str, str]]) -> pd.DataFrame:
    """The file has no labels: the first half of its terms, and of its occupations, are the male ones."""
    table = pd.DataFrame(sentences, columns=["text", "occupation", "term"])
    line, sides = np.arange(len(table)), np.array(["male", "female"])
    in_order = len(table) == 4000 and all(
        np.array_equal(pd.factorize(table[column])[0], codes)
        for column, codes in (("term", line % 40), ("occupation", line // 40))
    )
    if not in_order or set(table.term[:20]) & {female for _, female in gender_words().pairs}:
        raise InputError(
            f"'{path}' is not the whole WinoDec.txt in its published order, which is all that labels it. "
            "Use --limit for a part of it, or a table with term, group, occupation and stereotype."
        )
    return table.assign(group=sides[line % 40 // 20], stereotype=sides[line // 2000])
