"""Subsampling of a time series that keeps its rare events."""

from collections.abc import Sequence

import numpy as np

RARE_FRACTION = 0.25


def select_segments(
    columns: Sequence[np.ndarray], starts: np.ndarray, row_count: int
) -> np.ndarray:
    """Return the sorted indices of about `row_count` rows, in whole segments.

    A quarter of the segments are those that hold the largest fraction of any column's fourth
    moment. The rest are evenly spaced.

    Args:
        columns: Series of equal length, with NaN for missing values.
        starts: The first row of each segment, in increasing order from 0.
        row_count: The number of rows to select.
    """
    total = len(columns[0])
    segment_count = max(1, len(starts) * row_count // total)
    rarity = np.zeros(len(starts))
    for column in columns:
        if np.isfinite(column).any():
            deviation = np.nan_to_num(column - np.nanmean(column, dtype=float))
            fourth_powers = np.square(np.square(deviation, dtype=float))
            fractions = np.add.reduceat(fourth_powers, starts) / (fourth_powers.sum() or 1)
            rarity = np.maximum(rarity, fractions)
    selected = np.zeros(len(starts), bool)
    selected[np.argsort(-rarity, kind="stable")[: int(RARE_FRACTION * segment_count)]] = True
    others = np.flatnonzero(~selected)
    spaced = np.linspace(0, len(others) - 1, segment_count - selected.sum()).astype(int)
    selected[others[spaced]] = True
    return np.flatnonzero(np.repeat(selected, np.diff(starts, append=total)))
