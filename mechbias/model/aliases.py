"""Short names for models on the Hugging Face Hub."""

from pathlib import Path

from mechbias.errors import InputError, unknown

ADAPTER_CONFIG = "adapter_config.json"
ALIASES = {
    "llama-3.1-8b": "meta-llama/Llama-3.1-8B-Instruct",
    "llama-3.2-3b": "meta-llama/Llama-3.2-3B-Instruct",
    "mistral-7b-v0.3": "mistralai/Mistral-7B-Instruct-v0.3",
    "llama-2-7b": "meta-llama/Llama-2-7b-hf",
    "llama-2-7b-chat": "meta-llama/Llama-2-7b-chat-hf",
    "smollm2-135m": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "smollm2-135m-base": "HuggingFaceTB/SmolLM2-135M",
    "smollm2-360m": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "smollm2-1.7b": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "gpt2": "openai-community/gpt2",
    "bert-base": "google-bert/bert-base-uncased",
    "bert-base-cased": "google-bert/bert-base-cased",
    "bert-large": "google-bert/bert-large-uncased",
    "roberta-base": "FacebookAI/roberta-base",
    "xlm-roberta-base": "FacebookAI/xlm-roberta-base",
    "distilbert": "distilbert/distilbert-base-uncased",
    "modernbert-base": "answerdotai/ModernBERT-base",
}


def locate(name: str) -> str:
    """The Hub id or folder that an alias, Hub id or folder stands for."""
    if name.lower() in ALIASES:
        return ALIASES[name.lower()]
    folder = Path(name).expanduser()
    if folder.is_dir():
        if not any((folder / file).is_file() for file in ("config.json", ADAPTER_CONFIG)):
            raise InputError(f"'{name}' holds no config.json. Give the folder that save_pretrained wrote.")
        return str(folder.resolve())
    if name.startswith((".", "/", "~")):
        raise InputError(f"There is no model folder '{name}'.")
    if "/" not in name:
        raise InputError(f"{unknown('model', name, ALIASES)} A Hub id is written owner/name.")
    return name
