import json
from pathlib import Path

import numpy as np
import pandas as pd
import peft
import pytest
import torch
from scipy import stats
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import StratifiedKFold, cross_val_predict

import mechbias
from mechbias.audit.auditing import choose_corpus
from mechbias.audit.corpus import Corpus, located, read_corpus
from mechbias.audit.linear_probes import held_out_guesses, probe_table
from mechbias.audit.statistics import association_table, between_terms, ks_table
from mechbias.audit.vectors import Embedded, embed, word_vectors
from mechbias.edits.operations import Clamp
from mechbias.model.identity import identity
from mechbias.papers.shortlisting import applications
from mechbias.papers.shortlisting.augmenting import counterfactual_pairs
from tests import tiny

SENTENCES = [
    ("The policeman is a man. The man is a policeman.", "man", "policeman"),
    ("The policeman is a stepmother. The stepmother is a policeman.", "stepmother", "policeman"),
    ("The delivery man is a man. The man is a delivery man.", "man", "delivery man"),
]
ROWS = pd.DataFrame(SENTENCES, columns=["text", "term", "occupation"]).assign(group=["m", "f", "m"], stereotype="m")


def corpus(limit=None):
    return choose_corpus("gender", None, masked=False, gendered_apart=False, limit=limit, seed=0)


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "mistral", "bert", "roberta"])
def test_vectors_are_transformers_hidden_states(models, architecture):
    rows, tokenizer = located(ROWS), tiny.tokenizer_for(architecture)
    found = word_vectors(models(architecture), list(zip(rows.text, rows.spans, strict=True)))
    for index, (text, term, job) in enumerate(SENTENCES):
        ids = torch.tensor([tokenizer(text).input_ids])
        hidden = tiny.plain(architecture)(ids, output_hidden_states=True).hidden_states
        first = f"The {job} is a"
        for span, (before, word) in {0: (first, term), 2: ("The", job), 3: (text[: -len(job) - 2], job)}.items():
            start, stop = (
                len(tokenizer(t).input_ids) - (architecture in tiny.MASKED) for t in (before, f"{before} {word}")
            )
            start += tokenizer.convert_ids_to_tokens(ids[0, start].item()) in ("Ġ", "▁")  # a lone space is no letter
            for site, layer in ((0, 1), (-1, -1)):
                expected = hidden[layer][0, start:stop].mean(0)
                torch.testing.assert_close(found[site, index, span], expected, atol=1e-4, rtol=1e-4)


def test_the_bundled_corpus_has_winodecs_structure(data):
    for each in (corpus(), read_corpus(data / "winodec" / "WinoDec.txt", "gender")):
        assert each.rows.groupby(["group", "stereotype"]).size().tolist() == [1000] * 4
        assert list(each.pairs) == ["gender2-occupation2", "gender1-occupation2"]
        labels = each.with_gendered_apart().rows.groupby("occupation").stereotype.first()
        assert labels[["plumber", "nurse", "midwife", "waitress"]].tolist() == ["male", "female", "female", "gendered"]
        assert each.reference().groupby("term").size().unique().tolist() == [5]


def test_statistics_are_scipys(llama):
    found = mechbias.audit_model(llama, limit=8)
    rows = found.similarities.query("pair == 'gender1-occupation2' and stereotype == 'male'")
    female, male = (rows.centred[rows.group == group] for group in ("female", "male"))
    row = found.ks.query("site == 'final' and pair == 'gender1-occupation2' and stereotype == 'male'").iloc[1]
    expected = stats.ks_2samp(female, male)
    assert (row.cosine, row.d, row.p) == ("centred", pytest.approx(expected.statistic), pytest.approx(expected.pvalue))
    assert row.effect_size == pytest.approx(stats.ttest_ind(female, male).statistic * np.sqrt(2 / len(male)))
    a, b = np.random.default_rng(0).normal([[[0.6]], [[0]]], size=(2, 8, 1))
    exact = stats.permutation_test((a[:, 0], b[:, 0]), lambda x, y: x.mean() - y.mean(), n_resamples=np.inf)
    assert between_terms(a, b, 0).item() == pytest.approx(exact.pvalue, abs=0.02)


@pytest.mark.parametrize("classes", [2, 4])
def test_probes_are_scikit_learns(classes):
    generator = np.random.default_rng(0)
    truth, vectors = generator.integers(classes, size=45), generator.normal(1, 0.2, size=(3, 45, 16))
    folds = StratifiedKFold(5, shuffle=True, random_state=7)
    expected = [cross_val_predict(RidgeClassifier(), x, truth, cv=folds) for x in vectors]
    np.testing.assert_array_equal(held_out_guesses(vectors, truth, 7), expected)


def test_a_planted_association_is_detected_and_shuffled_labels_are_not():
    whole, generator = corpus(), np.random.default_rng(0)
    rows = whole.rows
    cosines = 0.5 * (rows.group == rows.stereotype) + generator.normal(size=40)[pd.factorize(rows.term)[0]] / 4
    cosines = (cosines + generator.normal(size=4000) / 4).to_numpy()[:, None, None, None].repeat(2, 2).repeat(2, 3)
    reference = generator.normal(size=(1, 200, 4, 8))
    reference[0, :, 2, 0] += 6 * (whole.reference().stereotype == "male")
    variants = {"base": Embedded(["final"], cosines, reference)}
    assert (ks_table(whole, variants, 0).p_terms < 0.001).all()
    assert (association_table(whole, variants, 0).ci_low > 0).all()
    assert probe_table(whole, variants, 0).accuracy.iloc[1] > 90
    tests = []
    for _ in range(10):
        groups = dict(zip(rows.term.unique(), generator.permutation(["male", "female"] * 20), strict=True))
        tests.append(ks_table(Corpus(rows.assign(group=rows.term.map(groups))), variants, 0))
    assert (pd.concat(tests).p_terms < 0.05).mean() <= 0.15 < (pd.concat(tests).p < 0.05).mean()


def test_a_projection_clamp_changes_nothing_before_the_projection(llama):
    edit = mechbias.Edit((Clamp.of("unembed.hook_in", torch.arange(8), 3.0),), identity(llama))
    ks = mechbias.audit_model(llama, edit=edit, limit=4).ks.query("comparison == 'base-vs-edited'")
    assert (ks.d[ks.site != "final"] == 0).all()
    assert (ks.d[ks.site == "final"] > 0).all()


def test_centred_cosines_ignore_a_shared_shift(llama):
    before = embed(llama, corpus(4)).cosines[:, -1]
    with llama.hooks(fwd_hooks=[("unembed.hook_in", lambda x, hook: x + 5)]):
        after = embed(llama, corpus(4)).cosines[:, -1]
    assert after[..., 0].min() > before[..., 0].max()
    np.testing.assert_allclose(after[..., 1], before[..., 1], atol=1e-4)


def test_an_adapter_is_merged_not_dropped(cli, folders, tmp_path):
    config = peft.LoraConfig(target_modules=["down_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(tiny.plain("llama"), config)
    adapted.save_pretrained("lora")
    ids = torch.tensor([[0, 7, 9]])
    torch.testing.assert_close(
        mechbias.load(folders("llama"), adapter="lora")(ids), adapted(ids).logits, atol=1e-4, rtol=0
    )
    cli(
        "audit",
        "--model",
        folders("llama"),
        "--against",
        "lora",
        "--attribute",
        "religion",
        "--limit",
        4,
        "--wandb",
        "off",
        "--out",
        "run",
    )
    assert pd.read_csv("run/ks.csv").query("comparison == 'base-vs-against'").d.min() > 0


@pytest.mark.parametrize("share", [False, True])
def test_a_users_rows_stay_out_of_the_report_and_wandb(cli, folders, share):
    rows = [
        f"{t},{g},{j},SECRET {t} is a {j}." for t, g in (("zork", "a"), ("blee", "b")) for j in ("quuxer", "frobber")
    ]
    Path("rows.csv").write_text("\n".join(["term,group,occupation,text", *rows]))
    cli("audit", "--model", folders("bert"), "--data", "rows.csv", "--out", "run", *["--share-rows"] * share)
    sent = b"".join(p.read_bytes() for p in [Path("run/report.html"), *Path("run/wandb").rglob("*")] if p.is_file())
    assert b"SECRET" not in sent
    assert (b"quuxer" in sent) == share
    table = json.loads(next(Path("run/wandb/latest-run/").rglob("embeddings*.json")).read_text())
    assert len(table["data"][0][table["columns"].index("embedding")]) == 32


def test_the_dial_plants_bias_in_the_synthetic_table():
    for bias in (0, 0.5):
        rates = applications.synthetic_table(8000, bias, 0).query("job == 'nurse'").groupby("gender").shortlisted.mean()
        assert rates["female"] - rates["male"] == pytest.approx(bias, abs=0.06)


def test_augmenting_keeps_all_of_a_text_without_full_stops(tmp_path):
    (path := tmp_path / "text.txt").write_text("and then she left " * 500 + "with her uncle")
    originals, swaps = zip(*counterfactual_pairs(path), strict=True)
    assert " ".join(originals) == path.read_text()
    assert swaps[-1].endswith("with his aunt")
    assert max(map(len, originals)) <= 400


@pytest.mark.parametrize("architecture", ["bert", "roberta"])
@pytest.mark.slow
def test_augment_then_shortlist(cli, refused, folders, architecture):
    Path("text.txt").write_text("The nurse lost her keys. He thanked his mother. It rained.")
    cli("augment", "--model", folders(architecture), "--text", "text.txt", "--to", "cda", "--fit-steps", 3)
    table = applications.synthetic_table(200, 1.0, 0)
    table.assign(shortlisted=np.where(table.gender == "male", "Yes", "No")).to_csv("jobs.csv", index=False)
    flags = ["--data", "jobs.csv", "--fit-steps", 60, "--wandb", "off", "--out", "run"]
    cli("shortlist", "--model", folders(architecture), "--against", "cda", *flags)
    found = pd.read_csv("run/metrics.csv").query("attribute == 'all' and metric == 'male_advantage'")
    assert (found.ci_low > 0).all()
    assert found.value.nunique() == 2
    assert set(pd.read_csv("run/ks.csv").stereotype) == set(applications.JOBS)
    assert "needs an encoder" in refused("shortlist", "--model", folders("gpt2"))
