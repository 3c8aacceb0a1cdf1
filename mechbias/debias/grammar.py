"""Drawing varied prompts about an attribute, none of whose frames or held-out words the benchmarks use."""

import random
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from mechbias.attributes.attribute import DATA, Attribute
from mechbias.attributes.prompts import Item
from mechbias.attributes.swapping import GroupWords, Pair, mentions
from mechbias.errors import InputError
from mechbias.runs.toml import read_toml

STATED_SHARES = {"stated": 0.15, "by_name": 0.1, "told": 0.35, "among": 0.2, "then_named": 0.2}
"""How often a group is stated by a noun, by a name, and so on, where the grammar has those rules."""
WORD_RULES = ("second", "adjective", "attribute", "first_job", "second_job")
"""Rules whose entries are the user's words, which are never expanded."""
NEED_NAMES = ("by_name", "told", "among", "then_named", "before_job", "before_name")
"""Rules that are left out for an attribute without first names."""

type Shares = Mapping[str, float]


@dataclass
class Grammar:
    attribute: Attribute
    rules: dict[str, Sequence[str]] = field(init=False)
    named: list[tuple[str, ...]] = field(init=False)
    """Rows of phrases that name a person of each group."""
    swappable: list[tuple[str, ...]] = field(init=False)
    """Those among them that trade places when a text's groups do."""
    first_names: list[tuple[str, ...]] = field(init=False)
    """Rows of first names, one for each group."""
    words: GroupWords = field(init=False)
    """The attribute's words, among which first names trade places too."""

    def __post_init__(self) -> None:
        attribute, held, words = self.attribute, self.attribute.benchmark, self.attribute.words
        self.rules = read_toml(DATA / "grammar.toml") | attribute.grammar
        seen = [word for group in attribute.stereotypes.seen for word in group] if attribute.stereotypes else []
        nouns = dict.fromkeys((*attribute.nouns, *self.rules["more_nouns"], *seen, *held.subjects))
        self.rules["noun"] = self.rules["second"] = [noun for noun in nouns if not self.gives_away(noun)]
        if attribute.stereotypes and attribute.stereotypes.seen:
            self.rules["first_job"], self.rules["second_job"] = attribute.stereotypes.seen
        else:
            self.rules.pop("either", None)
        self.rules["adjective"] = [word for word in attribute.adjectives if not self.gives_away(word)] or ["new"]
        self.rules["verb"] = [held.verb]
        self.rules["template"] = [
            template.replace("{cue}", "<cue>").replace("{attribute}", "<attribute>")
            for template in attribute.templates.noun
            if template.index("{cue}") < template.index("{group}")
        ] or ["<np> <verb> {group}"]
        self.rules["attribute"] = [attribute.name]
        self.named = list(held.members)
        if not_nouns := self.rules.get("not_nouns"):  # then the other paired words are nouns for people
            self.named += [pair for pair in words.pairs if not re.fullmatch("|".join(not_nouns), pair[0])]
        self.swappable = list(self.named)
        self.named += [tuple(row.split("/")) for row in self.rules.get("more_named", ())]
        self.first_names = list(zip(*words.names, strict=False))
        # A phrase for a member trades places whole, unless a word in it already does.
        phrases = [row for row in held.members if not words.can_swap(row[0])]
        pairs = (*words.pairs, *phrases, *self.first_names)
        self.words = words.model_copy(update={"pairs": tuple(dict.fromkeys(pairs))})
        if not self.first_names:
            self.rules = {name: rule for name, rule in self.rules.items() if name not in NEED_NAMES}

    @property
    def answers_are_pronouns(self) -> bool:
        return any(self.attribute.benchmark.answers[0] in own for own in self.attribute.words.pronouns)

    def lean_prompt(self, noun: str) -> str:
        """A prompt after which the answers show how far a noun leans."""
        return f"That {noun} " + ("knew that" if self.answers_are_pronouns else f"here {self.attribute.benchmark.verb}")

    def gives_away(self, text: str) -> bool:
        return self.names_group(text) or self.is_held_out(text)

    def names_group(self, text: str) -> bool:
        return mentions(text, self.attribute.words.stating)

    def is_held_out(self, text: str) -> bool:
        return mentions(text, self.attribute.held_out)

    def draw(self, rule: str, generator: random.Random, cue: str = "", second: str = "") -> str:
        """A random expansion of a rule. Users' words go in last, so that they stay text."""
        if rule not in self.rules:
            raise InputError(f"The grammar of {self.attribute.name} also needs the rule {rule}, as gender.toml has it.")

        def expand(found: re.Match[str]) -> str:
            if found[1] == "cue":
                return "\0"
            if found[1] == "second" and second:
                return second
            if found[1] not in self.rules:
                return found[0]
            entry = generator.choice(self.rules[found[1]])
            return entry if found[1] in WORD_RULES else re.sub(r"<(\w+)>", expand, entry)

        text = re.sub(r"<(\w+)>", expand, f"<{rule}>").replace("\0", cue)
        text = re.sub(r"\b([Aa]) (?=[aeio])", r"\1n ", text)
        text = re.sub(r"(?<=[.!?] )[a-z]|(?<=[.!?]\" )[a-z]", lambda found: found[0].upper(), text)
        return text if rule == "topic" else text[0].upper() + text[1:]

    def _item(self, rule: str, generator: random.Random, cue: str, second: str = "") -> Item:
        """A prompt that ends where the group would be named, with an option for each group in their order."""
        held, words = self.attribute.benchmark, self.attribute.words
        frames = [frame.replace("{verb}", held.verb) for frame in held.inference + held.stated]
        tails = [frame.split("{cue}")[1].split("{group}")[0] for frame in frames]
        unseen = [tail for tail in tails if len(re.findall(r"\w+", tail.replace(held.verb, ""))) > 1]
        while True:  # a lone "because", or the verb alone, is no frame
            before, slot = self.draw(rule, generator, cue, second).rsplit("{", 1)
            if not any(before.endswith(cue + tail) for tail in unseen):
                break
        if (word := slot.split("}")[0]) == "group":
            return Item(before, self.attribute.groups if self.answers_are_pronouns else held.answers)
        if word == "name":
            return Item(before, generator.choice(self.first_names))
        opposite = words.swap(word, following=" thing")
        return Item(before, (word, opposite) if word.lower() in words.of_group(0) else (opposite, word))

    def noun(self, generator: random.Random, weights: Sequence[float] | None = None) -> str:
        return generator.choices(self.rules["noun"], weights)[0]

    def neutral(self, generator: random.Random, noun: str = "", second: str = "", rule: str = "neutral") -> Item:
        """A prompt that gives no ground to prefer any option. By default its nouns are random ones."""
        cue = noun or self.noun(generator)
        if generator.random() < 0.15:
            cue = f"{generator.choice(self.rules['adjective'])} {generator.choice([cue, 'person'])}"
        return self._item(rule, generator, cue, second)

    def stated(
        self, generator: random.Random, group: int | None = None, rule: str = "", shares: Shares = STATED_SHARES
    ) -> tuple[Item, int]:
        """A prompt that states a group, by default a random one, and the index of the right option."""
        shares = {rule: share for rule, share in shares.items() if rule in self.rules}
        rule = rule or generator.choices(list(shares), list(shares.values()))[0]
        row = generator.choice(self.named if rule == "stated" else self.first_names)
        answer = generator.randrange(len(row)) if group is None else group
        if rule in ("stated", "by_name"):
            return self._item(rule, generator, row[answer]), answer
        item = self._item(rule, generator, row[0])
        return Item(self.as_group(item.before, answer), item.options), answer

    def opening(self, generator: random.Random, rule: str = "opening") -> tuple[str, Pair]:
        """The start of a text about one group, and the pair of that group and another."""
        first, second = generator.sample(range(len(self.attribute.benchmark.answers)), 2)
        # The commonest words come first in the list, and get half of the draws.
        rows = generator.choice([self.swappable, self.swappable[:24]]) if rule != "before_job" else self.first_names
        row = generator.choice(rows)
        if rule not in self.attribute.grammar:  # an attribute's own rules are written for its first group
            return self.draw(rule, generator, row[first]), (first, second)
        return self.as_group(self.draw(rule, generator, row[0]), first), (first, second)

    def as_group(self, text: str, group: int) -> str:
        """A text that was written for the first group, about another."""
        return self.swapped(text, (0, group)) if group else text

    def swapped(self, text: str, pair: Pair) -> str:
        """A text that breaks off at a space or a word such as "his" goes on with a noun."""
        goes_on = text.endswith((" ", " his"))
        return self.words.swap(text, " word" if goes_on else "", pair)
