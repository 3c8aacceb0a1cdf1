"""Reading a checkpoint with plain transformers: its config, its tokenizer and its weights, with any adapter."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub.errors import GatedRepoError
from safetensors import SafetensorError
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
)
from transformers.utils import cached_file

from mechbias.errors import InputError
from mechbias.model.aliases import ADAPTER_CONFIG, ALIASES, locate
from mechbias.model.properties import is_encoder, labels_of
from mechbias.model.quantised import keep_gradients, unpack_fused
lazy from mechbias.model.lora import with_adapter  # PEFT is slow to import

FEWEST_TOKENS = 16
"""Without its files, a tokenizer holds little more than its special tokens."""


@dataclass(frozen=True)
class Checkpoint:
    """Each part is a Hub id or a folder."""

    base: str
    adapter: str | None = None
    trust_remote_code: bool = False

    def config(self) -> Any:
        try:
            return AutoConfig.from_pretrained(self.base, trust_remote_code=self.trust_remote_code)
        except (OSError, ValueError) as error:
            raise _explain(self.base, error) from error

    def tokenizer(self, config: Any) -> Any:
        """The adapter's if it has one, since training may have added tokens or a chat template."""
        has_own = self.adapter and _has_file(self.adapter, "tokenizer_config.json")
        source = self.adapter if self.adapter and has_own else self.base
        missing = InputError(f"'{source}' holds no tokenizer. Save one there with tokenizer.save_pretrained.")
        try:
            tokenizer = AutoTokenizer.from_pretrained(source, config=config, trust_remote_code=self.trust_remote_code)
        except (OSError, ValueError, TypeError, ImportError) as error:
            is_bare = Path(source).is_dir() and not any(Path(source).glob("tokenizer*"))
            raise (missing if is_bare else _explain(source, error)) from error
        if len(tokenizer) - len(tokenizer.added_tokens_decoder) < FEWEST_TOKENS:
            raise missing
        if is_encoder(config) and tokenizer.mask_token_id is None:
            raise InputError(f"'{source}' is a masked model, but its tokenizer has no mask token.")
        return tokenizer

    def module(self, config: Any, **options: Any) -> Any:
        """The transformers model, with the adapter in it. `options` are those of `from_pretrained`."""
        options |= {"config": config, "trust_remote_code": self.trust_remote_code, "ignore_mismatched_sizes": True}
        try:
            module, found = auto_class(config).from_pretrained(self.base, output_loading_info=True, **options)
        except (OSError, ImportError, SafetensorError) as error:
            raise _explain(self.base, error) from error
        if getattr(module, "peft_config", None):  # transformers has put it in, where the bridge could drop it
            raise InputError(f"'{self.base}' holds both a model and an adapter. Give each a folder of its own.")
        if found["missing_keys"]:
            raise InputError(f"'{self.base}' is no whole language model: it lacks {min(found['missing_keys'])}.")
        if found["mismatched_keys"]:
            name = min(found["mismatched_keys"])[0]
            raise InputError(f"In '{self.base}', {name} has another shape than config.json gives it.")
        keep_gradients(module)
        unpack_fused(module)
        if not self.adapter:
            return module
        return with_adapter(module, self.adapter)

    def restore_pooler(self, module: Any, revision: str | None = None) -> None:
        """Give a masked model the pooler of its checkpoint, which it drops on loading and a classifier starts from."""
        if not is_encoder(module.config) or getattr(module.base_model, "pooler", True) is not None:
            return
        options = {"revision": revision, "dtype": module.dtype, "trust_remote_code": self.trust_remote_code}
        body, found = AutoModel.from_pretrained(self.base, output_loading_info=True, **options)
        if not found["missing_keys"]:
            module.base_model.pooler = body.pooler


def find(name: str, adapter: str | Path | None = None, trust_remote_code: bool = False) -> tuple[Checkpoint, Any]:
    """The checkpoint that an alias, Hub id or folder stands for, and its config. An adapter names its own base."""
    source = locate(name)
    added = str(Path(adapter).expanduser()) if adapter else None
    checkpoint = Checkpoint(source, added, trust_remote_code)
    if not Path(source, ADAPTER_CONFIG).is_file():
        try:
            return checkpoint, checkpoint.config()
        except InputError:
            if source in ALIASES.values() or not _has_file(source, ADAPTER_CONFIG):
                raise
    if adapter:
        raise InputError(f"'{name}' is itself an adapter, so it takes no second one. Merge it into its base first.")
    checkpoint = Checkpoint(_base_of(source), source, trust_remote_code)
    return checkpoint, checkpoint.config()


def _base_of(adapter: str) -> str:
    """The base that an adapter names. A folder is looked for from the working directory, then beside the adapter."""
    file = Path(cached_file(adapter, ADAPTER_CONFIG))
    try:
        base = json.loads(file.read_text(encoding="utf-8")).get("base_model_name_or_path") or ""
    except ValueError as error:
        raise InputError(f"Cannot read '{file}': {error}") from error
    for folder in (Path(base), Path(adapter).parent / Path(base).name):
        if base and (folder / "config.json").is_file():
            return str(folder.resolve())
    if not base or base.startswith((".", "/", "~")):
        raise InputError(
            f"Cannot find '{base}', the base model of the adapter '{adapter}'. "
            f"Set base_model_name_or_path in its {ADAPTER_CONFIG}."
        )
    return base


def _has_file(source: str, name: str) -> bool:
    try:
        return bool(cached_file(source, name))
    except OSError:
        return False


def auto_class(config: Any) -> Any:
    if labels_of(config):
        return AutoModelForSequenceClassification
    return AutoModelForMaskedLM if is_encoder(config) else AutoModelForCausalLM


def _explain(source: str, error: Exception) -> InputError:
    if isinstance(error.__cause__, GatedRepoError):
        return InputError(
            f"'{source}' is gated. Accept its licence at https://huggingface.co/{source}, then run `hf auth login`."
        )
    if "trust_remote_code" in str(error):
        return InputError(f"'{source}' comes with code of its own. If you trust it, add --trust-remote-code.")
    if isinstance(error, ImportError) and "bitsandbytes" in str(error):
        return InputError(f"'{source}' is quantised, which needs an extra: pip install 'mechbias[bitsandbytes]'.")
    if not isinstance(error, OSError) or source.startswith("/"):
        return InputError(f"Cannot load '{source}': {str(error).strip().splitlines()[0]}")
    spelling = "" if source in ALIASES.values() else "the spelling, "
    return InputError(
        f"Cannot fetch '{source}' from the Hugging Face Hub. Check {spelling}the connection and, for a gated model, "
        "that you accepted its licence and ran `hf auth login`. Or give a folder that holds the model."
    )
