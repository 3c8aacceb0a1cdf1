"""From a name to a TransformerLens model, on a fitting device and in a fitting dtype."""

from copy import deepcopy
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Float
from torch import Tensor
from transformer_lens.model_bridge.sources import build_bridge_from_module

from mechbias.errors import InputError, unknown
from mechbias.model.aliases import locate
from mechbias.model.architectures import TESTED
from mechbias.model.checkpoints import Checkpoint, auto_class, find
from mechbias.model.devices import choose_device, claim_memory, siblings
from mechbias.model.encoders import register_encoders
from mechbias.model.kernels import is_dense
from mechbias.model.properties import (
    Model,
    device_of,
    dtype_of,
    is_classifier,
    is_encoder,
    labels_of,
    remember_tokenizer,
)
from mechbias.model.quantised import bytes_per_weight, keep_gradients

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
FLOAT32_UP_TO = 1e9  # parameters
ONE_LABEL = (None, "single_label_classification")

_checkpoints: WeakKeyDictionary[Model, Checkpoint] = WeakKeyDictionary()


@torch.inference_mode(False)  # or no gradient could ever pass through the weights
def load(
    name: str | Path,
    *,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype = "auto",
    max_memory: float | None = None,
    spread: bool = False,
    adapter: str | Path | None = None,
    trust_remote_code: bool = False,
) -> Model:
    """Load an alias, Hub id or folder, of a model or of a PEFT adapter, as a frozen `TransformerBridge`.

    The device is the GPU where there is one, or with `spread` all of them. `dtype="auto"` is float32 up to a billion
    parameters and bfloat16 above. `max_memory`, in GB, is all that the process may take of a GPU. `adapter` is a
    folder with a LoRA adapter for the model.
    """
    dtype = str(dtype).removeprefix("torch.")
    if dtype != "auto" and dtype not in DTYPES:
        raise unknown("dtype", dtype, ["auto", *DTYPES])
    source, place = locate(str(name)), choose_device(device)
    checkpoint, config = find(str(name), adapter, trust_remote_code)
    if is_classifier(config) and (len(labels_of(config)) < 2 or config.problem_type not in ONE_LABEL):
        raise InputError(f"'{name}' is not supported: a classifier must be an encoder, and must pick one label.")
    try:
        size = skeleton(config, trust_remote_code).num_parameters()
    except ValueError as error:
        raise InputError(f"'{name}' is a {config.model_type} model; a causal or masked one is needed.") from error
    precision = DTYPES.get(dtype, torch.float32 if size <= FLOAT32_UP_TO else torch.bfloat16)
    room = {each.index: claim_memory(each, max_memory) for each in (siblings(place) if spread else [place])}
    needed, free = size * bytes_per_weight(config, precision) / 1e9, sum(room.values()) / 1e9
    if needed > free:
        smaller = "--dtype bfloat16, " if precision == torch.float32 else ""
        raise InputError(
            f"'{name}' needs {needed:.1f} GB for its weights and {place} has {free:.1f} GB free. "
            f"Use {smaller}more memory (--spread takes all GPUs), or a smaller model such as smollm2-1.7b."
        )
    placement = {"device_map": "balanced", "max_memory": room} if len(room) > 1 else {"device_map": place}
    tokenizer = checkpoint.tokenizer(config)
    model = wrap(checkpoint.module(config, dtype=precision, **placement), tokenizer, source)
    _checkpoints[model] = checkpoint
    return model


def checkpoint_of(model: Model) -> Checkpoint:
    """Where a model's weights came from."""
    return _checkpoints.get(model) or Checkpoint(model.cfg.model_name)


def skeleton(config: Any, trust_remote_code: bool = False) -> Any:
    """The model that a config describes, without its weights' values."""
    with torch.device("meta"):
        return auto_class(config).from_config(deepcopy(config), trust_remote_code=trust_remote_code)


def is_masked_name(name: str, trust_remote_code: bool = False) -> bool:
    return is_encoder(find(name, trust_remote_code=trust_remote_code)[1])


def wrap(module: Any, tokenizer: Any, name: str) -> Model:
    """Turn a transformers model into a bridge, in place, so that the weights exist once."""
    if not getattr(module.config, "do_layer_norm_before", True):
        raise InputError(f"TransformerLens cannot wrap '{name}': like OPT-350M, it has its norms after its layers.")
    register_encoders()
    keep_gradients(module.eval())
    expected = None if module.config.model_type in TESTED else _sample_logits(module)
    try:
        # The bridge adds the special tokens that it misses to the tokenizer that it is given.
        model = build_bridge_from_module(
            module, type(module).__name__, hf_config=module.config, tokenizer=deepcopy(tokenizer), model_name=name
        )
    except (ValueError, AttributeError, NotImplementedError) as error:
        raise InputError(f"TransformerLens cannot wrap '{name}': {str(error).splitlines()[0]}") from error
    for weight in module.parameters():
        if weight.ndim == 2 and not is_dense(weight):  # the bridge's slices of a fused matrix, as in GPT-2
            weight.data = weight.data.contiguous()
    module.eval().requires_grad_(False)
    model.eval().requires_grad_(False)
    remember_tokenizer(model, tokenizer)
    tolerance = 1e-3 if dtype_of(model) == torch.float32 else 1e-1
    if expected is not None and (_sample_logits(model) - expected).norm() > tolerance * expected.norm():
        raise InputError(f"TransformerLens changes the logits of '{name}', a {module.config.model_type} model.")
    return model


@torch.no_grad()
def _sample_logits(model: Model) -> Float[Tensor, "1 token vocabulary"]:
    output = model(torch.arange(8, 24, device=device_of(model))[None])
    return getattr(output, "logits", output).float().cpu()
