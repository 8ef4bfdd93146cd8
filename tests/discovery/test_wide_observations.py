"""Observations with more signals than enter one regression, and the replay of their seeds."""

import numpy as np
import pytest
from gymnasium import spaces
from probe_envs import ProbeEnv

import endorl
from endorl.discovery.config import MAX_JOINT_VARIABLES
from endorl.discovery.design_matrix import DesignMatrix
from endorl.discovery.graph.signal_statistics import order_by_replay
from endorl.discovery.regression.significance import compute_z_score
from endorl.discovery.transitions import Transitions


class WideEnv(ProbeEnv):
    """obs[0] is the state. The action and the product of the last two signals move it."""

    def __init__(self, signal_count):
        observations = spaces.Box(-np.inf, np.inf, (signal_count,))
        super().__init__(observations, spaces.Box(-1, 1, (1,)), length=100)

    def compute_observation(self):
        obs = self.np_random.standard_normal(self.observation_space.shape, np.float32)
        if self.t:
            obs[0] = (
                0.8 * self.obs[0] + self.force + 0.3 * self.obs[-1] * self.obs[-2] + obs[0] / 20
            )
        return obs

    def compute_reward(self, action):
        self.force = action[0]
        return -abs(float(self.obs[0]))


def test_finds_pair_without_marginal_effects_among_many_signals():
    signal_count = 2 * MAX_JOINT_VARIABLES
    relevance = endorl.discover(lambda: WideEnv(signal_count), steps=4096, progress=False)
    kept = np.flatnonzero(relevance.get_verdict_mask("keep")).tolist()
    assert kept == [0, signal_count - 2, signal_count - 1]
    assert relevance.get_verdict_mask("drop").sum() >= 0.99 * signal_count


def test_rejects_too_many_signals_before_first_step():
    env = WideEnv(4097)
    with pytest.raises(endorl.EndorlError, match=r"4,097 signals.*up to 4,096"):
        endorl.discover(env, num_envs=1, progress=False)
    assert env.total_steps == 0


def test_replayed_steps_do_not_inflate_z_scores():
    rng, row_count, signal_count = np.random.default_rng(0), 2048, 200
    obs = np.tile(rng.standard_normal((row_count // 2, signal_count), np.float32), (2, 1))
    reward = np.tile(rng.standard_normal(row_count // 2), 2)
    nowhere, no_rows = np.zeros(obs.shape, bool), np.zeros(row_count, bool)
    action, first = rng.standard_normal((row_count, 1)), np.arange(row_count) % 128 == 0
    transitions = Transitions(
        obs, nowhere, nowhere, action, reward, no_rows, ~no_rows, first, no_rows
    )
    matrix = DesignMatrix(transitions, [0] * (signal_count + 1))
    scores = []
    for signal in range(signal_count):
        column, starts = matrix.values[signal, matrix.steps], matrix.cluster_starts
        orders = np.arange(matrix.step_count), order_by_replay(matrix, signal)
        scores.append([compute_z_score(column[x], matrix.reward[x], starts) for x in orders])
    variance_in_time_order, variance_in_replay_order = np.mean(np.square(scores), axis=0)
    assert variance_in_time_order > 1.5
    assert 0.7 < variance_in_replay_order < 1.2
