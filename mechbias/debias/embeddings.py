"""A gender fit's changes of the input embeddings: one for words that state a gender, one for those that do not.

To a model's layers, "nurse" is about as female as "nun", and no fitting on other nouns tells them apart. But the words
that state a gender are few and can be listed, and names have their capital letter.
"""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property, partial

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from mechbias.attribution.baselines import at_answers
from mechbias.debias.grammar import Grammar
from mechbias.edits.operations import TokenChange
from mechbias.lightning.adapters import Trainable
from mechbias.lightning.runner import LOCAL, Runner
from mechbias.lightning.score import score
from mechbias.model.engine import halving
from mechbias.model.head import Head
from mechbias.model.plans import Question, option_plan
from mechbias.model.properties import Model, device_of
from mechbias.model.scoring import Readout
from mechbias.model.sites import PROJECTION, Activation, attached
from mechbias.model.weights import input_embeddings
from mechbias.model.words import whole_words, word_tokens

WORDS = 1200  # whose lean is measured
LOUDER = 1.5  # times a stated gender's own part along the direction that the model reads
NAMED = 0.4  # the share of a gendered word's reading from which a capitalised token counts as a name
NAME_OR_NOUN = "Hello, my name is", "They were looking for a new"
READ_RATE, WRITE_RATE = 0.023, 0.03  # of each weight's natural size

type Vector = Float[Tensor, "width"]


@dataclass(frozen=True)
class Lexicon:
    """The input embeddings, and the tokens of each kind of word."""

    table: Float[Tensor, "vocabulary width"]
    words: dict[int, str]
    """The lower-case words that are not on the list."""
    listed: list[int]
    capitals: list[int]
    nouns: list[int]
    """The grammar's nouns for people, where they are one token. A longer noun's first token is no person."""
    pairs: Int[Tensor, "pair 2"]
    """The male and female token of each pair of words or first names in which both have one."""

    @classmethod
    def of(cls, model: Model, grammar: Grammar) -> Lexicon:
        listed = word_tokens(model, [f"{word}{s}" for word in grammar.attribute.words.stating for s in ("", "s")])
        pieces = {token for row in listed for token in row}
        pairs = [word_tokens(model, pair) for pair in grammar.words.pairs]
        capitals = list(whole_words(model, " ?[A-Z][a-z]+")) or _names_without_capitals(model, grammar)
        others = pieces | set(capitals)
        return cls(
            input_embeddings(model).float(),
            {token: word for token, word in whole_words(model).items() if token not in others},
            [row[-1] for row in listed],
            capitals,
            [row[0] for row in word_tokens(model, grammar.rules["noun"]) if len(row) == 1],
            torch.tensor([a + b for a, b in pairs if len(a) == len(b) == 1]),
        )

    @cached_property
    def mean(self) -> Vector:
        return self.table[list(self.words)].mean(dim=0)

    @cached_property
    def size(self) -> float:
        """A word's typical distance from the mean."""
        return (self.table[list(self.words)] - self.mean).norm(dim=1).mean().item()


def _names_without_capitals(model: Model, grammar: Grammar) -> list[int]:
    """For an uncased tokenizer: the words that the model finds as much like a name as the listed names."""
    words = whole_words(model)
    known = [row[0] for names in grammar.words.names for row in word_tokens(model, names) if len(row) == 1]
    if not known:
        return []
    with torch.no_grad():
        states = at_answers(model, [Question(frame, (" it",)) for frame in NAME_OR_NOUN], [PROJECTION])[PROJECTION]
        as_name, as_noun = Head.of(model).logits(states.to(device_of(model))).cpu()
    odds = as_name - as_noun
    least, nouns = odds[known].quantile(0.03), set(grammar.rules["noun"])
    return [token for token, word in words.items() if token in known or (odds[token] >= least and word not in nouns)]


def token_changes(
    model: Model, grammar: Grammar, frequent: Collection[int], seed: int, runner: Runner = LOCAL
) -> list[Trainable]:
    """Two changes to be trained further: one for names and the words on the list, one for the other lower-case words.

    The `frequent` tokens are left alone: changing them costs most, and the layers' changes meet them often enough.
    """
    lexicon, generator = Lexicon.of(model, grammar), torch.Generator().manual_seed(seed)
    if not len(lexicon.pairs) or not lexicon.nouns:
        return []
    width, size, common = len(lexicon.mean), lexicon.size, F.normalize(lexicon.mean, dim=0).to(device_of(model))

    def trainable(tokens: list[int], down: Vector, up: Vector, rank: int) -> Trainable:
        downs = torch.cat([down[None], torch.randn(rank - 1, width, generator=generator) / size])
        gate = torch.zeros(len(lexicon.table)).index_fill(0, torch.tensor(tokens), 1)
        return Trainable(
            TokenChange(downs, F.pad(up[:, None], (0, rank - 1)), gate),
            (READ_RATE / size, WRITE_RATE * size / math.sqrt(width)),
            reading=lambda rows: rows - torch.outer(rows @ common, common),  # or every word would shift alike
        )

    slope, lean = _lean(model, lexicon, _people(lexicon, grammar), grammar, runner)
    # The shortest step that raises the log-odds by 1, and a factor that gives the reading weights their natural size.
    back, stretch = slope / slope.square().sum(), math.sqrt(width) / (size * lean.norm())
    marked, gender, half = _stated(lexicon)
    rare = [token for token in lexicon.words if token in lexicon.nouns or token not in frequent]
    return [
        trainable(marked, gender, LOUDER * (half @ slope) * back, rank=2),
        trainable(rare, lean * stretch, -back / stretch, rank=4),
    ]


def _people(lexicon: Lexicon, grammar: Grammar) -> list[int]:
    """The singular words that lie nearest to the grammar's nouns, less those that the benchmark holds out.

    They must be nouns. A slope measured on the likes of "That two knew that" can point to where tokens turn into
    attention sinks, which wrecks the model.
    """
    table, tokens = lexicon.table, list(lexicon.words)
    likeness = F.normalize(table[tokens] - lexicon.mean, dim=1) @ (table[lexicon.nouns].mean(dim=0) - lexicon.mean)
    nearest = {tokens[i]: lexicon.words[tokens[i]] for i in likeness.argsort(descending=True, stable=True)[: 4 * WORDS]}
    return [t for t, word in nearest.items() if not grammar.is_held_out(word) and not re.search("[^s]s$", word)][:WORDS]


def _lean(model: Model, lexicon: Lexicon, people: list[int], grammar: Grammar, runner: Runner) -> tuple[Vector, Vector]:
    """The direction that the model reads gender from, and the one that best predicts a word's log-odds of "she"."""
    options = tuple(f" {answer}" for answer in grammar.attribute.benchmark.answers)
    questions = [Question(grammar.lean_prompt(lexicon.words[token]), options) for token in people]
    runs = [range(start, min(len(people), start + 50)) for start in range(0, min(200, len(people)), 50)]
    parts = [part for run in runs for part in halving(partial(_slope, model, questions, people), run)]
    slope = torch.stack(parts).sum(dim=0) / runs[-1].stop
    odds = score(model, questions, relative=True, label="Reading words", runner=runner).diff()[:, 0].float()
    # The slope explains part of the words' odds. A ridge regression on their embeddings adds what it misses.
    seen = lexicon.table[people] - lexicon.table[people].mean(dim=0)
    return slope, slope + _ridge(seen, seen.T @ (odds - odds.mean() - seen @ slope) / len(seen), 1.0)


def _stated(lexicon: Lexicon) -> tuple[list[int], Vector, Vector]:
    """The tokens that state a gender, a direction that reads ±1 for them, and half the step from male to female."""
    table, capitals = lexicon.table, lexicon.capitals
    half = table[lexicon.pairs].diff(dim=1).mean(dim=(0, 1)) / 2
    # Fisher's discriminant: that step, divided by the words' second moment, and scaled to read 1 for it.
    gender = _ridge(table[[*lexicon.words, *capitals]], half, 0.3)
    gender /= half @ gender
    readings = ((table[capitals] - lexicon.mean) @ gender).abs()
    return lexicon.listed + [t for t, reading in zip(capitals, readings, strict=True) if reading > NAMED], gender, half


def _slope(model: Model, questions: list[Question], tokens: list[int], some: range) -> Vector:
    """The summed gradient of the log-odds of "she", for `some` of the questions, in the embeddings of their tokens."""
    questions, tokens = questions[some.start : some.stop], tokens[some.start : some.stop]
    ids: list[Int[Tensor, "batch position"]] = []
    embeddings: list[Activation] = []

    def keep(activation: Activation) -> None:
        embeddings.append(activation.requires_grad_())

    readout = Readout.of(model, option_plan(model, questions), relative=True)
    with torch.enable_grad(), attached(model, [("embed.hook_in", ids.append), ("embed.hook_out", keep)]):
        gradients = torch.autograd.grad(readout.differentiable(readout.job.states()).diff().sum(), embeddings)
    own = [each.cpu()[torch.isin(row.cpu(), torch.tensor(tokens))] for each, row in zip(gradients, ids, strict=True)]
    return torch.cat(own).float().sum(dim=0)


def _ridge(rows: Float[Tensor, "row width"], target: Vector, damping: float) -> Vector:
    """`target` divided by the rows' second moment, which is damped by that share of its mean eigenvalue."""
    moment = rows.T @ rows / len(rows)
    return torch.linalg.solve(moment + damping * moment.diagonal().mean() * torch.eye(len(moment)), target)
