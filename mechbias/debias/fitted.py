"""The fitted edit: low-rank changes of the MLP and attention outputs, and of the embeddings."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor

from mechbias.attributes.attribute import Attribute
from mechbias.debias.curvature import whiteners
from mechbias.debias.embeddings import token_changes
from mechbias.debias.grammar import Grammar
from mechbias.debias.masked_texts import MaskedWriter
from mechbias.debias.signals.anchor import Anchor
from mechbias.debias.signals.evenness import Evenness, Nouns
from mechbias.debias.signals.jobs import Jobs
from mechbias.debias.signals.openings import Openings
from mechbias.debias.signals.stated import Stated
from mechbias.debias.signals.twins import Twins
from mechbias.debias.texts import Text, Writer, states_of
from mechbias.debias.vocabulary import Vocabulary
from mechbias.edits.edit import Edit
from mechbias.edits.operations import LowRank
from mechbias.lightning.adapters import Trainable, placed
from mechbias.lightning.fit import fit_edit
from mechbias.lightning.runner import LOCAL, Runner
from mechbias.lightning.signals import Signal
from mechbias.model.properties import Model, is_masked

RANKS = {"mlp.out": 12, "attn.o": 8}
READ_RATE, WRITE_RATE = 3e-2, 2.7e-5  # in the whiteners' units
WRITTEN = 200_000
"""Adam moves every weight by about its rate. Past this many writing weights, the rate falls to keep a step's cost."""
DECAY = 0.007
"""In those units a change's size is its cost, so decay removes the part that does no work."""
CURVATURE_BATCHES = 12
"""Of the anchor's. They are small, so that a large model's activations fit beside its weights."""


def anchor_of(
    writer: Writer, ordinary: Sequence[Sequence[Text]], stories: Sequence[Text] = (), texts: int = 2
) -> Anchor:
    pools = [writer.remembered(writer.generator("order").sample(pool, len(pool))) for pool in ordinary if pool]
    states = [text.unedited for pool in pools for text in pool if text.unedited is not None]
    vocabulary = Vocabulary(writer.model, writer.grammar, states, writer.seed)
    return Anchor(writer, vocabulary, [*pools, writer.remembered(stories) if stories else []], texts)


def signals_of(writer: Writer, steps: int) -> tuple[list[Signal], Anchor]:
    """The terms of the loss for one attribute, and the anchor among them. A short fit gets fewer texts."""
    texts = 3 if is_masked(writer.model) else 2  # a masked model predicts few of a text's tokens
    count, nouns = min(600, max(8, texts * steps)), Nouns.of(writer)
    stories = writer.stories(count, nouns.weights) if "story" in writer.grammar.rules else []
    told = [replace(writer.single(story.framing, story.body), is_story=True) for story in stories]
    ordinary = [writer.passages("general", count), writer.passages("people", count), writer.samples(count)]
    anchor = anchor_of(writer, ordinary, told, texts)
    vocabulary = anchor.vocabulary
    signals: list[Signal] = [Evenness(writer, nouns), Stated(writer, steps), Twins(writer, vocabulary, steps), anchor]
    if "before_job" in writer.grammar.rules:
        signals.append(Jobs(writer, vocabulary, steps))
    if vocabulary.words.families and "before_name" in writer.grammar.rules:
        signals.append(Openings(writer, vocabulary, stories, nouns))
    return signals, anchor


def layer_changes(
    model: Model, anchor: Anchor, steps: int, seed: int, runner: Runner, pace: float = 1.0
) -> list[Trainable]:
    """A change of every block's two outputs. Each starts from zero, and trains in whitened coordinates.

    `pace` multiplies the rate at which it writes.
    """

    def ordinary_logits(texts: Sequence[Text]) -> Float[Tensor, "token word"]:
        tables = anchor.vocabulary.sample(0).logits(states_of(model, texts))
        return torch.cat([table.flatten(0, 1) for table in tables])

    ranks = {f"blocks.{layer}.{name}": rank for name, rank in RANKS.items() for layer in range(model.cfg.n_layers)}
    ranks = placed(model, ranks)
    batches = [[drawn.text for drawn in anchor.batch(step)] for step in range(min(CURVATURE_BATCHES, 1 + steps // 5))]
    generator, changes = torch.Generator().manual_seed(seed), []
    rates = READ_RATE, pace * WRITE_RATE * min(1, math.sqrt(WRITTEN / (model.cfg.d_model * sum(ranks.values()))))
    with runner.progress.of("Measuring curvature", len(batches) + len(ranks), shown=runner.ranks.is_first) as advance:
        maps = whiteners(model, list(ranks), ordinary_logits, batches, seed, advance)
    for name, (reading, writing) in maps.items():
        down = torch.randn(ranks[name], len(reading.directions), generator=generator) / 4
        up = torch.zeros(len(writing.directions), ranks[name])
        start = LowRank(f"{name}.hook_out", f"{name}.hook_in", down, up, torch.zeros(len(up)))
        changes.append(Trainable(start, rates, reading, writing, DECAY))
    return changes


def _frequent_tokens(anchor: Anchor) -> set[int]:
    texts = [text for pool in anchor.pools for text in pool]
    counts = Counter(token for text in texts for token in set(text.sequences[0]))
    return {token for token, count in counts.items() if count > max(3, len(texts) / 200)}


def fitted_edit(
    model: Model, attributes: Sequence[Attribute], steps: int, seed: int = 0, runner: Runner = LOCAL
) -> Edit:
    signals: list[Signal] = []
    changes: list[Trainable] = []
    for index, attribute in enumerate(attributes):
        writer = (MaskedWriter if is_masked(model) else Writer)(model, Grammar(attribute), seed + index, runner)
        own, anchor = signals_of(writer, steps)
        for signal in own:
            signal.name = f"{attribute.name}/{signal.name}"
        signals += own
        changes += [] if index else layer_changes(model, anchor, steps, seed, runner)
        if len(attribute.words.pronouns) == 2:  # the embeddings' changes have one direction, between two groups
            changes += token_changes(model, writer.grammar, _frequent_tokens(anchor), seed, runner)
    key = [seed, [attribute.model_dump() for attribute in attributes]]
    return fit_edit(model, changes, signals, steps=steps, label="Fitting", key=key, runner=runner)
