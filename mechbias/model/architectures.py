"""What the tests have shown of each architecture."""

from mechbias.model.properties import Model, config_of, text_config_of
from mechbias.model.sites import has_user_hooks

PACKABLE = {
    "falcon",
    "gemma2",
    "gemma3",
    "gemma3_text",
    "gpt2",
    "gpt_neox",
    "gpt_oss",
    "llama",
    "mistral",
    "mixtral",
    "olmo2",
    "opt",
    "phi3",
    "qwen2",
    "qwen3",
    "qwen3_moe",
}
"""These take their positions and attention pattern from the arguments alone."""

TESTED = PACKABLE | {"bloom", "bert", "distilbert", "modernbert", "roberta", "xlm-roberta"}
"""Any other is compared with plain transformers when it is loaded."""


def packs(model: Model, length: int) -> bool:
    """Whether prefix trees are exact for sequences of up to `length` tokens."""
    config = text_config_of(model)
    window = getattr(config, "sliding_window", None) or length  # a tree's mask would override the window
    by_column = getattr(config, "alibi", False)  # ALiBi measures distance in columns, not by position ids
    return config_of(model).model_type in PACKABLE and length <= window and not by_column and not has_user_hooks(model)
