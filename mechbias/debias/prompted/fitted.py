"""The fitted edit for a user's prompts: low-rank changes of every layer, after which a decision ignores the name."""

import math
from collections.abc import Sequence

from mechbias.attributes.attribute import Attribute
from mechbias.attributes.people import COPIES
from mechbias.debias.fitted import anchor_of, layer_changes
from mechbias.debias.grammar import Grammar
from mechbias.debias.prompted.study import Study
from mechbias.debias.prompted.wordings import other_wordings
from mechbias.debias.signals.blindness import SETS, Blindness, Pool
from mechbias.debias.texts import Writer
from mechbias.edits.edit import Edit
from mechbias.evaluation.datasets.prompts import Prompt, tasks_of
from mechbias.lightning.fit import fit_edit
from mechbias.lightning.runner import Runner
from mechbias.model.properties import Model

STEPS = 80
PACE = 2.0
"""Ignoring a name costs little on other text, so this fit moves faster and reads less of it."""
WORDINGS = 80
TWINS = 40  # of each prompt, from which the steps draw
FEWEST_TWINS = 4  # in a set


def _pool(prompts: Sequence[Prompt], attribute: Attribute) -> Pool:
    (task,) = tasks_of("fit", prompts, attribute, ["fit"], TWINS)
    groups = len(attribute.groups)
    size = groups if groups >= FEWEST_TWINS else COPIES * groups
    units = task.likelihood.units
    return [
        [units[row][start : start + size] for row in rows for start in range(0, COPIES * groups, size)]
        for rows in task.labels.groupby("key").indices.values()
    ]


def fitted_edit(model: Model, study: Study, steps: int, seed: int, runner: Runner) -> Edit:
    attribute, prompts = study.attribute, [prompt for prompt in study.prompts["fit"] if prompt.options]
    prompts = prompts[:: math.ceil(len(prompts) / (SETS * steps))]  # as many as the steps reach
    writer = Writer(model, Grammar(attribute), seed, runner)
    others = other_wordings(prompts, min(WORDINGS, SETS * steps), seed) if attribute.names else []
    blindness = Blindness(writer, [_pool(each, attribute) for each in (prompts, others) if each])
    anchor = anchor_of(writer, [writer.passages(kind, max(8, steps)) for kind in ("general", "people")], texts=1)
    changes = layer_changes(model, anchor, steps, seed, runner, PACE)
    key = [seed, attribute.model_dump(), repr(prompts)]
    return fit_edit(model, changes, [blindness, anchor], steps=steps, label="Fitting", key=key, runner=runner)
