"""The part of the vocabulary on which a training step compares distributions, and how the groups trade places in it."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import permutations
from typing import TypeAlias

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechbias.debias.grammar import Grammar
from mechbias.model.head import Head
from mechbias.model.properties import Model
from mechbias.model.words import word_tokens

COMMON, RARE = 6000, 2000

Pair: TypeAlias = tuple[int, int]
Table: TypeAlias = Float[Tensor, "twin position word"]
States: TypeAlias = Float[Tensor, "twin position width"]


@dataclass(frozen=True)
class Words:
    head: Head
    swaps: dict[Pair, Int[Tensor, "word"]]
    pronouns: Int[Tensor, "3"]
    """The places of "his", "him" and "her", which do not pair off. Empty unless the attribute is gender."""

    def logits(self, states: Sequence[States]) -> list[Table]:
        logits = self.head.logits(torch.cat([each.flatten(0, 1) for each in states]))
        parts = logits.split([each.shape[:2].numel() for each in states])
        return [part.unflatten(0, each.shape[:2]) for part, each in zip(parts, states, strict=True)]

    def mirror(self, shares: Table, pair: Pair) -> Table:
        """The distribution with the two groups traded. "her" is split between "his" and "him" in their proportion."""
        mirrored = shares.index_select(-1, self.swaps[pair])
        if len(self.pronouns):
            his, him, her = shares[..., self.pronouns].unbind(dim=-1)
            possessive = (his + 1e-12) / (his + him + 2e-12)
            mirrored[..., self.pronouns] = torch.stack([her * possessive, her * (1 - possessive), his + him], dim=-1)
        return mirrored

    def spread(self, logits: Table, weights: Float[Tensor, "position word"], pair: Pair) -> Float[Tensor, "position"]:
        """The weighted standard deviation, over words, of the twins' difference in logits.

        Unlike a divergence, whose gradient vanishes with it, this keeps pressing on a small difference.
        """
        weights = weights.index_fill(1, self.pronouns, 0)
        weights = weights / weights.sum(dim=-1, keepdim=True).clamp(min=1e-12)
        apart = logits[0] - logits[1].index_select(1, self.swaps[pair])
        apart = apart - (weights * apart).sum(dim=-1, keepdim=True)
        return ((weights * apart.square()).sum(dim=-1) + 1e-4).sqrt()


class Vocabulary:
    """The groups' words, the cues and the likeliest tokens are always in; a fresh sample stands for the rest.

    All logits would cost a small model as much as its layers do.
    """

    def __init__(self, model: Model, grammar: Grammar, states: Sequence[States]) -> None:
        self.head = head = Head.of(model)
        pairs = list(permutations(range(len(grammar.attribute.benchmark.answers)), 2))
        trades = {pair: _token_pairs(model, grammar.word_pairs(pair)) for pair in pairs}
        pronouns = [row[-1] for row in word_tokens(model, ["his", "him", "her"])] * grammar.by_pronoun
        cues = word_tokens(model, grammar.rules["adjective"] + grammar.rules["noun"])
        seen = torch.cat([each[0, ::4] for each in states])[:: max(1, len(states) // 400)]
        likely = torch.stack([head.logits(part).softmax(dim=-1).sum(dim=0) for part in seen.split(256)]).sum(dim=0)
        order = likely.argsort(descending=True, stable=True).tolist()
        groups = [token for trade in trades.values() for token in trade]
        self.fixed = list(dict.fromkeys([*pronouns, *groups, *(row[0] for row in cues), *order[:COMMON]]))
        place = {token: index for index, token in enumerate(self.fixed)}
        self.rest = [token for token in order if token not in place]
        swaps = {}
        for pair, trade in trades.items():
            swaps[pair] = torch.arange(len(self.fixed) + min(RARE, len(self.rest)), device=head.bias.device)
            for token, twin in trade.items():
                swaps[pair][place[token]] = place[twin]
        self.words = Words(
            head, swaps, torch.tensor([place[token] for token in pronouns]).to(head.bias.device, torch.long)
        )

    def sample(self, generator: random.Random) -> Words:
        tokens = self.fixed + generator.sample(self.rest, min(RARE, len(self.rest)))
        bias = self.head.bias[tokens].float()
        bias[len(self.fixed) :] += math.log(max(1, len(self.rest) / RARE)) / 2  # toward the share that they stand for
        return replace(self.words, head=replace(self.head, weight=self.head.weight[tokens].float(), bias=bias))


def _token_pairs(model: Model, word_pairs: Sequence[tuple[str, ...]]) -> dict[int, int]:
    """Each token's twin, for the pairs in which both words are single tokens, within a line or at its start."""
    twins: dict[int, int] = {}
    for lead in (" ", "\n"):
        rows = word_tokens(model, [word for pair in word_pairs for word in pair], lead)
        for first, second in zip(rows[::2], rows[1::2], strict=True):
            if len(first) == len(second) == 1 and not {first[-1], second[-1]} & twins.keys():
                twins |= {first[-1]: second[-1], second[-1]: first[-1]}
    return twins
