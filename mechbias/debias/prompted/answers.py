"""The state from which a model begins its reply, and the odds of the options there."""

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mechbias.attributes.prompts import Item, as_message
from mechbias.debias.prompted.locating import decision
from mechbias.lightning.chunks import chunk_characters, chunked
from mechbias.lightning.modules import FunctionModule
from mechbias.lightning.runner import Runner
from mechbias.model.plans import option_plan
from mechbias.model.properties import Model
from mechbias.model.scoring import Readout


def answers(model: Model, items: Sequence[Item]) -> Float[Tensor, "item column"]:
    """The first option's log-odds, and after them the projection's input. Gradients pass."""
    plan = option_plan(model, [as_message(model, item) for item in items])
    readout = Readout.of(model, plan, relative=True)
    states = readout.job.states()
    first_nodes = readout.job.node_of[np.unique(plan.reads[0], return_index=True)[1]]
    odds = decision(readout.differentiable(states)[:, None])
    return torch.column_stack([odds.float().to(states.device), states[first_nodes].float()])


def read_answers(model: Model, twins: Sequence[Sequence[Item]], runner: Runner) -> Float[Tensor, "set twin column"]:
    chunks = chunked(twins, lambda items: sum(len(item.before) for item in items), chunk_characters(model) // 4)
    module = FunctionModule(model, lambda chunk: answers(model, sum(map(tuple, chunk), ())), lambda: "answers")
    return torch.cat(runner.predict(module, chunks, "Reading twins")).unflatten(0, (len(twins), -1))
