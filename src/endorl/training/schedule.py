"""Divide a step budget into rollouts of one fixed shape."""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import jax
import numpy as np

from endorl.core.errors import UsageError
from endorl.core.protocols import Env
from endorl.core.trajectory import Trajectory
from endorl.rollout.collect import check_trajectory

MIN_ITERATIONS = 100
"""A run reports at least this often, if it has as many rollouts."""
MAX_SCANNED_VALUES = 2**22
"""The observations that one compiled call may return."""


class RandomStream(IntEnum):
    """The independent random streams of one iteration."""

    ACTIONS, INITIALIZATION, UPDATE, PRETRAINING, MODEL_FIT, IMAGINATION = range(6)


class StepCounters(NamedTuple):
    """The progress of a run."""

    step: int = 0
    """Environment steps so far. Resets are not counted."""
    iteration: int = 0
    """Rollouts so far."""
    finished: bool = False


@dataclass(frozen=True)
class RolloutSchedule:
    """The length and the random streams of each rollout of a run.

    Raises:
        UsageError: `budget` is less than one action in each environment.
    """

    env: Env
    budget: int
    rollout_steps: int
    """The requested rollout size, over all parallel environments."""
    seed: int
    action_repeat: int = 1
    min_progress: float = 0.0

    def __post_init__(self) -> None:
        if self.budget < self.env.num_envs * self.action_repeat:
            raise UsageError(
                f"steps is {self.budget}, less than one action for each of the {self.env.num_envs} "
                "parallel environments. Raise --steps or lower --num-envs."
            )

    @property
    def rollout_length(self) -> int:
        """The length of a rollout's time axis."""
        # With length 1, every second rollout of one-step episodes would hold only resets.
        return max(2, self.rollout_steps // self.env.num_envs)

    def get_length_limit(self, counters: StepCounters) -> np.ndarray:
        """Return the number of time steps of the next rollout that fit the budget."""
        remaining = (self.budget - counters.step) // (self.env.num_envs * self.action_repeat)
        return np.array(min(self.rollout_length, remaining), np.int32)

    def get_progress(self, counters: StepCounters) -> np.ndarray:
        """Return the fraction of the budget that is spent."""
        return np.array(max(counters.step / self.budget, self.min_progress), np.float32)

    def plan_rollouts(self, counters: StepCounters) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the length limit, progress and JAX key of each rollout of one compiled call.

        Their number is the same for every call. A limit of 0 pads the last calls.
        """
        size = self.rollout_length * self.env.num_envs
        max_count = MAX_SCANNED_VALUES // (size * len(self.env.observations.names))
        indices = np.arange(max(1, min(self.budget // (MIN_ITERATIONS * size), max_count)))
        # Resets are not counted, so these are upper bounds on the steps before each rollout.
        steps = counters.step + indices * size * self.action_repeat
        limits = np.int32(self.rollout_length) * (steps + size * self.action_repeat <= self.budget)
        limits[0] = self.get_length_limit(counters)
        keys = self.create_rng(counters).integers(2**32, size=(len(indices), 2), dtype=np.uint32)
        return limits, (steps / self.budget).clip(self.min_progress).astype(np.float32), keys

    def create_rng(
        self, counters: StepCounters, stream: RandomStream = RandomStream.ACTIONS
    ) -> np.random.Generator:
        """Return a generator seeded by the iteration and `stream`, so that resuming is exact."""
        return np.random.default_rng([self.seed, counters.iteration, stream])

    def count_rollout(
        self, counters: StepCounters, trajectory: Trajectory
    ) -> tuple[StepCounters, Trajectory]:
        """Return the counters after a rollout, and its trajectory, validated and on the host."""
        trajectory = jax.device_get(trajectory)
        if self.env.is_jittable:
            check_trajectory(self.env, trajectory, counters.step)
        step = counters.step + self.action_repeat * int(trajectory.valid.sum())
        updated = StepCounters(step, counters.iteration + 1)
        finished = (
            self.get_length_limit(counters) < self.rollout_length
            or self.get_length_limit(updated) == 0
        )
        return updated._replace(finished=bool(finished)), trajectory
