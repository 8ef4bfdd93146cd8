"""Per-episode totals over trajectories that need not end at episode boundaries."""

import numpy as np
from jaxtyping import Float

from endorl.core.trajectory import Trajectory


def compute_episode_totals(
    running: Float[np.ndarray, "env quantities"],
    per_step: Float[np.ndarray, "time env quantities"],
    trajectory: Trajectory,
) -> tuple[Float[np.ndarray, "env quantities"], Float[np.ndarray, "episodes quantities"]]:
    """Sum `per_step` over each episode in `trajectory`.

    Args:
        running: Totals of the episodes that were unfinished before `trajectory`.
        per_step: The quantities to sum.
        trajectory: The episode ends and the validity mask.

    Returns:
        The totals of the unfinished episodes, and those of the finished ones in order of ending.
    """
    is_done = trajectory.terminated | trajectory.truncated
    masked = np.where(trajectory.valid[..., None], per_step, 0.0)
    sums = np.concatenate([np.zeros_like(running)[None], running + masked.cumsum(0, float)])
    # The index at which the current episode starts, after and before each row.
    start_after = np.maximum.accumulate(is_done * np.arange(1, len(sums))[:, None], axis=0)
    start_before = np.concatenate([np.zeros_like(start_after[:1]), start_after[:-1]])
    rows, env_indices = np.nonzero(is_done)
    finished = sums[rows + 1, env_indices] - sums[start_before[rows, env_indices], env_indices]
    return sums[-1] - sums[start_after[-1], np.arange(len(running))], finished
