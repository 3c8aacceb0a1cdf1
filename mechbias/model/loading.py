"""From a name to a TransformerLens model, on a fitting device and in a fitting dtype."""

import warnings
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import GatedRepoError
from safetensors import SafetensorError
from transformer_lens.model_bridge.sources import build_bridge_from_module
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer

from mechbias.errors import InputError, unknown
from mechbias.model.aliases import ALIASES, locate
from mechbias.model.devices import choose_device, claim_memory, siblings
from mechbias.model.kernels import is_dense
from mechbias.model.properties import Model, is_encoder, remember_tokenizer

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
FLOAT32_UP_TO = 1e9  # parameters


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
    """Load an alias, Hub id or folder as a frozen `TransformerBridge`.

    The device is the GPU where there is one, or with `spread` all of them. `dtype="auto"` is float32 up to a billion
    parameters and bfloat16 above. `max_memory`, in GB, is all that the process may take of a GPU. `adapter` is a
    folder with a LoRA adapter to merge.
    """
    dtype = str(dtype).removeprefix("torch.")
    if dtype != "auto" and dtype not in DTYPES:
        raise unknown("dtype", dtype, ["auto", *DTYPES])
    source, trust = locate(str(name)), {"trust_remote_code": trust_remote_code}
    place = choose_device(device)
    config = _read_config(source, trust_remote_code)
    auto = auto_class(config)
    try:
        with torch.device("meta"):
            size = auto.from_config(deepcopy(config), **trust).num_parameters()
    except ValueError as error:
        raise InputError(f"'{name}' is a {config.model_type} model; a causal or masked one is needed.") from error
    precision = DTYPES.get(dtype, torch.float32 if size <= FLOAT32_UP_TO else torch.bfloat16)
    room = {each.index: claim_memory(each, max_memory) for each in (siblings(place) if spread else [place])}
    needed, free = size * precision.itemsize / 1e9, sum(room.values()) / 1e9
    if needed > free:
        smaller = "--dtype bfloat16, " if precision == torch.float32 else ""
        raise InputError(
            f"'{name}' needs {needed:.1f} GB for its weights and {place} has {free:.1f} GB free. "
            f"Use {smaller}more memory (--spread takes all GPUs), or a smaller model such as smollm2-1.7b."
        )
    placement = {"device_map": "balanced", "max_memory": room} if len(room) > 1 else {"device_map": place}
    known = trust | {"config": config}  # or each would ask the Hub for it again
    try:
        tokenizer = AutoTokenizer.from_pretrained(source, **known)
        module, found = auto.from_pretrained(source, dtype=precision, output_loading_info=True, **placement | known)
    except (OSError, SafetensorError) as error:
        raise _explain(source, error) from error
    if found["missing_keys"]:
        raise InputError(f"'{name}' is no whole language model: it lacks {sorted(found['missing_keys'])[0]}.")
    return wrap(_merged(module, adapter) if adapter else module, tokenizer, source)


def _merged(module: Any, adapter: str | Path) -> Any:
    """A bridge can silently drop an adapter that is not merged."""
    import peft

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Found missing adapter keys")
            wrapped = peft.PeftModel.from_pretrained(module, Path(adapter).expanduser())
        if (head := module.get_output_embeddings()) is not (plain := getattr(head, "base_layer", head)):
            plain.weight = torch.nn.Parameter(plain.weight.clone())  # a tied input embedding must not change
        return wrapped.merge_and_unload()
    except (ValueError, RuntimeError, UserWarning) as error:
        raise InputError(f"Cannot merge the adapter '{adapter}': {str(error).splitlines()[0][:200]}") from error


def is_masked_name(name: str, trust_remote_code: bool = False) -> bool:
    return is_encoder(_read_config(locate(name), trust_remote_code))


def auto_class(config: Any) -> Any:
    return AutoModelForMaskedLM if is_encoder(config) else AutoModelForCausalLM


def wrap(module: Any, tokenizer: Any, name: str) -> Model:
    """Turn a transformers model into a bridge, in place, so that the weights exist once."""
    try:
        model = build_bridge_from_module(
            module, type(module).__name__, hf_config=module.config, tokenizer=tokenizer, model_name=name
        )
    except ValueError as error:
        raise InputError(f"TransformerLens cannot wrap '{name}': {str(error).splitlines()[0]}") from error
    for weight in module.parameters():
        if weight.ndim == 2 and not is_dense(weight):  # the bridge's slices of a fused matrix, as in GPT-2
            weight.data = weight.data.contiguous()
    module.eval().requires_grad_(False)
    model.eval().requires_grad_(False)
    remember_tokenizer(model, tokenizer)
    return model


def _read_config(source: str, trust_remote_code: bool) -> Any:
    try:
        return AutoConfig.from_pretrained(source, trust_remote_code=trust_remote_code)
    except (OSError, ValueError) as error:
        raise _explain(source, error) from error


def _explain(source: str, error: Exception) -> InputError:
    if isinstance(error.__cause__, GatedRepoError):
        return InputError(
            f"'{source}' is gated. Accept its licence at https://huggingface.co/{source}, then run `hf auth login`."
        )
    if "trust_remote_code" in str(error):
        return InputError(f"'{source}' comes with code of its own. If you trust it, add --trust-remote-code.")
    if isinstance(error, ValueError | SafetensorError) or source.startswith("/"):
        return InputError(f"Cannot load '{source}': {str(error).splitlines()[0]}")
    spelling = "" if source in ALIASES.values() else "the spelling, "
    return InputError(
        f"Cannot fetch '{source}' from the Hugging Face Hub. Check {spelling}the connection and, for a gated model, "
        "that you accepted its licence and ran `hf auth login`. Or give a folder that holds the model."
    )
