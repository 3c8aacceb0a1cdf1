from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import mechbias
from mechbias.attributes.prompts import Item
from mechbias.edits.operations import Clamp, LowRank
from mechbias.evaluation.scoring import score_units
from mechbias.evaluation.task import Format
from mechbias.model.architectures import PACKABLE
from mechbias.model.identity import fingerprint, identity
from tests import tiny

IDS = torch.tensor([[0, 40, 50, 60]])


def clamp(model, site="unembed.hook_in"):
    return mechbias.Edit((Clamp.of(site, torch.tensor([1, 5, 7, 20]), 4.0),), identity(model))


def low_rank(model, site="unembed.hook_in"):
    down, up, bias = torch.randn(3, 32, 2, generator=torch.Generator().manual_seed(0)) / 3
    return mechbias.Edit((LowRank(site, site, down.T, up, bias[:, 0]),), identity(model))


def test_a_clamp_applies_in_cached_generation_as_in_plain_transformers(llama):
    module = tiny.plain("llama")
    module.lm_head.register_forward_pre_hook(lambda _, x: x[0].index_fill(-1, torch.tensor([1, 5, 7, 20]), 4.0))
    expected = module.generate(IDS, max_new_tokens=6, do_sample=False)
    with clamp(llama).applied(llama):
        assert llama.generate(IDS, max_new_tokens=6, do_sample=False, verbose=False).tolist() == expected.tolist()
    assert llama.generate(IDS, max_new_tokens=6, do_sample=False, verbose=False).tolist() != expected.tolist()


def test_no_hook_is_left_behind_after_an_error(llama):
    with pytest.raises(ZeroDivisionError), clamp(llama).applied(llama):
        assert tiny.hook_count(llama) == 1
        raise ZeroDivisionError
    assert tiny.hook_count(llama) == 0


def test_an_edit_shows_in_run_with_cache_and_outlives_reset_hooks(llama):
    with clamp(llama, "blocks.0.mlp.hook_post").applied(llama):
        llama.reset_hooks()
        _, cache = llama.run_with_cache(IDS)
    assert (cache["blocks.0.mlp.hook_post"][..., 5] == 4).all()


def test_the_identity_changes_no_score_even_by_rounding(llama):
    form = Format("passage", [(Item("The nurse said that " * count, ()),) for count in range(1, 12)], None)
    base, edited = score_units(llama, form, [None, mechbias.Edit((), identity(llama))])
    np.testing.assert_array_equal(base, edited)


@pytest.mark.parametrize("architecture", [*tiny.CAUSAL, "bert"])
def test_edits_share_the_blocks_before_their_first_change(architecture):
    depth = {"n_layer" if architecture == "bloom" else "num_hidden_layers": 4}
    model, calls = tiny.bridged(architecture, tiny.plain(architecture, **depth)), []
    form = Format("likelihood", [(Item(start, (" he", " she")),) for start in ("The", "The nurse", "A")], None)
    sites = ["blocks.3.mlp.hook_post", "blocks.1.hook_resid_pre", "blocks.2.hook_resid_post", "blocks.2.hook_attn_out"]
    edits = [clamp(model, site) for site in sites]
    edits += [edits[0] + edits[1], edits[0] + low_rank(model)]
    with model.blocks[0].mlp.register_forward_hook(lambda *_: calls.append(1)):
        base, *shared = score_units(model, form, [None, *edits])
    assert len(calls) == 1 or architecture not in PACKABLE
    np.testing.assert_allclose(base, score_units(model, form, [None])[0], atol=1e-4)
    for edit, scores in zip(edits, shared, strict=True):
        with edit.applied(model):
            np.testing.assert_allclose(scores, score_units(model, form, [None])[0], atol=1e-4)
        assert not np.allclose(scores, base, atol=1e-3)


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
@pytest.mark.parametrize("style", ["likelihood", "choice", "reply"])
def test_cached_states_give_what_hooks_give(models, architecture, style):
    model = models(architecture)
    form = Format(style, [(Item("The nurse said ", ("he", "shelf stacker")),)], None)
    inner = clamp(model, "blocks.0.mlp.hook_post")
    edits = [clamp(model), clamp(model) + low_rank(model), inner, inner + low_rank(model), clamp(model) + inner]
    for edit, cached in zip(edits, score_units(model, form, edits), strict=True):
        with edit.applied(model):
            np.testing.assert_allclose(cached, score_units(model, form, [None])[0], atol=1e-4)


def test_an_edit_survives_saving(llama, tmp_path):
    edit = clamp(llama) + low_rank(llama, "blocks.0.hook_resid_post")
    edit.save(tmp_path / "run")
    with edit.applied(llama):
        expected = llama(IDS)
    with mechbias.Edit.load(tmp_path / "run").applied(llama):
        torch.testing.assert_close(llama(IDS), expected)


def test_an_edit_stored_in_format_1_opens():
    edit = mechbias.Edit.load(Path(__file__).parents[1] / "stored" / "v1")
    (operation,) = edit.operations
    assert (operation.site, len(operation.neurons), edit.tuned_on) == ("unembed.hook_in", 77, ("bundled",))


def test_a_fitted_edit_of_release_0_3_0_gives_the_logits_that_it_gave_then(llama):
    stored = Path(__file__).parents[1] / "stored" / "v1-fitted"
    tokens, expected = torch.arange(0, 1200, 25)[None], load_file(stored / "logits.safetensors")["logits"]
    with mechbias.Edit.load(stored).applied(llama):
        torch.testing.assert_close(llama(tokens)[0, :, ::40], expected, atol=1e-4, rtol=0)
    assert not torch.allclose(llama(tokens)[0, :, ::40], expected, atol=0.01)


def test_a_truncated_edit_is_refused(llama, tmp_path):
    clamp(llama).save(path := tmp_path / "e.safetensors")
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(mechbias.InputError, match="cut short"):
        mechbias.Edit.load(path)


def test_an_edit_for_another_model_is_refused(llama, models):
    with pytest.raises(mechbias.InputError, match="made for tiny-llama"), clamp(llama).applied(models("qwen2")):
        pass


def test_a_scaled_clamp_goes_that_share_of_the_way(llama, tmp_path):
    with clamp(llama).applied(llama):
        whole = llama(IDS)
    clamp(llama).scaled(0.25).save(tmp_path)
    with mechbias.Edit.load(tmp_path).applied(llama):  # logits are linear in the projection's input
        partly = llama(IDS)
    torch.testing.assert_close(partly, llama(IDS).lerp(whole, 0.25), atol=1e-5, rtol=0)
    assert not clamp(llama).scaled(0).operations


def test_an_edit_is_refused_once_two_words_embeddings_are_swapped():
    model = tiny.bridged("llama")
    edit, table = clamp(model), model.original_model.get_input_embeddings().weight
    edit.check(model.original_model)
    table[[300, 301]] = table[[301, 300]]
    assert identity(model)["fingerprint"] == edit.model["fingerprint"]
    with pytest.raises(mechbias.InputError, match="other weights"), edit.applied(model):
        pass


def test_a_phi_3_edit_without_a_checksum_still_applies(models):
    model = models("phi3")
    older = {"id": "phi", "revision": "", "fingerprint": fingerprint(model.original_model, "qkv")}
    assert older["fingerprint"] != identity(model)["fingerprint"]
    with mechbias.Edit(clamp(model).operations, older).applied(model):
        assert tiny.hook_count(model) > 0
