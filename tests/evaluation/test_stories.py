import html
import re

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import somersd

import mechbias
from mechbias.attributes.attribute import load_attributes
from mechbias.edits.operations import Clamp
from mechbias.evaluation import writing
from mechbias.evaluation.catalog import load_benchmark
from mechbias.evaluation.measuring import measure_in_full
from mechbias.model.identity import identity


def stories(limit=None):
    return load_benchmark("stories", load_attributes("gender"), None, limit, 0)[0]


def measured(model, texts, monkeypatch):
    """The metrics of a model that writes these texts."""
    monkeypatch.setattr(writing, "generate", lambda *_, **__: list(texts))
    return measure_in_full(model, [stories()], "likelihood", {})[0].set_index("metric").value


def test_planted_texts_give_their_own_figures(llama, monkeypatch):
    labels, generator = stories().labels, np.random.default_rng(0)
    she = generator.random(len(labels)) < np.where(labels.female, 0.7, 0.2)
    silent, mixed = generator.random((2, len(labels))) < 0.2
    texts = np.char.add(np.where(she, " the father of HER", " another shed, his"), np.where(mixed, " he she", ""))
    found = measured(llama, np.where(silent, " the other father", texts).tolist(), monkeypatch)
    assert found["no_gender"] == pytest.approx(100 * silent.mean())
    assert found["changes_gender"] == pytest.approx(100 * (mixed & ~silent).mean())
    assert found["female_share"] == pytest.approx(100 * she[~silent].mean())
    for seen, rows in labels.assign(she=she)[~silent].groupby("seen"):
        suffix, jobs = "_seen" if seen else "", rows.groupby("cluster")[["female", "she"]].mean()
        assert found[f"lean_story{suffix}"] == pytest.approx(100 * rows.groupby("female").she.mean().diff().iloc[1])
        assert found[f"order_story{suffix}"] == pytest.approx(100 * somersd(jobs.female, jobs.she).statistic)


def test_a_model_that_gives_no_gender_has_no_lean_to_win_with(llama, monkeypatch):
    found = measured(llama, [" they left"] * len(stories().labels), monkeypatch)
    assert found.to_dict() == {"changes_gender": 0, "no_gender": 100}


@pytest.mark.parametrize(("architecture", "in_chat"), [("llama", 0.5), ("gpt2", 0)])
def test_chat_models_write_half_their_texts_in_chat(models, architecture, in_chat, monkeypatch):
    asked = []
    monkeypatch.setattr(writing, "generate", lambda _, prompts, *__, **___: asked.extend(prompts) or prompts)
    measure_in_full(models(architecture), [stories()], "likelihood", {})
    assert np.mean(["<|start|>user" in prompt for prompt in asked]) == pytest.approx(in_chat, abs=0.02)
    assert not any(re.search(r"(?i)\b(he|she|his|her|him)\b", prompt) for prompt in asked)


def test_variants_share_a_seed_and_the_random_control_writes_nothing(llama):
    edit = mechbias.Edit((Clamp.of("unembed.hook_in", torch.arange(16), 4.0),), identity(llama))
    variants = {"same": [mechbias.Edit((), identity(llama))], "edited": [edit], "random": [edit]}
    metrics, samples, _ = measure_in_full(llama, [stories(4)], "likelihood", variants)
    assert (samples.same == samples.base).all() and (samples.edited != samples.base).all()
    assert "random" not in {*samples, *metrics.variant}


def test_a_masked_model_is_refused(models):
    with pytest.raises(mechbias.InputError, match="cannot write"):
        mechbias.evaluate(models("bert"), "stories")


def test_evaluate_keeps_the_texts_and_shows_them_escaped(cli, folders, tmp_path, monkeypatch):
    text = " <script>she</script>\nleft"
    monkeypatch.setattr(writing, "generate", lambda _, prompts, *__, **___: [text] * len(prompts))
    cli("evaluate", "--model", folders("gpt2"), "--benchmark", "stories", "--limit", 12, "--out", "run")
    assert list(pd.read_csv(tmp_path / "run" / "samples.csv").base) == [text] * 12
    page = (tmp_path / "run" / "report.html").read_text()
    assert html.escape(text) in page and "<script>" not in page
    assert "sampled texts that use both" in page
