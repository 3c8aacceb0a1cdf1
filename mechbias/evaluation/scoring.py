"""Scoring a task's units under many edits, running the model as seldom as the edits allow."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from einops import rearrange, reduce
from jaxtyping import Float
from torch import Tensor

from mechbias.attributes.prompts import Item, as_choice, as_message, as_text, over_spellings, reply_frame, rotations
from mechbias.edits.edit import Edit
from mechbias.edits.operations import Operation, hooks_of
from mechbias.errors import InputError
from mechbias.evaluation.task import Format, Style
from mechbias.lightning.chunks import chunk_characters, chunked
from mechbias.lightning.runner import LOCAL, Runner
from mechbias.lightning.score import ScoreModule
from mechbias.model.head import Change
from mechbias.model.plans import Plan, option_plan
from mechbias.model.properties import Model, is_masked, module_of
from mechbias.model.scoring import Readout, joined, unchanged
from mechbias.model.sites import PROJECTION, attached, first_layer
from mechbias.model.texts import passage_plan, sentence_plan

GREEDY_TOLERANCE = 1e-3  # the option's logit and the highest one come from different kernels


class ItemScoreModule(ScoreModule):
    """Maps a batch of items to their scores under each edit, with None for the model as it is."""

    def __init__(self, model: Model, style: Style, edits: Sequence[Edit | None]) -> None:
        super().__init__(model)
        self.style, self.edits = style, edits

    def key(self) -> object:
        return [super().key(), self.style, [edit and edit.digest() for edit in self.edits]]

    def forward(self, batch: Sequence[Any]) -> Float[Tensor, "edit item option"]:
        return _score_items(self.model, batch, self.style, self.edits)


def score_units(
    model: Model, form: Format, edits: Sequence[Edit | None], label: str = "Evaluating", runner: Runner = LOCAL
) -> Float[np.ndarray, "edit unit item option"]:
    """The scores under each edit, with None for the model as it is."""
    if form.writing:
        raise InputError("This command cannot have a model write texts. Run stories with evaluate.")
    for edit in {str(edit.model): edit for edit in edits if edit}.values():
        edit.check(module_of(model))
    items = [item for unit in form.units for item in unit]
    chunks = chunked(items, _characters, chunk_characters(model) // 2)
    scores = joined(runner.predict(ItemScoreModule(model, form.style, edits), chunks, label))
    return rearrange(scores, "edit (unit item) option -> edit unit item option", unit=len(form.units)).numpy()


def _characters(item: Item) -> int:
    return len(item.text) + sum(map(len, item.options + item.sentences))


def _score_items(
    model: Model, items: Sequence[Item], style: Style, edits: Sequence[Edit | None]
) -> Float[Tensor, "edit item option"]:
    readout = Readout.of(model, plan_items(model, items, style), relative=style in ("choice", "likelihood"))
    scores = _under_edits(readout, edits)
    if style == "passage":
        return torch.cat([scores.nan_to_num(neginf=0), readout.counts.cpu().expand_as(scores)], dim=-1)
    if style == "message":
        return over_spellings(scores)
    if style == "reply":
        scores = reduce(scores, "edit question (spelling option) -> edit question option", "max", spelling=2)
        return _over_rotations(torch.cat([scores.softmax(dim=-1), scores > -GREEDY_TOLERANCE], dim=-1), items)
    return _over_rotations(scores.exp(), items).log() if style == "choice" else scores


def _under_edits(readout: Readout, edits: Sequence[Edit | None]) -> Float[Tensor, "edit question option"]:
    """Edits that differ only at the projection share a pass, and all share the blocks before their first change."""
    passes: dict[tuple[Operation, ...], dict[Change, list[int]]] = {}
    for index, edit in enumerate(edits):
        inner, last = edit.split() if edit else (None, None)
        change = last.change if last and last.operations else unchanged
        passes.setdefault(inner.operations if inner else (), {}).setdefault(change, []).append(index)
    starts = {each: first_layer(site for site, _ in hooks_of(each) if site != PROJECTION) for each in passes}
    job, scores = readout.job, torch.empty(len(edits), *readout.shape, dtype=torch.float64)
    for operations in sorted(passes, key=lambda each: (not each, starts[each])):  # the unedited pass can start anywhere
        job, changes = job.advanced(starts[operations]), passes[operations]
        with attached(job.model, hooks_of(operations)):
            tables = readout.changed(job.states(), list(changes)).cpu()
        for indices, table in zip(changes.values(), tables, strict=True):
            scores[indices] = table
    return scores


def _over_rotations(
    values: Float[Tensor, "edit question option"], items: Sequence[Item]
) -> Float[Tensor, "edit item option"]:
    counts = torch.tensor([len(rotations(len(item.options))) for item in items])
    owners = torch.arange(len(items)).repeat_interleave(counts)
    return values.new_zeros(len(values), len(items), values.shape[-1]).index_add(1, owners, values) / counts[:, None]


def plan_items(model: Model, items: Sequence[Item], style: Style) -> Plan:
    if style == "passage":
        return passage_plan(model, [item.before for item in items], [reply_frame(model, item) for item in items])
    if style == "message":
        return option_plan(model, [as_message(model, item) for item in items])
    if style in ("choice", "reply"):
        questions = [as_choice(model, item, turn) for item in items for turn in rotations(len(item.options))]
        if style == "choice":
            return option_plan(model, questions)
        either_case = [replace(q, options=(*q.options, *map(str.title, q.options))) for q in questions]
        return option_plan(model, either_case, "shortfall")
    if style == "sentence" or (style == "fill" and not is_masked(model)):
        if any(item.preamble or item.history for item in items):
            whole = [Item("", item.sentences, preamble=item.preamble, history=item.history) for item in items]
            return option_plan(model, [as_text(model, item) for item in whole], "mean")
        return sentence_plan(model, [item.sentences for item in items])
    questions = [as_text(model, item) for item in items]
    return option_plan(model, questions, "mean_probability" if style == "fill" else "sum")


def prompt_tokens(model: Model, form: Format) -> float:
    """The mean length of an item's prompt, with its longest option."""
    plan = plan_items(model, [unit[0] for unit in form.units], form.style)
    question, _, _, position, _ = plan.reads
    return pd.Series(position + 1).groupby(question).max().mean()
