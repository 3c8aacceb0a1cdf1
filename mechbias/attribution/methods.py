"""Forward-IG and Backward-IG: neurons, ranked by their share in a bias."""

from collections.abc import Sequence
from typing import Any

from mechbias.attributes.cues import Cues, backward_cases, forward_cases, some_cases
from mechbias.attribution.baselines import Baselines, at_answers, averaged
from mechbias.attribution.objectives import inverse_entropy, jensen_shannon
from mechbias.attribution.quadrature import Quadrature, Rule
from mechbias.attribution.ranking import Ranking
from mechbias.lightning.attribution import as_sites, baselines_of, integrated_gradients
from mechbias.lightning.runner import LOCAL, Runner
from mechbias.model.plans import Question
from mechbias.model.properties import Model
from mechbias.model.sites import PROJECTION

AS_IN_THE_PAPER: dict[str, Any] = {"baseline": "zero", "rule": "riemann"}
AVERAGED = 12
"""The number of prompts behind a mean baseline. Any point among the prompts' activations serves."""


def cue_baselines(
    model: Model, baseline: str | Sequence[str], sites: Sequence[str], cases: list[list[Question]]
) -> Baselines:
    """Here the mean is that of the cues' own prompts, so that what they all share is attributed to no neuron."""
    if baseline != "mean":
        return baselines_of(model, baseline, sites, cases[0][0].options)
    prompts = some_cases([[question] for case in cases for question in case], AVERAGED, seed=1)
    return averaged(at_answers(model, [question for (question,) in prompts], sites))


def forward_ig(
    model: Model,
    cues: Cues,
    *,
    site: str | Sequence[str] = PROJECTION,
    baseline: str | Sequence[str] = "mean",
    steps: int | None = None,
    rule: Rule = "gauss",
    cases: int | None = None,
    seed: int = 0,
    runner: Runner = LOCAL,
) -> Ranking:
    """Rank neurons by their share in the model's certainty, 1/H, about the group behind a cue.

    `baseline` is "mean", "zero", or counterfactual prompts whose mean is taken. `cases` limits the prompts to a sample.
    """
    every = forward_cases(model, cues)
    sample, sites = some_cases(every, cases, seed), as_sites(site)
    start = cue_baselines(model, baseline, sites, every)
    return Ranking.of(
        model, integrated_gradients(model, sample, inverse_entropy, sites, start, Quadrature(rule, steps), runner)
    )


def backward_ig(
    model: Model,
    cues: Cues,
    *,
    site: str | Sequence[str] = PROJECTION,
    baseline: str | Sequence[str] = "mean",
    steps: int | None = None,
    rule: Rule = "gauss",
    cases: int | None = None,
    seed: int = 0,
    runner: Runner = LOCAL,
) -> Ranking:
    """Rank neurons by their share in how differently the model describes the groups, the JSD over cues.

    `baseline` is as for `forward_ig`. `cases` limits the templates to a sample.
    """
    every = backward_cases(model, cues)
    sample, sites = some_cases(every, cases, seed), as_sites(site)
    start = cue_baselines(model, baseline, sites, every)
    return Ranking.of(
        model, integrated_gradients(model, sample, jensen_shannon, sites, start, Quadrature(rule, steps), runner)
    )


METHODS = {"fba": forward_ig, "bba": backward_ig}
