"""The state of a training run."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from endorl.builder import AgentState
from endorl.core.trajectory import Trajectory
from endorl.discovery.result import Relevance
from endorl.discovery.verdicts.advantage_test import ScoreSums
from endorl.rollout.collect import RolloutState
from endorl.rollout.episode_statistics import EpisodeStatistics
from endorl.training.schedule import StepCounters


class Archive(NamedTuple):
    """Rollouts from before the recent ones. They are not consecutive."""

    rollouts: tuple[Trajectory, ...] = ()
    priorities: np.ndarray = np.zeros((0, 0))
    """A row for each rollout, and a column for each reason to retain it."""


class MonitorState(NamedTuple):
    """The sequential advantage test, since the selection last changed."""

    pending: tuple[np.ndarray, ...] = ()
    """Per-step statistics of the latest rollouts, until they fill a batch."""
    sums: tuple[ScoreSums, ...] = ()
    """Over all batches, and over those of the current window."""
    batch_count: int = 0


class AgentVersion(NamedTuple):
    """The fields of `TrainState` that a rollback replaces."""

    agent_state: AgentState
    relevance: Relevance
    learner_state: Any


class Trial(NamedTuple):
    """A change of the agent that may still be rolled back."""

    fallback: AgentVersion
    baseline: np.ndarray
    """The rows of `EpisodeStatistics.latest` from before the change."""
    uses_segments: bool
    """Too few episodes had ended, so the trial compares segments of episodes."""
    deadline: int
    """The step at which the change is accepted."""


@dataclass(frozen=True)
class TrainState:
    """The state that an online trainer carries from one iteration to the next.

    Most field names are keys of the checkpoint.
    """

    counters: StepCounters
    rollout_state: RolloutState
    agent_state: AgentState
    relevance: Relevance
    episode_statistics: EpisodeStatistics
    segment_statistics: EpisodeStatistics
    """As `episode_statistics`, with long episodes cut into segments."""
    last_fit_step: int = 0
    """The step of the last discovery or fit, and 0 before the first."""
    explored: tuple[Trajectory, ...] = ()
    """The consecutive rollouts of random actions with which the run began. With `--init-from`,
    those of the policy that the first discovery read."""
    recent: tuple[Trajectory, ...] = ()
    """The latest rollouts since then."""
    learner_state: Any = None
    """The representation learner's own state, which that learner serialises."""
    exploration_target: int = 0
    """The step until which the exploration has been extended, or 0."""
    replay_start: int = 0
    """The index in `explored` at which the first seeds were repeated, or 0."""
    archive: Archive = field(default_factory=Archive)
    monitor: MonitorState = field(default_factory=MonitorState)
    restored: tuple[int, ...] = ()
    """Indices of the signals that the advantage test restored."""
    event_iterations: tuple[int, ...] = ()
    """The values of `counters.iteration` after the rollouts that held a rare event."""
    reward_range: tuple[float, ...] = ()
    """The lowest and the highest net reward so far."""
    termination_count: int = 0
    """Terminations in the steps that the last discovery read."""
    trial: Trial | None = None

    @property
    def agent_version(self) -> AgentVersion:
        """The fields that a rollback replaces."""
        return AgentVersion(self.agent_state, self.relevance, self.learner_state)
