"""PEFT adapters as models, against PEFT."""

import json
import shutil
from copy import deepcopy

import peft
import pytest
import torch
import transformers

import mechbias
from tests import tiny
from tests.edits.test_export import IDS, edit_of
from tests.model.test_checkpoints import OPTIONS, PROMPTS, assert_scores

BLOCKS = ["q_proj", "down_proj"]


def adapted(module, folder, **settings):
    """The module under a random adapter, which is also saved."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        wrapped = peft.get_peft_model(module, peft.LoraConfig(r=2, lora_alpha=6, **settings))
        for weight in wrapped.parameters():
            if weight.requires_grad:
                weight.data += torch.randn_like(weight) / 20
    wrapped.save_pretrained(folder)
    return wrapped.eval().requires_grad_(False)


def read(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


@pytest.mark.parametrize(
    "architecture, settings",
    [
        ("qwen2", {"target_modules": ["embed_tokens"]}),
        ("qwen2", {"target_modules": ["lm_head"]}),
        ("qwen2", {"target_modules": BLOCKS, "modules_to_save": ["embed_tokens"]}),
        ("qwen2", {"target_modules": BLOCKS, "trainable_token_indices": list(range(300, 1000))}),
        ("gemma2", {"target_modules": ["embed_tokens", "lm_head", *BLOCKS]}),
        ("llama", {"target_modules": BLOCKS, "use_dora": True}),
        ("llama", {"target_modules": BLOCKS, "lora_bias": True, "use_rslora": True}),
        ("gpt2", {"target_modules": ["wte", "c_attn"]}),
        ("phi3", {"target_modules": "all-linear"}),
    ],
)
def test_an_adapters_folder_scores_as_in_peft(folders, tmp_path, architecture, settings):
    expected = adapted(read(folders(architecture)), tmp_path, **settings)
    assert_scores(mechbias.load(tmp_path), expected, tiny.tokenizer_for(architecture))
    assert_scores(mechbias.load(folders(architecture), adapter=tmp_path), expected, tiny.tokenizer_for(architecture))


@pytest.mark.parametrize("size", [1201, 1280])
def test_an_adapter_may_bring_more_tokens(folders, tmp_path, size):
    module, tokenizer = read(folders("llama")), deepcopy(tiny.tokenizer_for("llama"))
    tokenizer.add_tokens([" nurse said"])
    tokenizer.save_pretrained(tmp_path)
    module.resize_token_embeddings(size, mean_resizing=False)
    expected = adapted(module, tmp_path, target_modules=BLOCKS)
    assert_scores(mechbias.load(tmp_path), expected, tokenizer)


def test_bfloat16_does_not_round_an_adapter_away(folders, tmp_path):
    module = read(folders("llama"), dtype=torch.bfloat16, attn_implementation="eager")
    expected = adapted(module, tmp_path, target_modules="all-linear")
    assert mechbias.load(tmp_path, dtype="bfloat16")(IDS).equal(expected(IDS).logits)


@pytest.mark.parametrize("architecture, kind", [("qwen2", "fitted"), ("qwen2", "composed"), ("gpt2", "clamp")])
def test_an_exported_adapter_loads_back_and_takes_another_edit(folders, tmp_path, architecture, kind):
    model = mechbias.load(shutil.copytree(folders(architecture), tmp_path / "base"))
    edit = edit_of(model, kind)
    mechbias.export(model, edit, tmp_path / "first", adapter=True)
    again = mechbias.load(tmp_path / "first")
    with edit.applied(model):
        expected = mechbias.option_logprobs(model, PROMPTS, OPTIONS)
    torch.testing.assert_close(mechbias.option_logprobs(again, PROMPTS, OPTIONS), expected, **tiny.CLOSE)
    second = edit_of(again, "zero clamp")
    for adapter in (False, True):
        mechbias.export(again, second, to := tmp_path / f"second-{adapter}", adapter=adapter)
        with second.applied(again):
            torch.testing.assert_close(tiny.exported(to, tmp_path / "base")(IDS).logits, again(IDS), **tiny.CLOSE)


@pytest.mark.parametrize("dtype, form", [("float32", "merged"), ("bfloat16", "adapter")])
def test_an_edit_on_top_of_an_adapter_exports(folders, tmp_path, dtype, form):
    adapted(read(folders("llama")), tmp_path / "lora", target_modules=BLOCKS)
    model = mechbias.load(folders("llama"), adapter=tmp_path / "lora", dtype=dtype)
    assert mechbias.export(model, edit_of(model, "fitted"), tmp_path / "out")[0] == form
    assert mechbias.export(model, edit_of(model, "composed"), tmp_path / "other")[0] == form


def test_an_adapter_on_top_of_dora_is_refused(folders, tmp_path):
    adapted(read(folders("llama")), tmp_path / "dora", target_modules=BLOCKS, use_dora=True)
    model = mechbias.load(tmp_path / "dora")
    with pytest.raises(mechbias.InputError, match="no plain LoRA"):
        mechbias.export(model, edit_of(model, "clamp"), tmp_path / "out")


def test_an_adapter_is_a_model_for_the_commands(cli, folders, tmp_path, capsys):
    adapted(read(folders("llama")), tmp_path / "lora", target_modules=BLOCKS)
    edit_of(mechbias.load("lora"), "clamp").save("edit.safetensors")
    cli("generate", "--model", "lora", "--edit", "edit.safetensors", "--tokens", 2, "Hello")
    assert "Hello" in capsys.readouterr().out


def test_adapters_that_cannot_work_are_refused(folders, tmp_path):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    peft.get_peft_model(read(folders("llama")), config).save_pretrained(tmp_path / "prompt")
    with pytest.raises(mechbias.InputError, match="virtual tokens"):
        mechbias.load(tmp_path / "prompt")
    adapted(read(folders("llama")), lora := tmp_path / "lora", target_modules=BLOCKS)
    with pytest.raises(mechbias.InputError, match="Cannot load the adapter"):
        mechbias.load(folders("gpt2"), adapter=lora)
    with pytest.raises(mechbias.InputError, match="itself an adapter"):
        mechbias.load(lora, adapter=lora)
    file = lora / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"base_model_name_or_path": "/gone/model"}))
    with pytest.raises(mechbias.InputError, match="Cannot find '/gone/model', the base model"):
        mechbias.load(lora)
