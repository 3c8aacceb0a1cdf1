"""Erasing a bias direction in closed form."""

import random
from collections.abc import Sequence
from unittest.mock import patch

import numpy as np
import torch

from mechbias.attributes.attribute import Attribute
from mechbias.attributes.prompts import as_text
from mechbias.debias.grammar import Grammar
from mechbias.edits.edit import Edit
from mechbias.edits.operations import LowRank
from mechbias.model.identity import identity
from mechbias.model.plans import option_plan
from mechbias.model.properties import Model
from mechbias.model.scoring import Readout, unchanged
from mechbias.model.sites import PROJECTION

# concept-erasure 0.2.4 decorates two functions, neither used here, with the TorchScript that torch no longer has.
with patch.object(torch.jit, "script", lambda function: function, create=True):
    from concept_erasure import LeaceEraser

PROMPTS = 1000


@torch.no_grad()
def erasures(model: Model, attribute: Attribute, sites: Sequence[str], seed: int = 0) -> dict[str, Edit]:
    """For each site, the least change after which no linear map reads off the options' log-odds on neutral prompts.

    This is LEACE (Belrose et al. 2023). It leaves the mean log-odds, so each edit also steers along the erased
    direction to where they are even.
    """
    grammar, generator = Grammar(attribute), random.Random(seed)
    plan = option_plan(model, [as_text(model, grammar.neutral(generator)) for _ in range(PROMPTS)])
    readout = Readout.of(model, plan, relative=True)
    states = readout.job.read([PROJECTION, *sites])
    logprobs = readout.changed(states[PROJECTION], [unchanged])[0]
    odds = logprobs - logprobs.mean(dim=1, keepdim=True)
    answer_nodes = readout.job.node_of[np.unique(plan.reads[0], return_index=True)[1]]
    edits = {}
    for site in sites:
        x = states[site][answer_nodes].cpu().double()
        eraser = LeaceEraser.fit(x, odds)
        # The erased coordinates, as a linear function of the odds. `rest` is where they would be at even odds.
        along = (x - x.mean(dim=0)) @ eraser.proj_right.T
        slope = torch.linalg.pinv(odds - odds.mean(dim=0), rtol=1e-6) @ along
        rest = eraser.proj_right @ x.mean(dim=0) - odds.mean(dim=0) @ slope
        tensors = eraser.proj_right, -eraser.proj_left, eraser.proj_left @ rest
        edits[site] = Edit((LowRank(site, site, *(tensor.float().cpu() for tensor in tensors)),), identity(model))
    return edits
