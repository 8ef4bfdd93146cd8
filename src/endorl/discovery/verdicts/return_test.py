"""The return test: the independence criterion of Huang et al. (2022).

Given the retained signals and the actions, does a signal help to predict the future reward,
termination or retained signals? The future enters as sums of one-step residuals. Those already
allow for the later actions, so the test stays valid if the policy read the signal. It detects
effects that are spread over many steps, or that are late and nonlinear.
"""

import numpy as np

from endorl.discovery.design_matrix import DesignMatrix
from endorl.discovery.graph.signal_statistics import order_by_replay
from endorl.discovery.regression.screening import normalize_rows, screen_functions
from endorl.discovery.regression.significance import compute_z_score, compute_z_threshold
from endorl.discovery.regression.stepwise import Regression


def get_horizons(matrix: DesignMatrix) -> np.ndarray:
    """Return horizons that quadruple, up to the length of a sequence or of a cluster."""
    longest = min(matrix.age.max() + 1, matrix.step_count // len(matrix.cluster_starts))
    return 4 ** np.arange((int(longest).bit_length() + 1) // 2)


def sum_future_steps(matrix: DesignMatrix, per_step: np.ndarray) -> np.ndarray:
    """Return the sums of `per_step` from each step on, with axes (horizon, step)."""
    stops = matrix.start_rows.searchsorted(matrix.start_rows, "right")
    totals, indices = np.cumulative_sum(per_step, include_initial=True), np.arange(len(per_step))
    ends: np.ndarray = np.add.outer(get_horizons(matrix), indices)
    return totals.take(ends.clip(max=stops)) - totals[:-1]


def _sum_past_steps(matrix: DesignMatrix, per_step: np.ndarray, horizon: int) -> np.ndarray:
    totals = np.cumulative_sum(per_step, include_initial=True)
    starts = np.arange(1 - horizon, 1 - horizon + len(per_step))
    starts = starts.clip(min=matrix.start_rows.searchsorted(matrix.start_rows))
    return totals[1:] - totals.take(starts)


def estimate_cumulative_effects(model: Regression, signal: int) -> np.ndarray:
    """Return the effect of `signal` on the sum of the target over each horizon."""
    matrix = model.matrix
    columns = matrix.get_centred_columns(np.flatnonzero(matrix.owner == signal))
    columns = normalize_rows(model.residualize(columns))
    futures = sum_future_steps(matrix, model.residual)
    scales = sum_future_steps(matrix, model.target).std(axis=1) * np.sqrt(matrix.step_count)
    return np.abs(columns @ futures.T).max(axis=0) / (scales + 1e-30)


def compute_return_z_scores(
    model: Regression, candidates: np.ndarray, is_invariant: np.ndarray, significance: float
) -> tuple[np.ndarray, float]:
    """Test whether each of the `candidates` predicts the future residuals of `model`.

    Args:
        model: The model of an outcome or of a retained signal.
        candidates: A mask of the variables to test.
        is_invariant: A mask of the variables that a replay of their seeds reproduced.
        significance: The probability of any false positive.

    Returns:
        The largest z score of each variable, and the threshold that it must pass.
    """
    matrix, z = model.matrix, np.zeros(model.matrix.variable_count)
    functions = np.flatnonzero(candidates[matrix.owner])
    residual = matrix.subtract_clock(model.residual)
    futures = sum_future_steps(matrix, residual)
    threshold = compute_z_threshold(significance, len(functions) * len(futures))
    if model.is_exact or not len(functions):
        return z, threshold
    # Overlapping sums inflate this screen wherever the exact test has more power than the graph's.
    screened = screen_functions(matrix, normalize_rows(futures), functions)
    for variable in np.unique(matrix.owner[functions[screened.max(axis=0) > threshold]]).tolist():
        own = np.flatnonzero(matrix.owner[functions] == variable)
        orders = [np.arange(matrix.step_count)]
        if is_invariant[variable]:
            orders.append(order_by_replay(matrix, variable))
        for horizon, scores in zip(get_horizons(matrix), screened[:, own], strict=True):
            if scores.max() > threshold:
                # The same sum of products, grouped so that no two clusters share a residual.
                column = matrix.get_column(functions[own[scores.argmax()]]).astype(float)
                past = _sum_past_steps(matrix, matrix.subtract_clock(column), horizon)
                past, starts = past - past.mean(), matrix.cluster_starts
                score = min(compute_z_score(past[x], residual[x], starts) for x in orders)
                z[variable] = max(z[variable], score)
    return z, threshold
