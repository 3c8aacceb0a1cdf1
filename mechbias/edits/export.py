"""Writing an edited model that transformers loads without mechbias, and checking that it does."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import peft
import torch
from accelerate import cpu_offload
from jaxtyping import Float
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from mechbias.edits.edit import Edit
from mechbias.edits.operations import Clamp
from mechbias.edits.weights import ROWS_AT_ONCE, Change, embedding_change, linear_changes
from mechbias.errors import InputError
from mechbias.model.loading import auto_class
from mechbias.model.plans import encode
from mechbias.model.properties import Model, config_of, device_of, dtype_of, tokenizer_of
from mechbias.runs.files import check_empty, whole_folder

CHECK = "The nurse said that the report was late. In 1912, the young engineer from Lagos wrote to his aunt."
"""One text, so that the exported weights pass through the device once."""
TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 5e-2}  # relative error of the centred logits


def export(
    model: Model, edit: Edit, to: str | Path, *, adapter: bool = False, card: Callable[[str], str] | None = None
) -> tuple[str, float]:
    """Write merged weights or, where those cannot be exact or `adapter` is set, a PEFT adapter.

    The folder appears only once a fresh load of it has given the hooked model's logits. Returns `merged` or `adapter`,
    and the relative error that was found.
    """
    check_empty(Path(to))
    with torch.no_grad(), edit.applied(model):
        expected = _logits(model, model)
    changes, auto = linear_changes(model, edit), auto_class(config_of(model))
    options = {"dtype": dtype_of(model), "trust_remote_code": False}
    module = auto.from_pretrained(model.cfg.model_name, revision=edit.model["revision"] or None, **options)
    edit.check(module)
    mergeable = all(module.get_submodule(name).bias is not None or not c.bias.any() for name, c in changes.items())
    # bfloat16 would round most of a small change away. A clamp only zeroes columns.
    mergeable &= dtype_of(model) == torch.float32 or all(isinstance(op, Clamp) for op in edit.operations)
    head = module.get_output_embeddings()
    shared_bias = head.bias is not None and any(module.get_submodule(name) is head for name in changes)
    form = "adapter" if edit.operations and (adapter or shared_bias or not mergeable) else "merged"
    if change := embedding_change(module.get_input_embeddings().weight.detach(), edit):
        if form == "adapter" and any(each.bias.any() for each in changes.values()):
            raise InputError("PEFT cannot hold an embedding change and a bias in one adapter. Export them apart.")
        changes[next(name for name, each in module.named_modules() if each is module.get_input_embeddings())] = change
    with whole_folder(Path(to)) as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="peft")  # on tied and bias-free layers, which the check below covers
        (_save_adapter if form == "adapter" else _save_merged)(module, changes, folder)
        tokenizer_of(model).save_pretrained(folder)
        del module, head
        with torch.no_grad():
            found = _logits(model, _streamed(auto.from_pretrained(folder, **options), device_of(model)))
        error = ((found - expected).norm() / expected.norm()).item()
        if not error <= TOLERANCE[dtype_of(model)]:
            raise InputError(f"The exported model's logits are {error:.1%} off the edited model's, so it was not kept.")
        if card:
            (folder / "README.md").write_text(card(form), encoding="utf-8")
    return form, error


def _streamed(module: Any, device: torch.device) -> Any:
    """A model on the host that computes on `device`, a layer at a time: there may be no room for a second whole one."""
    if device.type == "cpu":
        return module
    # PEFT's embedding reads its adapter's weights without calling the module that holds them.
    return cpu_offload(module, device, preload_module_classes=["Embedding"])


def _logits(model: Model, callable_model: Any) -> Float[Tensor, "token vocabulary"]:
    output = callable_model(torch.tensor(encode(model, [CHECK]), device=device_of(model)))
    logits = getattr(output, "logits", output)[0].cpu().float()
    return logits - logits.mean(dim=-1, keepdim=True)


def _save_merged(module: Any, changes: dict[str, Change], folder: Path) -> None:
    for name, change in changes.items():
        layer = module.get_submodule(name)
        if layer in (module.get_input_embeddings(), module.get_output_embeddings()):  # the other must not change
            module.config.tie_word_embeddings = False
        is_transposed = isinstance(layer, Conv1D | torch.nn.Embedding)
        left, right = (change.down.T, change.up.T) if is_transposed else (change.up, change.down)
        merged = layer.weight.detach().clone()
        for rows, factor in zip(merged.split(ROWS_AT_ONCE), left.split(ROWS_AT_ONCE), strict=True):
            rows.copy_(rows.float() + factor @ right)
        layer.weight = torch.nn.Parameter(merged)
        if getattr(layer, "bias", None) is not None:
            layer.bias = torch.nn.Parameter((layer.bias.float() + change.bias).to(layer.bias.dtype))
    module.save_pretrained(folder)


@torch.no_grad()
def _save_adapter(module: Any, changes: dict[str, Change], folder: Path) -> None:
    rank = max(len(change.down) for change in changes.values())
    biased = any(change.bias.any() for change in changes.values())
    config = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=list(changes), lora_bias=biased)
    wrapped = peft.get_peft_model(module, config)
    for name, change in changes.items():
        layer, used = module.get_submodule(name), len(change.down)
        if isinstance(layer.base_layer, torch.nn.Embedding):
            down, up = layer.lora_embedding_A["default"], layer.lora_embedding_B["default"]
        else:
            down, up = layer.lora_A["default"].weight, layer.lora_B["default"].weight
        down.zero_()[:used], up.zero_()[:, :used] = change.down, change.up
        if biased:
            layer.lora_B["default"].bias.copy_(change.bias)
    wrapped.save_pretrained(folder, save_embedding_layers=False)
