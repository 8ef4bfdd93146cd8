"""Notice a reward that was logged one row away from its action."""

import numpy as np

from endorl.core.errors import UsageError
from endorl.datasets.dataset import OfflineDataset
from endorl.discovery.config import MIN_STEPS, DiscoveryConfig
from endorl.discovery.design_matrix import NEXT
from endorl.discovery.observational.pipeline import build_log_matrix
from endorl.discovery.regression.nonlinear_refit import predict_with_network
from endorl.discovery.regression.search import fit_model
from endorl.discovery.regression.stepwise import Regression
from endorl.discovery.regression.term_library import SearchSpace, TermLibrary

SAMPLE_ROW_COUNT = 6_000
# The other alignment must leave at most this fraction of the stated one's error.
MAX_ERROR_RATIO = 1 / 3
# Below this fraction of the reward's variance, either alignment gives the same verdicts.
MIN_UNEXPLAINED_FRACTION = 1e-3


def check_reward_row(log: OfflineDataset, *, late: bool) -> None:
    """Raise `UsageError` if the reward fits far better one row away.

    Args:
        log: The logged steps.
        late: The reward of `log` has already been moved up a row.
    """
    log = log.subsample_rows(SAMPLE_ROW_COUNT)
    other = log.shift_rewards(-1 if late else 1)
    if other.is_complete.sum() < MIN_STEPS // 5:
        return
    stated = _fit_reward(log)
    if stated is None or stated.unexplained_fraction < MIN_UNEXPLAINED_FRACTION:
        return
    moved, limit = _fit_reward(other), MAX_ERROR_RATIO * stated.unexplained_fraction
    if moved is None or moved.unexplained_fraction >= limit:
        return
    # Both alignments can read the observation that lies between their two steps.
    shared_lag, is_action = 0 if late else NEXT, moved.matrix.is_action
    is_shared = [
        all(x.lag == shared_lag and not is_action[x.variable] for x in term.inputs)
        for term in moved.terms
    ]
    if moved.select_terms(is_shared).unexplained_fraction < limit:
        return
    # One search may just have been luckier than the other.
    refitted = float(np.var(stated.target - predict_with_network(stated)) / stated.variance)
    if moved.unexplained_fraction < MAX_ERROR_RATIO * refitted:
        row, remedy = ("its own", "Leave out") if late else ("the previous", "Add")
        raise UsageError(
            f"The reward seems to belong to {row} row's action: that leaves "
            f"{moved.unexplained_fraction:.1%} of it unexplained, against {refitted:.1%}. {remedy} "
            "--late-reward, or add --no-check-reward if the rows are right as they are."
        )


def _fit_reward(log: OfflineDataset) -> Regression | None:
    """Return the model of the reward on its own transition, or None if the steps allow none."""
    matrix = build_log_matrix(log)
    library = TermLibrary(matrix, DiscoveryConfig.significance)
    matrix = matrix.select_steps(matrix.has_next)
    if matrix.step_count < MIN_STEPS // 10 or not np.ptp(matrix.reward):
        return None
    signals = matrix.varies & ~matrix.is_action
    space = SearchSpace(matrix.varies, np.zeros_like(signals), signals, matrix.is_action)
    start = library.build_linear_terms(matrix, matrix.is_action)
    if matrix.step_count > 10 * len(matrix.linear):
        start += [x for lag in (0, NEXT) for x in library.build_linear_terms(matrix, signals, lag)]
    return fit_model(library, matrix, matrix.reward, start, space)[1]
