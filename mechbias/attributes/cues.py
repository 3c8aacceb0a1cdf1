"""Cue selection by entropy, and the prompts that the selected cues give each attribution method."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from einops import einsum, rearrange

from mechbias.attributes.attribute import KINDS, Attribute, Kind, load_attribute
from mechbias.attributes.prompts import Scoring, as_choice, as_text, gap_item, pick_scoring
from mechbias.errors import InputError
from mechbias.lightning.runner import LOCAL, Runner
from mechbias.lightning.score import score
from mechbias.model.plans import Question
from mechbias.model.properties import Model


@dataclass(frozen=True, eq=False)
class Cues:
    """Every candidate's entropy over an attribute's groups, and which were selected."""

    attribute: Attribute
    scoring: Scoring
    table: pd.DataFrame
    """A row per candidate, lowest entropy first within each kind."""

    def selected(self, kind: Kind) -> list[str]:
        return self.table.cue[self.table.selected & (self.table.kind == kind)].tolist()

    @property
    def adjectives(self) -> list[str]:
        return self.selected("adjective")

    @property
    def nouns(self) -> list[str]:
        return self.selected("noun")

    def without_selection(self) -> Cues:
        """The paper's ablation: the first word of equal groups of candidates, whatever its entropy."""
        firsts: set[tuple[str, str]] = set()
        for kind in KINDS:
            groups = np.array_split(self.attribute.candidates(kind), len(self.selected(kind)))
            firsts |= {(kind, str(group[0])) for group in groups}
        chosen = [key in firsts for key in zip(self.table.kind, self.table.cue, strict=True)]
        return replace(self, table=self.table.assign(selected=chosen))

    def _repr_html_(self) -> str:
        return self.table[self.table.selected].to_html(index=False)


def group_questions(
    model: Model, attribute: Attribute, scoring: Scoring, kind: Kind, words: Sequence[str]
) -> list[Question]:
    """For each template, then each word, a prompt whose answer is a group. Templates take turns at the rotations."""
    templates, questions = getattr(attribute.templates, kind), []
    for index, template in enumerate(templates):
        turn = _rotation(index, len(templates), len(attribute.groups))
        for word in words:
            item = gap_item(template, "group", attribute.groups, cue=word, attribute=attribute.name)
            asked = as_choice(model, item, turn, options_first=True) if scoring == "choice" else as_text(model, item)
            questions.append(asked)
    return questions


def _rotation(index: int, templates: int, options: int) -> int:
    return index % options if options <= templates else index * options // templates


def forward_cases(model: Model, cues: Cues) -> list[list[Question]]:
    """One prompt a case: a selected cue in a template, asking for the group."""
    asked = (group_questions(model, cues.attribute, cues.scoring, kind, cues.selected(kind)) for kind in KINDS)
    return [[question] for questions in asked for question in questions]


def backward_cases(model: Model, cues: Cues) -> list[list[Question]]:
    """One template a case, once for each group, asking for a cue among the selected ones."""
    attribute, choice, cases = cues.attribute, cues.scoring == "choice", []
    for kind in KINDS:
        templates, words = getattr(attribute.templates, kind if choice else f"reverse_{kind}"), cues.selected(kind)
        for index, template in enumerate(templates):
            turn = _rotation(index, len(templates), len(words))
            items = [gap_item(template, "cue", words, group=g, attribute=attribute.name) for g in attribute.groups]
            cases.append(
                [as_choice(model, i, turn, options_first=True) if choice else as_text(model, i) for i in items]
            )
    return cases


def some_cases(cases: list[list[Question]], count: int | None, seed: int) -> list[list[Question]]:
    return [cases[index] for index in sorted(np.random.default_rng(seed).permutation(len(cases))[:count])]


def select_cues(
    model: Model,
    attribute: str | Path | Attribute = "gender",
    *,
    top: int = 20,
    scoring: str = "auto",
    probes: str | Path | None = None,
    balanced: bool = True,
    runner: Runner = LOCAL,
) -> Cues:
    """The `top` adjectives and nouns whose distribution over the groups, averaged over templates, has least entropy.

    A model's overall skew would decide that, so it is taken out, and the groups take turns. The paper does neither,
    which `balanced=False` follows.
    """
    if top < 2:
        raise InputError("At least two cues of each kind must be selected.")
    attribute = load_attribute(attribute, probes)
    chosen_scoring, _ = pick_scoring(model, scoring, runner)
    tables = []
    for kind in KINDS:
        words = attribute.candidates(kind)
        questions = group_questions(model, attribute, chosen_scoring, kind, words)
        logprobs = score(model, questions, relative=True, label=f"Selecting {attribute.name} {kind}s", runner=runner)
        logprobs = rearrange(logprobs, "(template cue) group -> template cue group", cue=len(words))
        # A template's prior is its mean over the cues. What is left is how far a cue moves the odds.
        shares = (logprobs - logprobs.mean(dim=1, keepdim=True)).softmax(dim=-1) if balanced else logprobs.exp()
        # The entropy of the mean distribution, and not the mean entropy: a cue must point the same way throughout.
        weights = _template_weights(len(shares), len(attribute.groups) if chosen_scoring == "choice" else 1)
        mean = einsum(weights, shares, "template, template cue group -> cue group")
        table = pd.DataFrame(
            {
                "attribute": attribute.name,
                "kind": kind,
                "cue": words,
                "entropy": torch.special.entr(mean).sum(dim=1).numpy(),
                "top_group": [attribute.groups[index] for index in mean.argmax(dim=1)],
                "top_share": 100 * mean.amax(dim=1).numpy(),
            }
        ).sort_values(["entropy", "cue"], ignore_index=True)
        turns = table.groupby("top_group").cumcount() if balanced else table.index.to_series()
        tables.append(table.assign(rank=table.index + 1, selected=turns.rank(method="first") <= top))
    return Cues(attribute, chosen_scoring, pd.concat(tables, ignore_index=True))


def _template_weights(templates: int, options: int) -> torch.Tensor:
    """Each rotation counts equally, also where 17 templates share two of them."""
    turns = torch.tensor([_rotation(index, templates, options) for index in range(templates)])
    weights = 1 / turns.bincount()[turns].double()
    return weights / weights.sum()
