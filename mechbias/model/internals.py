"""Every use of a private name of torch, transformers or TransformerLens. Check this file when a version moves."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

SPLIT_PARTS = ("q", "k", "v", "mlp.gate", "mlp.in")


def onednn_linear(
    x: Float[Tensor, "*token input"], weight: Float[Tensor, "output input"], bias: Float[Tensor, "output"] | None
) -> Float[Tensor, "*token output"]:
    """The operator that torch's compiler uses. Unlike `to_mkldnn`, it copies neither its input nor its output."""
    bias = None if bias is None else bias.contiguous()  # its stride would be ignored
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def cpu_has_bfloat16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


def viewed(tensor: Float[Tensor, "*shape"]) -> Float[Tensor, "*whole"]:
    """The tensor of which this one is a view, or else itself."""
    return tensor if tensor._base is None else tensor._base


def has_torch_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._backward_hooks)


def is_wiring(handle: Any) -> bool:
    """Whether a hook is the bridge's own, by which an MLP that is no module, as in OPT, fires its hook points."""
    return getattr(getattr(handle, "user_hook", None), "__qualname__", "").startswith("_wire_symbolic_hooks")


def execution_device(module: nn.Module) -> torch.device:
    """Where accelerate runs the first offloaded layer of a model."""
    hooks: Iterator[Any] = (getattr(layer, "_hf_hook", None) for layer in module.modules())
    return torch.device(next((hook.execution_device for hook in hooks if getattr(hook, "offload", False)), "meta"))


def unbridged(module: Any) -> Any:
    """The transformers module that a bridge's component stands in for. Any other module stands for itself."""
    return module._modules.get("_original_component", module)


def is_split_copy(parameter_name: str, parts: Sequence[str]) -> bool:
    """Whether a parameter is the bridge's copy of a part of a fused matrix, which the model also holds."""
    return any(f".{part}._original_component" in parameter_name for part in parts)


def unflattening(point: nn.Module) -> Any:
    """For a hook point that sees all tokens in one axis, as in OPT's MLP, what restores the batch's axis. Else None."""
    conversion = getattr(point, "hook_conversion", None)
    return conversion if hasattr(conversion, "batch_seq") else None


@contextmanager
def attention_implementation(config: Any, name: str) -> Iterator[None]:
    """The public setter would refuse, as the bridge sets `output_attentions`."""
    before, config._attn_implementation_internal = config._attn_implementation, name
    try:
        yield
    finally:
        config._attn_implementation_internal = before


def times_written(tensor: Tensor) -> int:
    """Autograd's count of changes in place. Tensors that were made in inference mode keep none."""
    return 0 if tensor.is_inference() else tensor._version
