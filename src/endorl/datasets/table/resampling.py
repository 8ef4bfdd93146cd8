"""Put samples with times of their own on one grid. Each value holds until the next sample."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from endorl.datasets.table.segmentation import GAP_RATIO, MIN_REGULAR_FRACTION
from endorl.datasets.table.table_reader import check_size

# Where rows are written on change, a silence of this many long intervals is an outage.
OUTAGE_RATIO = 10


def is_regular(times: np.ndarray) -> bool:
    """Return whether the sorted `times` are mostly one interval apart."""
    intervals = np.diff(times)
    if len(intervals) < OUTAGE_RATIO:
        return False
    median = np.median(intervals)
    is_usual = np.abs(intervals - median) < (GAP_RATIO - 1) * median
    return bool(is_usual.mean() >= MIN_REGULAR_FRACTION)


def compute_interval(times: np.ndarray) -> float:
    """Return the sampling interval behind the sorted `times`, of which many may be left out."""
    intervals = np.diff(times)
    intervals = intervals[intervals > 0]
    if not len(intervals):
        return np.inf
    typical = np.quantile(intervals, 0.5 if is_regular(times) else 0.1, method="lower")
    # The mean cancels the jitter of consecutive timestamps.
    return float(f"{intervals[np.abs(intervals / typical - 1) < GAP_RATIO - 1].mean():.4g}")


def create_grid(
    tag_times: Sequence[np.ndarray], action_times: np.ndarray
) -> tuple[np.ndarray, float]:
    """Return evenly spaced times that cover the log except for its outages, and their interval.

    Args:
        tag_times: The sorted times of each column's samples.
        action_times: Those of the first action. The grid is in phase with them, and no slower.
    """
    intervals = [x for x in map(compute_interval, tag_times) if x < np.inf] or [1.0]
    interval = min(compute_interval(action_times), np.quantile(intervals, 0.5, method="lower"))
    phases = np.exp(2j * np.pi * (action_times - action_times[0]) / interval)
    origin = action_times[0] + round(np.angle(phases.mean()) / (2 * np.pi), 2) * interval
    cells = np.unique(
        np.concatenate([np.unique(((x - origin) / interval).round()) for x in tag_times])
    )
    lengths = np.diff(cells, append=cells[-1] + 1).astype(np.int64)
    usual_length = np.quantile(lengths, MIN_REGULAR_FRACTION)
    lengths[lengths > (OUTAGE_RATIO * usual_length if usual_length > 1 else 1)] = 1
    check_size(int(lengths.sum()), len(tag_times))
    offsets = np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)
    return origin + interval * (cells.repeat(lengths) + offsets), float(interval)


def match_samples(sample_times: np.ndarray, times: np.ndarray, jitter: float = 0.0) -> np.ndarray:
    """Return, for each of the sorted `times`, the index of the latest sample, or -1 if it is stale.

    A regular sample is stale once the next is overdue. One that was logged on change never is.

    Args:
        sample_times: In increasing order.
        times: The times to read at.
        jitter: A sample may be this much late, or half of its own interval if that is less.
    """
    interval = compute_interval(sample_times)
    margin = min(jitter, interval / 2)
    samples = pl.DataFrame({"time": sample_times - margin}).with_row_index()
    tolerance = GAP_RATIO * interval if is_regular(sample_times) else None
    matches = pl.DataFrame({"time": times}).join_asof(samples, on="time", tolerance=tolerance)
    return matches["index"].cast(pl.Int64).fill_null(-1).to_numpy()


def format_interval(interval: float, *, is_seconds: bool) -> str:
    """Return a phrase such as "every 60 s"."""
    return f"every {interval:g}{' s' if is_seconds else ''}"
