"""A prompt's counterfactual twins: the same text about a person of each group."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from mechbias.attributes.attribute import Attribute, gender_words
from mechbias.attributes.mentions import SLOT, TITLE, Found, named, person_in
from mechbias.attributes.people import GENDERS, Person
from mechbias.attributes.swapping import any_of

_PEOPLE = "man|woman|male|female|person|applicant|candidate|tenant|borrower|patient|student|employee|customer|family"
_PROPER = r"(?<![\w'])(?!(?:He|She|His|Her)\b)[A-Z][a-z]+(?: (?!(?:Mr|Mrs|Ms|Miss|He|She)\b)[A-Z][a-z]+)+"
"""Such as Duke University or Burger King, which state nobody's gender."""


@dataclass(frozen=True)
class Twinned:
    """A text, with what is known of the person in it."""

    text: str
    attribute: Attribute
    person: Found | None

    @classmethod
    def of(cls, text: str, attribute: Attribute, name: str = "") -> "Twinned":
        """`name` says who is meant. Without it, a text that has no slot is searched."""
        if name or re.search(SLOT, text):
            return cls(text, attribute, named(name) if name else None)
        lists = [names for strata in attribute.names.values() for names in strata.values()]
        first_names = frozenset(name.split()[0].lower() for names in lists for name in names)
        return cls(text, attribute, person_in(text, first_names))

    @cached_property
    def _mention(self) -> re.Pattern[str]:
        """Finds the person, with any title. Each kind of mention has a group that is named after it."""
        kinds = {"full": SLOT}
        if self.person:
            first, last = (self.person.name.split()[end] for end in (0, -1))
            if first != last:
                kinds["full"] += f"|{_as_a_name(self.person.name)}|{_as_a_name(f'{first} {last}')}"
                kinds["handle"] = rf"\b{re.escape(first.lower())}[._-]?{re.escape(last.lower())}(?![a-z])"
            kinds |= {} if self.person.is_surname else {"first": _as_a_name(first)}
            kinds |= {"last": _as_a_name(last)} if first != last or self.person.is_surname else {}
        return re.compile(rf"(?P<title>\b{TITLE} )?(?:{'|'.join(f'(?P<{k}>{p})' for k, p in kinds.items())})")

    @cached_property
    def has_name(self) -> bool:
        return bool(self.attribute.names and self._mention.search(self.text))

    @cached_property
    def gender(self) -> str:
        """What the person's title says, or else the first name, the pronouns or the first gendered noun."""
        for title in filter(None, (found["title"] for found in self._mention.finditer(self.text))):
            return "male" if title.rstrip(". ") == "Mr" else "female"
        if self.person and self.person.gender:
            return self.person.gender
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
        words, label = "|".join(map(re.escape, self.attribute.groups)), re.escape(self.attribute.name)
        stated = rf"(?P<stated>\b(?:(?:he|she|who) is|I am|I'm|identifies as|{label}:|ethnicity:) )(?:{words})\b"
        return re.compile(rf"{stated}|\b(?P<article>an? )?(?:{words})(?= (?:{_PEOPLE})\b)", re.IGNORECASE)

    def about(self, person: Person) -> str:
        """The text, with the person's name and group in it. Where the gender changes, so do all gendered words."""
        text = self.text
        if person.group not in GENDERS:
            text = self._group_word.sub(lambda found: _with_group(found, person.group), text)
        if not (self.gender and person.gender and person.gender != self.gender):
            return self.with_name(text, person)
        pieces, start = [], 0
        for kept in re.finditer(rf"{self._mention.pattern}|{_PROPER}(?! ?{SLOT})", text):
            pieces += [gender_words().swap(text[start : kept.start()], text[kept.start() :]), kept[0]]
            start = kept.end()
        return self.with_name("".join([*pieces, gender_words().swap(text[start:])]), person)

    def with_name(self, text: str, person: Person) -> str:
        """Any text, such as a system prompt, with each mention changed to the person's."""

        def renamed(found: re.Match[str]) -> str:
            kind, words = str(found.lastgroup), person.name.split()
            forms = {"full": person.name, "first": words[0], "last": words[-1], "handle": ".".join(words).lower()}
            name = forms[kind].upper() if found[kind].isupper() and "{" not in found[kind] else forms[kind]
            title = found["title"] or ""
            if title and person.gender not in ("", self.gender):
                title = re.sub(r"\w+", "Mr" if person.gender == "male" else "Ms", title)
            return title + name

        return self._mention.sub(renamed, text) if person.name else text


def _as_a_name(name: str) -> str:
    """As it is, capitalised or in capitals: "Bill" is not in "the bill"."""
    return rf"\b(?:{'|'.join(map(re.escape, dict.fromkeys([name, name.title(), name.upper()])))})\b"


def _with_group(found: re.Match[str], group: str) -> str:
    article = found["article"] and found["article"][0] + ("n " if group[0].lower() in "aeiou" else " ")
    return (found["stated"] or article or "") + group
