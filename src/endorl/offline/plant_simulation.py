"""Replay of a plant's log under another controller.

Only the deviations from the log are simulated. The disturbances and the models' residuals are
therefore those that occurred, and the logged actions reproduce the log exactly.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from endorl.core.trajectory import Array
from endorl.networks.controller import ControllerNetwork
from endorl.offline.encoded_log import MIN_SCALE, LoggedSteps
from endorl.offline.plant_model import PlantModels
from endorl.offline.reward_model import RewardModel, build_reward_inputs
from endorl.representations.history_features import HistoryEncoder

MAX_DEVIATION = 30.0
"""In standard deviations. An unstable model then gives a large loss instead of an overflow."""


class Replay(NamedTuple):
    """The changes against the log, with axes (row, stretch, ...)."""

    reward: Array
    """In standard deviations of the logged reward."""
    action: Array
    signals: Array
    excess: Array
    """How far each continuous output lay beyond its limits, in units of its largest rate."""


class _Deviation(NamedTuple):
    memory: Array
    signals: Array
    series: Array
    """For each stretch, the series at each lag in turn."""


class PlantSimulator(NamedTuple):
    """Everything that a replay needs but the controller."""

    encoder: HistoryEncoder
    steps: LoggedSteps
    models: PlantModels
    reward_model: RewardModel

    def replay_rows(self, network: ControllerNetwork, rows: Array, members: Array) -> Replay:
        """Hand control to `network` at the first of `rows`, and at the start of each sequence.

        Args:
            network: The controller.
            rows: Consecutive rows of the log, with axes (row, stretch or 1).
            members: The index of each stretch's model.
        """
        encoder, models, size = self.encoder, self.models, self.encoder.action_size
        logged = self.steps.take_rows(rows)
        weights = jax.lax.collapse(models.weights[members], 2)
        next_logged = self.steps.take_rows(rows + 1)
        placement = jax.nn.one_hot(models.states, logged.signals.shape[-1])

        def simulate_row(state: _Deviation, inputs: tuple[Array, ...]) -> tuple[_Deviation, tuple]:
            features, values, is_step, continues = inputs
            features += encoder.features(state.memory)
            outputs = network.compute_outputs(features)
            action = network.convert_outputs(outputs, features)
            excess = network.is_continuous * abs(outputs - action)
            action = (action - values[:, :size]) * is_step[:, None]
            change = jnp.concatenate([action, state.signals], axis=-1)
            products = (values + change)[:, models.factors].prod(axis=1)
            products -= values[:, models.factors].prod(axis=1)
            latest = jnp.concatenate([change[:, models.inputs], products], axis=-1)
            series = jnp.concatenate([latest, state.series[:, : -latest.shape[1]]], axis=1)
            predicted = jnp.einsum("bsx,bx->bs", weights, series)
            signals = predicted.clip(-MAX_DEVIATION, MAX_DEVIATION) @ placement
            memory = encoder.push_columns(state.memory, action, signals)
            next_state = jax.tree.map(
                lambda x: x * continues.reshape(-1, *[1] * (x.ndim - 1)),
                _Deviation(memory, signals, series),
            )
            return next_state, (state.memory[:, 0], memory[:, 0], action, state.signals, excess)

        start = _Deviation(
            jnp.zeros((len(members), *logged.memory.shape[2:])),
            jnp.zeros((len(members), logged.signals.shape[-1])),
            jnp.zeros_like(weights[:, 0]),
        )
        values = jnp.concatenate([logged.action, logged.signals], axis=-1)
        inputs = encoder.features(logged.memory), values, logged.is_step, ~next_logged.first
        before, after, action, signals, excess = jax.lax.scan(simulate_row, start, inputs)[1]
        latest, next_latest = logged.memory[:, :, 0], next_logged.memory[:, :, 0]
        reward = self.reward_model(build_reward_inputs(latest + before, next_latest + after, size))
        reward -= self.reward_model(build_reward_inputs(latest, next_latest, size))
        reward *= logged.is_step & ~next_logged.first
        return Replay(reward, action, signals, excess / network.limits.max_rate.clip(MIN_SCALE))
