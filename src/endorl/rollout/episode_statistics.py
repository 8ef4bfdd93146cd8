"""Moving averages of episode returns, raw and net of the estimated exogenous reward."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from endorl.core.trajectory import Trajectory
from endorl.rollout.episode_sums import compute_episode_totals

METRIC_NAMES = ("return", "net_return", "episode_length")
EPISODE_WINDOW_SIZE = 16
SEGMENT_STEPS = 1_024


class EpisodeStatistics(NamedTuple):
    """Per-episode totals, with one column for each of `METRIC_NAMES`."""

    running: Float[np.ndarray, "env quantities"]
    """Each environment's unfinished episode."""
    latest: Float[np.ndarray, "window quantities"]
    """The last `EPISODE_WINDOW_SIZE` finished episodes, newest last, padded with NaN."""

    @staticmethod
    def empty(num_envs: int) -> EpisodeStatistics:
        """Return the statistics before any step."""
        return EpisodeStatistics(
            np.zeros((num_envs, len(METRIC_NAMES))),
            np.full((EPISODE_WINDOW_SIZE, len(METRIC_NAMES)), np.nan),
        )

    def discard_unfinished(self) -> EpisodeStatistics:
        """Return the statistics without the unfinished episodes, after an environment reset."""
        return self._replace(running=np.zeros_like(self.running))

    def add_segments(
        self, trajectory: Trajectory, net_reward: Float[np.ndarray, "time env"]
    ) -> EpisodeStatistics:
        """Return the statistics after `trajectory`, truncating episodes at about `SEGMENT_STEPS`.

        A task whose episodes never end then has returns too.
        """
        truncated = trajectory.truncated.copy()
        has_ended = (trajectory.terminated | truncated).any(axis=0)
        lengths = self.running[:, -1] + trajectory.valid.sum(axis=0)
        truncated[-1] |= ~has_ended & (lengths >= SEGMENT_STEPS)
        return self.add_trajectory(trajectory._replace(truncated=truncated), net_reward)[0]

    def add_trajectory(
        self, trajectory: Trajectory, net_reward: Float[np.ndarray, "time env"]
    ) -> tuple[EpisodeStatistics, dict[str, float]]:
        """Add `trajectory`, whose reward less the estimated exogenous part is `net_reward`.

        Returns:
            The updated statistics, and the metrics to log: the mean rewards per step, and the
            episode means once an episode has finished.
        """
        reward = trajectory.reward
        per_step = np.stack([reward, net_reward, np.ones_like(reward)], axis=-1)
        running, finished = compute_episode_totals(self.running, per_step, trajectory)
        latest = np.concatenate([self.latest, finished])[-EPISODE_WINDOW_SIZE:]
        means = per_step[trajectory.valid].sum(axis=0, dtype=float) / max(trajectory.valid.sum(), 1)
        metrics = {"reward": float(means[0]), "net_reward": float(means[1])}
        if not np.isnan(latest).all():
            metrics |= dict(zip(METRIC_NAMES, np.nanmean(latest, axis=0).tolist(), strict=True))
        return EpisodeStatistics(running, latest), metrics
