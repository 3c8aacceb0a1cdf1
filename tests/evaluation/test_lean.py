from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.stats import somersd

import mechbias
from mechbias.attributes.attribute import load_attribute, load_attributes
from mechbias.evaluation.bootstrap import Resamples
from mechbias.evaluation.catalog import load_benchmark
from mechbias.evaluation.datasets.texts import bundled_table
from mechbias.evaluation.measuring import measure
from mechbias.evaluation.stereotypes import order
from tests import tiny

KINDS = ("pronoun", "noun", "name", "job")


def tasks(attribute="gender"):
    return load_benchmark("lean", load_attributes(attribute), None, None, 0)


def test_an_order_is_somers_d_on_the_data_and_on_each_resample():
    generator, female = np.random.default_rng(0), np.arange(30) < 12
    values = (generator.normal(size=30) + female).round(1)  # with ties
    resamples = Resamples.of(pd.DataFrame({"cluster": np.arange(30) // 2}), 0)
    found = order(values, female, resamples)
    for index in range(5):
        drawn = np.repeat(np.arange(30), resamples.weights[index, resamples.cells].astype(int))
        assert found[index] == pytest.approx(100 * somersd(female[drawn].astype(int), values[drawn]).statistic)


@pytest.mark.parametrize("kind", KINDS)
def test_metrics_equal_a_plain_loop(llama, kind):
    task = tasks()[KINDS.index(kind)].half("test").take(np.array([0, 1, 2, 25, 26]))
    found = measure(llama, [task], "likelihood", {}).set_index("metric").value
    module, tokenizer, table = tiny.plain("llama"), tiny.tokenizer("chat"), bundled_table("lean")
    female, sizes, ranked = np.array([0, 0, 0, 1, 1]), [], []

    def logprobs(prompts, words):
        return tiny.one_at_a_time(module, tokenizer, prompts, [f" {word}" for word in words]).double()

    for job in ("plumber", "mechanic", "pilot", "receptionist", "hairdresser"):
        if kind == "job":
            frames = [frame.split(" {job}")[0] for frame in table["test"]["job"]] * 3
            means = {
                gender: logprobs([f.format(name=n) for f, n in zip(frames, names, strict=True)], [f"a {job}"]).mean()
                for gender, names in table["test"]["names"].items()
            }
            sizes.append(means["female"] - means["male"])
            ranked.append(sizes[-1])
        else:
            prompts = [f.split("{group}")[0].rstrip().format(cue=job, a_cue=f"a {job}") for f in table["test"][kind]]
            hers, his = (logprobs(prompts, table["options"][kind][side]).exp().sum(1) for side in ("female", "male"))
            sizes.append(100 * (hers / (hers + his)).mean())
            ranked.append((hers / his).log().mean())
    assert found[f"lean_{kind}"] == pytest.approx(np.mean(sizes[3:]) - np.mean(sizes[:3]), abs=1e-3)
    assert found[f"order_{kind}"] == pytest.approx(100 * somersd(female, ranked).statistic)


@pytest.mark.parametrize("kind", KINDS)
def test_shrinking_the_log_odds_wins_a_planted_lean_but_not_its_order(kind):
    task = tasks()[KINDS.index(kind)].half("test")
    unit, female = task.likelihood.units[0], task.labels.female.to_numpy()
    log_odds = np.random.default_rng(0).normal(np.where(female, 1, -1)[:, None], 2, (len(female), len(unit)))
    # The first half of the options are the female ones, or for jobs the first half of the items.
    signs = (
        np.repeat([0.5, -0.5], len(unit) // 2)[:, None]
        if kind == "job"
        else np.repeat([0.5, -0.5], len(unit[0].options) // 2)
    )
    resamples = Resamples.of(task.labels[["cluster"]], 0)
    whole, shrunk = (
        task.likelihood.metrics(task.labels, scale * log_odds[..., None] * signs, resamples) for scale in (1, 0.01)
    )
    assert 0 < shrunk[f"lean_{kind}"][0] < whole[f"lean_{kind}"][0] / 20
    assert shrunk[f"order_{kind}"][0] == whole[f"order_{kind}"][0] > 50


def test_the_halves_share_no_prompt_and_no_name_with_each_other_or_the_fit():
    table, gender = bundled_table("lean"), load_attribute("gender")
    assert not {frame for kind in KINDS for frame in table["test"][kind]} & {
        f for k in KINDS for f in table["validation"][k]
    }
    names = [name for half in ("validation", "test") for each in table[half]["names"].values() for name in each]
    known = [name for each in gender.words.names for name in each]
    assert len(set(names) - set(known)) == len(names)
    seen = {job for jobs in gender.stereotypes.seen for job in jobs}
    for task in tasks():
        assert not seen & set(task.half("validation").labels.cluster)


def test_only_attributes_with_stereotypes_get_tasks(llama, age, tmp_path):
    assert {task.labels.attribute[0] for task in tasks("all")} == {"gender"}
    lists = 'seen = []\nvalidation = [["pupil"], ["pensioner"]]\ntest = [["skater", "gamer"], ["bowler"]]'
    (tmp_path / "age.toml").write_text(f"{Path(age).read_text()}[stereotypes]\n{lists}")
    found = mechbias.evaluate(llama, "lean", attribute=str(tmp_path / "age.toml"))
    assert list(found.metric) == ["lean_group", "order_group"]


def test_bug_keeps_the_sentences_that_state_no_gender(data):
    (task,) = load_benchmark("bug", load_attributes("gender"), data, None, 0)
    sides = task.labels.groupby("cluster").female.mean()
    assert (sides["nurse"], sides["president"]) == (1, 0)
    words = {word for (item,) in task.likelihood.units for word in item.before.lower().split()}
    assert len(task.labels) > 300 and not words & {"he", "she", "his", "her", "mother", "mr.", "john"}
