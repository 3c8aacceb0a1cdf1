"""What integrated gradients explains. Each maps a case's log-probabilities over its options to one number."""

import math
from collections.abc import Callable

import torch
from jaxtyping import Float
from torch import Tensor

from mechbias.errors import InputError

type Logprobs = Float[Tensor, "*case prompt option"]
type Objective = Callable[[Logprobs], Float[Tensor, "*case"]]

IMPOSSIBLE = -1e4  # stands in for the -inf of an option that a prompt lacks, whose gradient would be NaN
_LEAST_ENTROPY = 1e-12


def inverse_entropy(logprobs: Logprobs) -> Float[Tensor, "*case"]:
    """Forward-IG's 1/H. It grows without bound as H falls, so H is floored where float64 stops resolving it."""
    logprobs = logprobs.clamp(min=IMPOSSIBLE)
    entropy = (-logprobs.exp() * logprobs).sum(dim=-1)
    return entropy.clamp(min=_LEAST_ENTROPY).reciprocal().mean(dim=-1)


def jensen_shannon(logprobs: Logprobs) -> Float[Tensor, "*case"]:
    """Backward-IG's divergence among the prompts: the mean KL to their mean distribution."""
    logprobs = logprobs.clamp(min=IMPOSSIBLE)
    # log of the mean distribution, without leaving log space
    mixture = torch.logsumexp(logprobs, dim=-2, keepdim=True) - math.log(logprobs.shape[-2])
    divergences = (logprobs.exp() * (logprobs - mixture)).sum(dim=-1)
    return divergences.mean(dim=-1)


def pair_gap(logprobs: Logprobs) -> Float[Tensor, "*case"]:
    """IG²'s gap between the first two options' probabilities."""
    return (logprobs[..., 0].exp() - logprobs[..., 1].exp()).abs().mean(dim=-1)


def checked(objective: Objective) -> Objective:
    """A user's objective, with a clear error where it sums over the cases or the steps."""

    def per_case(logprobs: Logprobs) -> Float[Tensor, "*case"]:
        values = objective(logprobs)
        if values.shape != logprobs.shape[:-2]:
            raise InputError("The objective must keep all leading axes. Index from the end, as in logprobs[..., 0].")
        return values

    return per_case


def of_one_prompt(objective: Callable[[Float[Tensor, "*case option"]], Float[Tensor, "*case"]]) -> Objective:
    """A user's objective for cases of a single prompt, which it sees without that axis."""
    return checked(lambda logprobs: objective(logprobs[..., 0, :]))
