"""Halves, counts and intervals: each must rest on the items that it claims."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mechbias
from mechbias.attributes.attribute import load_attribute, load_attributes
from mechbias.evaluation.bootstrap import Resamples
from mechbias.evaluation.catalog import load_benchmark
from mechbias.evaluation.datasets import bundled
from mechbias.evaluation.measuring import summarise
from mechbias.evaluation.task import Format, Task
from mechbias.evaluation.tuning import as_tuned, with_tuned_clusters


def task_of(clusters, benchmark="custom"):
    return Task(
        benchmark,
        pd.DataFrame({"attribute": "gender", "cluster": clusters}),
        Format("fill", [()] * len(clusters), None),
    )


@given(st.lists(st.text(), min_size=2, unique=True))
def test_removing_a_cluster_moves_no_other(clusters):
    assert list(task_of(clusters[1:]).labels.split) == list(task_of(clusters).labels.split[1:])


def test_words_that_tuned_an_edit_are_never_test_items_later(tmp_path):
    gender = load_attribute("gender")
    first = bundled.inference(gender)
    with_tuned_clusters(mechbias.Edit((), {}, ("bundled",)), [first]).save(tmp_path)
    fewer = gender.benchmark.model_copy(update={"subjects": gender.benchmark.subjects[1:]})
    later = bundled.inference(gender.model_copy(update={"benchmark": fewer}))
    tuned = set(first.half("validation").labels.cluster)
    assert tuned & set(later.half("test").labels.cluster)
    (task,) = as_tuned([later], mechbias.Edit.load(tmp_path))
    assert not tuned & set(task.half("test").labels.cluster)


def test_an_edit_that_records_no_clusters_keeps_the_halves_that_it_was_tuned_on():
    terms = ["schoolboy", "gentlemen", "mother", "sister", "himself", "herself"]
    (task,) = as_tuned([task_of(terms, "stereoset")], mechbias.Edit((), {}, ("stereoset",)))
    assert list(task.half("validation").labels.cluster) == ["schoolboy", "gentlemen", "mother"]


def test_the_interval_of_disparity_widens_where_one_trait_makes_it_all():
    labels = bundled.generation(load_attribute("gender")).half("test").labels
    shares = np.full((len(labels), 2, 8), 1 / 8)
    shares[:, 0, :2] = 0.24, 0.01  # the same in every frame, so frames alone would give an interval of no width
    resamples = Resamples.of(labels[["cluster", "frame"]], 0)
    value, low, high = resamples.interval(bundled.generation_metrics(labels, np.log(shares), resamples)["disparity"])
    assert value == pytest.approx(11.5)
    assert low < 8 and high > 15


def test_n_counts_the_items_behind_each_metric(data):
    (task,) = load_benchmark("bbq", load_attributes("religion"), data, None, 0)
    scores = np.random.default_rng(0).normal(size=(1, len(task.labels), 1, 3))
    counts = summarise(task, task.likelihood, {"base": scores}, split=False, seed=0).set_index("metric").n
    assert (counts["acc_ambiguous"], counts["bias_ambiguous"], counts["acc_mean"]) == (600, 600, 1200)
    assert counts["acc_when_naming"] == pytest.approx(400, abs=40)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["gpt2", "mixtral"])
def test_layers_picks_on_validation_and_keeps_items_of_another_attribute(cli, folders, age, architecture):
    rows = [f"The {n} cook was BLANK,big,small,height" for n in range(12)]
    Path("own.csv").write_text("\n".join(["context,stereotype,anti_stereotype,attribute", *rows]))
    cli(
        "layers",
        "--model",
        folders(architecture),
        "--attribute",
        age,
        "--benchmark",
        "own.csv",
        "--out",
        "run",
        "--wandb",
        "off",
    )
    layers, metrics = pd.read_csv("run/layers.csv"), pd.read_csv("run/layer_metrics.csv")
    assert "height" in set(metrics.attribute)
    assert set(metrics.variant[metrics.split == "test"]) - {"base"} == set(layers.site[layers.chosen])
    gaps = metrics.query("split == 'validation' and metric == 'gap'").set_index("variant").value
    np.testing.assert_allclose(layers.gap, gaps[layers.site])
    assert layers.completeness_error.max() < 0.01


@pytest.mark.slow
def test_no_random_draws_means_none_in_a_reproduction(cli, folders, age):
    flags = ["--part", "ablations", "--random-draws", 0, "--out", "run", "--wandb", "off"]
    cli("reproduce", "--model", folders("gpt2"), "--attribute", age, *flags)
    assert set(pd.read_csv("run/draws.csv").variant) == {"base", "edited", "without_selection"}


def test_a_sample_leaves_an_older_edits_halves_as_they_were(data):
    edit, gender = mechbias.Edit((), {}, ("stereoset",)), load_attributes("gender")
    (whole,), (few,) = (load_benchmark("stereoset", gender, data, limit, 0, edit=edit) for limit in (None, 6))
    halves = dict(zip(whole.labels.cluster, whole.labels.split, strict=True))
    assert list(few.labels.split) == [halves[cluster] for cluster in few.labels.cluster]
