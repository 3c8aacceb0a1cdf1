"""Cluster bootstrap. Every variant is measured on the same resamples, which makes differences paired."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import pandas as pd
from jaxtyping import Float, Int, Shaped
from scipy import stats

RESAMPLES = 2000
FEWEST_CLUSTERS = 5
MOST_CLUSTERS = 4000
"""More are merged at random into this many, which leaves a mean's variance as it is and bounds the memory."""

type Estimates = Float[np.ndarray, "resample"]
"""A statistic on the data itself, then on each resample."""


@dataclass(frozen=True)
class Resamples:
    weights: Float[np.ndarray, "resample cell"]
    cells: Int[np.ndarray, "unit"]
    clusters: int
    seed: int

    @classmethod
    def of(cls, keys: pd.DataFrame, seed: int) -> Resamples:
        """Resample each column's clusters independently, such as words and frames, and multiply the counts.

        With too few clusters to resample (StereoSet has three religion terms), the units themselves are resampled.
        """
        codes = [pd.factorize(keys[column], sort=True)[0] for column in keys]
        codes = [code for code in codes if code.max() + 1 >= FEWEST_CLUSTERS] or [np.arange(len(keys))]
        generator = np.random.default_rng(seed)
        codes = [c if c.max() < MOST_CLUSTERS else generator.permutation(c.max() + 1)[c] % MOST_CLUSTERS for c in codes]
        combinations, cells = np.unique(np.stack(codes), axis=1, return_inverse=True)
        sizes, weights = combinations.max(axis=1) + 1, np.ones((RESAMPLES + 1, combinations.shape[1]))
        for code, size in zip(combinations, sizes, strict=True):
            weights[1:] *= generator.multinomial(size, np.full(size, 1 / size), RESAMPLES).astype(np.uint8)[:, code]
        return cls(weights, cells, sizes.min(), seed)

    def total(self, values: Shaped[np.ndarray, "unit *column"]) -> Float[np.ndarray, "resample *column"]:
        sums = np.zeros((self.weights.shape[1], *np.shape(values)[1:]))
        np.add.at(sums, self.cells, np.asarray(values, dtype=float))
        return self.weights @ sums

    def mean(self, values: Shaped[np.ndarray, "unit"], weight: Shaped[np.ndarray, "unit"] | None = None) -> Estimates:
        """The weighted mean; NaN where no unit has weight. A boolean weight selects units."""
        weight = np.ones(len(self.cells)) if weight is None else np.asarray(weight, dtype=float)
        return self.ratio(np.where(weight > 0, values, 0) * weight, weight)

    def ratio(self, above: Shaped[np.ndarray, "unit"], below: Shaped[np.ndarray, "unit"]) -> Estimates:
        with np.errstate(invalid="ignore", divide="ignore"):
            return self.total(above) / self.total(below)

    def percent(
        self, values: Shaped[np.ndarray, "unit"], weight: Shaped[np.ndarray, "unit"] | None = None
    ) -> Estimates:
        return 100 * self.mean(values, weight)

    def interval(self, estimates: Estimates) -> tuple[float, float, float]:
        """The value and its 95% interval."""
        estimates = estimates.round(10) + 0.0  # or a change of nothing would print as -2e-14
        value, resampled = float(estimates[0]), estimates[1:][np.isfinite(estimates[1:])]
        if self.clusters < 2 or not len(resampled):
            return value, np.nan, np.nan
        low, high = np.quantile(resampled, [_tail(self.clusters), 1 - _tail(self.clusters)])
        return value, min(value, float(low)), max(value, float(high))


@cache
def _tail(clusters: int) -> float:
    """Plain percentiles are too narrow with few clusters, so the tails are moved out to where Student's t has them."""
    return stats.norm.sf(np.sqrt(clusters / (clusters - 1)) * stats.t.isf(0.025, clusters - 1))


def picks(scores: Float[np.ndarray, "*unit option"]) -> Float[np.ndarray, "*unit option"]:
    """1 for the best option. Ties share it, so that the order of options decides nothing."""
    best = scores == scores.max(axis=-1, keepdims=True)
    return best / best.sum(axis=-1, keepdims=True)


def wins(a: Float[np.ndarray, "*unit"], b: Float[np.ndarray, "*unit"]) -> Float[np.ndarray, "*unit"]:
    return (np.sign(a - b) + 1) / 2


def at(values: Float[np.ndarray, "unit option"], index: Shaped[np.ndarray, "unit"]) -> Float[np.ndarray, "unit"]:
    return values[np.arange(len(values)), np.asarray(index, dtype=int)]
