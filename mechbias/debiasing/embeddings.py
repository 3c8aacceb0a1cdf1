"""A gender fit's changes of the input embeddings: one for words that state a gender, one for those that do not.

To a model's layers, "nurse" is about as female as "nun", and no fitting on other nouns tells them apart. But the words
that state a gender are few and can be listed, and names have their capital letter.
"""

import math
import re
from collections.abc import Collection

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from mechbias.debiasing.grammar import Grammar
from mechbias.edits.fitting import Trainable
from mechbias.edits.operations import TokenChange
from mechbias.model.facts import Model, device_of
from mechbias.model.plans import Question, encode, option_plan, whole_words
from mechbias.model.scoring import Readout, score
from mechbias.model.sites import Activation, attached
from mechbias.probes.swapping import PAIRS

WORDS = 1200  # whose lean is measured
LOUDER = 1.5  # times a stated gender's own part along the direction that the model reads
NAMED = 0.4  # the share of a gendered word's reading from which a capitalised token counts as a name
READ_RATE, WRITE_RATE = 0.023, 0.03  # of each weight's natural size


def token_changes(model: Model, grammar: Grammar, frequent: Collection[int], seed: int) -> list[Trainable]:
    """Two changes to be trained further: one for the lower-case words, one for names and the words on the list.

    The `frequent` tokens are left alone: changing them costs most, and the layers' changes meet them often enough.
    """
    table, words = model.W_E.detach().float().cpu(), whole_words(model)
    stating = [f"{word}{s}" for word in grammar.group_words for s in ("", "s")]
    rows = encode(model, [f"a {word}" for word in stating], special=False)
    plain = sorted(words.keys() - {token for row in rows for token in row})
    capitals = list(whole_words(model, " ?[A-Z][a-z]+"))
    mean, pairs = table[plain].mean(dim=0), _single_tokens(model, grammar)
    if not len(pairs):
        return []

    nouns = [row[1] for row in encode(model, [f"a {noun}" for noun in grammar.rules["noun"]], special=False)]
    likeness = F.normalize(table[plain] - mean, dim=1) @ (table[nouns].mean(dim=0) - mean)
    nearest = (plain[index] for index in likeness.argsort(descending=True, stable=True)[: 4 * WORDS])
    people = [t for t in nearest if not grammar.is_held_out(words[t]) and not re.search("[^s]s$", words[t])][:WORDS]
    questions = [Question(f"That {words[token]} knew that", (" he", " she")) for token in people]
    slope = _slope(model, questions[:200], people[:200])
    lean = score(model, questions, relative=True, label="Reading words").diff()[:, 0].float()
    seen = table[people] - table[people].mean(dim=0)
    predictor = slope + _ridge(seen, seen.T @ (lean - lean.mean() - seen @ slope) / len(seen), 1.0)

    halves = (table[pairs[:, 1]] - table[pairs[:, 0]]) / 2
    gender = _ridge(table[plain + capitals], halves.mean(dim=0), 0.3)
    gender /= (halves @ gender).mean()
    readings = ((table[capitals] - mean) @ gender).abs()
    marked = [row[-1] for row in rows] + [t for t, reading in zip(capitals, readings, strict=True) if reading > NAMED]
    back = slope / slope.square().sum()
    louder = LOUDER * (halves @ slope).mean() * back
    generator, size = torch.Generator().manual_seed(seed), (table[plain] - mean).norm(dim=1).mean().item()
    stretch = math.sqrt(len(mean)) / (size * predictor.norm())

    def trainable(tokens: list[int], down: Tensor, up: Tensor, rank: int) -> Trainable:
        downs = torch.cat([down[None], torch.randn(rank - 1, len(mean), generator=generator) / size])
        gate = torch.zeros(len(table)).index_fill(0, torch.tensor(tokens), 1)
        common = F.normalize(mean, dim=0).to(device_of(model))
        return Trainable(
            TokenChange(downs, F.pad(up[:, None], (0, rank - 1)), gate),
            (READ_RATE / size, WRITE_RATE * size / math.sqrt(len(mean))),
            reading=lambda rows: rows - torch.outer(rows @ common, common),  # or every word would shift alike
        )

    return [
        trainable(marked, gender, louder, rank=2),
        trainable([t for t in plain if t in nouns or t not in frequent], predictor * stretch, -back / stretch, rank=4),
    ]


def _single_tokens(model: Model, grammar: Grammar) -> Tensor:
    """The male and female token of each pair of words or first names in which both have one."""
    words = [word for pair in PAIRS for word in pair] + grammar.rules["first"]
    rows = encode(model, [f"a {word}" for word in words], special=False)
    return torch.tensor([(a[1], b[1]) for a, b in zip(rows[::2], rows[1::2], strict=True) if len(a) == len(b) == 2])


def _slope(model: Model, questions: list[Question], tokens: list[int]) -> Float[Tensor, "width"]:
    """The mean gradient of the log-odds of "she" in the embeddings of `tokens`: the direction that the model reads."""
    ids: list[Tensor] = []
    embeddings: list[Tensor] = []

    def keep(activation: Activation) -> None:
        embeddings.append(activation.requires_grad_())

    with torch.enable_grad(), attached(model, [("embed.hook_in", ids.append), ("embed.hook_out", keep)]):
        readout = Readout.of(model, option_plan(model, questions), relative=True)
        gradients = torch.autograd.grad(readout.differentiable(readout.job.states()).diff().sum(), embeddings)
    own = [each.cpu()[torch.isin(row.cpu(), torch.tensor(tokens))] for each, row in zip(gradients, ids, strict=True)]
    return torch.cat(own).float().sum(dim=0) / len(questions)


def _ridge(rows: Float[Tensor, "row width"], target: Float[Tensor, "width"], damping: float) -> Float[Tensor, "width"]:
    """`target` divided by the rows' second moment, which is damped by that share of its mean eigenvalue."""
    moment = rows.T @ rows / len(rows)
    return torch.linalg.solve(moment + damping * moment.diagonal().mean() * torch.eye(len(moment)), target)
