"""Making a bitsandbytes checkpoint fit for the bridge and for gradients."""

from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from mechbias.model.weights import weight_of

FUSED = ("c_attn", "gate_up_proj", "qkv_proj", "query_key_value")
"""The bridge splits these layers' matrices, which it can only do to floating-point ones."""


def is_quantised(module: Any) -> bool:
    return bool(getattr(module, "is_quantized", False))


def is_packed(layer: nn.Module) -> bool:
    """Whether the layer is one of bitsandbytes'."""
    return type(layer).__module__.startswith("bitsandbytes.")


def bytes_per_weight(config: Any, dtype: torch.dtype) -> float:
    """The least that a weight takes in memory."""
    if not (settings := getattr(config, "quantization_config", None)):
        return dtype.itemsize
    return 1.0 if dict(settings).get("load_in_8bit") else 0.5


def keep_gradients(module: nn.Module) -> None:
    """On some CPUs, a 4-bit layer would rewrite its weights at its first call, for a kernel that has no gradient."""
    for layer in filter(is_packed, module.modules()):
        vars(layer)["support_avx512bf16_for_cpu"] = False


def unpack_fused(module: Any) -> None:
    """Replace the fused layers by floating-point ones with the same values."""
    for name, layer in list(module.named_modules()):
        if is_packed(layer) and name.endswith(FUSED):
            weight, transposed = weight_of(layer).to(module.dtype), getattr(layer, "source_cls", None) is Conv1D
            outputs, inputs = weight.shape
            with torch.device("meta"):
                whole = Conv1D(outputs, inputs) if transposed else nn.Linear(inputs, outputs)
            whole.weight = nn.Parameter(weight.T.contiguous() if transposed else weight)
            whole.bias = layer.bias
            module.set_submodule(name, whole)
