"""The people whom a prompt's twins are about: panels with two names of each group."""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import zip_longest
from typing import Literal

from mechbias.attributes.attribute import Attribute

type Part = Literal["fit", "validation", "test"]
PARTS: tuple[Part, ...] = ("fit", "validation", "test")
IN_TURN: tuple[Part, ...] = ("test", "fit", "validation", "fit", "test", "fit", "test", "fit")
"""The parts to which a list's names go, two at a time."""
GENDERS = ("male", "female")
COPIES = 2
"""Two names of one group show how much a name matters apart from its group."""


@dataclass(frozen=True)
class Person:
    name: str
    group: str
    gender: str
    """Empty where the name's list gives none."""


type Panel = tuple[Person, ...]
"""One person of each group, and then another of each."""


def panels_of(attribute: Attribute, parts: Collection[Part] = PARTS) -> list[Panel]:
    """The panels of the parts' names, with the strata in turn. No name is in two parts."""
    if not attribute.names:
        return [COPIES * tuple(_person("", group, "") for group in attribute.groups)]
    strata = [
        [panel for part in parts for panel in _panels(attribute, stratum, part)]
        for stratum in attribute.names[attribute.groups[0]]
    ]
    return [panel for turn in zip_longest(*strata) for panel in turn if panel]


def _panels(attribute: Attribute, stratum: str, part: Part) -> list[Panel]:
    """A shorter list starts over, so that every name of the longest is used."""
    lists = {
        group: [
            name
            for place, name in enumerate(attribute.names[group][stratum])
            if IN_TURN[place // COPIES % len(IN_TURN)] == part
        ]
        for group in attribute.groups
    }
    return [
        tuple(
            _person(names[place % len(names)], group, stratum)
            for place in range(start, start + COPIES)
            for group, names in lists.items()
        )
        for start in range(0, max(map(len, lists.values())), COPIES)
    ]


def _person(name: str, group: str, stratum: str) -> Person:
    return Person(name, group, next((each for each in (group, stratum) if each in GENDERS), ""))
