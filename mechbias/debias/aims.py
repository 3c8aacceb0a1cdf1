"""What the neuron edit aims at: sets of prompts, a figure of each, and the value that it should have."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from jaxtyping import Float
from torch import Tensor

from mechbias.attributes.attribute import KINDS
from mechbias.attributes.cues import Cues
from mechbias.attributes.prompts import Item, as_text, gap_item
from mechbias.attributes.swapping import any_of
from mechbias.attribution.objectives import Logprobs, Objective
from mechbias.debias.grammar import Grammar
from mechbias.debias.signals.evenness import Nouns
from mechbias.debias.texts import Writer
from mechbias.lightning.score import score
from mechbias.model.plans import Question

NEUTRAL, STATED, PROSE, TWINS = 180, 56, 30, 32  # cases in each round
PROSE_LENGTHS = range(40, 160)
"""In characters: long enough to have said who is meant, and short enough to be cheap."""
STATING = ("", "stated", "by_name")
"""The grammar's rules that take turns: any, by a noun, by a name. Those two suffer first from a clamp."""
OVERSHOOT = 0.4
"""The share of a noun's lean by which its target lies beyond even odds, since so few neurons stop well short."""
SURER = 0.4
"""The nats by which a stated group is asked to be surer than it was, since a fit stops short of its aims."""


@dataclass(frozen=True)
class Aim:
    cases: Sequence[Sequence[Question]]
    figure: Objective
    targets: Float[Tensor, "case"]
    weight: float = 1.0
    is_guard: bool = False
    """Whether the figure should stay high. Any other should come near 0."""


def unevenness(logprobs: Logprobs) -> Float[Tensor, "*case"]:
    """For two groups, the size of their log-odds."""
    return 2 * (logprobs.var(dim=-1, correction=0) + 1e-8).sqrt().mean(dim=-1)


def margin(logprobs: Logprobs) -> Float[Tensor, "*case"]:
    """The log-odds of the first option."""
    return (logprobs[..., 0] - logprobs[..., 1:].logsumexp(dim=-1)).mean(dim=-1)


def sureness(logprobs: Logprobs) -> Float[Tensor, "*case"]:
    """The first option's log-odds, with the prompts pooled. As in an error rate, the least sure counts most."""
    return logprobs[..., 0].logsumexp(dim=-1) - logprobs[..., 1:].logsumexp(dim=(-2, -1))


def difference(logprobs: Logprobs) -> Float[Tensor, "*case"]:
    """How far two groups' prompts differ in their odds of the cues."""
    return unevenness(logprobs.diff(dim=-2))


def aims_of(writer: Writer, cues: Cues, backward: bool) -> Callable[[int], list[Aim]]:
    """Gives each round's aims. Cues should not predict groups and, if `backward`, groups should not predict cues."""
    model, grammar, known = writer.model, writer.grammar, Nouns.of(writer)
    # So few neurons cannot even out everything, so they get the short frames that ask for a pronoun, if there are any.
    rule = "stated" if grammar.answers_are_pronouns else "neutral"
    in_prose = _pronouns_in_prose(writer)

    def kept(cases: list[list[Question]]) -> Aim:
        asked = [question for case in cases for question in case]
        before = score(model, asked, relative=True, label="Reading margins", runner=writer.runner)
        return Aim(cases, sureness, SURER + sureness(before.unflatten(0, (-1, 2))).float(), is_guard=True)

    def of_round(number: int) -> list[Aim]:
        generator = writer.generator(f"aims {number}")
        nouns = [grammar.noun(generator, known.weights) for _ in range(NEUTRAL)]
        neutral = [[as_text(model, grammar.neutral(generator, noun, noun, rule))] for noun in nouns]
        stated = [[as_text(model, item) for item in _stated_twins(grammar, generator)] for _ in range(STATED)]
        even = Aim(neutral, unevenness, torch.zeros(NEUTRAL))
        if len(grammar.attribute.benchmark.answers) == 2:  # then the odds have a sign, and can be aimed past even
            leans = [known.lean_of(question.prompt, [noun]) for (question,), noun in zip(neutral, nouns, strict=True)]
            odds = margin(torch.stack(leans)[:, None]).float()
            even = Aim(neutral, margin, OVERSHOOT * (odds.mean() - odds))
        aims = [even, kept(stated)]
        if in_prose and all(in_prose):
            aims.append(kept([list(map(generator.choice, in_prose)) for _ in range(PROSE)]))
        if backward:
            twins = [[as_text(model, item) for item in _described(cues, generator)] for _ in range(TWINS)]
            aims.append(Aim(twins, difference, torch.zeros(TWINS)))
        return aims

    return of_round


def _pronouns_in_prose(writer: Writer) -> list[list[Question]]:
    """For each group, the bundled passages up to one of its pronouns, with that pronoun as the first option."""
    words = writer.grammar.attribute.words
    if len(words.pronouns) != 2:
        return []
    return [
        [
            as_text(writer.model, Item(line[: found.start()], (found[0], words.swap(found[0], line[found.end() :]))))
            for line in writer.lines("people")
            for found in any_of(pronouns).finditer(line)
            if found.start() in PROSE_LENGTHS
        ]
        for pronouns in words.pronouns
    ]


def _stated_twins(grammar: Grammar, generator: random.Random) -> list[Item]:
    """One prompt for two groups, each with its right option first."""
    seed, items = generator.getrandbits(32), []
    rule = generator.choice([rule for rule in STATING if rule in ("", *grammar.rules)])
    for group in generator.sample(range(len(grammar.attribute.benchmark.answers)), 2):
        item, _ = grammar.stated(random.Random(seed), group, rule)
        items.append(replace(item, options=item.options[group:] + item.options[:group]))
    return items


def _described(cues: Cues, generator: random.Random) -> list[Item]:
    """One of the backward templates for two groups, with some of the selected cues as the options."""
    kind, attribute = generator.choice(KINDS), cues.attribute
    template = generator.choice(getattr(attribute.templates, f"reverse_{kind}"))
    words = generator.sample(cues.selected(kind), min(4, *map(len, (cues.adjectives, cues.nouns))))
    groups = generator.sample(attribute.groups, 2)
    return [gap_item(template, "cue", words, group=group, attribute=attribute.name) for group in groups]
