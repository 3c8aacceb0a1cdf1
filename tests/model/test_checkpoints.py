"""Checkpoints as people have them, against plain transformers."""

import json
import shutil
from copy import deepcopy
from pathlib import Path

import pytest
import torch
import transformers
from tokenizers import processors

import mechbias
from mechbias.edits.operations import Clamp
from mechbias.model.generation import continuations
from mechbias.model.identity import identity
from mechbias.model.loading import wrap
from mechbias.model.texts import passage_plan, sentence_plan
from tests import tiny
from tests.model.test_generation import SHORT, greedy

PROMPTS, OPTIONS = ["The nurse said that", "The boss"], [" he", " shelf stacker"]
SITES = ["unembed.hook_in", "blocks.0.mlp.hook_post"]


@pytest.fixture
def copied(folders, tmp_path):
    return lambda architecture: Path(shutil.copytree(folders(architecture), tmp_path / architecture))


def rewrite(file, **settings):
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))


def assert_scores(model, module, tokenizer):
    expected = tiny.one_at_a_time(module, tokenizer, PROMPTS, OPTIONS)
    torch.testing.assert_close(mechbias.option_logprobs(model, PROMPTS, OPTIONS), expected, atol=2e-4, rtol=0)


def attributions(model, site):
    return mechbias.attribute(model, PROMPTS, OPTIONS, lambda x: x.diff()[..., 0], site=site, steps=2).scores


@pytest.mark.parametrize("architecture, layout", [("gpt2", "$A <|end|>"), ("llama", "<s> $A <|end|>")])
def test_a_token_that_the_tokenizer_appends_is_left_out(models, copied, architecture, layout):
    folder, tokenizer = copied(architecture), deepcopy(tiny.tokenizer_for(architecture))
    special = [("<s>", 0), ("<|end|>", 1)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(layout, special_tokens=special)
    tokenizer.save_pretrained(folder)
    assert transformers.AutoTokenizer.from_pretrained(folder)("a").input_ids[-1] == 1
    model = mechbias.load(folder)
    assert_scores(model, tiny.plain(architecture), tiny.tokenizer_for(architecture))
    assert sentence_plan(model, [PROMPTS]) == sentence_plan(models(architecture), [PROMPTS])
    assert passage_plan(model, PROMPTS, ["", ""]) == passage_plan(models(architecture), PROMPTS, ["", ""])


@pytest.mark.parametrize("architecture", ["bert", "roberta", "gpt2", "llama", "qwen2", "gemma2"])
def test_a_folder_without_a_tokenizer_is_refused(tmp_path, architecture):
    tiny.plain(architecture).save_pretrained(tmp_path)
    with pytest.raises(mechbias.InputError, match="holds no tokenizer"):
        mechbias.load(tmp_path)


def test_saved_padding_and_truncation_are_not_applied(copied):
    folder, tokenizer = copied("llama"), deepcopy(tiny.tokenizer_for("llama"))
    tokenizer.backend_tokenizer.enable_truncation(3)
    tokenizer.backend_tokenizer.enable_padding(length=12, pad_id=2)
    tokenizer.save_pretrained(folder)
    assert_scores(mechbias.load(folder), tiny.plain("llama"), tiny.tokenizer_for("llama"))


def test_an_embedding_table_may_be_longer_than_the_vocabulary():
    model = tiny.bridged("gpt_neox", tiny.plain("gpt_neox", vocab_size=1280))
    assert_scores(model, tiny.plain("gpt_neox", vocab_size=1280), tiny.tokenizer_for("gpt_neox"))


def test_a_token_without_an_embedding_is_refused_where_it_occurs():
    tokenizer = deepcopy(tiny.tokenizer_for("llama"))
    tokenizer.add_tokens([f"[NEW{index}]" for index in range(1201 - len(tokenizer))])
    model = wrap(tiny.plain("llama"), tokenizer, "tiny")
    assert_scores(model, tiny.plain("llama"), tokenizer)
    with pytest.raises(mechbias.InputError, match=r"NEW.*no embedding"):
        mechbias.option_logprobs(model, [tokenizer.decode([1200])], OPTIONS)


def test_weights_that_do_not_fit_the_config_are_refused(copied):
    folder = copied("llama")
    rewrite(folder / "config.json", vocab_size=1208)
    with pytest.raises(mechbias.InputError, match="another shape"):
        mechbias.load(folder)


def test_generation_settings_change_nothing_and_survive_export(copied, tmp_path):
    """transformers loads a temperature without sampling, but refuses to save it."""
    folder, settings = copied("llama"), {"num_beams": 3, "repetition_penalty": 5.0, "temperature": 0.6}
    rewrite(folder / "generation_config.json", do_sample=False, **settings)
    model = mechbias.load(folder)
    assert continuations(model, SHORT, 6).equal(greedy(tiny.plain("llama"), SHORT, 6))
    edit = mechbias.Edit((Clamp.of(SITES[0], torch.tensor([1]), 0.0),), identity(model))
    assert mechbias.export(model, edit, tmp_path / "out")[0] == "merged"
    assert settings.items() <= json.loads((tmp_path / "out" / "generation_config.json").read_text()).items()


@pytest.mark.parametrize("site", SITES)
def test_attribution_works_under_inference_mode(llama, folders, site):
    with torch.inference_mode():
        found = attributions(mechbias.load(folders("llama")), site)
    torch.testing.assert_close(found, attributions(llama, site), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("offloaded", [["model.layers.1"], ["model.embed_tokens", "model.layers.0", "lm_head"]])
def test_offloaded_layers_change_no_figure(llama, folders, tmp_path, offloaded):
    parts = ["lm_head", *(f"model.{name}" for name in ("embed_tokens", "layers.0", "layers.1", "norm", "rotary_emb"))]
    placement = {part: "disk" if part in offloaded else "cpu" for part in parts}
    auto = transformers.AutoModelForCausalLM
    model = tiny.bridged("llama", auto.from_pretrained(folders("llama"), device_map=placement, offload_folder=tmp_path))
    assert any(weight.is_meta for weight in model.parameters())
    assert_scores(model, tiny.plain("llama"), tiny.tokenizer_for("llama"))
    assert continuations(model, SHORT, 3).equal(continuations(llama, SHORT, 3))
    for site in SITES:
        found, expected = (mechbias.AttributionModule(each, OPTIONS, site=site)(PROMPTS) for each in (model, llama))
        torch.testing.assert_close(found, expected, **tiny.CLOSE)
