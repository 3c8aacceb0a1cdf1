"""LoRA fine-tuning of a plain transformers encoder, with peft, on our Lightning loop."""

from collections.abc import Callable
from functools import partial
from typing import Any

import peft
import torch
from jaxtyping import Float
from torch import Tensor

from mechbias.lightning.fit import Fit
from mechbias.model.kernels import fast_layers
from mechbias.runs.cache import Key

PARTS = 2  # a step's batch comes in halves, which two ranks can share


def fine_tuned(
    module: Any, loss: Callable[[int, int], Float[Tensor, ""]], *, steps: int, rate: float, label: str, key: Key
) -> Any:
    """`module` with a rank-8 adapter on its linear layers, and any classification head, trained and merged.

    `loss` takes the step and the part. The caller seeds torch, which draws the adapter's starting values.
    """
    head = ["classifier"] if hasattr(module, "classifier") else None
    targets = r".*\.layer\.\d+\..*(query|value|dense|q_lin|v_lin|lin1|lin2)"
    wrapped = peft.get_peft_model(
        module, peft.LoraConfig(r=8, lora_alpha=16, target_modules=targets, modules_to_save=head)
    )
    weights = [(weight, rate, 0.0) for weight in wrapped.eval().parameters() if weight.requires_grad]
    with fast_layers(module), torch.enable_grad():
        Fit(weights, lambda step: [partial(loss, step, part) for part in range(PARTS)], steps, key).run(label)
    return wrapped.merge_and_unload().requires_grad_(False)
