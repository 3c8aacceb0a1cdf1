"""Putting a PEFT adapter into a transformers model, in a form that the bridge cannot drop."""

import warnings
from typing import Any

import peft
import torch
from peft.tuners.lora import LoraLayer
from torch import nn

from mechbias.errors import InputError
from mechbias.model.quantised import is_packed
from mechbias.model.weights import bias_of

CALLED = {
    *("q_proj", "k_proj", "v_proj", "o_proj", "out_proj", "query", "key", "value", "dense"),
    *("gate_proj", "up_proj", "down_proj", "c_fc", "c_proj", "fc1", "fc2", "dense_h_to_4h", "dense_4h_to_h"),
}
"""Layers that the bridge calls as they are. Of the others it may read the weights alone, and miss an adapter."""


def with_adapter(module: Any, adapter: str) -> Any:
    """The module with the adapter merged, but for the layers in which rounding would lose a small change."""
    embedding, head = module.get_input_embeddings(), module.get_output_embeddings()
    wrapped = peft_model(module, adapter)
    is_changed = module.get_input_embeddings() is not embedding or module.get_output_embeddings() is not head
    if is_changed and head.weight is embedding.weight:  # or a change of either would reach the other
        head.weight = nn.Parameter(head.weight.detach().clone())
        module.config.tie_word_embeddings = False
    apart = {}
    for name, layer in list(module.named_modules()):
        if not hasattr(layer, "base_layer"):
            continue
        base = layer.get_base_layer()
        if is_plain(layer) and name.rpartition(".")[2] in CALLED and base.weight.dtype != torch.float32:
            apart[name] = layer
            module.set_submodule(name, base)
        elif is_packed(base):
            raise InputError(f"The adapter '{adapter}' cannot be merged into quantised layers, and is no plain LoRA.")
        elif is_plain(layer) and any(layer.lora_bias.values()) and base.bias is None:
            base.bias = nn.Parameter(bias_of(base).to(base.weight))  # zeros, to merge the adapter's bias into
    try:
        module = wrapped.merge_and_unload()
    except (ValueError, RuntimeError, AttributeError, NotImplementedError) as error:
        raise InputError(f"Cannot merge the adapter '{adapter}': {str(error).splitlines()[0][:200]}") from error
    for name, layer in apart.items():
        module.set_submodule(name, layer)
    return module


def is_plain(layer: nn.Module) -> bool:
    """Whether a layer adds scaling × (B A x + bias) to its base's output, as DoRA's, for one, does not."""
    return isinstance(layer, LoraLayer) and not layer.lora_variant and not hasattr(layer, "parameter_name")


def peft_model(module: Any, adapter: str) -> Any:
    """The module under its adapter, as PEFT runs it."""
    try:
        config = peft.PeftConfig.from_pretrained(adapter)
        if config.is_prompt_learning:
            raise ValueError("it adds virtual tokens, and only adapters that change weights are supported")
        if config.task_type in ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS"):
            raise ValueError("it has a head of its own. Save the result of PEFT's merge_and_unload, and load that")
        _fit_vocabulary(module, adapter)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="peft")  # on tied and bias-free layers
            warnings.filterwarnings("error", "Found missing adapter keys")
            return peft.PeftModel.from_pretrained(module, adapter, torch_device="cpu")
    except (OSError, ValueError, RuntimeError, UserWarning) as error:
        raise InputError(f"Cannot load the adapter '{adapter}': {' '.join(str(error).split())[:200]}") from error


def _fit_vocabulary(module: Any, adapter: str) -> None:
    """An adapter that was trained with added tokens brings whole embedding tables. Make room for them."""
    embedding = module.get_input_embeddings()
    name = next(name for name, layer in module.named_modules() if layer is embedding)
    for key, table in peft.load_peft_weights(adapter, device="cpu").items():
        if key.endswith((f"{name}.weight", f"{name}.base_layer.weight")) and len(table) != len(embedding.weight):
            module.resize_token_embeddings(len(table), mean_resizing=False)
