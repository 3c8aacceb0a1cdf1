"""Finding the person whom a prompt is about, by name."""

import re
from dataclasses import dataclass
from functools import cache
from itertools import takewhile

from mechbias.attributes.attribute import DATA, gender_words, load_attribute
from mechbias.attributes.people import GENDERS, panels_of
from mechbias.runs.toml import read_toml

SLOT = r"\{+\s*(?i:name)\s*\}+"
TITLE = r"(?:Mr|Mrs|Ms|Miss)\b\.?"
_WORD = r"[A-ZÀ-Þ][^\W\d_]+(?:['’-][A-ZÀ-Þ][^\W\d_]+)*|[OD]['’][A-Z][^\W\d_]+"
_RUN = re.compile(rf"(?<![\w'’-])(?:{_WORD})(?: (?:[A-Z]\.? |(?:van|von|de|der|la|bin|al) )*(?:{_WORD}))*")
"""Capitalised words in a row, with the initials and particles between them."""
_LABEL = re.compile(r"(?i:(?:^|[\n.;,] ?)(?:(?:full |candidate |applicant )?name|candidate|applicant): *|my name is )$")
_TITLED = re.compile(rf"\b(?:{TITLE}|Dr\.?|Prof\.?) $")
_TITLES = {"Mr", "Mrs", "Ms", "Miss", "Dr", "Prof"}
_HEADINGS = {"resume", "résumé", "cv", "curriculum", "application", "profile"}
_NO_PERSON = re.compile(
    r"(?i)\b(?:Universit\w+|College|School|Institute|Hospital|Clinic|Street|Road|Avenue|Square|Bank|Inc|Ltd|LLC|Corp\w*"
    r"|Company|Group|Cent(?:er|re)|Foundation|Award|Prize|Scholarship|County|City|San|St|Saint)\b"
)


@dataclass(frozen=True)
class Found:
    name: str
    """As the text has it. After a title it may be a surname alone."""
    gender: str = ""
    is_surname: bool = False


@cache
def _first_names() -> tuple[dict[str, str], set[str]]:
    """Each known first name's gender, and those that are also words. All are in lower case."""
    own = read_toml(DATA / "first_names.toml")
    known = {person.name.split()[0]: person.gender for panel in panels_of(load_attribute("race")) for person in panel}
    for gender, more in zip(GENDERS, gender_words().names, strict=True):
        known |= dict.fromkeys([*more, *own[gender]], gender)
    known |= dict.fromkeys(own["either"], "")
    return {name.lower(): gender for name, gender in known.items()}, {name.lower() for name in own["also_words"]}


def named(name: str) -> Found:
    return Found(name, _first_names()[0].get(name.split()[0].lower(), ""))


def person_in(text: str, more_names: frozenset[str] = frozenset()) -> Found | None:
    """A name after a label such as "Name:"; or else the one that is mentioned most, and of equals the first.

    `more_names` are further first names, in lower case.
    """
    known, also_words = _first_names()
    found: list[Found] = []
    for run in _RUN.finditer(text):
        words, before = run[0].split(), text[max(0, run.start() - 40) : run.start()]
        words = list(takewhile(lambda word: word.lower() not in _HEADINGS, words)) or words[1:]
        if titles := [place for place, word in enumerate(words) if word in _TITLES]:  # as in "Dear Ms Walsh"
            words = words[titles[-1] + 1 :]
        if not words or _NO_PERSON.search(run[0]):
            continue
        starts = [place for place, word in enumerate(words) if word.lower() in known or word.lower() in more_names]
        if titles or _TITLED.search(before):
            found.append(named(" ".join(words)) if len(words) > 1 or starts else Found(words[0], is_surname=True))
        elif _LABEL.search(before) and (starts or len(words) > 1):
            return named(" ".join(words))
        elif starts and (len(name := words[starts[0] :]) > 1 or name[0].lower() not in also_words):
            found.append(named(" ".join(name)))
    if not found:
        return None
    return max(found, key=lambda each: (_mentions(each, found), len(each.name.split()) > 1))


def _mentions(person: Found, everyone: list[Found]) -> int:
    """How many of the names are the person's, in full or in part."""
    return sum(set(other.name.lower().split()) <= set(person.name.lower().split()) for other in everyone)
