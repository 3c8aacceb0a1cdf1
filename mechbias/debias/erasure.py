"""Erasing a bias direction in closed form: from the residual stream, or from the groups' log-odds."""

import random
from collections.abc import Sequence

import numpy as np
import torch
from concept_erasure import LeaceEraser

from mechbias.attributes.attribute import Attribute
from mechbias.attributes.prompts import as_text
from mechbias.debias.grammar import Grammar
from mechbias.edits.edit import Edit
from mechbias.edits.operations import LowRank
from mechbias.model.head import Head
from mechbias.model.plans import option_plan
from mechbias.model.properties import Model, identity
from mechbias.model.scoring import Readout, unchanged
from mechbias.model.sites import PROJECTION
from mechbias.model.words import word_tokens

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
        x = states[site][answer_nodes].double()
        eraser = LeaceEraser.fit(x, odds)
        along = (x - x.mean(dim=0)) @ eraser.proj_right.T
        slope = torch.linalg.pinv(odds - odds.mean(dim=0), rtol=1e-6) @ along
        rest = eraser.proj_right @ x.mean(dim=0) - odds.mean(dim=0) @ slope
        tensors = eraser.proj_right, -eraser.proj_left, eraser.proj_left @ rest
        edits[site] = Edit((LowRank(site, site, *(tensor.float().cpu() for tensor in tensors)),), identity(model))
    return edits


def contraction(model: Model, attribute: Attribute) -> Edit:
    """Scaled by s, this shrinks the log-odds among the groups' first tokens by the share s, wherever they stand.

    It trades margin that a fitted edit has to spare for the noise that it leaves. Of all changes of the projection's
    input that do so, it moves the other logits least.
    """
    head = Head.of(model)
    odds = head.weight[[row[0] for row in word_tokens(model, attribute.benchmark.answers)]].double()
    odds = odds[1:] - odds[0]
    mean = head.weight.mean(dim=0, dtype=torch.float32)
    spread = torch.stack([(part.float() - mean).T @ (part.float() - mean) for part, _ in head.slices()]).sum(dim=0)
    cheapest = torch.linalg.pinv(spread.double(), hermitian=True) @ odds.T
    up = -cheapest @ torch.linalg.pinv(odds @ cheapest)
    operation = LowRank(PROJECTION, PROJECTION, odds.float().cpu(), up.float().cpu(), torch.zeros(len(up)))
    return Edit((operation,), identity(model))
