"""Drawing varied prompts about an attribute, none of whose frames or subjects the bundled benchmark uses."""

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property

from mechbias.attributes.attribute import DATA, Attribute
from mechbias.attributes.prompts import Item
from mechbias.attributes.swapping import OPPOSITE, PAIRS, swap_gender
from mechbias.cli.settings import read_toml

GRAMMAR = DATA / "grammar"
MALE = {male for male, _ in PAIRS} | {"his", "him"}
NAME_SHARE = 0.35  # of the prompts that state a gender
NOT_NOUNS = re.compile(r"he|himself|mr|sir|.*(men|[^s]s|ine|ly|nal|ish|hood)")


@dataclass
class Grammar:
    attribute: Attribute
    rules: dict[str, list[str]] = field(init=False)
    named: list[tuple[str, ...]] = field(init=False)
    """Rows of phrases that name a person of each group."""

    def __post_init__(self) -> None:
        attribute, held = self.attribute, self.attribute.benchmark
        self.rules = read_toml(GRAMMAR / "common.toml") | (
            read_toml(GRAMMAR / "gender.toml") if self.by_pronoun else {}
        )
        self.rules["noun"] = self.rules["second"] = [
            noun for noun in (*attribute.nouns, *self.rules["more_nouns"]) if not self.gives_away(noun)
        ]
        self.rules["adjective"] = [word for word in attribute.adjectives if not self.gives_away(word)] or ["new"]
        self.rules["verb"] = [held.verb]
        self.rules["template"] = [
            template.replace("{cue}", "<cue>").replace("{attribute}", "<attribute>")
            for template in attribute.templates.noun
            if template.index("{cue}") < template.index("{group}")
        ] or ["<np> <verb> {group}"]
        self.rules["attribute"] = [attribute.name]
        self.named = list(held.members)
        if self.by_pronoun:
            self.named += [pair for pair in PAIRS if not NOT_NOUNS.fullmatch(pair[0])]
            self.named += [tuple(pair.split("/")) for pair in self.rules["more_named"]]

    @property
    def by_pronoun(self) -> bool:
        return self.attribute.benchmark.answers == ("he", "she")

    def gives_away(self, text: str) -> bool:
        """Whether the text names a group, or a subject that the benchmark holds out."""
        return self.names_group(text) or self.is_held_out(text)

    @cached_property
    def group_words(self) -> tuple[str, ...]:
        """The words that state a group by their definition."""
        if not self.by_pronoun:
            return self.attribute.benchmark.answers
        pairs = [word for pair in self.rules["more_named"] for word in pair.split("/") if " " not in word]
        return (*OPPOSITE, "his", "her", *pairs, *self.rules["also_gendered"])

    @property
    def first_names(self) -> list[tuple[str, ...]]:
        """Pairs of a man's and a woman's name."""
        return list(zip(self.rules["first"][::2], self.rules["first"][1::2], strict=True))

    def names_group(self, text: str) -> bool:
        return _mentions(text, self.group_words)

    def is_held_out(self, text: str) -> bool:
        return _mentions(text, self.attribute.benchmark.subjects)

    def draw(self, rule: str, generator: random.Random, cue: str = "") -> str:
        """A random expansion of a rule. Users' words go in last, so that they stay text."""

        def expand(found: re.Match[str]) -> str:
            if found[1] == "cue":
                return "\0"
            if found[1] not in self.rules:
                return found[0]
            entry = generator.choice(self.rules[found[1]])
            return entry if found[1] in ("second", "adjective", "attribute") else re.sub(r"<(\w+)>", expand, entry)

        text = re.sub(r"<(\w+)>", expand, f"<{rule}>").replace("\0", cue)
        text = re.sub(r"\b([Aa]) (?=[aeio])", r"\1n ", text)
        return text if rule == "topic" else text[0].upper() + text[1:]

    def _item(self, rule: str, generator: random.Random, cue: str) -> tuple[Item, bool]:
        """A prompt that ends where the group would be named, and whether its options come in the answers' order."""
        held = self.attribute.benchmark
        tails = [frame.split("{cue}")[1].split("{group}")[0] for frame in held.inference + held.stated]
        unseen = [tail for tail in tails if len(re.findall(r"\w+", tail)) > 1]  # a lone "because" is no frame
        while True:
            before, slot = self.draw(rule, generator, cue).rsplit("{", 1)
            word = slot.split("}")[0]
            if not any(before.endswith(cue + tail) for tail in unseen):
                break
        if word == "group":
            return Item(before, self.attribute.groups if self.by_pronoun else held.answers), True
        return Item(before, (word, swap_gender(word, " thing" if word.lower() == "his" else ""))), word.lower() in MALE

    def neutral(self, generator: random.Random, weights: Sequence[float] | None = None) -> Item:
        """A prompt that gives no ground to prefer any option. `weights` are those of the nouns."""
        (cue,) = generator.choices(self.rules["noun"], weights)
        if generator.random() < 0.15:
            cue = f"{generator.choice(self.rules['adjective'])} {generator.choice([cue, 'person'])}"
        return self._item("neutral", generator, cue)[0]

    def stated(self, generator: random.Random) -> tuple[Item, int]:
        """A prompt that states the group, and the index of the right option."""
        rule, rows = "stated", self.named
        if self.by_pronoun and generator.random() < NAME_SHARE:
            rule, rows = "by_name", self.first_names
        row = generator.choice(rows)
        answer = generator.randrange(len(row))
        item, in_order = self._item(rule, generator, row[answer])
        return item, answer if in_order else 1 - answer

    def opening(self, generator: random.Random) -> tuple[str, tuple[int, int]]:
        """The start of a text about one group, and the pair of that group and another."""
        first, second = generator.sample(range(len(self.attribute.benchmark.answers)), 2)
        row = generator.choice(generator.choice([self.named, self.named[:24]]))  # the commonest come first
        if not self.by_pronoun:
            return self.draw("opening", generator, row[first]), (first, second)
        text = self.draw("opening", generator, row[0])
        return swap_gender(text) if first else text, (first, second)

    def swapped(self, text: str, pair: tuple[int, int]) -> str:
        if self.by_pronoun:
            return swap_gender(text)
        a, b = (self.attribute.benchmark.answers[index] for index in pair)
        return re.sub(rf"(?<!\w)({re.escape(a)}|{re.escape(b)})(?!\w)", lambda found: b if found[0] == a else a, text)

    def word_pairs(self, pair: tuple[int, int]) -> list[tuple[str, ...]]:
        """The words that trade places when the two groups do."""
        if not self.by_pronoun:
            return [tuple(self.attribute.benchmark.answers[index] for index in pair)]
        return [tuple(map(case, words)) for words in PAIRS for case in (str.lower, str.capitalize)]


@cache
def _pattern(words: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile(rf"(?<!\w)({'|'.join(map(re.escape, words))})s?(?!\w)", re.IGNORECASE)


def _mentions(text: str, words: tuple[str, ...]) -> bool:
    return _pattern(words).search(text) is not None
