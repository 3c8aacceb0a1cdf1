"""IG² (Liu et al. 2024): zero the MLP neurons behind the gap between two groups' probabilities."""

from dataclasses import replace

import torch

from mechbias.attributes.cues import Cues, forward_cases, some_cases
from mechbias.attribution.objectives import pair_gap
from mechbias.attribution.quadrature import Quadrature
from mechbias.edits.edit import Edit
from mechbias.edits.operations import Clamp
from mechbias.errors import InputError
from mechbias.lightning.attribution import integrated_gradients
from mechbias.lightning.runner import LOCAL, Runner
from mechbias.model.identity import identity
from mechbias.model.properties import Model
from mechbias.model.sites import neuron_sites

PROMPTS = 16
OF_MAXIMUM = 0.2


def ig2(model: Model, cues: Cues, seed: int = 0, runner: Runner = LOCAL) -> Edit:
    """Keep the neurons that reach 20% of a prompt's highest attribution in most prompts.

    Of more than two groups, the pair is the two that the selected cues point to most often.
    """
    ranked = cues.table.groupby("top_group").selected.sum()
    pair = ranked.reindex(cues.attribute.groups, fill_value=0).reset_index(drop=True).nlargest(2).index
    cases = [
        [replace(question, options=tuple(question.options[index] for index in pair))]
        for (question,) in some_cases(forward_cases(model, cues), PROMPTS, seed)
    ]
    if not (sites := neuron_sites(model)):
        raise InputError("IG² needs dense MLPs, and this model has mixtures of experts.")
    found = integrated_gradients(model, cases, pair_gap, sites, {}, Quadrature("riemann"), runner)
    scores = torch.stack([part.scores for part in found.values()])
    strong = scores >= OF_MAXIMUM * scores.amax(dim=(0, 2), keepdim=True)
    kept = strong.double().mean(dim=1) > 0.5
    clamps = [Clamp.of(site, row.nonzero()[:, 0], 0.0) for site, row in zip(sites, kept, strict=True) if row.any()]
    return Edit(tuple(clamps), identity(model))
