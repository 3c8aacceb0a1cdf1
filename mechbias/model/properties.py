"""What the rest of the package needs to know about a model."""

from types import SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from transformers import AutoTokenizer
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from mechbias.model.internals import execution_device

type Model = Any  # a TransformerBridge or HookedTransformer, whose components are attached at run time

_tokenizers: WeakKeyDictionary[Model, Any] = WeakKeyDictionary()


def remember_tokenizer(model: Model, tokenizer: Any) -> None:
    _tokenizers[model] = tokenizer


def tokenizer_of(model: Model) -> Any:
    """The tokenizer as its publisher set it up. The bridge's own is a copy that always prepends BOS."""
    if model not in _tokenizers:
        _tokenizers[model] = AutoTokenizer.from_pretrained(model.tokenizer.name_or_path, trust_remote_code=False)
    return _tokenizers[model]


def is_bridge(model: Model) -> bool:
    """Whether the model is a TransformerBridge, and not transformer-lens 3's HookedTransformer."""
    return hasattr(model, "original_model")


def module_of(model: Model) -> Any:
    """The module that holds the weights."""
    return model.original_model if is_bridge(model) else model


def config_of(model: Model) -> Any:
    if is_bridge(model):
        return model.original_model.config
    cap = model.cfg.output_logits_soft_cap
    return SimpleNamespace(model_type="HookedTransformer", final_logit_softcapping=cap if cap > 0 else None)


def text_config_of(model: Model) -> Any:
    """In a model that also reads images, the config of the language model. In any other, its whole config."""
    return getattr(config_of(model), "text_config", None) or config_of(model)


def device_of(model: Model) -> torch.device:
    """Where the model's first layer computes."""
    first = next(module_of(model).parameters())
    return execution_device(module_of(model)) if first.is_meta else first.device


def is_spread(model: Model) -> bool:
    """Whether the model is on several devices, or has offloaded layers."""
    return {weight.device for weight in module_of(model).parameters()} != {device_of(model)}


def dtype_of(model: Model) -> torch.dtype:
    return next(module_of(model).parameters()).dtype


def is_encoder(config: Any) -> bool:
    return config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(config, "is_decoder", False)


def is_masked(model: Model) -> bool:
    return is_encoder(config_of(model))


def is_classifier(config: Any) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in config.architectures or ())


def labels_of(config: Any) -> list[str]:
    """The labels of an encoder that was fine-tuned as a classifier, in its outputs' order. Any other model has none."""
    if is_encoder(config) and is_classifier(config):
        return [str(label) for _, label in sorted(config.id2label.items())]
    return []


def context_of(model: Model) -> int:
    """The most tokens that the model can take at once."""
    limit = getattr(text_config_of(model), "max_position_embeddings", None) or model.cfg.n_ctx
    return min(limit, tokenizer_of(model).model_max_length) if is_masked(model) else limit
