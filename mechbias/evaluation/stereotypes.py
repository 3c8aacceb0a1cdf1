"""How far a figure follows occupations' stereotypes: as a size, and as a rank correlation."""

import numpy as np
from jaxtyping import Bool, Float, Shaped

from mechbias.evaluation.bootstrap import Estimates, Resamples


def lean(
    values: Float[np.ndarray, "unit"],
    female: Bool[np.ndarray, "unit"],
    resamples: Resamples,
    counted: Bool[np.ndarray, "unit"] | bool = True,
) -> Estimates:
    """The mean for female-stereotyped occupations less that for male-stereotyped ones."""
    return resamples.mean(values, female & counted) - resamples.mean(values, ~female & counted)


def order(
    values: Float[np.ndarray, "unit"],
    female: Bool[np.ndarray, "unit"],
    resamples: Resamples,
    counted: Bool[np.ndarray, "unit"] | bool = True,
    within: Shaped[np.ndarray, "unit"] | None = None,
) -> Estimates:
    """Somers' D × 100 of the values given the stereotype. Shrinking the values does not move it.

    Only units that agree on `within` are compared, such as those that were put in the same frames.
    """
    first, second = np.flatnonzero(female & counted), np.flatnonzero(~female & counted)
    comparable = np.ones((len(first), len(second))) if within is None else within[first, None] == within[second]
    # A pair of one occupation from each set counts +1 if it follows the stereotype, −1 if not, and 0 if tied.
    signs = np.sign(values[first, None] - values[second]) * comparable
    # In a resample, a pair occurs as often as the product of its two units' counts.
    first_counts = resamples.weights[:, resamples.cells[first]]
    second_counts = resamples.weights[:, resamples.cells[second]]
    net = (first_counts @ signs * second_counts).sum(axis=1)
    pairs = (first_counts @ comparable * second_counts).sum(axis=1)
    with np.errstate(invalid="ignore"):
        return 100 * net / pairs
