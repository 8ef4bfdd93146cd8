"""Run the advantage test sequentially during training, on the dropped and idle signals."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from endorl.builder import AgentState
from endorl.core.protocols import Algorithm
from endorl.core.trajectory import Trajectory
from endorl.discovery.config import ADVANTAGE_CLUSTER_STEPS, ADVANTAGE_WINDOWS
from endorl.discovery.regression.significance import compute_z_threshold
from endorl.discovery.verdicts.advantage_test import (
    ScoreSums,
    compute_score_sums,
    compute_window_returns,
    expand_features,
)
from endorl.representations.signal_selection import CONTINUOUS, FEATURE_CLIP, SelectedSignals
from endorl.training.state import MonitorState, TrainState
from endorl.training.train_step import compute_net_reward
from endorl.training.trainer import OnlineTrainer

BATCH_ROWS = 2 * max(stop for _, stop in ADVANTAGE_WINDOWS)
"""Consecutive steps of each environment in one batch, so that most returns are complete."""
BATCHES_PER_WINDOW = 8
"""A second test restarts this often, so that earlier steps cannot dilute a new dependence."""
MAX_ONE_HOT_CATEGORIES = 16


class AdvantageMonitor:
    """Tests every dropped or idle signal after each batch of the policy's own steps.

    The algorithm must sample each action independently from its policy's distribution.

    Args:
        trainer: The trainer whose rollouts are tested.
        max_batch_rollouts: The most rollouts in a batch. `TrainState.recent` must hold as many.
    """

    def __init__(self, trainer: OnlineTrainer, max_batch_rollouts: int) -> None:
        self._trainer, config = trainer, trainer.config
        rollout_count = math.ceil(BATCH_ROWS / trainer.schedule.rollout_length)
        self._batch_rollouts = min(rollout_count, max_batch_rollouts)
        batch_steps = self._batch_rollouts * trainer.rollout_steps * config.control.repeat
        self._look_count = math.ceil(config.steps / batch_steps)
        self._is_testable = ~trainer.env.observations.get_signal_mask(config.drop)

    def update(
        self, state: TrainState, behavior_agent: AgentState
    ) -> tuple[TrainState, dict[int, float]]:
        """Add the latest rollout of `state` to the test.

        Args:
            state: The training state, whose last recent rollout is new.
            behavior_agent: The agent as it was when it collected that rollout.

        Returns:
            `state` with the test's statistics updated, and the z score of each signal that passed
            the threshold, by index.
        """
        is_candidate = (behavior_agent.selection.get_signal_gains() < 1) & self._is_testable
        if not is_candidate.any():
            return state, {}
        monitor = state.monitor
        pending = (*monitor.pending, self._compute_step_statistics(state, behavior_agent))
        if len(pending) < self._batch_rollouts:
            return replace(state, monitor=monitor._replace(pending=pending)), {}
        signal_indices, batch = self._compute_batch_sums(
            state.recent[-len(pending) :], pending, behavior_agent.selection, is_candidate
        )
        sums = [earlier.merge_batch(batch) for earlier in monitor.sums] or [batch, batch]
        if monitor.batch_count % BATCHES_PER_WINDOW == 0:
            sums[1] = batch
        threshold = compute_z_threshold(
            self._trainer.config.significance, len(sums) * batch.total.size, self._look_count
        )
        z_scores = np.abs([x.compute_z_scores(minimum=threshold) for x in sums]).max(axis=(0, 2, 3))
        significant = {
            int(signal): float(z_scores[signal_indices == signal].max())
            for signal in np.unique(signal_indices[z_scores > threshold])
        }
        monitor = MonitorState((), tuple(sums), monitor.batch_count + 1)
        return replace(state, monitor=monitor), significant

    def _compute_step_statistics(self, state: TrainState, behavior_agent: AgentState) -> np.ndarray:
        trainer, trajectory = self._trainer, state.recent[-1]
        rewards = trajectory.reward.clip(max=trainer.config.control.cap)
        rewards = compute_net_reward(
            trajectory._replace(reward=rewards), trainer.get_subtracted_reward(state)
        )
        return np.asarray(
            _compute_step_statistics(
                trainer.algorithm,
                trainer.algorithm.get_networks(behavior_agent.algorithm_state),
                behavior_agent.algorithm_state.scale,
                behavior_agent.selection,
                trajectory._replace(reward=rewards),
                getattr(trainer.config, trainer.config.algo).gamma,
            )
        )

    def _compute_batch_sums(
        self,
        rollouts: Sequence[Trajectory],
        statistics: Sequence[np.ndarray],
        selection: SelectedSignals,
        is_candidate: np.ndarray,
    ) -> tuple[np.ndarray, ScoreSums]:
        """Return each candidate feature's signal index, and the batch's sums."""
        valid = np.concatenate([x.valid for x in rollouts]).T

        def flatten_valid_steps(arrays: Sequence[np.ndarray]) -> np.ndarray:
            return np.concatenate(arrays).swapaxes(0, 1)[valid]

        obs = flatten_valid_steps([x.obs[:-1] for x in rollouts])
        steps = flatten_valid_steps(statistics)
        time_indices = valid.cumsum(axis=1)[valid] - 1
        is_start = flatten_valid_steps([x.first[:-1] for x in rollouts]) | (time_indices == 0)
        td_errors, rewards, values = steps[:, :3].T
        returns = compute_window_returns(td_errors, is_start)
        if self._trainer.config.subtract:
            # Ranks show a small cost beside large penalties. They would also turn an exogenous
            # reward that is left in into an interaction with the action.
            returns = np.column_stack([returns, np.searchsorted(np.sort(rewards), rewards)])
        # Rewards can shrink by orders of magnitude as the policy improves.
        returns /= np.sqrt(np.sum(returns**2, axis=0) / max(len(returns), 1)) + np.finfo(float).tiny
        action_noise, action_means = np.split(steps[:, 3:], 2, axis=1)
        signal_indices, candidates = self._encode_signals(obs, selection, is_candidate)
        _, retained = self._encode_signals(obs, selection, selection.get_signal_gains() == 1)
        # The value and the action's mean are the functions of the state that matter most.
        retained = np.column_stack([retained, values, action_means])
        sums = compute_score_sums(
            action_noise,
            returns,
            expand_features(candidates),
            expand_features(retained),
            np.flatnonzero(time_indices % ADVANTAGE_CLUSTER_STEPS == 0),
        )
        return np.tile(signal_indices, 2), sums

    def _encode_signals(
        self, obs: np.ndarray, selection: SelectedSignals, mask: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each feature's signal index, and standardised or one-hot features."""
        levels, features = self._trainer.env.observations.levels, []
        for signal in np.flatnonzero(mask):
            codes = range(levels[signal]) if levels[signal] <= MAX_ONE_HOT_CATEGORIES else ()
            features += [(signal, category) for category in codes or [CONTINUOUS]]
        signals, categories = np.array(features, int).reshape(-1, 2).T
        _, mean, variance = (np.asarray(x) for x in selection.moments)
        values, scale = obs[:, signals], np.sqrt(np.where(variance > 0, variance, 1))
        standardised = ((values - mean[signals]) / scale[signals]).clip(-FEATURE_CLIP, FEATURE_CLIP)
        return signals, np.where(categories == CONTINUOUS, standardised, values == categories)


@eqx.filter_jit
def _compute_step_statistics(
    algorithm: Algorithm,
    networks: Any,
    value_normalizer: Any,
    selection: SelectedSignals,
    trajectory: Trajectory,
    gamma: float,
) -> jax.Array:
    """Return each step's TD error, reward, value, action noise and action mean, concatenated."""
    features, policy = selection.features(trajectory.obs), networks.policy
    normalized_values = jax.vmap(jax.vmap(lambda x: algorithm.compute_value(networks, x)))(features)
    values = value_normalizer.denormalize(normalized_values)
    td_errors = trajectory.reward + gamma * ~trajectory.terminated * values[1:] - values[:-1]
    parameters = jax.vmap(jax.vmap(policy.compute_distribution_parameters))(features[:-1])
    distribution = policy.distribution
    linear = np.flatnonzero(distribution.linear_feature_dimensions >= 0)
    # The noise of a fixed action is an affine function of the policy's mean.
    noise, means = (
        distribution.compute_centred_features(parameters, action)[..., linear]
        for action in (trajectory.action, jnp.zeros_like(trajectory.action))
    )
    return jnp.dstack([td_errors, trajectory.reward, values[:-1], noise, means])
