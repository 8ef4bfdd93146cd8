"""Intervals of an improvement that cover both the choice of rows and the models' uncertainty."""

from collections.abc import Collection

import numpy as np
import scipy

from endorl.offline.results import Estimate

RESAMPLE_COUNT = 200
BLOCK_COUNT = 10
"""The blocks count as independent, so each must outlast a plant's slow disturbances."""


def estimate_mean(gains: np.ndarray, counts: np.ndarray, rng: np.random.Generator) -> Estimate:
    """Return the ratio of the sum of `gains` to that of `counts`, with its 95% interval.

    Args:
        gains: The change of the reward, with axes (member of an ensemble, consecutive item).
        counts: The number of logged steps in each item.
        rng: Resamples blocks of items.
    """
    starts = np.unique(np.arange(BLOCK_COUNT) * len(counts) // BLOCK_COUNT)
    gains, counts = (np.add.reduceat(x.astype(float), starts, axis=-1) for x in (gains, counts))
    weights = rng.dirichlet(np.ones(len(starts)), RESAMPLE_COUNT).T
    # Dirichlet weights alone understate the variance of a mean by (n - 1) / (n + 1).
    correction = np.sqrt((len(starts) + 1) / max(len(starts) - 1, 1))
    weights = (weights - 1 / len(starts)) * correction + 1 / len(starts)
    median = float(np.median(gains.sum(axis=1) / counts.sum()))
    deviations = gains @ weights / (counts @ weights) - median
    sample_size = min(len(starts), len(gains) if len(gains) > 1 else len(starts))
    quantile = scipy.special.stdtrit(max(sample_size - 1, 1), 0.975)
    # One deviation for each side, since a model in which the loop is unstable lies far below.
    below, above = (np.sqrt(2 * np.mean(x.clip(0) ** 2)) for x in (-deviations, deviations))
    return Estimate(median, float(median - quantile * below), float(median + quantile * above))


def combine_estimates(estimates: Collection[Estimate]) -> Estimate:
    """Return the mean of `estimates`, with the smallest interval that holds each of theirs."""
    return Estimate(
        float(np.mean([x.improvement for x in estimates])),
        min(x.low for x in estimates),
        max(x.high for x in estimates),
    )
