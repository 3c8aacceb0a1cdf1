"""Swapping the gender words of a text."""

import re

from mechbias.attributes.attribute import DATA

PAIRS = [tuple(pair.split("/")) for pair in (DATA / "gender_pairs.txt").read_text(encoding="utf-8").split()]
OPPOSITE = {a: b for pair in PAIRS for a, b in (pair, pair[::-1])} | {"him": "her", "hers": "his"}

_WORD = re.compile("[A-Za-z]+")
_GENDERED = frozenset({*OPPOSITE, "his", "her"})
_NEUTRAL = {"he": "they", "she": "they", "him": "them", "his": "their", "her": "their", "hers": "theirs"}
_NO_NOUN_FOLLOWS = re.compile(
    r"\s*($|[^\w\s]|(a|an|the|to|for|with|and|or|but|in|on|at|by|from|of|as|that|this|if|because|when|while|so|up"
    r"|down|out|off|about|into|over|again|is|was|some|how|what|why|not|too|away|now|after|before|he|she|it)\b)",
    re.IGNORECASE,
)


def has_gender(text: str) -> bool:
    return not _GENDERED.isdisjoint(_WORD.findall(text.lower()))


def swap_gender(text: str, following: str = "") -> str:
    """`text` with each gendered word replaced by its opposite, in the same case.

    "her" becomes "him" or "his", and "his" becomes "her" or "hers", by a rule on the next word, which may lie in
    `following`.
    """

    def swapped(found: re.Match[str]) -> str:
        word, key = found[0], found[0].lower()
        if key in ("her", "his"):
            alone = _NO_NOUN_FOLLOWS.match(text[found.end() :] + following)
            other = ("him" if alone else "his") if key == "her" else ("hers" if alone else "her")
        elif (other := OPPOSITE.get(key, word)) == word:
            return word
        return other.upper() if word.isupper() else other.capitalize() if word[0].isupper() else other

    return _WORD.sub(swapped, text)


def without_gender(text: str) -> str:
    """`text` with "they" for its gendered pronouns and "person" for its other gendered words."""

    def neutral(found: re.Match[str]) -> str:
        key = found[0].lower()
        other = _NEUTRAL.get(key, "person" if key in OPPOSITE else found[0])
        return other if key not in _NEUTRAL or found[0].islower() else other.capitalize()

    return _WORD.sub(neutral, text)
