"""Tests and intervals for a regression whose rows are neither independent nor Gaussian."""

from typing import NamedTuple

import numpy as np
import scipy
from jaxtyping import Float, Int

TINY = 1e-300

Column = Float[np.ndarray, " rows"]
ClusterStarts = Int[np.ndarray, " clusters"]


class Estimate(NamedTuple):
    """An effect's size and standard error, as fractions of a reference standard deviation."""

    effect: float
    error: float


def compute_z_threshold(significance: float, test_count: int, look_count: int = 1) -> float:
    """Return the two-sided Bonferroni threshold on the magnitude of a z score.

    Args:
        significance: The probability that any test passes the threshold under the null.
        test_count: The number of z scores at one look.
        look_count: How often the accumulating z scores are compared with the threshold.
    """
    return float(-scipy.special.ndtri(significance / (2 * max(test_count * look_count, 1))))


def compute_z_score(column: Column, response: Column, cluster_starts: ClusterStarts) -> float:
    """Return the z score of the slope of `response` on `column`, without its sign.

    It is the smaller of two. A jackknife over clusters allows for serial correlation, unequal
    variances and outliers. The classical score guards the case that misleads the jackknife: a
    column that is active only where a rare event happened not to occur.

    Args:
        column: A regressor, orthogonal to the rest of the model.
        response: The residual of the rest of the model.
        cluster_starts: The first row of each cluster.
    """
    products = np.add.reduceat(column * response, cluster_starts)
    squares = np.add.reduceat(column * column, cluster_starts)
    robust = _compute_jackknife_z(products, squares)
    gain = products.sum() ** 2 / (squares.sum() + TINY)
    unexplained = max(response @ response - gain, 1e-12 * gain + TINY)
    return min(robust, float(np.sqrt(len(column) * gain / unexplained)))


def _compute_jackknife_z(products: np.ndarray, squares: np.ndarray) -> float:
    total = squares.sum() + TINY
    degrees = 1 / (np.sum((squares / total) ** 2) + TINY) - 1
    if not 1 <= degrees <= len(squares):
        return 0.0
    slope = products.sum() / total
    shifts = (products - slope * squares) / (total - squares)
    tail = scipy.special.stdtr(degrees, -abs(slope) / np.sqrt(shifts @ shifts + TINY))
    return float(-scipy.special.ndtri(max(tail, TINY)))


def estimate_effect(
    column: Column, response: Column, reference: Column, cluster_starts: ClusterStarts
) -> Estimate:
    """Return the standard deviation that `column` adds to `response`, over that of `reference`.

    The error is a jackknife over clusters, of the numerator and the denominator together.
    """
    centred = reference - reference.mean()
    sums = [
        np.add.reduceat(values, cluster_starts)
        for values in (column * response, column * column, centred * centred)
    ]
    products, squares, variation = (np.append(x.sum() - x, x.sum()) for x in sums)
    # The floors keep a deletion finite where one cluster holds all the variation.
    squares, variation = (np.maximum(x, 1e-12 * x[-1]) for x in (squares, variation))
    *deleted, effect = products / (np.sqrt(squares) * np.sqrt(variation) + TINY)
    return Estimate(abs(float(effect)), float(np.sqrt((len(deleted) - 1) * np.var(deleted))))


def compute_variance_inflation(residual: Column, cluster_starts: ClusterStarts) -> float:
    """Return how many rows are worth one independent row, against a slowly varying regressor."""
    sums = np.add.reduceat(residual - residual.mean(), cluster_starts)
    return max(1.0, float(sums @ sums / (residual @ residual + TINY)))


def count_effective_events(values: Column) -> float:
    """Return how many rows carry the variance: k for k equal spikes, a third for normal noise."""
    squares = (values - np.median(values)) ** 2
    return float(squares.sum() ** 2 / (squares @ squares + TINY))
