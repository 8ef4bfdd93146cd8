"""The archive of earlier rollouts that discovery reads during training."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from endorl.core.trajectory import Trajectory
from endorl.networks.exogenous_reward import ExogenousReward
from endorl.training.history import HistoryLimits, add_rollout, split_archive
from endorl.training.schedule import StepCounters
from endorl.training.state import TrainState

ENV_COUNT = 8


def create_rollout(start, row_count, reward=0.0):
    """The one signal is the row's index in the run."""
    obs = np.tile(np.arange(start, start + row_count + 1.0)[:, None, None], (1, ENV_COUNT, 1))
    never = np.zeros((row_count + 1, ENV_COUNT), bool)
    return Trajectory(obs, never, obs[1:], reward + never[1:], never[1:], never[1:])


@pytest.mark.parametrize("row_count", [16, 128])
def test_archive_holds_contiguous_segments_and_extreme_reward(row_count):
    relevance = SimpleNamespace(exogenous_reward=ExogenousReward.zero(1))
    state = TrainState(StepCounters(), None, None, relevance, None, None)
    limits = HistoryLimits(256 // row_count, 768 // row_count)
    for index in range(4096 // row_count):
        rollout = create_rollout(index * row_count, row_count, reward=-9.0 * (index == 3))
        state = add_rollout(replace(state, counters=StepCounters(0, index + 1)), rollout, limits)
    segments = split_archive(state.archive.rollouts)
    assert len(state.recent) == limits.recent
    assert len(segments) == 6
    for segment in segments:
        rows = np.concatenate([x.obs[:-1, 0, 0] for x in segment])
        np.testing.assert_array_equal(rows, rows[0] + np.arange(128))
    assert min(x.reward.min() for x in state.archive.rollouts) == -9


def test_segment_is_split_at_discontinuity():
    rollouts = [create_rollout(start, 16) for start in (0, 16, 500, 516, 532)]
    assert [len(segment) for segment in split_archive(rollouts)] == [2, 3]
