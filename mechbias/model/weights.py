"""Reading weights, also where they are offloaded, quantised or under a LoRA adapter."""

from collections.abc import Iterator
from typing import Any

import torch
from accelerate.utils import align_module_device
from jaxtyping import Float, Shaped
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D
lazy from transformers.integrations.bitsandbytes import dequantize_bnb_weight  # its import is slow, and talks

from mechbias.errors import InputError
from mechbias.model.internals import unbridged
from mechbias.model.properties import Model, device_of, is_bridge


def named_weights(module: nn.Module) -> Iterator[tuple[str, Shaped[Tensor, "*shape"]]]:
    """Each parameter as it is stored. Offloaded ones are fetched one at a time."""
    owners = dict(module.named_modules())
    for name, weight in module.named_parameters():
        owner, _, own_name = name.rpartition(".")
        yield name, _fetched(owners[owner], own_name) if weight.is_meta else weight.detach()


def _fetched(layer: nn.Module, name: str) -> Shaped[Tensor, "*shape"]:
    with align_module_device(layer):
        return getattr(layer, name).detach()


def base_of(layer: Any) -> Any:
    """The layer under a LoRA adapter that is not merged. Any other layer is its own base."""
    return getattr(layer, "base_layer", layer)


def weight_of(layer: Any) -> Float[Tensor, "output input"]:
    """The matrix by which a linear layer multiplies."""
    base = base_of(layer)
    if base.weight.is_meta:
        weight = _fetched(base, "weight")
    elif type(base.weight) is nn.Parameter:
        weight = base.weight.detach()
    else:
        weight = dequantize_bnb_weight(base.weight, getattr(base, "state", None)).detach()
    if not weight.is_floating_point() or weight.element_size() < 2:
        raise InputError(f"Cannot read the weights of a {type(base).__name__}. Use a bitsandbytes or a whole model.")
    weight = weight.T if isinstance(base, Conv1D) else weight
    if base is layer:
        return weight
    # W + scaling × B A
    change = layer.scaling["default"] * layer.lora_B["default"].weight @ layer.lora_A["default"].weight
    return weight.float() + change.detach()


def bias_of(layer: Any) -> Float[Tensor, "output"]:
    """What a linear layer adds: zeros, if it has no bias."""
    base = base_of(layer)
    if base.bias is None:
        bias = torch.zeros(base.nf if isinstance(base, Conv1D) else base.out_features)
    else:
        bias = _fetched(base, "bias")
    if base is layer or (added := layer.lora_B["default"].bias) is None:
        return bias
    return bias.to(added) + layer.scaling["default"] * added.detach()


@torch.no_grad()
def input_embeddings(model: Model) -> Float[Tensor, "vocabulary width"]:
    """Each token's vector at embed.hook_out, on the host. Gemma's are a multiple of its table's rows."""
    if not is_bridge(model):
        return model.W_E.detach().cpu()
    layer = unbridged(model.embed)
    tokens = torch.arange(layer.num_embeddings, device=device_of(model))
    return torch.cat([layer(part).cpu() for part in tokens.split(8192)])
