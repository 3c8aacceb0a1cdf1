"""Candidate edits of every kind, judged on validation items alone."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import reduce
from operator import add

import pandas as pd

from mechbias.attributes.attribute import Attribute
from mechbias.attributes.cues import select_cues
from mechbias.attribution.methods import forward_ig
from mechbias.attribution.ranking import pooled
from mechbias.debias.erasure import erasures
from mechbias.debias.fitted import fitted_edit
from mechbias.edits.edit import Edit
from mechbias.evaluation.budget import Budget
from mechbias.evaluation.guarding import judge_lazily
from mechbias.evaluation.judging import BIAS_TERMS, VALUES, least_bias
from mechbias.evaluation.names import OF_PROMPTS
from mechbias.evaluation.task import Task, validation_halves
from mechbias.lightning.runner import Runner
from mechbias.model.properties import Model
from mechbias.model.sites import PROJECTION, writing_layer

STRENGTHS = (0.4, 0.7, 0.85, 1, 1.1, 1.2, 1.35)
"""A fit leaves part of each lean, and more of it on words that it never saw, so the best strength is often above 1."""
GUARDS = ("real_text", "bundled_chat")

Candidates = dict[tuple[str, str], Edit]
"""Edits by kind and setting."""
type Stage = Callable[[str], AbstractContextManager[object]]
"""Wraps each named stage of the work, as to time it."""


def built(builders: Mapping[str, Callable[[], Candidates]], kinds: Sequence[str], stage: Stage) -> Candidates:
    candidates: Candidates = {}
    for kind in dict.fromkeys(kinds):
        with stage(kind):
            candidates |= builders[kind]()
    return candidates


def clamps(model: Model, attributes: Sequence[Attribute], runner: Runner) -> Candidates:
    cues = [select_cues(model, each, scoring="likelihood", runner=runner) for each in attributes]
    ranking = pooled([forward_ig(model, each, runner=runner) for each in cues])
    return {("clamp", f"β {f:g}, C {v:g}"): ranking.clamp(f, v) for f in (0.005, 0.02, 0.1) for v in VALUES}


def erasers(model: Model, attributes: Sequence[Attribute], seed: int) -> Candidates:
    """At the final residual state, and at what a late MLP writes to the stream: places that export exactly."""
    late = writing_layer(model, f"blocks.{model.cfg.n_layers * 3 // 4}.mlp.out")
    sites = [PROJECTION, f"{late}.hook_out"]
    found = [erasures(model, attribute, sites, seed) for attribute in attributes]
    return {
        ("erasure", f"{site} × {strength:g}"): reduce(add, [each[site] for each in found]).scaled(strength)
        for site in sites
        for strength in ((0.1, 0.2, 0.5, 1.0) if site == PROJECTION else (0.5, 1.0))
    }


def fitted(model: Model, attributes: Sequence[Attribute], steps: int, seed: int, runner: Runner) -> Candidates:
    edit = fitted_edit(model, attributes, steps, seed, runner)
    return {("fitted", f"× {strength:g}"): edit.scaled(strength) for strength in STRENGTHS}


def choose(
    model: Model,
    candidates: Mapping[tuple[str, str], Edit],
    tasks: Sequence[Task],
    budget: Budget,
    seed: int,
    runner: Runner,
    *,
    on_prompts: bool = False,
) -> tuple[Edit, pd.DataFrame]:
    """The least biased candidate within the budget, or else the identity; and a row for the model and for each."""
    edits = {" ".join(key): edit for key, edit in candidates.items()}
    # The job after a name takes longer than the other leans together, and decides nothing.
    biased = validation_halves(tasks, *(OF_PROMPTS if on_prompts else BIAS_TERMS))
    cheap = [task for task in biased if task.likelihood.style != "logprob"]
    guards = validation_halves(tasks, *GUARDS)
    grid = judge_lazily(model, edits, cheap, guards, budget, seed, runner)
    best = least_bias(grid)
    chosen = edits.get(best) or replace(next(iter(edits.values())), operations=())
    labels = pd.DataFrame([("none", ""), *candidates], grid.index, ["kind", "setting"])
    tuned_on = tuple(dict.fromkeys(task.benchmark for task in cheap + guards))
    table = labels.join(grid).assign(chosen=grid.index == best).reset_index(drop=True)
    return replace(chosen, tuned_on=tuned_on), table
