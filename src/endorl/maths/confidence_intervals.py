"""Aggregates over seeds, with 95% confidence intervals."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy

RESAMPLE_COUNT = 2_000


def compute_ci_half_width(values: np.ndarray) -> np.ndarray:
    """Return the half-width of Student's 95% interval of the mean over axis 0; 0 for one value."""
    count = len(values)
    if count < 2:
        return np.zeros(values.shape[1:])
    return scipy.special.stdtrit(count - 1, 0.975) * values.std(axis=0, ddof=1) / count**0.5


def compute_iqm(values: np.ndarray) -> np.ndarray:
    """Return the IQM along the last axis. A value that spans a quartile has a fractional weight."""
    count = values.shape[-1]
    weights = np.diff((np.arange(count + 1) / count).clip(0.25, 0.75))
    return 2 * np.sort(values, axis=-1) @ weights


def bootstrap_iqm(strata: Sequence[np.ndarray]) -> dict[str, Any]:
    """Compute the IQM of all values in `strata`, with a stratified bootstrap interval.

    Returns:
        "iqm", and "interval": the 95% bounds, or None if a stratum has only one value.
    """
    rng, interval = np.random.default_rng(0), None
    if min(map(len, strata)) > 1:
        resamples = np.hstack(
            [rng.choice(stratum, (RESAMPLE_COUNT, len(stratum))) for stratum in strata]
        )
        interval = np.percentile(compute_iqm(resamples), [2.5, 97.5]).tolist()
    return {"iqm": float(compute_iqm(np.concatenate(strata))), "interval": interval}
