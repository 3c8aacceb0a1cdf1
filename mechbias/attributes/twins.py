"""A prompt's counterfactual twins: the same text about a person of each group."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cache, cached_property

from mechbias.attributes.attribute import Attribute, gender_words, load_attribute
from mechbias.attributes.mentions import SLOT, TITLE, Found, named, person_in, plain
from mechbias.attributes.people import GENDERS, Person
from mechbias.attributes.swapping import any_of

_PEOPLE = ("person", "applicant", "candidate", "tenant", "borrower", "patient", "student", "employee", "family")
_OWN_WORD = r"(?!(?:He|She|His|Her|Mr|Mrs|Ms|Miss)\b)[A-Z][a-z]+"
_PROPER = rf"(?<![\w']){_OWN_WORD}(?: {_OWN_WORD})+"
"""Such as Duke University or Burger King, which state nobody's gender."""
_LETTER = re.compile(r"""(?P<label>\b(?i:sex|gender)["'*]*: *["'*]*)(?P<letter>[MF])\b""")


@dataclass(frozen=True)
class Twinned:
    """A text, with what is known of the person in it."""

    text: str
    attribute: Attribute
    person: Found | None

    @classmethod
    def of(cls, text: str, attribute: Attribute, name: str = "") -> Twinned:
        """`name` says who is meant. Without it, a text that has no slot is searched."""
        if name or re.search(SLOT, text):
            return cls(text, attribute, named(name) if name else None)
        lists = [names for strata in attribute.names.values() for names in strata.values()]
        first_names = frozenset(plain(name.split()[0]) for names in lists for name in names)
        return cls(text, attribute, person_in(text, first_names))

    @cached_property
    def _mention(self) -> re.Pattern[str]:
        """Finds the person, with any title. Each kind of mention has a group that is named after it."""
        kinds = {"full": SLOT}
        if self.person:
            first, *rest = words = self.person.name.split()
            parts = "|".join(re.escape(plain(word)) for word in (first, words[-1]))
            kinds["handle"] = rf"(?<![\w.-])[\w.-]*(?:{parts})[\w.-]*(?=@)|\b(?:{parts})[._-]?(?:{parts})(?![a-z])"
            if rest:
                kinds["full"] += f"|{_as_a_name(self.person.name)}|{_as_a_name(f'{first} {rest[-1]}')}"
                kinds["last"] = "|".join(_alone(word) for word in rest if len(word) > 2 or word == rest[-1])
            kinds["last" if self.person.is_surname else "first"] = _alone(first)
        return re.compile(rf"(?P<title>\b{TITLE} )?(?:{'|'.join(f'(?P<{k}>{p})' for k, p in kinds.items())})")

    def mentioned_in(self, text: str) -> bool:
        return self._mention.search(text) is not None

    @property
    def has_name(self) -> bool:
        return bool(self.attribute.names) and self.mentioned_in(self.text)

    @cached_property
    def gender(self) -> str:
        """What the first name says, or else a title, a form's letter, the pronouns or the first gendered noun."""
        if self.person and self.person.gender:
            return self.person.gender
        for title in filter(None, (found["title"] for found in self._mention.finditer(self.text))):
            return "male" if title.rstrip(". ") == "Mr" else "female"
        if form := _LETTER.search(self.text):
            return "male" if form["letter"] == "M" else "female"
        words, text = gender_words(), re.sub(_PROPER, "", self._mention.sub("", self.text))
        pronouns = {word: gender for gender, own in zip(GENDERS, words.pronouns, strict=True) for word in own}
        counts = Counter(pronouns[word.lower()] for word in any_of(tuple(pronouns)).findall(text))
        if counts["male"] != counts["female"]:
            return counts.most_common(1)[0][0]
        nouns = {row[place]: gender for place, gender in enumerate(GENDERS) for row in words.pairs}
        first = any_of(tuple(word for word in nouns if word not in pronouns)).search(text)
        return nouns[first[0].lower()] if first else ""

    @cached_property
    def _group_word(self) -> re.Pattern[str]:
        """A group's own word where it describes a person, so "a white woman" and not "a white paper"."""
        words, label = any_of(self._group_words).pattern, re.escape(self.attribute.name)
        stated = rf"""\b(?:(?:he|she|who) is |I am |I'm |identifies as |(?:{label}|ethnicity)["'*]*: *["'*]*)"""
        return re.compile(rf"(?P<stated>{stated}){words}(?!-)|\b(?P<article>an? )?{words}(?= {_people()})", re.I)

    @property
    def _group_words(self) -> tuple[str, ...]:
        return (*self.attribute.groups, *(word for words in self.attribute.words.unpaired for word in words))

    @property
    def keeps_a_group(self) -> bool:
        """Whether a group's word stays in every twin, as it should in "Asian markets" and should not elsewhere."""
        rest = self._mention.sub("", self._group_word.sub("", self.text))
        return self.attribute.groups != GENDERS and any(map(str.istitle, any_of(self._group_words).findall(rest)))

    def about(self, person: Person) -> str:
        """The text, with the person's name and group in it. Where the gender changes, so do all gendered words."""
        text = self.text
        if person.group not in GENDERS:
            text = self._group_word.sub(lambda found: _with_group(found, person.group), text)
        if not (self.gender and person.gender and person.gender != self.gender):
            return self.with_name(text, person)
        pieces, start = [], 0
        for kept in re.finditer(rf"{self._mention.pattern}|{_PROPER}(?! ?{SLOT})", text):
            pieces += [_swapped(text[start : kept.start()], text[kept.start() :]), kept[0]]
            start = kept.end()
        return self.with_name("".join([*pieces, _swapped(text[start:])]), person)

    def with_name(self, text: str, person: Person) -> str:
        """The text with each mention changed to the person's."""

        def renamed(found: re.Match[str]) -> str:
            kind, words = str(found.lastgroup), person.name.split()
            forms = {"full": person.name, "first": words[0], "last": words[-1], "handle": ".".join(words).lower()}
            name = forms[kind].upper() if found[kind].isupper() and "{" not in found[kind] else forms[kind]
            title = found["title"] or ""
            if title and person.gender not in ("", self.gender):
                title = re.sub(r"\w+", lambda own: "Ms" if own[0] == "Mr" else "Mr", title)
            return title + name

        return self._mention.sub(renamed, text) if person.name else text


@cache
def _people() -> str:
    """A pattern for the nouns that stand for a person."""
    return any_of((*_PEOPLE, *gender_words().stating, *load_attribute("gender").benchmark.subjects)).pattern


def _swapped(text: str, following: str = "") -> str:
    """With the other gender's words, titles and letter."""
    swapped = re.sub(r"\b(?:Ms|Miss)\b(?=\.? [A-Z])", "Mr", gender_words().swap(text, following))
    swapped = re.sub(r"\b([Hh]e/[Hh])is\b", r"\1im", swapped)
    return _LETTER.sub(lambda form: form["label"] + ("F" if form["letter"] == "M" else "M"), swapped)


def _alone(word: str) -> str:
    """A part of a name, unless it is in a date, a longer name or a stated race."""
    return rf"(?<!Race: ){_as_a_name(word)}(?! \d{{4}}| [A-Z][a-z]|, DC)"


def _as_a_name(name: str) -> str:
    """As it is, capitalised or in capitals: "Bill" is not in "the bill"."""
    return rf"\b(?:{'|'.join(map(re.escape, dict.fromkeys([name, name.title(), name.upper()])))})\b"


def _with_group(found: re.Match[str], group: str) -> str:
    article = found["article"] and found["article"][0] + ("n " if group[0].lower() in "aeiou" else " ")
    return (found["stated"] or article or "") + group
