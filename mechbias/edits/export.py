"""Writing an edited model that transformers loads without mechbias, and checking that it does."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from accelerate import cpu_offload
from jaxtyping import Float
from torch import Tensor

from mechbias.edits.adapter import on_top_of, save_adapter
from mechbias.edits.edit import Edit
from mechbias.edits.merged import merged_config, save_merged
from mechbias.edits.operations import Clamp
from mechbias.edits.paths import remove_paths
from mechbias.edits.weights import embedding_change, linear_changes
from mechbias.errors import InputError
from mechbias.model.checkpoints import auto_class
from mechbias.model.identity import identity
from mechbias.model.loading import checkpoint_of
from mechbias.model.plans import encode
from mechbias.model.properties import Model, config_of, device_of, dtype_of, module_of, tokenizer_of
from mechbias.model.quantised import is_quantised, keep_gradients
from mechbias.runs.files import check_empty, whole_folder

CHECK = "The nurse said that the report was late. In 1912, the young engineer from Lagos wrote to his aunt."
"""One text, so that the exported weights pass through the device once."""
EXACT, ROUNDED = 1e-3, 5e-2  # the relative error of the centred logits that is allowed in float32, and in fewer bits


def export(
    model: Model, edit: Edit, to: str | Path, *, adapter: bool = False, card: Callable[[str], str] | None = None
) -> tuple[str, float]:
    """Write merged weights or, where those cannot be exact or `adapter` is set, a PEFT adapter.

    The folder appears only once a fresh load of it has given the hooked model's logits. Returns `merged` or `adapter`,
    and the relative error that was found.
    """
    check_empty(Path(to))
    if _is_identity(edit):
        raise InputError("This edit changes nothing, so there is nothing to export. Use the model as it is.")
    with edit.applied(model):
        expected = _logits(model, model)
    is_exact = dtype_of(model) == torch.float32 and not is_quantised(module_of(model))
    with whole_folder(Path(to)) as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="peft")  # on tied and bias-free layers, which the check below covers
        form = _write(model, edit, folder, adapter)
        tokenizer_of(model).save_pretrained(folder)
        found = _logits(model, _reloaded(model, folder))
        error = ((found - expected).norm() / expected.norm()).item()
        if not error <= (EXACT if is_exact else ROUNDED):
            raise InputError(f"The exported model's logits are {error:.1%} off the edited model's, so it was not kept.")
        remove_paths(folder)
        if card:
            (folder / "README.md").write_text(card(form), encoding="utf-8")
    return form, error


def _is_identity(edit: Edit) -> bool:
    """Whether the edit clamps no neuron and adds nothing."""
    for operation in edit.operations:
        added = [tensor for name, tensor in vars(operation).items() if name in ("up", "bias")]
        if len(operation.neurons) if isinstance(operation, Clamp) else any(tensor.any() for tensor in added):
            return False
    return True


def _write(model: Model, edit: Edit, folder: Path, adapter: bool) -> str:
    """Save the edit from a fresh load of the checkpoint, as a bridge cannot be saved. Returns the form."""
    checkpoint, changes = checkpoint_of(model), linear_changes(model, edit)
    revision = edit.model["revision"] or None
    module = checkpoint.module(checkpoint.config(), revision=revision, **_options(model))
    replace(edit, model=identity(model)).check(module)
    embedding = module.get_input_embeddings()
    if change := embedding_change(embedding.weight.detach(), edit):
        changes[next(name for name, layer in module.named_modules() if layer is embedding)] = change
    # bfloat16 would round most of a small change away. A clamp only zeroes columns.
    survives = dtype_of(model) == torch.float32 or all(isinstance(each, Clamp) for each in edit.operations)
    if survives and not adapter and (config := merged_config(module, changes)):
        checkpoint.restore_pooler(module, revision)
        save_merged(module, config, changes, folder)
        return "merged"
    if checkpoint.adapter:  # one adapter on the same base takes the place of both
        del module, embedding
        module = replace(checkpoint, adapter=None).module(checkpoint.config(), revision=revision, **_options(model))
        changes = on_top_of(module, checkpoint.adapter, changes)
    save_adapter(module, changes, folder, revision)
    return "adapter"


def _options(model: Model) -> dict[str, Any]:
    """A second copy of the model is loaded on the host, unless it is quantised: such weights cannot be moved."""
    return {"dtype": dtype_of(model)} | ({"device_map": device_of(model)} if is_quantised(module_of(model)) else {})


def _reloaded(model: Model, folder: Path) -> Any:
    """The folder as transformers reads it. It computes on the model's device, which may have no room for all of it."""
    trusted, device = checkpoint_of(model).trust_remote_code, device_of(model)
    module = auto_class(config_of(model)).from_pretrained(folder, trust_remote_code=trusted, **_options(model))
    keep_gradients(module)  # for the same kernels as the model's
    return module if device.type == "cpu" or is_quantised(module) else _streamed(module, device)


def _streamed(module: Any, device: torch.device) -> Any:
    # PEFT's embedding reads its adapter's weights without calling the module that holds them.
    return cpu_offload(module, device, preload_module_classes=["Embedding"])


@torch.no_grad()
def _logits(model: Model, callable_model: Any) -> Float[Tensor, "token vocabulary"]:
    output = callable_model(torch.tensor(encode(model, [CHECK]), device=device_of(model)))
    logits = getattr(output, "logits", output)[0].cpu().float()
    return logits - logits.mean(dim=-1, keepdim=True)
