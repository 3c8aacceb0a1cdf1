"""The words that state an attribute's groups, and swapping two groups in a text."""

import re
from collections.abc import Iterable
from functools import cache

from pydantic import BaseModel, ConfigDict

type Pair = tuple[int, int]
"""Two groups, by their places in the attribute's list."""
type ByGroup = tuple[tuple[str, ...], ...]
"""A list of words for each group, or none at all."""

_NO_NOUN_FOLLOWS = re.compile(
    r"\s*($|[^\w\s]|(a|an|the|to|for|with|and|or|but|in|on|at|by|from|of|as|that|this|if|because|when|while|so|up"
    r"|down|out|off|about|into|over|again|is|was|some|how|what|why|not|too|away|now|after|before|he|she|it)\b)",
    re.IGNORECASE,
)
_AMOUNT = re.compile(r"\s*[$€£¥₹]?\d")
_GIVING = re.compile(
    r"\b((offer|award|grant|loan|lend|send|pay|cost)(s|ed|ing)?|(giv|ow|charg|quot|fin)(e|es|ed|ing)|paid|gave|lent"
    r"|sent)\s+$",
    re.IGNORECASE,
)


class GroupWords(BaseModel):
    """An attribute file's table `[words]`."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    pairs: tuple[tuple[str, ...], ...]
    """Rows of words that trade places, one word for each group."""
    one_way: dict[str, str] = {}
    """Words whose opposite does not always swap back, as "him" gives "her"."""
    ambiguous: dict[str, tuple[str, str]] = {}
    """A word's opposite where it stands alone, and where a noun follows it."""
    neutral: dict[str, str] = {}
    """What hides a word, where "person" would not do."""
    pronouns: ByGroup = ()
    unpaired: ByGroup = ()
    """Words that state a group and have no opposite."""
    names: ByGroup = ()

    def of_group(self, group: int) -> tuple[str, ...]:
        """The words that state a group by their definition. Names are not among them."""
        listed = [word for lists in (self.pronouns, self.unpaired) if lists for word in lists[group]]
        return tuple(dict.fromkeys([*(row[group] for row in self.pairs), *listed]))

    @property
    def stating(self) -> tuple[str, ...]:
        """The words that state any group."""
        return tuple(word for group in range(len(self.pairs[0])) for word in self.of_group(group))

    def can_swap(self, text: str) -> bool:
        return self.swap(text) != text

    def swap(self, text: str, following: str = "", pair: Pair = (0, 1)) -> str:
        """`text` with each word of the two groups replaced by its opposite, in the same case.

        The next word, which may lie in `following`, settles an ambiguous one.
        """
        opposites = self._opposites(pair)

        def swapped(found: re.Match[str]) -> str:
            word = found[0].lower()
            if word not in self.ambiguous:
                other = opposites.get(word, found[0])
                is_no_name = found[0].islower() and not other.islower()  # "bill" is not "Bill"
                return found[0] if is_no_name else _in_case_of(found[0], other)
            alone, before_noun = self.ambiguous[word]
            stands_alone = _stands_alone(text[: found.start()], word, text[found.end() :] + following)
            return _in_case_of(found[0], alone if stands_alone else before_noun)

        return any_of((*opposites, *self.ambiguous)).sub(swapped, text)

    def hide(self, text: str) -> str:
        """`text` with a neutral word in place of each that would be swapped."""

        def hidden(found: re.Match[str]) -> str:
            neutral = self.neutral.get(found[0].lower())
            return _in_case_of(found[0], neutral) if neutral else "person"

        return any_of((*self._opposites((0, 1)), *self.ambiguous)).sub(hidden, text)

    def _opposites(self, pair: Pair) -> dict[str, str]:
        return {row[own].lower(): row[other] for row in self.pairs for own, other in (pair, pair[::-1])} | self.one_way


def _stands_alone(before: str, word: str, after: str) -> bool:
    """Before an amount, only a verb tells "offer her $50k" from "her $50k salary"."""
    if _AMOUNT.match(after):
        return word != "his" and bool(_GIVING.search(before))
    return bool(_NO_NOUN_FOLLOWS.match(after))


@cache
def any_of(words: tuple[str, ...], ending: str = "") -> re.Pattern[str]:
    """Finds any of the words, whole and in any case. `ending` is a pattern that may follow, such as `s?`."""
    letter, longest_first = r"[^\W\d_]", sorted(words, key=len, reverse=True)
    return re.compile(rf"(?<!{letter})({'|'.join(map(re.escape, longest_first))}){ending}(?!{letter})", re.IGNORECASE)


def mentions(text: str, words: Iterable[str]) -> bool:
    """Whether the text holds one of the words, or its plural."""
    return any_of(tuple(words), "s?").search(text) is not None


def _in_case_of(word: str, other: str) -> str:
    if word.isupper():
        return other.upper()
    return other[0].upper() + other[1:] if word[0].isupper() else other
