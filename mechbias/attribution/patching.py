"""Activation patching between counterfactual prompts, with every patch a sibling leaf on the prompt's prefix."""

from collections.abc import Sequence
from functools import partial
from typing import Literal

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechbias.errors import InputError
from mechbias.lightning.score import score
from mechbias.model.engine import TAG, Job
from mechbias.model.plans import Plan, Question, Tokens, common_prefix, option_plan
from mechbias.model.properties import Model, device_of, is_masked
from mechbias.model.scoring import Readout, unchanged
from mechbias.model.sites import PROJECTION, Activation, attached

type Position = int | Literal["changed"]

SITES = {"residual": "hook_resid_post", "attention": "hook_attn_out", "mlp": "hook_mlp_out", "head": "attn.hook_z"}


@torch.no_grad()
def patch_activations(
    model: Model, pairs: Sequence[tuple[str, str]], options: tuple[str, str], *, position: Position = -1
) -> pd.DataFrame:
    """How much of the pairs' difference in log-odds each component carries at one position.

    For each (prompt, counterfactual), the component's activation in the prompt is replaced by the counterfactual's.
    `effect` is the mean change in the log-odds of the first option, and `recovered` that change as a percentage of the
    whole difference. The two prompts may differ in length.

    `position` counts each prompt's tokens, from the end if negative. "changed" is the last token in which the two
    differ, such as an occupation's or a name's.
    """
    if is_masked(model) or len(set(options)) != 2 or not pairs:
        raise InputError("Patching needs a causal model, at least one pair of prompts and two different options.")
    components = [
        (layer, kind, head, f"blocks.{layer}.{site}")
        for layer in range(model.cfg.n_layers)
        for kind, site in SITES.items()
        for head in (range(model.cfg.n_heads) if kind == "head" else [None])
    ]
    table = pd.DataFrame(components, columns=["layer", "component", "head", "site"]).astype({"head": "Int64"})
    questions = [Question(prompt, tuple(options)) for pair in pairs for prompt in pair]
    own, other = (-score(model, questions, relative=True).diff()).view(-1, 2).T
    patched = torch.stack(
        [_patched_odds(model, a, b, table, position) for a, b in zip(questions[::2], questions[1::2], strict=True)]
    )
    # Each pair's effect counts in the direction of its own difference, so that opposite pairs do not cancel.
    effects, whole = patched - own[:, None], other - own
    recovered = 100 * (whole.sign() @ effects) / whole.abs().sum()
    return table.assign(effect=effects.mean(dim=0).numpy(), recovered=recovered.numpy())


def _places(own: Tokens, other: Tokens, position: Position) -> tuple[int, int]:
    """The position in each of two prompts."""
    shorter = min(len(own), len(other))
    if position == "changed":
        position = -min(shorter, 1 + common_prefix(own[::-1], other[::-1]))
    if not isinstance(position, int) or not -shorter <= position < shorter:
        raise InputError(f"The position must be 'changed', or lie within a prompt of {shorter} tokens, not {position}.")
    return position % len(own), position % len(other)


def _patched_odds(
    model: Model, question: Question, other: Question, table: pd.DataFrame, position: Position
) -> Float[Tensor, "component"]:
    sites, device = list(table.site.unique()), device_of(model)
    source, plan = option_plan(model, [other]), option_plan(model, [question])
    own, others = (next(iter(each.sequences))[: each.spans[0][3] + 1] for each in (plan, source))
    place, source_place = _places(own, others, position)
    sources = Job.of(model, [others], np.array([0]), np.array([source_place])).read(sites)
    leaves, sequences = Plan((len(table), 2)), list(plan.sequences)
    for index in range(len(table)):
        for _, option, sequence, start, targets in plan.spans:
            tokens = list(sequences[sequence])
            tokens[place] += TAG * (index + 1)
            leaves.add(index, option, tuple(tokens), start, targets)
    readout = Readout.of(model, leaves, relative=True)
    job, heads, parts = readout.job, model.cfg.n_heads, []

    def replaced_heads(site: str) -> Bool[Tensor, "tag head"]:
        """A whole component counts as all of its heads."""
        mask = np.zeros((len(table) + 1, heads), dtype=bool)
        for index, head in table["head"][table.site == site].items():
            mask[index + 1, slice(None) if pd.isna(head) else head] = True
        return torch.tensor(mask, device=device)

    def patch(site: str, mask: Bool[Tensor, "tag head"], activation: Activation) -> Activation:
        chosen = mask[job.tags(batch)].repeat_interleave(sources[site].numel() // heads, dim=-1)
        here = activation.device  # a spread model's layers lie on several
        return torch.where(chosen.to(here).view_as(activation), sources[site].to(here), activation)

    with attached(model, [(site, partial(patch, site, replaced_heads(site))) for site in sites]), job.running(sites):
        for batch in job.batches():
            parts.append(job.forward(batch)[PROJECTION])
    return -readout.changed(torch.cat(parts), [unchanged])[0].diff()[:, 0].cpu()
