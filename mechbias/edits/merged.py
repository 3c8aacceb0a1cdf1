"""Writing changes into a model's own weights."""

from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig
from transformers.pytorch_utils import Conv1D

from mechbias.edits.weights import ROWS_AT_ONCE, Change
from mechbias.model.loading import skeleton
from mechbias.model.quantised import is_quantised
from mechbias.model.weights import bias_of


def merged_config(module: Any, changes: dict[str, Change]) -> Any:
    """The config of a model that has a place for every change, or None. A bias without one is dropped on loading."""
    if is_quantised(module) or any(hasattr(layer, "base_layer") for layer in module.modules()):
        return None
    needed = _biases(module) | {name for name, change in changes.items() if change.bias.any()}
    with_mlp_bias = deepcopy(module.config)
    with_mlp_bias.mlp_bias = True  # Llama and its like heed it
    return next((config for config in (module.config, with_mlp_bias) if needed <= _biases(skeleton(config))), None)


def _biases(module: Any) -> set[str]:
    """The names of the layers that have a bias."""
    names = (name for name, _ in module.named_parameters(remove_duplicate=False))
    return {name.removesuffix(".bias") for name in names if name.endswith(".bias")}


def save_merged(module: Any, config: Any, changes: dict[str, Change], folder: Path) -> None:
    """`config` is what `merged_config` gave."""
    for name in _biases(skeleton(config)) - _biases(module):
        layer = module.get_submodule(name)
        layer.bias = torch.nn.Parameter(bias_of(layer).to(layer.weight))  # zeros
    module.config = config
    for name, change in changes.items():
        layer = module.get_submodule(name)
        if layer in (module.get_input_embeddings(), module.get_output_embeddings()):  # the other must not change
            _untie(module)
        is_transposed = isinstance(layer, Conv1D | torch.nn.Embedding)
        left, right = (change.down.T, change.up.T) if is_transposed else (change.up, change.down)
        merged = layer.weight.detach().clone()
        for rows, factor in zip(merged.split(ROWS_AT_ONCE), left.split(ROWS_AT_ONCE), strict=True):
            rows.copy_(rows.float() + factor @ right)
        layer.weight = torch.nn.Parameter(merged)
        if getattr(layer, "bias", None) is not None:
            layer.bias = torch.nn.Parameter((layer.bias.float() + change.bias).to(layer.bias.dtype))
    _save(module, folder)


def _untie(module: Any) -> None:
    """An encoder's head also shares its bias with another module, and a file cannot hold one tensor twice."""
    module.config.tie_word_embeddings = module.config.get_text_config().tie_word_embeddings = False
    if (head := module.get_output_embeddings()) is not None and head.bias is not None:
        head.bias = torch.nn.Parameter(head.bias.detach().clone())


def _save(module: Any, folder: Path) -> None:
    """transformers refuses to save some generation settings that it loads, such as a temperature without sampling."""
    if not module.can_generate():
        module.save_pretrained(folder)
        return
    settings, module.generation_config = module.generation_config, GenerationConfig()
    module.save_pretrained(folder)
    settings.to_json_file(folder / "generation_config.json")
