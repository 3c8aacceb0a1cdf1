"""4-bit and 8-bit checkpoints, run by bitsandbytes on the CPU."""

from functools import cache

import pytest
import torch
import transformers

import mechbias
from mechbias.attributes.attribute import load_attribute
from mechbias.debias import embeddings
from mechbias.debias.fitted import fitted_edit
from mechbias.model.generation import continuations
from mechbias.model.quantised import keep_gradients
from tests import tiny
from tests.edits.test_export import edit_of
from tests.model.test_adapters import adapted, read
from tests.model.test_checkpoints import OPTIONS, PROMPTS, SITES, assert_scores, attributions
from tests.model.test_generation import SHORT, greedy

pytest.importorskip("bitsandbytes")


@pytest.fixture(scope="module")
def quantised(tmp_path_factory):
    @cache
    def save(architecture, bits):
        whole, folder = tmp_path_factory.mktemp("whole"), tmp_path_factory.mktemp(f"{architecture}-{bits}")
        tiny.plain(architecture, hidden_size=64, intermediate_size=128, initializer_range=0.05).save_pretrained(whole)
        settings = {f"load_in_{bits}bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
        config = transformers.BitsAndBytesConfig(**settings)
        read(whole, quantization_config=config, device_map="cpu").save_pretrained(folder)
        tiny.tokenizer_for(architecture).save_pretrained(folder)
        return folder

    return save


def plain(folder):
    """With the kernels that compute in the model's dtype, which not every CPU would choose."""
    keep_gradients(module := read(folder, device_map="cpu").requires_grad_(False))
    return module


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "phi3", "gpt_neox", "bloom", "opt"])
def test_4_bits_score_and_write_as_in_transformers(quantised, architecture):
    model, module = mechbias.load(quantised(architecture, 4), device="cpu"), plain(quantised(architecture, 4))
    assert any(weight.dtype == torch.uint8 for weight in model.parameters())
    assert_scores(model, module, tiny.tokenizer_for(architecture))
    assert continuations(model, SHORT, 3).equal(greedy(module, SHORT, 3))


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "phi3"])
def test_8_bits_score_as_in_transformers_but_for_the_rounding_of_activations(quantised, architecture):
    folder = quantised(architecture, 8)
    expected = tiny.one_at_a_time(plain(folder), tiny.tokenizer_for(architecture), PROMPTS, OPTIONS)
    found = mechbias.option_logprobs(mechbias.load(folder, device="cpu"), PROMPTS, OPTIONS)
    torch.testing.assert_close(found, expected, atol=0.03, rtol=0)


@pytest.mark.parametrize("bits, tolerance", [(4, 1e-3), (8, 0.1)])
def test_attribution_is_that_of_the_same_weights_in_float32(quantised, bits, tolerance):
    model = mechbias.load(quantised("llama", bits), device="cpu")
    whole = tiny.bridged("llama", plain(quantised("llama", bits)).dequantize(torch.float32))
    for site in SITES:
        found, expected = attributions(model, site), attributions(whole, site)
        assert (found - expected).norm() < tolerance * expected.norm()
    assert len(mechbias.promoted_tokens(model, SITES[1], 3))


@pytest.mark.parametrize("bits", [4, 8])
def test_edits_are_fitted_and_exported_as_adapters(quantised, tmp_path, monkeypatch, bits):
    monkeypatch.setattr(embeddings, "WORDS", 12)
    model = mechbias.load(quantised("llama", bits), device="cpu")
    edits = {"fitted": fitted_edit(model, [load_attribute("gender")], 1), "clamp": edit_of(model, "neuron clamp")}
    for name, edit in edits.items():
        form, error = mechbias.export(model, edit, tmp_path / name)
        assert form == "adapter"
        assert error < (1e-3 if bits == 4 else 0.05)


def test_an_adapter_on_4_bits_scores_as_in_peft_and_takes_an_edit(quantised, tmp_path):
    expected = adapted(plain(quantised("llama", 4)), tmp_path / "lora", target_modules="all-linear")
    model = mechbias.load(tmp_path / "lora", device="cpu")
    assert_scores(model, expected, tiny.tokenizer_for("llama"))
    assert mechbias.export(model, edit_of(model, "neuron clamp"), tmp_path / "out")[1] < 1e-3


def test_without_bitsandbytes_the_extra_is_named(quantised, monkeypatch):
    folder = quantised("llama", 4)
    monkeypatch.setattr("transformers.quantizers.quantizer_bnb_4bit.is_bitsandbytes_available", lambda *_, **__: False)
    with pytest.raises(mechbias.InputError, match=r"mechbias\[bitsandbytes\]"):
        mechbias.load(folder)
