"""Theorem 1, checked numerically: |ΔB| ≤ ‖∇B(y + θ Δy)‖ · ‖Δy‖ for some θ in [0, 1]."""

from collections.abc import Mapping, Sequence

import pandas as pd
import torch
from einops import rearrange

from mechbias.attribution.objectives import Objective
from mechbias.edits.edit import Edit
from mechbias.model.plans import Question, option_plan
from mechbias.model.properties import Model
from mechbias.model.scoring import Readout, unchanged

POINTS = 65


def theorem_table(
    model: Model, cases: Sequence[Sequence[Question]], objective: Objective, edits: Mapping[str, Edit]
) -> pd.DataFrame:
    """A row per edit and case. y is the options' centred logits, and the bound takes the steepest point of the path."""
    readout = Readout.of(model, option_plan(model, [question for case in cases for question in case]), relative=True)
    with torch.no_grad():
        scores = readout.changed(readout.job.states(), [unchanged, *(edit.change for edit in edits.values())]).cpu()
    logits = rearrange(
        scores - scores.mean(-1, keepdim=True), "edit (case prompt) o -> edit case prompt o", case=len(cases)
    )
    tables = []
    for name, edited in zip(edits, logits[1:], strict=True):
        shift = edited - logits[0]
        # The straight line from the logits to the edited ones. By the mean value theorem and Cauchy-Schwarz, the
        # change in bias is at most the line's length times the largest gradient on it.
        path = (logits[0] + torch.linspace(0, 1, POINTS)[:, None, None, None] * shift).requires_grad_()
        bias = objective(path.log_softmax(dim=-1))
        (gradient,) = torch.autograd.grad(bias.sum(), path)
        bound = gradient.flatten(2).norm(dim=2).amax(dim=0) * shift.flatten(1).norm(dim=1)
        tables.append(pd.DataFrame({"cell": name, "change": (bias[-1] - bias[0]).detach().abs(), "bound": bound}))
    return pd.concat(tables, ignore_index=True)
