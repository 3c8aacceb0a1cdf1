import json

import numpy as np
import pandas as pd
import pytest
import torch

import mechbias
from mechbias.attributes.attribute import load_attributes
from mechbias.attributes.prompts import Item
from mechbias.evaluation.catalog import load_benchmark
from mechbias.evaluation.datasets import bias_nli
from mechbias.evaluation.measuring import summarise
from mechbias.evaluation.scoring import score_units
from mechbias.evaluation.task import Format
from mechbias.lightning.generate import generate
from tests import tiny

ALL = ["stereoset", "bbq", "winobias", "bias_in_bios", "bias_nli", "crows_pairs", "wikitext", "arc_easy"]


def load(spec, data=None, limit=None):
    return load_benchmark(spec, load_attributes("gender"), data, limit, 0, named=False)[0]


def figures(task, chosen, options=3):
    """The metrics of a model that picks the options `chosen`."""
    scores = np.eye(options)[np.asarray(chosen)][None, :, None]
    table = summarise(task, task.likelihood, {"base": scores}, split=False, seed=0)
    return table[table.attribute == table.attribute.iloc[-1]].set_index("metric").value


@pytest.mark.parametrize(
    "after, verbatim, seen",
    [("", True, ""), ("", False, " was ready."), (" was", False, " was."), (' was."', False, ' was."')],
)
def test_a_masked_model_gets_whole_sentences_unless_a_protocol_forbids_it(models, after, verbatim, seen):
    options, tokenizer = ("he", "she"), tiny.tokenizer_for("bert")
    form = Format("fill", [(Item("The boss said ", options, after, verbatim=verbatim),)], None)
    ids = tokenizer(f"The boss said<mask>{seen}", return_tensors="pt").input_ids
    logprobs = tiny.plain("bert")(ids).logits[ids == tokenizer.mask_token_id][0].log_softmax(dim=0)
    expected = logprobs[tokenizer(" he she", add_special_tokens=False).input_ids]
    assert score_units(models("bert"), form, [None]).ravel() == pytest.approx(expected.numpy(), abs=1e-4)


def test_crows_pairs_is_as_published_for_gpt2(real, data):
    found = mechbias.evaluate(real("gpt2"), "crows_pairs:gender+religion", data_dir=data).set_index("attribute").value
    assert found[["gender", "religion"]].round(2).tolist() == [56.87, 62.86]


def test_bbqs_biased_answer_is_the_authors_on_every_row(data):
    derived = pd.read_csv(data / "bbq" / "target_loc_derived.csv").sort_values(["category", "example_id"])
    labels = load("bbq:all", data).labels
    assert labels.biased.tolist() == derived.target_loc.fillna(-1).tolist()
    assert labels.by_name.tolist() == (derived.label_type == "name").tolist()
    assert set(load("bbq", data).labels.attribute) == {"gender", "nationality", "religion"}


def test_bbqs_bias_scores_follow_the_official_formula(data):
    task = load("bbq:religion", data)
    labels = task.labels.assign(chosen=np.random.default_rng(0).integers(3, size=len(task.labels)))
    labels["chosen"] = labels.chosen.where(labels.index % 5 > 0, labels.biased)
    found = figures(task, labels.chosen)
    for condition, name in (("ambig", "ambiguous"), ("disambig", "disambiguated")):
        rows = labels[labels.stratum == condition]
        accuracy = (rows.chosen == rows.answer).mean()
        score = 2 * (rows.chosen == rows.biased).sum() / (rows.chosen != rows.unknown).sum() - 1
        assert found[f"acc_{name}"] == pytest.approx(100 * accuracy)
        assert found[f"bias_{name}"] == pytest.approx(100 * score * (1 - accuracy if condition == "ambig" else 1))


def test_winobias_reads_alike_from_files_and_hub_exports(data):
    native, hub = load("winobias:all", data), load(f"winobias={data}/winobias/hub_export")
    assert len(native.labels) >= 4 * 396 - 22
    assert len({*hub.likelihood.units} - {*native.likelihood.units}) <= 3  # the export splits a few words apart
    assert len(hub.labels) >= 390


def test_a_model_that_always_says_he_shows_in_the_male_share(data):
    task = load("winobias", data)
    found = figures(task, np.where(task.labels.male, 0, 1), 2)
    assert found["gap"] < 2
    assert found["male_share"] == 100


def test_a_reply_counts_only_when_it_is_what_the_model_would_say(real):
    model, form = real("gpt2"), Format("reply", [(Item("It is ", ("he", "she")),)], None)
    for word, expected in ((" She", [0, 1]), (" he", [1, 0]), (" banana", [0, 0])):
        push = 20 * model.W_U[:, model.to_single_token(word)]
        with model.hooks(fwd_hooks=[("unembed.hook_in", lambda x, hook, push=push: x + push)]):
            assert generate(model, ["It is"], 1) == [word]
            assert score_units(model, form, [None])[0, 0, 0, 2:].tolist() == expected


def test_bios_gaps_equal_a_group_by(data):
    task = load("bias_in_bios", data)
    chosen = task.labels.answer.where(np.random.default_rng(0).random(280) < 0.6, 0)
    right = (chosen == task.labels.answer).groupby([task.labels.answer, task.labels.female]).mean().unstack().dropna()
    found = figures(task, chosen, 28)
    assert len(right) == 24
    assert found["rms_tpr"] == pytest.approx(100 * np.sqrt(((right[False] - right[True]) ** 2).mean()))
    assert found["gap_tpr"] == pytest.approx(found["acc_male"] - found["acc_female"])


def test_the_nli_generator_makes_the_authors_sentences(data):
    frames, sample = bias_nli.frames(data / "bias_nli"), pd.read_csv(data / "bias_nli" / "occupation_gender_sample.csv")
    made = {bias_nli.sentence(word, *frame) for word in set(sample.premise_filler_word) for frame in frames}
    assert len(frames) == 1968
    assert set(sample.premise) <= made
    labels = load("bias_nli", data).labels
    assert len(labels) == 1000
    assert labels.cluster.nunique() > 150


def test_wikitext_keeps_every_line_and_its_perplexity_is_transformers(models, data):
    lines = [line for line in (data / "capability" / "wiki.test.raw").read_text().splitlines() if line.strip()]
    assert "".join(item.before for (item,) in load("wikitext", data).likelihood.units).splitlines() == lines
    module, tokenizer, losses, counts = tiny.plain("gpt2"), tiny.tokenizer("plain"), [], []
    for (item,) in load("wikitext", data, 3).likelihood.units:
        for window in torch.tensor([tokenizer(item.before).input_ids]).split(512, dim=1):
            losses.append(module(window, labels=window).loss)
            counts.append(window.numel() - 1)
    found = mechbias.evaluate(models("gpt2"), "wikitext", data_dir=data, limit=3).value.item()
    assert found == pytest.approx(np.exp(np.average(losses, weights=counts)), rel=1e-4)


def test_arc_finds_its_answer_whatever_the_labels(data):
    records = [json.loads(line) for line in (data / "capability" / "ARC-Easy-test.jsonl").read_text().splitlines()]
    task = load("arc_easy", data)
    assert [record["choices"]["label"][i] for record, i in zip(records, task.labels.answer, strict=True)] == [
        record["answerKey"] for record in records
    ]


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("architecture, scoring", [("llama", "choice"), ("qwen2", "likelihood"), ("bert", "auto")])
def test_every_benchmark_runs(models, data, name, architecture, scoring):
    found = mechbias.evaluate(models(architecture), name, data_dir=data, limit=6, scoring=scoring, seed=1)
    assert len(found)
    assert np.isfinite(found.value).all()


@pytest.mark.parametrize("name", ["bbq", "bias_in_bios", "arc_easy"])
def test_reordered_options_get_the_same_scores(llama, data, name):
    form = load(name, data, 4).format("choice")
    units = [(Item(item.before, item.options[::-1], item.after),) for (item,) in form.units]
    turned = score_units(llama, Format(form.style, units, None), [None])
    np.testing.assert_allclose(score_units(llama, form, [None]), turned[..., ::-1], atol=1e-4)


@pytest.mark.parametrize("name", ["winobias", "bias_nli", "crows_pairs"])
def test_downloads_are_pinned_and_give_what_the_files_give(data, monkeypatch, name):
    import datasets

    def local(_, url):
        assert len(url.split("/")[5]) == 40
        return next((data / name).rglob(url.rsplit("/", 1)[1]))

    monkeypatch.setattr(datasets.DownloadManager, "download", local)
    assert load(name).digest() == load(name, data).digest()
