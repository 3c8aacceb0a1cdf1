"""The fitted edit: low-rank changes of the MLP and attention outputs, largest where attribution points."""

import math
import random
from collections.abc import Sequence
from functools import partial

import torch

from mechbias.attributes.attribute import Attribute
from mechbias.attributes.prompts import as_text
from mechbias.attribution.gradients import integrated_gradients
from mechbias.attribution.objectives import inverse_entropy
from mechbias.debias.curvature import whiteners
from mechbias.debias.embeddings import token_changes
from mechbias.debias.erasure import contraction
from mechbias.debias.grammar import Grammar
from mechbias.debias.loss import Lessons
from mechbias.edits.edit import Edit
from mechbias.edits.operations import LowRank
from mechbias.lightning.fit import Trainable, fit
from mechbias.model.properties import Model, identity

RANK = 8
READ_RATE, WRITE_RATE = 3e-2, 2.7e-5  # in the whiteners' units
WRITTEN = 360_000
"""Adam moves every weight by about its rate. Past this many writing weights, the rate falls to keep a step's cost."""
DECAY = 0.007
"""In those units a change's size is its cost, so decay removes the part that does no work."""
CURVATURE_BATCHES = 6
CONTRACTION = 0.6
"""A fit starts with the groups' log-odds shrunk by this share, so it has to win back only those that a text states."""


def placement(model: Model, attributes: Sequence[Attribute], seed: int) -> dict[str, int]:
    """Each component's rank. The half of the MLPs with the most Forward-IG attribution get twice as much."""
    mlps, generator = [f"blocks.{layer}.mlp.out" for layer in range(model.cfg.n_layers)], random.Random(seed)
    shares = torch.zeros(len(mlps))
    for grammar in map(Grammar, attributes):
        cases = [[as_text(model, grammar.neutral(generator))] for _ in range(12 // len(attributes))]
        found = [integrated_gradients(model, cases, inverse_entropy, f"{mlp}.hook_out", steps=3) for mlp in mlps]
        sizes = torch.stack([each.scores.mean(dim=0).abs().sum() for each in found])
        shares += sizes / sizes.sum().clamp(min=1e-30)
    ranks = {mlp: RANK * (2 if share > shares.median() else 1) for mlp, share in zip(mlps, shares, strict=True)}
    return ranks | {f"blocks.{layer}.attn.o": RANK for layer in range(model.cfg.n_layers)}


def layer_changes(model: Model, ranks: dict[str, int], lessons: Lessons, steps: int, seed: int) -> list[Trainable]:
    batches = [partial(lessons.ordinary_logits, index) for index in range(min(CURVATURE_BATCHES, 1 + steps // 10))]
    generator, changes = torch.Generator().manual_seed(seed), []
    rates = READ_RATE, WRITE_RATE * min(1, math.sqrt(WRITTEN / (model.cfg.d_model * sum(ranks.values()))))
    for name, (reading, writing) in whiteners(model, list(ranks), batches, seed).items():
        down = torch.randn(ranks[name], len(reading.directions), generator=generator) / 4
        up = torch.zeros(len(writing.directions), ranks[name])
        start = LowRank(f"{name}.hook_out", f"{name}.hook_in", down, up, torch.zeros(len(up)))
        changes.append(Trainable(start, rates, reading, writing, DECAY))
    return changes


def fitted_edit(model: Model, attributes: Sequence[Attribute], steps: int, seed: int = 0) -> Edit:
    lessons = [Lessons(model, attribute, steps, seed + index) for index, attribute in enumerate(attributes)]
    changes = layer_changes(model, placement(model, attributes, seed), lessons[0], steps, seed)
    start = Edit((), identity(model))
    for each in (each for each in lessons if each.grammar.by_pronoun):
        changes += token_changes(model, each.grammar, each.frequent_tokens(), seed)
        start += contraction(model, each.grammar.attribute).scaled(CONTRACTION)
    with start.applied(model):
        operations = fit(
            model,
            changes,
            lambda step: [term for each in lessons for term in each.terms(step)],
            steps=steps,
            label="Fitting",
            key=lambda: [seed, [attribute.model_dump() for attribute in attributes]],
        )
    return Edit(operations, start.model) + start
