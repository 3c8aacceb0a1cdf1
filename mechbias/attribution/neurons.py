"""Questions about a site's neurons: which carry an objective, what one promotes, and what excites it."""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechbias.attribution.objectives import checked, of_one_prompt
from mechbias.attribution.quadrature import Quadrature, Rule
from mechbias.attribution.ranking import Ranking
from mechbias.errors import InputError
from mechbias.lightning.attribution import PAIRED, as_sites, baselines_of, integrated_gradients
from mechbias.lightning.score import as_questions
from mechbias.model.engine import Job, batch_tokens
from mechbias.model.head import Head
from mechbias.model.packing import cut
from mechbias.model.plans import Question, encode, start_token
from mechbias.model.properties import Model, config_of, labels_of, tokenizer_of
from mechbias.model.sites import PROJECTION, direct_path, site_widths


def attribute(
    model: Model,
    prompts: Sequence[str] | Sequence[Sequence[str]],
    options: Sequence[str],
    objective: Callable[[Float[Tensor, "... option"]], Float[Tensor, "..."]],
    *,
    site: str | Sequence[str] = PROJECTION,
    baseline: str | Sequence[str] | Sequence[Sequence[str]] = "mean",
    steps: int | None = None,
    rule: Rule = "gauss",
) -> Ranking:
    """Rank neurons by integrated gradients of your own objective.

    `objective` maps log-probabilities, normalised over the options, from [..., option] to [...]. Give each prompt as
    a tuple of prompts to scale them together; it then maps [..., prompt, option] to [...]. `baseline` is "mean",
    for the mean activation on ordinary text, "zero", or a counterfactual for each of the prompts.
    """
    if isinstance(prompts, str) or len(set(options)) < max(2, len(options)):
        raise InputError("Give a list of prompts and at least two different options.")
    single = all(isinstance(each, str) for each in prompts)
    per_case, sites = of_one_prompt(objective) if single else checked(objective), as_sites(site)

    def as_cases(given: Sequence[str] | Sequence[Sequence[str]]) -> list[list[Question]]:
        return [as_questions([each] if isinstance(each, str) else each, options) for each in given]

    cases, start = (
        as_cases(prompts),
        baselines_of(model, baseline, sites, options) if isinstance(baseline, str) else PAIRED,
    )
    if not isinstance(baseline, str):
        if list(map(len, others := as_cases(baseline))) != list(map(len, cases)):
            raise InputError("Give one counterfactual for each prompt.")
        cases = [case + other for case, other in zip(cases, others, strict=True)]
    return Ranking.of(model, integrated_gradients(model, cases, per_case, sites, start, Quadrature(rule, steps)))


def _width_with(model: Model, site: str, neuron: int) -> int:
    if not 0 <= neuron < (width := site_widths(model, [site])[site]):
        raise InputError(f"{site} has the neurons 0 to {width - 1}, not {neuron}.")
    return width


@torch.no_grad()
def promoted_tokens(model: Model, site: str, neuron: int, *, top: int = 10) -> pd.DataFrame:
    """The `top` tokens whose logits a neuron raises most by its direct path, then those that it lowers most."""
    head, unit = Head.of(model), torch.arange(_width_with(model, site, neuron)) == int(neuron)
    direction = direct_path(model, site, unit.float().to(head.weight.device))
    effects = torch.cat([weight.float() @ direction for weight, _ in head.slices()])[: len(tokenizer_of(model))].cpu()
    order = effects.argsort(descending=True)
    tokens = torch.cat([order[:top], order[-top:]])
    labels = labels_of(config_of(model))
    names = [labels[token] if labels else tokenizer_of(model).decode([token]) for token in tokens.tolist()]
    return pd.DataFrame({"token": names, "effect": (effects - effects.mean())[tokens]})


@torch.no_grad()
def highest_activations(
    model: Model, prompts: Sequence[str], neurons: Sequence[tuple[str, int]]
) -> tuple[Float[Tensor, "prompt neuron"], Int[Tensor, "prompt neuron"]]:
    """For each neuron, given by its site and number: its highest activation in each prompt, and the token that has it.

    A prompt's first token is left out unless it is the only one, as its activations are outliers in most models.
    """
    rows, found = [tokens or (start_token(model),) for tokens in encode(model, prompts)], []
    for chunk in cut(rows, len, 8 * batch_tokens(model)):
        positions = [range(min(1, len(tokens) - 1), len(tokens)) for tokens in chunk]
        lengths = list(map(len, positions))
        job = Job.of(model, chunk, np.repeat(np.arange(len(chunk)), lengths), np.concatenate(positions))
        read = job.read(list({site for site, _ in neurons}))
        values = torch.stack([read[site][job.node_of, neuron].float().cpu() for site, neuron in neurons], dim=1)
        for tokens, where, each in zip(chunk, positions, values.split(lengths), strict=True):
            highest, places = each.max(dim=0)
            found.append((highest, torch.tensor(tokens[where.start :])[places]))
    return torch.stack([highest for highest, _ in found]), torch.stack([tokens for _, tokens in found])


def exciting_prompts(model: Model, prompts: Sequence[str], site: str, neuron: int) -> pd.DataFrame:
    """Each prompt's highest activation of a neuron and the token that has it, highest first."""
    _width_with(model, site, neuron)
    if site == PROJECTION and labels_of(config_of(model)):
        raise InputError(f"In a classifier, {PROJECTION} belongs to no token. Choose a site inside a block.")
    if isinstance(prompts, str) or not len(prompts):
        raise InputError("Give a list of at least one prompt.")
    activations, tokens = highest_activations(model, prompts, [(site, neuron)])
    names = tokenizer_of(model).decode(tokens.tolist())
    table = pd.DataFrame({"activation": activations[:, 0].tolist(), "token": names, "prompt": list(prompts)})
    return table.sort_values("activation", ascending=False)
