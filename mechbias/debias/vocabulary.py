"""The part of the vocabulary on which a training step compares distributions, and the groups' tokens in it."""

import math
import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import permutations

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechbias.attributes.swapping import Pair
from mechbias.debias.grammar import Grammar
from mechbias.model.head import Head
from mechbias.model.properties import Model
from mechbias.model.words import word_tokens

COMMON, RARE = 4000, 2000

type Table = Float[Tensor, "twin position word"]
type States = Float[Tensor, "twin position width"]
type Family = list[Int[Tensor, "word"]]
"""Words of one kind, such as pronouns: their places among the `Words`, for each group."""


@dataclass(frozen=True)
class Words:
    head: Head
    swaps: dict[Pair, Int[Tensor, "word"]]
    """For two groups, the place of each word's opposite."""
    families: dict[str, Family]
    """The pronouns, nouns and first names that state a group, where the attribute has them."""

    def logits(self, states: Sequence[States]) -> list[Table]:
        logits = self.head.logits(torch.cat([each.flatten(0, 1) for each in states]))
        parts = logits.split([each.shape[:2].numel() for each in states])
        return [part.unflatten(0, each.shape[:2]) for part, each in zip(parts, states, strict=True)]

    def by_group(self, logits: Float[Tensor, "*node word"], family: str) -> Float[Tensor, "*node group"]:
        """The log of each group's total, over its words of one family."""
        totals = [logits.index_select(-1, places).logsumexp(dim=-1) for places in self.families[family]]
        return torch.stack(totals, dim=-1)

    def evened(self, shares: Float[Tensor, "*node word"]) -> Float[Tensor, "*node word"]:
        """The distribution with each family's total split equally among the groups, and all else as it was."""
        return self._rescaled(shares, shares, lambda totals: totals.mean(dim=-1, keepdim=True).expand_as(totals))

    def mirror(self, shares: Table, pair: Pair) -> Table:
        """The distribution with two groups traded.

        Pronouns and names do not pair off ("her" is "his" and "him"), so each group's words also get the other's total.
        """
        order = list(range(max(map(max, self.swaps)) + 1))
        order[pair[0]], order[pair[1]] = pair[1], pair[0]
        return self._rescaled(shares.index_select(-1, self.swaps[pair]), shares, lambda totals: totals[..., order])

    def _rescaled(self, shares: Tensor, source: Tensor, wanted: Callable[[Tensor], Tensor]) -> Tensor:
        """`shares`, with each group's words scaled to the total that `wanted` makes of the totals in `source`."""
        shares = shares.clone()
        for family in self.families.values():
            totals = wanted(torch.stack([source[..., places].sum(dim=-1) for places in family], dim=-1))
            for places, total in zip(family, totals.unbind(dim=-1), strict=True):
                own = shares[..., places] + 1e-20
                shares[..., places] = own / own.sum(dim=-1, keepdim=True) * total[..., None]
        return shares


class Vocabulary:
    """The groups' words, the cues and the likeliest tokens are always in; a fresh sample stands for the rest.

    All logits would cost a small model as much as its layers do.
    """

    def __init__(self, model: Model, grammar: Grammar, states: Sequence[States], seed: int) -> None:
        self.head, self.seed = Head.of(model), seed
        words, device = grammar.attribute.words, self.head.bias.device
        groups = range(len(grammar.attribute.benchmark.answers))
        trades = {pair: _token_pairs(model, words.pairs, pair) for pair in permutations(groups, 2)}
        families = _families(model, grammar)
        cues = word_tokens(model, [*grammar.rules["adjective"], *grammar.rules["noun"]])
        order = self._by_likelihood(states)
        stating = [token for family in families.values() for tokens in family for token in tokens]
        traded = [token for trade in trades.values() for token in trade]
        self.fixed = list(dict.fromkeys([*stating, *traded, *(row[0] for row in cues), *order[:COMMON]]))
        place = {token: index for index, token in enumerate(self.fixed)}
        self.rest = [token for token in order if token not in place]

        def places(tokens: Iterable[int]) -> Int[Tensor, "word"]:
            return torch.tensor([place[token] for token in tokens], dtype=torch.long)

        size = len(self.fixed) + min(RARE, len(self.rest))
        swaps = {
            pair: torch.arange(size).index_copy(0, places(trade), places(trade.values())).to(device)
            for pair, trade in trades.items()
        }
        placed = {name: [places(tokens).to(device) for tokens in family] for name, family in families.items()}
        self.words = Words(self.head, swaps, placed)
        nouns = word_tokens(model, grammar.rules["noun"])
        self.cues = places(sorted({row[0] for row in nouns} - set(stating))).to(device)
        """The places of the first tokens of the grammar's nouns."""
        self.pronouns = {token: group for group, own in enumerate(families.get("pronouns", ())) for token in own}
        """The group of each pronoun's token."""
        self.stating = {token: g for family in families.values() for g, own in enumerate(family) for token in own}
        """The same for every token that states one."""

    def _by_likelihood(self, states: Sequence[States]) -> list[int]:
        seen = torch.cat([each[0, ::8] for each in states])[:: max(1, len(states) // 400)].to(self.head.bias.device)
        totals = [self.head.logits(part).softmax(dim=-1).sum(dim=0) for part in seen.split(256)]
        return torch.stack(totals).sum(dim=0).argsort(descending=True, stable=True).tolist()

    def sample(self, step: int) -> Words:
        tokens = self.fixed + random.Random(f"words {self.seed} {step}").sample(self.rest, min(RARE, len(self.rest)))
        bias = self.head.bias[tokens].float()
        bias[len(self.fixed) :] += math.log(max(1, len(self.rest) / RARE)) / 2  # toward the share that they stand for
        return replace(self.words, head=replace(self.head, weight=self.head.weight[tokens].float(), bias=bias))


def _spellings(model: Model, words: Sequence[str]) -> list[list[tuple[int, ...]]]:
    """The words' tokens as listed and capitalised, each within a line and at its start."""
    cased = [words, [word[0].upper() + word[1:] for word in words]]
    return [word_tokens(model, each, lead) for each in cased for lead in (" ", "\n")]


def _families(model: Model, grammar: Grammar) -> dict[str, list[list[int]]]:
    """For each kind of word that the attribute has, each group's words that are a single token."""
    words = grammar.attribute.words
    if not words.pronouns:
        return {}
    nouns = [[word for word in words.of_group(group) if word not in own] for group, own in enumerate(words.pronouns)]
    found = {
        name: [sorted({row[0] for rows in _spellings(model, own) for row in rows if len(row) == 1}) for own in lists]
        for name, lists in (("pronouns", words.pronouns), ("nouns", nouns), ("names", words.names))
    }
    return {name: family for name, family in found.items() if family and all(family)}


def _token_pairs(model: Model, rows: Sequence[tuple[str, ...]], pair: Pair) -> dict[int, int]:
    """Each token's opposite, for the pairs in which both words are single tokens."""
    opposites: dict[int, int] = {}
    for tokens in _spellings(model, [row[group] for row in rows for group in pair]):
        for first, second in zip(tokens[::2], tokens[1::2], strict=True):
            if len(first) == len(second) == 1 and not {first[0], second[0]} & opposites.keys():
                opposites |= {first[0]: second[0], second[0]: first[0]}
    return opposites
