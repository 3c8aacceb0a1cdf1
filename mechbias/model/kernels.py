"""Faster kernels for the same arithmetic, swapped in only while the engine runs."""

import platform
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from mechbias.model.internals import attention_implementation, cpu_has_bfloat16, has_torch_hooks, onednn_linear, viewed
from mechbias.model.properties import Model, config_of, module_of

type Inputs = Float[Tensor, "*token input"]
type Outputs = Float[Tensor, "*token output"]
type Weight = Float[Tensor, "output input"]
type Bias = Float[Tensor, "output"] | None

LLAMA_LIKE = {"llama", "mistral", "qwen2"}
ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""All but cuDNN's, which plans anew for each shape, and nearly every packed batch has a shape of its own."""
_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine() in {"x86_64", "AMD64"}
_rough: ContextVar[dict[Tensor, Tensor] | None] = ContextVar("rough", default=None)


def linear(x: Inputs, weight: Weight, bias: Bias = None) -> Outputs:
    """`F.linear`, through oneDNN for float32 on x86: twice as fast as the default BLAS on AMD processors.

    Without bfloat16 units, that type is widened for each product. torch's own would be 6 to 200 times slower.
    """
    frozen = not weight.requires_grad and (bias is None or not bias.requires_grad)
    on_cpu = x.is_cpu and x.dtype == weight.dtype and not torch.is_autocast_enabled("cpu")
    if not (_ONEDNN and frozen and on_cpu and _multiplied_in_float32(x.dtype) and x.numel() and is_dense(weight)):
        return F.linear(x.contiguous(), weight, bias)  # or torch may copy a frozen weight for each row of the batch
    base = viewed(weight)  # GPT-2's weights come transposed
    if (copies := _rough.get()) is not None and isinstance(base, nn.Parameter):
        if base not in copies:
            copies[base] = weight.bfloat16().contiguous()
        product = F.linear(x.bfloat16(), copies[base]).float()
        return product if bias is None else product + bias
    return (_FrozenLinear.apply if x.requires_grad else _float32_product)(x, weight, bias)


def _multiplied_in_float32(dtype: torch.dtype) -> bool:
    return dtype == torch.float32 or (dtype == torch.bfloat16 and not cpu_has_bfloat16())


def _float32_product(x: Inputs, weight: Weight, bias: Bias) -> Outputs:
    return onednn_linear(x.float(), weight.float(), None if bias is None else bias.float()).to(x.dtype)


def is_dense(weight: Weight) -> bool:
    """Whether a matrix has no gaps in memory. oneDNN multiplies any other some fifty times slower."""
    return weight.is_contiguous() or weight.T.is_contiguous()


@contextmanager
def rough_products() -> Iterator[None]:
    """On a CPU with bfloat16 units, multiply float32 layers in bfloat16. For training, which is noisier anyway."""
    token = _rough.set({} if cpu_has_bfloat16() else None)
    try:
        yield
    finally:
        _rough.reset(token)


class _FrozenLinear(torch.autograd.Function):
    """Keeps no activation for the backward pass, since the weight needs no gradient."""

    @staticmethod
    def forward(ctx: Any, x: Inputs, weight: Weight, bias: Bias) -> Outputs:
        ctx.weight = weight
        return _float32_product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Outputs) -> tuple[Inputs, None, None]:
        return linear(gradient, ctx.weight.T), None, None


def _swap(stack: ExitStack, module: nn.Module, forward: Callable[..., Any]) -> None:
    if "forward" not in vars(module):  # a layer spread onto another GPU already has its own
        vars(module)["forward"] = forward
        stack.callback(vars(module).pop, "forward")


@contextmanager
def fast_layers(root: Any) -> Iterator[None]:
    """Faster linear layers, activations and norms in a transformers model, bridged or not."""
    with sdpa_kernel(ATTENTION_KERNELS), ExitStack() as stack:
        for module in root.modules():
            if type(module) is nn.Linear and module.weight.is_cpu:
                _swap(stack, module, partial(linear, weight=module.weight, bias=module.bias))
            elif type(module) is Conv1D and module.weight.is_cpu:
                _swap(stack, module, partial(linear, weight=module.weight.T, bias=module.bias))
            elif type(module) is NewGELUActivation:
                _swap(stack, module, partial(F.gelu, approximate="tanh"))
            elif type(module).__name__.lower().removesuffix("rmsnorm") in LLAMA_LIKE and not module.weight.is_cpu:
                scale, eps = module.weight, module.variance_epsilon
                _swap(stack, module, partial(F.rms_norm, normalized_shape=scale.shape, weight=scale, eps=eps))
        yield


@contextmanager
def fast_kernels(model: Model, *, fuse_attention: bool) -> Iterator[None]:
    """The bridge's attention is eager, for its hooks' sake. While none of them is in use, fused attention runs."""
    config, rewritten = config_of(model), getattr(model, "compatibility_mode", False)
    with fast_layers(module_of(model)), ExitStack() as stack:
        if (
            fuse_attention
            and not rewritten
            and config.model_type in LLAMA_LIKE
            and not any(_is_hooked(b.attn) for b in model.blocks)
        ):
            stack.enter_context(attention_implementation(config, "sdpa"))
            for block in model.blocks:
                _swap(stack, block.attn, block.attn.original_component.forward)
        yield


@contextmanager
def skipping(model: Model, layers: int, residual: Float[Tensor, "row column width"]) -> Iterator[None]:
    """Within the block, the first `layers` blocks do no work, and give `residual`."""
    output = (residual, None) if config_of(model).model_type == "falcon" else residual  # with its attention pattern
    with ExitStack() as stack:
        for layer in range(layers):
            _swap(stack, model.blocks[layer], lambda *_, **__: output)
        yield


def inside_attention(site: str) -> bool:
    """Whether only the bridge's own attention fires this hook point. The output projection's fire in either."""
    return "attn" in site and ".attn.o." not in site


def _is_hooked(attention: Any) -> bool:
    own = set(attention.modules()) - set(attention.o.modules())
    return any(map(has_torch_hooks, own)) or any(
        point.fwd_hooks or point.bwd_hooks for point in (attention.o.hook_in, attention.o.hook_out)
    )
