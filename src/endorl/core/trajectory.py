"""Containers for environment steps and trajectories."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

# A NumPy array on the host, a JAX array inside a compiled rollout.
Array = Any


class TimeStep(NamedTuple):
    """The result of one step of a vectorised environment."""

    obs: Array
    first: Array
    """True where `obs` starts an episode."""
    reward: Array
    terminated: Array
    truncated: Array
    final_obs: Array | None = None
    """The observation before the reset, in environments with same-step autoreset."""
    clean_reward: Array | None = None
    """The ground-truth reward. Set only in an environment that was opened for scoring."""

    @property
    def valid(self) -> Array:
        """True where the step is a transition, and False where it is only a reset."""
        return ~self.first | self.terminated | self.truncated

    @property
    def next_obs(self) -> Array:
        """The observation that the action led to, before any autoreset."""
        return self.obs if self.final_obs is None else self.final_obs


class Trajectory(NamedTuple):
    """T steps of a vectorised environment, with the axes (time, env, ...).

    `obs` and `first` have T + 1 rows. An episode's final observation is an ordinary row, and
    the reset that follows is one masked step. Padding is encoded as further resets.
    """

    obs: Array
    first: Array
    action: Array
    reward: Array
    terminated: Array
    truncated: Array

    @property
    def valid(self) -> Array:
        """True where a step is a transition, and False for resets and padding."""
        return ~self.first[1:]


def merge_rollouts(rollouts: Sequence[Trajectory]) -> Trajectory:
    """Merge consecutive rollouts into a trajectory whose env axis has size 1.

    The episodes of each environment follow those of the previous one. Episodes that span
    rollouts stay contiguous, and padding is removed.
    """
    transitions = [
        (rollout.obs[:-1], rollout.obs[1:], rollout.first[:-1], rollout.valid, *rollout[2:])
        for rollout in rollouts
    ]
    obs, next_obs, first, valid, *step_fields = (
        np.concatenate(arrays).swapaxes(0, 1) for arrays in zip(*transitions, strict=True)
    )
    first = first | (valid.cumsum(axis=1) == 1)
    return build_trajectory(*(field[valid] for field in (obs, next_obs, first, *step_fields)))


def build_trajectory(obs: Array, next_obs: Array, first: Array, *step_fields: Array) -> Trajectory:
    """Build a trajectory whose env axis has size 1 from a sequence of transitions.

    Args:
        obs: The observation before each transition.
        next_obs: The observation after it. Read only at the last transition of an episode.
        first: True at the first transition of each episode.
        *step_fields: `action`, `reward`, `terminated` and `truncated`.
    """
    last_steps = np.flatnonzero(np.append(first[1:], True))
    fields_with_resets = (np.insert(field, last_steps[:-1] + 1, 0, axis=0) for field in step_fields)
    obs = np.insert(obs, last_steps + 1, next_obs[last_steps], axis=0)
    first = np.insert(first, last_steps + 1, False)
    return Trajectory(*(field[:, None] for field in (obs, first, *fields_with_resets)))


def concatenate_trajectories(trajectories: Sequence[Trajectory]) -> Trajectory:
    """Concatenate along time, with a masked step at each boundary, which may follow padding."""

    def prepend_reset(trajectory: Trajectory) -> Trajectory:
        first = np.concatenate([np.ones_like(trajectory.first[:1]), trajectory.first[1:]])
        step_fields = (np.concatenate([np.zeros_like(x[:1]), x]) for x in trajectory[2:])
        return Trajectory(trajectory.obs, first, *step_fields)

    fields = zip(trajectories[0], *map(prepend_reset, trajectories[1:]), strict=True)
    return Trajectory(*map(np.concatenate, fields))
