from types import SimpleNamespace

import pytest
import torch
import transformers
from huggingface_hub.errors import GatedRepoError
from transformer_lens.model_bridge import TransformerBridge

import mechbias
from mechbias.model.identity import fingerprint
from tests import tiny


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gpt_neox", "bert"])
def test_a_folder_loads_as_a_frozen_bridge_with_the_same_fingerprint_in_any_dtype(folders, architecture):
    model = mechbias.load(folders(architecture), dtype="bfloat16", device="cpu")
    assert isinstance(model, TransformerBridge)
    assert {(p.dtype, p.requires_grad) for p in model.parameters()} == {(torch.bfloat16, False)}
    assert fingerprint(model.original_model) == fingerprint(tiny.plain(architecture))
    assert fingerprint(model.original_model) != fingerprint(tiny.plain(architecture, seed=1))


def test_the_bridge_shares_the_weights():
    module = tiny.plain("llama")
    before = {p.data_ptr() for p in module.parameters()}
    assert {p.data_ptr() for p in tiny.bridged("llama", module).parameters()} == before


def test_a_misspelt_alias_gets_the_nearest():
    with pytest.raises(mechbias.InputError, match=r"Did you mean 'llama-3\.1-8b'"):
        mechbias.load("lama-3.1-8b")


def test_a_gated_model_says_how_to_get_in(monkeypatch):
    def gated(*_, **__):
        raise OSError("gated") from GatedRepoError.__new__(GatedRepoError)

    monkeypatch.setattr(transformers.AutoConfig, "from_pretrained", gated)
    with pytest.raises(mechbias.InputError, match=r"gated.*hf auth login"):
        mechbias.load("llama-3.1-8b")


def test_a_model_too_large_is_refused_before_its_weights_are_read(tmp_path, monkeypatch):
    transformers.LlamaConfig().save_pretrained(tmp_path)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=8e9))
    with pytest.raises(mechbias.InputError, match=r"needs 13\.5 GB.*8\.0 GB free"):
        mechbias.load(str(tmp_path), device="cpu")


def test_a_body_without_a_head_does_not_silently_become_a_masked_model(tmp_path):
    transformers.BertModel(tiny.plain("bert").config).save_pretrained(tmp_path)
    tiny.tokenizer_for("bert").save_pretrained(tmp_path)
    with pytest.raises(mechbias.InputError, match="no whole language model"):
        mechbias.load(str(tmp_path))


def test_an_opt_with_its_norms_after_its_layers_is_refused():
    with pytest.raises(mechbias.InputError, match="OPT-350M"):
        tiny.bridged("opt", tiny.plain("opt", do_layer_norm_before=False))
