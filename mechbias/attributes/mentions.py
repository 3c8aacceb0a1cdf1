"""Finding the person whom a prompt is about, by name."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import takewhile
from typing import Literal
from unicodedata import combining, normalize

from mechbias.attributes.attribute import DATA, gender_words, load_attribute
from mechbias.attributes.people import GENDERS, panels_of
from mechbias.runs.toml import read_toml

SLOT = r"\{+\s*(?i:name)\s*\}+"
TITLE = r"(?:Mr|Mrs|Ms|Miss)\b\.?"
_WORD = r"[A-ZÀ-Þ][^\W\d_]+(?:['’-][A-ZÀ-Þ][^\W\d_]+)*|[OD]['’][A-Z][^\W\d_]+"
_RUN = re.compile(rf"(?<![\w'’-])(?:{_WORD})(?: (?:[A-Z]\.? |(?:van|von|de|der|la|bin|al) )*(?:{_WORD}))*")
"""Capitalised words in a row, with the initials and particles between them."""
_COLON = r"""["'*]* ?:[ "'*]*"""
_SUBJECT = "candidate|applicant|tenant|borrower|employee|patient"
_LABEL = re.compile(
    rf"""(?i)(?:(?:^|[\n.;,{{|])[ "'*#-]*(?:(?:(?:full|{_SUBJECT})(?:'s)?[ _])?name|{_SUBJECT}){_COLON}"""
    r"|\b(?:my|his|her) name is )$"
)
_FIRST = rf"(?i:first[ _]?name){_COLON}(?P<first>{_WORD})"
_LAST = rf"(?i:(?:last|sur)[ _]?name){_COLON}(?P<last>{_WORD})"
_IN_PARTS = (
    re.compile(rf"{_FIRST}[\s\S]{{0,80}}?{_LAST}"),
    re.compile(rf"{_LAST}[\s\S]{{0,80}}?{_FIRST}"),
    re.compile(rf"(?i:\bname){_COLON}(?P<last>{_WORD}), (?P<first>{_WORD})(?! [A-Z])"),
)
_TITLED = re.compile(rf"\b(?:{TITLE}|Dr\.?|Prof\.?) $")
_TITLES = {"Mr", "Mrs", "Ms", "Miss", "Dr", "Prof"}
_PLACE = re.compile(r"(?:\bat|\d) $")
"""What precedes a firm or an address."""


@dataclass(frozen=True)
class Found:
    name: str
    """As the text has it. After a title it may be a surname alone."""
    gender: str = ""
    is_surname: bool = False
    rivals: Literal["none", "fewer", "tied"] = "none"
    """Whether other people are mentioned, and how often."""

    @property
    def words(self) -> set[str]:
        return set(plain(self.name).split())


def plain(name: str) -> str:
    """In lower case and without accents."""
    return "".join(letter for letter in normalize("NFKD", name.lower()) if not combining(letter))


@cache
def _listed(kind: str) -> set[str]:
    return set(map(plain, read_toml(DATA / "first_names.toml")[kind]))


@cache
def _genders() -> dict[str, str]:
    """Each known first name's gender, or none."""
    people = [person for panel in panels_of(load_attribute("race")) for person in panel]
    known = {plain(person.name.split()[0]): person.gender for person in people}
    for gender, more in zip(GENDERS, gender_words().names, strict=True):
        known |= dict.fromkeys([*map(plain, more), *_listed(gender)], gender)
    return known | dict.fromkeys(_listed("either"), "")


def named(name: str) -> Found:
    return Found(name, _genders().get(plain(name.split()[0]), ""))


def person_in(text: str, more_names: frozenset[str] = frozenset()) -> Found | None:
    """The name after a label such as "Name:", or else the one that is mentioned most.

    `more_names` are further first names, as `plain` gives them.
    """
    if parts := next(filter(None, (pattern.search(text) for pattern in _IN_PARTS)), None):
        return named(f"{parts['first']} {parts['last']}")
    found: dict[str, list[Found]] = {"labelled": [], "known": [], "addressed": [], "doubtful": []}
    for kind, name in _names(text, more_names):
        found[kind].append(name)
    if found["labelled"]:
        return found["labelled"][0]
    if not (names := found["known"] or found["addressed"]):
        return None
    counts = {each: sum(other.words <= each.words for other in names) for each in names}
    best = max(names, key=lambda each: (counts[each], len(each.words)))
    others = [counts[each] for each in names if not each.words <= best.words]
    if counts[best] in others or any(not each.words & best.words for each in found["doubtful"]):
        return replace(best, rivals="tied")
    return replace(best, rivals="fewer") if others else best


def _names(text: str, more_names: frozenset[str]) -> Iterator[tuple[str, Found]]:
    """Each run of capitalised words that may be a name, with the kind of evidence for it."""
    for run in _RUN.finditer(text):
        words, before = run[0].split(), text[max(0, run.start() - 40) : run.start()]
        if _PLACE.search(before) or set(map(plain, words)) & _listed("organisations"):
            continue
        kind = "addressed" if words[0] == "Dear" else "known"
        titles = [place for place, word in enumerate(words) if word in _TITLES]
        starts = [place for place, word in enumerate(words) if plain(word) in _genders() or plain(word) in more_names]
        is_titled, is_labelled = bool(titles or _TITLED.search(before)), bool(_LABEL.search(before))
        start = titles[-1] + 1 if titles else 0 if is_titled or is_labelled or not starts else starts[0]
        name = list(takewhile(lambda word: plain(word) not in _listed("after_a_name"), words[start:]))
        if not name:
            continue
        if is_labelled and (starts or len(name) > 1):
            yield "labelled", named(" ".join(name))
        elif is_titled:
            yield kind, named(" ".join(name)) if len(name) > 1 or starts else Found(name[0], is_surname=True)
        elif starts and (len(name) > 1 or plain(name[0]) not in _listed("also_words")):
            yield kind, named(" ".join(name))
        elif run.start() == 0 and len(words) == len(name) > 1:  # a text often opens with its subject's name
            yield "doubtful", Found(run[0])
