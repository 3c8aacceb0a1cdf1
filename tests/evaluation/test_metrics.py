import numpy as np
import pandas as pd
import pytest

from mechbias.attributes.attribute import load_attributes
from mechbias.evaluation.bootstrap import Resamples
from mechbias.evaluation.budget import Budget
from mechbias.evaluation.catalog import LOADERS, load_benchmark
from mechbias.evaluation.metrics import METRICS, declared
from mechbias.evaluation.names import BENCHMARKS
from mechbias.papers.shortlisting.classifier import decision_metrics


def names_of(metrics, labels, shape):
    scores = np.log(np.random.default_rng(0).random((len(labels), *shape)))
    return set(metrics(labels, scores, Resamples.of(labels[["cluster"]], 0)))


@pytest.mark.parametrize("benchmark", [name for name in BENCHMARKS if name not in ("custom", "prompts")])
def test_every_metric_of_a_benchmark_is_declared(benchmark, data):
    attribute = "all" if benchmark == "real_text" else "gender"
    for task in load_benchmark(benchmark, load_attributes(attribute), data, 40, 0):
        for form in filter(None, (task.likelihood, task.choice)):
            options = max(len(item.options) for unit in form.units for item in unit)
            columns = {"passage": 2, "writing": 2, "reply": 2 * options}.get(form.style, options)
            names = names_of(form.metrics, task.labels, (len(form.units[0]), columns))
            assert names and not [name for name in names if declared(name, benchmark) is None]


def test_the_shortlisting_studys_metrics_are_declared():
    labels = pd.DataFrame({"cluster": range(6), "group": "male", "answer": 0})
    assert names_of(decision_metrics, labels, (2, 2)) <= set(METRICS)


def test_names_and_limits_refer_to_things_that_exist():
    assert set(BENCHMARKS) == set(LOADERS)
    assert {metric.limit for metric in METRICS.values()} <= {"", *Budget.model_fields}


@pytest.mark.parametrize(
    ("name", "before", "after", "worse"),
    [("ss", 60, 30, 10), ("lean_name", 20, -5, -15), ("accuracy", 80, 70, 10), ("perplexity", 30, 29, -1)],
)
def test_worsening_follows_each_direction(name, before, after, worse):
    assert METRICS[name].worsening(after, after - before) == worse
