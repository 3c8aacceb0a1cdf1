"""Tiny random models with real tokenizers, and plain transformers as the oracle."""

from contextlib import chdir
from functools import cache
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from mechbias.attributes.attribute import DATA

CHAT = (
    "{{ bos_token }}{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
IDS = {"vocab_size": 1200, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 2, "initializer_range": 0.2}
CLOSE = {"atol": 1e-3, "rtol": 1e-3}
SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 1024}
GATED = SHAPE | {"intermediate_size": 48, "num_key_value_heads": 2}
CONFIGS = {
    "llama": GATED,
    "mistral": GATED | {"sliding_window": 6},
    "qwen2": GATED | {"tie_word_embeddings": True},
    "gemma2": GATED | {"head_dim": 8, "sliding_window": 12, "final_logit_softcapping": 3.0},
    "gpt2": SHAPE,
    "gpt_neox": SHAPE | {"intermediate_size": 48},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},  # ALiBi: packing would be wrong
    "bert": SHAPE | {"intermediate_size": 48},
    "roberta": SHAPE | {"intermediate_size": 48, "max_position_embeddings": 1026},
}
MORE_MASKED = {
    "xlm-roberta": CONFIGS["roberta"],
    "distilbert": SHAPE | {"hidden_dim": 48},
    "modernbert": SHAPE | {"intermediate_size": 48, "local_attention": 8, "cls_token_id": 0, "sep_token_id": 1},
}
MASKED = ("bert", "roberta", *MORE_MASKED)
CAUSAL = [name for name in CONFIGS if name not in MASKED]
EXPERTS = GATED | {"head_dim": 8, "num_experts_per_tok": 2}
WINDOWED = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
VISION = SHAPE | {"num_hidden_layers": 1, "intermediate_size": 8, "image_size": 8, "patch_size": 4}
MORE = {
    "qwen3": GATED | {"head_dim": 16},
    "gemma3_text": GATED | WINDOWED | {"head_dim": 8},
    "gemma3": {
        "text_config": GATED | WINDOWED | IDS | {"head_dim": 8},
        "vision_config": VISION,
        "mm_tokens_per_image": 4,
    },
    "phi3": GATED,
    "olmo2": GATED,
    "falcon": SHAPE,
    "opt": SHAPE | {"ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.2},
    "mixtral": EXPERTS | {"num_local_experts": 4},
    "qwen3_moe": EXPERTS | {"num_experts": 4, "moe_intermediate_size": 16, "mlp_only_layers": [0]},
    "gpt_oss": EXPERTS | WINDOWED | {"num_local_experts": 4},
}
"""Architectures that only the tests of architectures run on, to keep the others quick."""


@cache
def tokenizer(style):
    """`chat` adds BOS and has a template, `plain` does neither, `pieces` marks spaces as SentencePiece does."""
    special = {"bos_token": "<s>", "eos_token": "<|end|>", "pad_token": "<pad>", "mask_token": "<mask>"}
    inner = Tokenizer(models.BPE())
    if style == "pieces":
        inner.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        inner.pre_tokenizer = pre_tokenizers.Split("▁", "merged_with_next")
    else:
        inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=1200,
        special_tokens=[*special.values(), "<|start|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    lines = [" he she male female his her him man woman"] * 50
    lines += [(DATA / f"{name}.toml").read_text().split("\n# The words that")[0] for name in ("common", "gender")]
    inner.train_from_iterator(lines, trainer)
    if style != "plain":
        single = "<s> $A <|end|>" if style == "masked" else "<s> $A"
        inner.post_processor = processors.TemplateProcessing(single, special_tokens=[("<s>", 0), ("<|end|>", 1)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, chat_template=CHAT if style == "chat" else None, model_max_length=1024, **special
    )


def tokenizer_for(architecture):
    styles = {"llama": "chat", "gemma2": "chat", "mistral": "pieces"} | dict.fromkeys(MASKED, "masked")
    return tokenizer(styles.get(architecture, "plain"))


def plain(architecture, seed=0, **overrides):
    """A transformers model. The same arguments give the same weights."""
    shape = (CONFIGS | MORE | MORE_MASKED)[architecture]
    config = transformers.AutoConfig.for_model(architecture, **shape | IDS | overrides)
    auto = transformers.AutoModelForMaskedLM if architecture in MASKED else transformers.AutoModelForCausalLM
    auto = transformers.AutoModelForSequenceClassification if "id2label" in overrides else auto
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return auto.from_config(config, attn_implementation="eager").eval().requires_grad_(False)


def bridged(architecture, module=None):
    from mechbias.model.loading import wrap

    return wrap(module or plain(architecture), tokenizer_for(architecture), f"tiny-{architecture}")


def exported(folder, base):
    """An exported folder as transformers loads it, from where an adapter's name for its base holds."""
    with chdir(Path(base).parent):
        return transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)


def one_at_a_time(module, tokenizer, prompts, options):
    """log P(option | prompt), with a forward pass for each pair."""
    table = torch.zeros(len(prompts), len(options))
    for i, prompt in enumerate(prompts):
        special = not prompt.startswith(tokenizer.bos_token)
        start = len(tokenizer(prompt, add_special_tokens=special).input_ids)
        for j, option in enumerate(options):
            ids = torch.tensor(tokenizer(prompt + option, add_special_tokens=special).input_ids)
            logprobs = module(ids[None]).logits[0].float().log_softmax(-1)
            table[i, j] = logprobs[torch.arange(start - 1, len(ids) - 1), ids[start:]].sum()
    return table


def hook_count(model):
    return sum(len(m._forward_hooks) + len(m._backward_hooks) for m in model.hook_dict.values())
