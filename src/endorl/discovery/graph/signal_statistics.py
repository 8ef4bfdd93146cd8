"""What each signal's own course says about it, before any graph is learnt."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from endorl.discovery.config import (
    CLUSTER_COUNT,
    EXACT_FIT,
    MAX_JOINT_VARIABLES,
    MIN_PERSISTENCE,
    MIN_UNIQUE_VARIANCE,
    REPLAY_WINDOW,
)
from endorl.discovery.design_matrix import NEXT, DesignMatrix, split_into_blocks
from endorl.discovery.regression.screening import LagScreen, normalize_rows

# Pairwise fits are needed to two digits only.
PAIRWISE_ROW_COUNT, PAIRWISE_VALUE_COUNT = 8_000, 1_000_000


@dataclass(frozen=True)
class SignalStatistics:
    """Arrays with one entry per signal."""

    clock_fraction: np.ndarray
    """Of its variance, the fraction that the episode's clock explains."""
    is_timer: np.ndarray
    """At most steps it changes, by an amount that its own past gives exactly."""
    independent_values: np.ndarray
    """About how many independent values it took."""
    missing_fraction: np.ndarray

    @classmethod
    def from_matrix(cls, matrix: DesignMatrix) -> Self:
        """Measure the signals of `matrix`."""
        clock_fraction, independent_values = np.zeros((2, matrix.signal_count))
        is_timer = np.zeros(matrix.signal_count, bool)
        lags = [1, *(x for x in (16, 64, 256) if CLUSTER_COUNT * x <= matrix.age.max(initial=0))]
        for signal in np.flatnonzero(matrix.varies[: matrix.signal_count]):
            values = matrix.values[signal] - matrix.values[signal].mean(dtype=float)
            values /= values.std() or 1
            # An AR(1) signal moves by 2 (1 - rho) a row, and is renewed every 2 / (1 - rho) rows.
            # A smooth signal shows that rate only over longer lags.
            renewals = max(np.sum((values[x:] - values[:-x]) ** 2) / (4 * x) for x in lags)
            current = values[matrix.steps]
            independent_values[signal] = min(
                renewals, np.count_nonzero(current - np.median(current))
            )
            if 2 * matrix.has_peers.sum() > matrix.step_count and np.ptp(current) > 0:
                within_age = matrix.subtract_clock(current)[matrix.has_peers]
                clock_fraction[signal] = 1 - np.mean(within_age**2) / current.var()
            is_timer[signal] = _is_timer(*(values[matrix.get_rows(x)] for x in (1, 0, NEXT)))
        missing = matrix.transitions.is_missing.mean(axis=0)
        return cls(clock_fraction, is_timer, independent_values, missing)

    @property
    def is_clock_function(self) -> np.ndarray:
        """It takes the same value at the same step of every episode."""
        return self.clock_fraction > 1 - EXACT_FIT

    @property
    def is_scheduled(self) -> np.ndarray:
        """It varies mostly with the clock, so adjusting for the clock would hide its effects."""
        return self.clock_fraction > MIN_PERSISTENCE


def _is_timer(previous: np.ndarray, current: np.ndarray, following: np.ndarray) -> bool:
    """A ramp or a sinusoid: its second difference is affine in its value, except where it wraps."""
    curvature = following - 2 * current + previous
    is_smooth = np.abs(curvature) <= np.quantile(np.abs(curvature), 0.75)
    centred, curvature = (x[is_smooth] - x[is_smooth].mean() for x in (current, curvature))
    error = curvature - centred * (centred @ curvature) / (centred @ centred or 1)
    return bool(2 * np.mean(following != current) > 1 and np.median(error**2) < EXACT_FIT)


def compute_unique_variances(
    matrix: DesignMatrix,
    sources: np.ndarray,
    targets: np.ndarray,
    row_count: int = PAIRWISE_ROW_COUNT,
) -> np.ndarray:
    """Return the fraction of each target's variance that no spline of each source explains.

    Args:
        matrix: The design matrix.
        sources: The indices of the signals that explain.
        targets: The indices of the signals that are explained, in increasing order.
        row_count: The most steps to read.

    Returns:
        An array with axes (source, target), which is 1 where both are the same signal.
    """
    rows = matrix.steps[:: 1 + matrix.step_count // row_count]
    linear = matrix.get_linear_functions(matrix.build_mask(targets.tolist()))
    columns = normalize_rows(matrix.basis[linear].take(rows, axis=1))
    owners = np.searchsorted(targets, matrix.owner[linear])
    counts = np.maximum(np.bincount(owners, minlength=len(targets)), 1)
    errors = np.ones((len(sources), len(targets)), np.float32)
    for block in split_into_blocks(np.flatnonzero(matrix.varies[sources])):
        functions = np.flatnonzero(np.isin(matrix.owner, sources[block]))
        basis = normalize_rows(matrix.basis[functions].take(rows, axis=1))
        products = basis @ columns.T
        for index in block:
            own = matrix.owner[functions] == sources[index]
            gram = (basis[own] @ basis[own].T).astype(float)
            inverse = np.linalg.pinv(gram, rtol=1e-5, hermitian=True)
            explained = np.sum(inverse @ products[own] * products[own], axis=0)
            errors[index] -= np.bincount(owners, explained, len(targets)) / counts
    errors[np.equal.outer(sources, targets)] = 1
    return errors.clip(0, out=errors)


def mark_stand_ins(matrix: DesignMatrix) -> np.ndarray:
    """Mark the pairs of signals that are collinear in both directions. No verdict depends on it."""
    signals = np.arange(matrix.signal_count)
    # Fewer rows for more pairs keep the cost linear.
    is_wide = matrix.signal_count > MAX_JOINT_VARIABLES
    row_count = PAIRWISE_VALUE_COUNT // matrix.signal_count if is_wide else PAIRWISE_ROW_COUNT
    errors = compute_unique_variances(matrix, signals, signals, row_count)
    is_collinear = errors < MIN_UNIQUE_VARIANCE
    return is_collinear & is_collinear.T


def find_copy_delay(matrix: DesignMatrix, screen: LagScreen, signal: int, source: int) -> int:
    """Return the lag at which `signal` is a closer copy of `source` than it is at once, or 0."""
    current = normalize_rows(matrix.values[signal, matrix.steps])
    _, lags, _ = screen.find_peaks(matrix, current, np.arange(matrix.variable_count) == source)
    correlations = {
        lag: abs(current @ normalize_rows(matrix.values[source, matrix.get_rows(lag)]))
        for lag in (0, *lags.tolist())
    }
    best = max(correlations, key=correlations.__getitem__)
    return best if 1 - correlations[best] < MIN_PERSISTENCE * (1 - correlations[0]) else 0


def order_by_replay(matrix: DesignMatrix, signal: int) -> np.ndarray:
    """Return the steps in time order, but with each replayed step directly after its original.

    A replayed seed repeats `signal` and the noise of every target, so a cluster must hold both
    steps. They are the only two with their age and their value of `signal`.
    """
    keys = matrix.age + 1j * matrix.values[signal, matrix.steps].astype(float)
    _, originals, groups, counts = np.unique_all(keys)
    indices = np.where(counts[groups] == 2, originals[groups], np.arange(matrix.step_count))
    return np.argsort(indices, kind="stable")


def mark_first_occurrences(matrix: DesignMatrix, signal: int, *, by_clock: bool) -> np.ndarray:
    """Mark the steps that do not repeat an earlier step of a replayed series.

    Args:
        matrix: The design matrix.
        signal: The series.
        by_clock: The series is a function of the episode's clock, so equal ages are repeats.
    """
    lags = range(NEXT, REPLAY_WINDOW - 1)
    windows = np.array([matrix.values[signal, matrix.get_rows(lag)] for lag in lags], float)
    keys = matrix.age if by_clock else np.sqrt(np.arange(2, 2 + REPLAY_WINDOW)) @ windows
    is_first = np.zeros(matrix.step_count, bool)
    is_first[np.unique(keys, return_index=True)[1]] = True
    if by_clock:
        return is_first & matrix.from_episode_start
    is_distinct = np.diff(np.sort(windows, axis=0), axis=0).all(axis=0)
    is_replayed = 2 * np.count_nonzero(is_distinct & ~is_first) > matrix.step_count
    return is_first | (not is_replayed)
