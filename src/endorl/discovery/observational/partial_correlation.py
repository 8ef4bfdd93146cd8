"""Tests of partial correlation between columns that may have missing values."""

from typing import NamedTuple

import numpy as np

# The normal approximation needs this many rows, and several for each regressor.
MIN_ROWS, ROWS_PER_REGRESSOR = 500, 5
# A residual with less than this share of its variable's variance is rounding error.
ROUNDING_SHARE = 1e-9


class Association(NamedTuple):
    """Partial correlations, indexed by target and source."""

    z: np.ndarray
    explained: np.ndarray
    """The variance of the target that the source explains beyond the controls."""
    residual_variance: np.ndarray
    """Of each target, given the controls."""


def compute_product_z(
    targets: np.ndarray, sources: np.ndarray, bias: np.ndarray | float = 0
) -> np.ndarray:
    """Return the z scores of the sums of products of centred columns, less their `bias`."""
    squares = targets**2, sources**2
    # White's variance is too small for sparse columns, and the classical one for heavy tails.
    classical = np.outer(squares[0].sum(axis=0), squares[1].sum(axis=0)) / len(targets)
    variance = np.maximum(classical, squares[0].T @ squares[1])
    return (targets.T @ sources - bias) / np.sqrt(np.where(variance > 0, variance, np.inf))


def select_complete_rows(variables: np.ndarray) -> np.ndarray:
    """Mark the complete rows, or none if they are too few for a regression on these variables."""
    rows = np.isfinite(variables).all(axis=1)
    return rows & (rows.sum() >= max(MIN_ROWS, ROWS_PER_REGRESSOR * variables.shape[1]))


def measure_association(
    targets: np.ndarray, sources: np.ndarray, controls: list[np.ndarray]
) -> Association:
    """Test each target against each source given `controls`, where those are all present.

    A missing source counts as its mean. With too few rows, nothing is significant.
    """
    design = np.hstack([np.ones((len(targets), 1)), *controls])
    rows = select_complete_rows(np.hstack([*controls, targets]))
    target_count = targets.shape[1]
    if not rows.any():
        zeros = np.zeros((target_count, sources.shape[1]))
        return Association(zeros, zeros, np.ones(target_count))
    design, values = design[rows], np.hstack([targets[rows], np.nan_to_num(sources[rows])])
    inverse = np.linalg.pinv(design.T @ design, rtol=1e-13, hermitian=True)
    residuals = values - design @ (inverse @ (design.T @ values))
    residuals *= residuals.var(axis=0) > ROUNDING_SHARE
    left, right = residuals[:, :target_count], residuals[:, target_count:]
    norms = np.sum(right**2, axis=0)
    explained = (left.T @ right) ** 2 / np.where(norms > 0, norms, np.inf) / len(design)
    z = compute_product_z(left, right) * np.sqrt(1 - design.shape[1] / len(design))
    return Association(z, explained, left.var(axis=0))
