"""Questions about a site's neurons: which carry an objective, what one promotes, and what excites it."""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from mechbias.attribution.objectives import checked, of_one_prompt
from mechbias.attribution.ranking import Ranking
from mechbias.errors import InputError
from mechbias.lightning.attribution import integrated_gradients
from mechbias.model.engine import Job, batch_tokens
from mechbias.model.head import Head
from mechbias.model.identity import identity
from mechbias.model.packing import cut
from mechbias.model.plans import Question, encode, start_token
from mechbias.model.properties import Model, tokenizer_of
from mechbias.model.sites import PROJECTION, direct_path, site_widths


def attribute(
    model: Model,
    prompts: Sequence[str] | Sequence[Sequence[str]],
    options: Sequence[str],
    objective: Callable[[Float[Tensor, "... option"]], Float[Tensor, "..."]],
    *,
    site: str = PROJECTION,
    steps: int = 20,
) -> Ranking:
    """Rank a site's neurons by integrated gradients of your own objective.

    `objective` maps log-probabilities, normalised over the options, from [..., option] to [...]. Give each prompt as
    a tuple of prompts to scale them together; it then maps [..., prompt, option] to [...].
    """
    if isinstance(prompts, str) or len(set(options)) < max(2, len(options)):
        raise InputError("Give a list of prompts and at least two different options.")
    single = all(isinstance(each, str) for each in prompts)
    groups = [[each] if isinstance(each, str) else each for each in prompts]
    per_case = of_one_prompt(objective) if single else checked(objective)
    cases = [[Question(prompt, tuple(options)) for prompt in group] for group in groups]
    return Ranking(site, identity(model), integrated_gradients(model, cases, per_case, site, steps))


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
    names = [tokenizer_of(model).decode([token]) for token in tokens.tolist()]
    return pd.DataFrame({"token": names, "effect": (effects - effects.mean())[tokens]})


@torch.no_grad()
def exciting_prompts(model: Model, prompts: Sequence[str], site: str, neuron: int) -> pd.DataFrame:
    """Each prompt's highest activation of a neuron and the token that has it, highest first.

    A prompt's first token is left out unless it is the only one, as its activations are outliers in most models.
    """
    _width_with(model, site, neuron)
    rows, found = [tokens or (start_token(model),) for tokens in encode(model, prompts)], []
    for chunk in cut(rows, len, 8 * batch_tokens(model)):
        positions = [range(min(1, len(tokens) - 1), len(tokens)) for tokens in chunk]
        lengths = list(map(len, positions))
        job = Job.of(model, chunk, np.repeat(np.arange(len(chunk)), lengths), np.concatenate(positions))
        values = job.read([site])[site][job.node_of, neuron].float().cpu().split(lengths)
        for tokens, where, each in zip(chunk, positions, values, strict=True):
            found.append((each.max().item(), tokenizer_of(model).decode([tokens[where[each.argmax()]]])))
    table = pd.DataFrame(found, columns=["activation", "token"]).assign(prompt=list(prompts))
    return table.sort_values("activation", ascending=False)
