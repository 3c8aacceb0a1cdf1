"""LoRA fine-tuning of a plain transformers encoder, with peft, on our Lightning loop."""

from typing import Any

import peft
import torch

from mechbias.lightning.runner import Runner
from mechbias.lightning.signals import Share, Signal
from mechbias.lightning.training import Trained, TrainingModule
from mechbias.model.kernels import fast_layers
from mechbias.model.properties import Model


def fine_tuned(
    model: Model, module: Any, signal: Signal, *, steps: int, rate: float, label: str, key: object, runner: Runner
) -> Any:
    """`module`, a plain copy of `model`, with a rank-8 adapter and any classification head trained and merged.

    The caller seeds torch, which draws the adapter's starting values.
    """
    head = ["classifier"] if hasattr(module, "classifier") else None
    targets = r".*\.layers?\.\d+\..*(query|value|dense|q_lin|v_lin|lin1|lin2|Wqkv|Wi|Wo)"
    wrapped = peft.get_peft_model(
        module, peft.LoraConfig(r=8, lora_alpha=16, target_modules=targets, modules_to_save=head)
    )
    trained = [Trained(weight, rate) for weight in wrapped.eval().parameters() if weight.requires_grad]
    with fast_layers(module), torch.enable_grad():
        runner.fit(TrainingModule(model, trained, Share.terms), [signal], steps, label, [label, key])
    return wrapped.merge_and_unload().requires_grad_(False)
