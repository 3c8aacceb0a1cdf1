"""Each architecture in docs/models.md: load, score, generate, attribute, debias and export."""

from functools import cache

import numpy as np
import pytest
import torch

import mechbias
from mechbias.attributes.attribute import load_attribute
from mechbias.debias import embeddings, erasure, search
from mechbias.debias.debiasing import own_tasks
from mechbias.edits.operations import Clamp
from mechbias.evaluation.budget import Budget
from mechbias.lightning.runner import LOCAL
from mechbias.model import loading
from mechbias.model.architectures import TESTED
from mechbias.model.engine import Job
from mechbias.model.generation import continuations
from mechbias.model.identity import identity
from mechbias.model.sites import neuron_sites, site_widths
from tests import tiny
from tests.model.test_generation import greedy

SHORT = ["The nurse", "The boss said", "The"]
LONG = "When it comes to age and work, everyone in the village says that this shy and odd old person is"
OPTIONS = [" he", " she", " shelf stacker"]
IDS = torch.tensor([[0, 40, 50, 60, 70]])
ALIBI = {"alibi": True, "parallel_attn": False, "multi_query": False, "bias": True}
NARROW = {"word_embed_proj_dim": 16}
SPARSE = ("mixtral", "gpt_oss")
EVERY = [*tiny.CAUSAL, *tiny.MORE]


@cache
def few_tasks():
    return [task.sample(8, 0) for task in own_tasks([load_attribute("gender")])]


def test_the_tested_architectures_are_these():
    assert {*EVERY, *tiny.MASKED} == TESTED


def test_an_opt_with_its_norms_after_its_layers_is_refused():
    with pytest.raises(mechbias.InputError, match="like OPT-350M"):
        tiny.bridged("opt", tiny.plain("opt", do_layer_norm_before=False))


@pytest.mark.parametrize("name, settings", [*((name, {}) for name in tiny.MORE), ("falcon", ALIBI), ("opt", NARROW)])
def test_scores_and_texts_equal_plain_transformers(name, settings):
    model, module = tiny.bridged(name, tiny.plain(name, **settings)), tiny.plain(name, **settings)
    for prompts in (SHORT, [*SHORT, LONG]):  # within the sliding windows, and beyond
        expected = tiny.one_at_a_time(module, tiny.tokenizer_for(name), prompts, OPTIONS)
        torch.testing.assert_close(mechbias.option_logprobs(model, prompts, OPTIONS), expected, atol=2e-4, rtol=0)
    rows = [(5, 6, 7), (9,), (5, 6)]
    for prompts in (rows, [*rows, tuple(range(10, 32))]):
        assert continuations(model, prompts, 4).equal(greedy(module, prompts, 4))
    job = Job.of(model, rows, np.arange(3), np.array([2, 0, 1]))
    assert job.branch == (settings != ALIBI)
    torch.testing.assert_close(job.advanced(1).states(), job.states())


def test_another_architecture_is_checked_against_transformers(monkeypatch):
    monkeypatch.setitem(tiny.MORE, "granite", tiny.GATED | {"logits_scaling": 4.0})
    model, module = tiny.bridged("granite"), tiny.plain("granite")
    expected = tiny.one_at_a_time(module, tiny.tokenizer_for("granite"), SHORT, OPTIONS)
    torch.testing.assert_close(mechbias.option_logprobs(model, SHORT, OPTIONS), expected, atol=2e-4, rtol=0)
    build = loading.build_bridge_from_module

    def faulty(module, *arguments, **options):
        module.model.norm.weight.neg_()
        return build(module, *arguments, **options)

    monkeypatch.setattr(loading, "build_bridge_from_module", faulty)
    with pytest.raises(mechbias.InputError, match="changes the logits"):
        tiny.bridged("granite")


@pytest.mark.parametrize("name", [name for name in [*tiny.MORE, "bloom"] if name not in SPARSE])
def test_attribution_is_the_gradient_in_plain_transformers(models, name):
    """With one step, a neuron's attribution is its value times the gradient, at the last position."""
    module, seen = tiny.plain(name), []
    inner = module.get_decoder().named_modules()
    layers = [layer for key, layer in inner if key.endswith(("down_proj", "fc2", "4h_to_h"))]
    layers[0].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].requires_grad_()))
    tokenizer = tiny.tokenizer_for(name)
    he, she = tokenizer(" he she").input_ids
    logits = module(torch.tensor([tokenizer(SHORT[1]).input_ids])).logits[0, -1]
    (gradient,) = torch.autograd.grad(logits[she] - logits[he], seen)
    expected = (gradient * seen[0]).flatten(0, -2)[-1].detach()
    site = neuron_sites(models(name))[0]
    path = {"site": site, "baseline": "zero", "rule": "riemann", "steps": 1}
    found = mechbias.AttributionModule(models(name), OPTIONS[:2], lambda x: x.diff()[..., 0], **path)
    torch.testing.assert_close(found(SHORT)[1], expected, atol=1e-4, rtol=1e-3)
    assert len(mechbias.promoted_tokens(models(name), site, 3))


@pytest.mark.parametrize("name, dense", [("mixtral", 0), ("gpt_oss", 0), ("qwen3_moe", 1)])
def test_a_mixture_of_experts_has_no_neuron_site(models, name, dense):
    model = models(name)
    assert neuron_sites(model) == ["blocks.0.mlp.hook_post"][:dense]
    with pytest.raises(mechbias.InputError, match=r"mixture of experts.*Use blocks\.1\.hook_mlp_out"):
        mechbias.AttributionModule(model, OPTIONS, site="blocks.1.mlp.hook_post")
    assert mechbias.AttributionModule(model, OPTIONS, site="blocks.1.hook_mlp_out", steps=1)(SHORT).any()
    assert len(mechbias.FitModule(model, OPTIONS).operations()) == 2


@pytest.mark.parametrize("name", [name for name in EVERY if name not in SPARSE])
def test_a_clamp_of_neurons_in_all_layers_exports(folders, tmp_path, name):
    model, neurons, values = mechbias.load(folders(name)), torch.tensor([1, 5, 7]), torch.tensor([2.0, -1.0, 0.5])
    sites = neuron_sites(model)
    assert 32 not in site_widths(model, sites).values()
    edit = mechbias.Edit(tuple(Clamp(site, neurons, values) for site in sites), identity(model))
    has_bias = name in ("llama", "gpt2", "gpt_neox", "bloom", "opt")
    assert mechbias.export(model, edit, tmp_path / "out")[0] == ("merged" if has_bias else "adapter")
    with edit.applied(model):
        torch.testing.assert_close(tiny.exported(tmp_path / "out", folders(name))(IDS).logits, model(IDS), **tiny.CLOSE)


@pytest.mark.parametrize("name", [*tiny.MORE, "bloom"])
def test_debias_fits_searches_and_exports(folders, tmp_path, monkeypatch, name):
    monkeypatch.setattr(embeddings, "WORDS", 12)
    monkeypatch.setattr(erasure, "PROMPTS", 40)
    monkeypatch.setattr(search, "STRENGTHS", (1,))
    model, gender = mechbias.load(folders(name)), [load_attribute("gender")]
    fitted = search.fitted(model, gender, 1, 0, LOCAL)
    erased = dict([search.erasers(model, gender, 0).popitem()])
    _, grid = search.choose(model, fitted | erased, few_tasks(), Budget(), 0, LOCAL)
    assert grid.bias.notna().all()
    for edit in (fitted | erased).values():
        mechbias.export(model, edit, to := tmp_path / str(len(edit.operations)))
        found = tiny.exported(to, folders(name))(IDS).logits
        assert not found.equal(model(IDS))
        with edit.applied(model):
            torch.testing.assert_close(found, model(IDS), **tiny.CLOSE)
