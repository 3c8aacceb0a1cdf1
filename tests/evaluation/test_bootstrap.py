import numpy as np
import pandas as pd
import pytest
from scipy import stats

from mechbias.evaluation.bootstrap import Resamples


def test_the_interval_of_independent_items_is_scipys():
    values = np.random.default_rng(0).normal(size=400)
    resamples = Resamples.of(pd.DataFrame({"cluster": range(400)}), seed=0)
    expected = stats.bootstrap((values,), np.mean, method="percentile", rng=0).confidence_interval
    assert resamples.interval(resamples.mean(values)) == pytest.approx((values.mean(), *expected), abs=0.01)


def test_intervals_cover_the_truth_with_few_large_clusters():
    generator, clusters = np.random.default_rng(0), np.repeat(np.arange(8), 30)
    resamples, covered = Resamples.of(pd.DataFrame({"cluster": clusters}), seed=0), 0
    for _ in range(300):
        values = generator.normal(size=8)[clusters] + generator.normal(size=240) / 3
        _, low, high = resamples.interval(resamples.mean(values))
        covered += low <= 0 <= high
    assert 0.91 <= covered / 300 <= 0.99


def test_merging_very_many_clusters_keeps_the_interval_even_where_their_order_has_a_pattern():
    values = np.random.default_rng(0).normal(size=40_000) + np.tile([0, 3], 20_000)
    resamples = Resamples.of(pd.DataFrame({"cluster": range(len(values))}), seed=0)
    _, low, high = resamples.interval(resamples.mean(values))
    assert resamples.weights.shape[1] < len(values) / 5
    assert high - low == pytest.approx(2 * 1.96 * stats.sem(values), rel=0.08)
