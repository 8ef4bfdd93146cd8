"""The advantage test: would the policy gain by reading a signal that it does not read?

Let psi be the action less its mean under the policy, and delta a return less a baseline. The
policy's own noise is a randomised experiment, so E[psi * delta | state] is the gradient of the
advantage. The null hypothesis is that a candidate feature is uncorrelated with psi * delta, given
the retained features. It holds for a signal that only adds to the reward, or only tells the value.
"""

from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
import scipy
from jaxtyping import Bool, Float, Int

from endorl.discovery.config import ADVANTAGE_WINDOWS, ROWS_PER_COVARIATE

# Relative to a column's norm, a smaller residual is rounding error of float32 inputs.
RESIDUAL_TOLERANCE = 1e-5


class ScoreSums(NamedTuple):
    """Power sums of the clusters' scores, each of shape (candidates, actions, horizons).

    They are sufficient for the test, so a sequential test adds those of each new batch.
    """

    total: np.ndarray
    squares: np.ndarray
    fourth_powers: np.ndarray
    cluster_count: np.ndarray

    def merge_batch(self, other: Self) -> ScoreSums:
        """Return the sums over the clusters of both `self` and `other`."""
        return ScoreSums(*(np.asarray(a + b) for a, b in zip(self, other, strict=True)))

    def compute_z_scores(self, *, minimum: float = 0.0) -> np.ndarray:
        """Return the normal quantile of each cluster-robust t statistic.

        The degrees of freedom are the effective number of clusters less one, so a statistic that
        rests on a few large clusters is never significant. A feature or a return that does not
        vary, given the retained features, scores 0.

        Args:
            minimum: Entries whose t statistic is smaller in magnitude are returned as 0, which
                saves evaluating their tails. A z score never exceeds its t statistic.
        """
        z_scores, count = np.zeros(self.total.shape), float(self.cluster_count)
        if count < 2:
            return z_scores
        variance = (self.squares - self.total**2 / count) * count / (count - 1)
        with np.errstate(divide="ignore", invalid="ignore"):
            statistic = self.total / np.sqrt(np.maximum(variance, 0))
            degrees = self.squares**2 / self.fourth_powers - 1
        tested = (np.abs(statistic) > minimum) & (degrees > 0)
        tail = scipy.special.stdtr(degrees[tested], -np.abs(statistic[tested]))
        magnitude = -scipy.special.ndtri(np.maximum(tail, np.finfo(float).tiny))
        z_scores[tested] = np.sign(statistic[tested]) * magnitude
        return z_scores


def compute_score_sums(
    action_noise: Float[np.ndarray, "rows actions"],
    return_residuals: Float[np.ndarray, "rows horizons"],
    candidate_features: Float[np.ndarray, "rows candidates"],
    retained_features: Float[np.ndarray, "rows retained"],
    cluster_starts: Int[np.ndarray, " clusters"],
) -> ScoreSums:
    """Return the test's sufficient statistics for one batch of steps in time order.

    Args:
        action_noise: The action less its mean under the policy, drawn afresh at each step.
        return_residuals: Returns from each step on, less any baseline that ignores the action.
        candidate_features: Functions of the signals under test, before the action.
        retained_features: Functions of the signals that the policy reads. They are regressed out
            of the returns, of the candidates and of psi * delta. An intercept is added.
        cluster_starts: The first row of each cluster. Clusters are treated as independent, so they
            should be about as long as the returns.
    """
    row_count, action_count = action_noise.shape
    shape = (candidate_features.shape[1], action_count, return_residuals.shape[1])
    sums = np.zeros((3, shape[0], shape[1] * shape[2]))
    if row_count < 2 * ROWS_PER_COVARIATE:
        return ScoreSums(np.zeros(shape), np.zeros(shape), np.zeros(shape), np.array(0))
    basis = _compute_basis(retained_features)
    gradients = action_noise[:, :, None] * _regress_out(basis, return_residuals)[:, None, :]
    gradients = _regress_out(basis, gradients.reshape(row_count, -1))
    candidates = _regress_out(basis, candidate_features)
    edges = np.union1d(cluster_starts, [0, row_count])
    for start, stop in pairwise(edges):
        scores = candidates[start:stop].T @ gradients[start:stop]
        sums[0] += scores
        scores *= scores
        sums[1] += scores
        sums[2] += scores * scores
    # Fitted residuals are smaller than the errors, by the regression's degrees of freedom.
    correction = row_count / (row_count - basis.shape[1])
    total, squares, fourth_powers = sums.reshape(3, *shape)
    cluster_count = np.array(len(edges) - 1)
    return ScoreSums(total, correction * squares, correction**2 * fourth_powers, cluster_count)


def compute_window_returns(
    step_residuals: Float[np.ndarray, " rows"], sequence_starts: Bool[np.ndarray, " rows"]
) -> Float[np.ndarray, "rows horizons"]:
    """Return, for each row, the sum of `step_residuals` over each of `ADVANTAGE_WINDOWS`.

    Args:
        step_residuals: Rewards or temporal-difference errors, in time order.
        sequence_starts: True where a row does not follow the row before it. No sum crosses one.
    """
    rows = np.arange(len(step_residuals))
    starts = np.append(np.flatnonzero(sequence_starts), len(rows))
    stops = starts[np.searchsorted(starts, rows, side="right")]
    cumulative = np.append(0.0, np.cumsum(step_residuals, dtype=float))
    bounds = np.minimum(rows[:, None, None] + np.array(ADVANTAGE_WINDOWS), stops[:, None, None])
    return cumulative[bounds[..., 1]] - cumulative[bounds[..., 0]]


def expand_features(
    values: Float[np.ndarray, "rows columns"],
) -> Float[np.ndarray, "rows 2*columns"]:
    """Return the centred columns and then their magnitudes, which reveal even dependence."""
    centred = values - values.mean(axis=0, dtype=float)
    return np.concatenate([centred, np.abs(centred)], axis=1)


def _compute_basis(features: np.ndarray) -> np.ndarray:
    """Return an orthonormal basis of the intercept and the leading principal components."""
    row_count = len(features)
    centred = features - features.mean(axis=0, dtype=float)
    centred = centred[:, np.ptp(features, axis=0) > 0]
    centred /= np.linalg.norm(centred, axis=0)
    if centred.shape[1] > row_count:
        # A square factor has the same components, at a cost that is not cubic in the features.
        centred = np.linalg.qr(centred.T, mode="r").T
    variances, directions = np.linalg.eigh(centred.T @ centred)
    leading = np.flatnonzero(variances > RESIDUAL_TOLERANCE**2)[::-1]
    leading = leading[: row_count // ROWS_PER_COVARIATE]
    components = centred @ (directions[:, leading] / np.sqrt(variances[leading]))
    return np.column_stack([np.full(row_count, row_count**-0.5), components])


def _regress_out(basis: np.ndarray, values: np.ndarray) -> np.ndarray:
    centred = values - values.mean(axis=0, dtype=float)
    residuals = centred - basis @ (basis.T @ centred)
    rounding = RESIDUAL_TOLERANCE * np.linalg.norm(centred, axis=0)
    varies = (np.linalg.norm(residuals, axis=0) > rounding) & (np.ptp(values, axis=0) > 0)
    return residuals * varies
