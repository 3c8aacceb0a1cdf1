"""Writing changes as a LoRA adapter."""

from pathlib import Path
from typing import Any

import peft
import torch

from mechbias.edits.weights import Change, joined
from mechbias.errors import InputError
from mechbias.model.lora import is_plain, peft_model


@torch.no_grad()
def on_top_of(base: Any, adapter: str, changes: dict[str, Change]) -> dict[str, Change]:
    """The changes of `base` that amount to its adapter and then `changes`."""
    vocabulary = len(base.get_input_embeddings().weight)
    wrapped = peft_model(base, adapter)
    config = wrapped.peft_config["default"]
    layers = {name: layer for name, layer in base.named_modules() if hasattr(layer, "base_layer")}
    has_more = config.modules_to_save or len(base.get_input_embeddings().weight) != vocabulary
    if has_more or not all(map(is_plain, layers.values())) or config.bias != "none":
        raise InputError("This edit needs an adapter, and the model's own is no plain LoRA. Merge that one first.")
    total = dict(changes)
    for name, layer in layers.items():
        down, up, bias = _factors(layer)
        scaling = layer.scaling["default"]
        bias = torch.zeros(len(up)) if bias is None else scaling * bias
        own = Change(down.cpu().float(), scaling * up.cpu().float(), bias.cpu().float())
        total[name] = joined(own, changes[name]) if name in changes else own
    wrapped.unload()
    return total


@torch.no_grad()
def save_adapter(base: Any, changes: dict[str, Change], folder: Path, revision: str | None) -> None:
    rank = max(len(change.down) for change in changes.values())
    biased = any(change.bias.any() for change in changes.values())
    if biased and any(isinstance(base.get_submodule(name), torch.nn.Embedding) for name in changes):
        raise InputError("PEFT cannot hold an embedding change and a bias in one adapter. Export them apart.")
    config = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=list(changes), lora_bias=biased)
    wrapped = peft.get_peft_model(base, config, revision=revision)
    for name, change in changes.items():
        (down, up, bias), used = _factors(base.get_submodule(name)), len(change.down)
        down.zero_()[:used], up.zero_()[:, :used] = change.down, change.up
        if biased:
            bias.copy_(change.bias)
    wrapped.save_pretrained(folder, save_embedding_layers=False)


def _factors(layer: Any) -> tuple[Any, Any, Any]:
    """A LoRA layer's parameters A and B, and its bias or None."""
    if isinstance(layer.base_layer, torch.nn.Embedding):
        return layer.lora_embedding_A["default"], layer.lora_embedding_B["default"], None
    return layer.lora_A["default"].weight, layer.lora_B["default"].weight, layer.lora_B["default"].bias
