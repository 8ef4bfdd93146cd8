"""A log in the coordinates of its controller: encoded columns, features and limits."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np

from endorl.core.trajectory import Array
from endorl.datasets.dataset import OfflineDataset, impute_missing_values
from endorl.networks.controller import ControllerNetwork
from endorl.networks.exogenous_reward import ExogenousReward
from endorl.networks.mlp import sample_key
from endorl.offline.config import OfflineConfig
from endorl.offline.limits import compute_action_limits
from endorl.offline.signal_roles import SignalRoles
from endorl.representations.history_features import HistoryEncoder, SignalColumns

BLOCK_COUNT = 20
"""Resampling treats this many consecutive blocks of rows as independent."""
MIN_SCALE = 1e-5
"""A standardised column or a band that varies less is constant, up to rounding."""


class LoggedSteps(NamedTuple):
    """The arrays that losses read, with one row for each row of the log."""

    memory: Array
    """After the row's signals, and before its action."""
    signals: Array
    action: Array
    reward: Array
    """Less its exogenous part, and zero where `is_step` is False."""
    first: Array
    is_step: Array
    """The row has an action and a reward, and either a next row or a termination."""
    terminated: Array

    def take_rows(self, rows: Array) -> LoggedSteps:
        """Return the `rows`, which may have any shape. Those past the end repeat the last."""
        return jax.tree.map(lambda x: x.take(rows, axis=0, mode="clip"), self)


@dataclass(frozen=True, eq=False)
class EncodedLog:
    """A log, its encoder, and its division into training rows and later, held-out rows."""

    dataset: OfflineDataset
    roles: SignalRoles
    encoder: HistoryEncoder
    steps: LoggedSteps
    config: OfflineConfig

    @staticmethod
    def from_dataset(
        dataset: OfflineDataset,
        roles: SignalRoles,
        exogenous_reward: ExogenousReward,
        config: OfflineConfig,
        depth: int,
    ) -> EncodedLog:
        """Encode the signals `roles.read` of `dataset`, with a memory of `depth` rows."""
        first = dataset.first
        obs, action = (impute_missing_values(x, first) for x in (dataset.obs, dataset.action))
        encoder = _fit_encoder(dataset, obs, action, roles, depth)
        memory = np.asarray(_compute_memories(encoder, obs, action, first))
        bands = np.asarray(encoder.features(memory))[:, encoder.action_size :]
        std = bands.std(axis=0, dtype=float).reshape(encoder.band_scale.shape)
        band_scale = np.where(std > MIN_SCALE, std, 1).astype(np.float32)
        encoder = eqx.tree_at(lambda x: x.band_scale, encoder, jax.device_put(band_scale))
        is_step = dataset.is_transition
        reward = dataset.reward
        if not exogenous_reward.is_zero:
            reward = reward - exogenous_reward(obs, obs[np.arange(len(obs)) + ~dataset.last])
        steps = LoggedSteps(
            memory,
            np.asarray(encoder.signals.encode_row(obs)),
            np.asarray(encoder.actions.encode_row(action)),
            np.where(is_step, reward, 0).astype(np.float32),
            first,
            is_step,
            dataset.terminated & is_step,
        )
        return EncodedLog(dataset, roles, encoder, steps, config)

    @cached_property
    def device_steps(self) -> LoggedSteps:
        """`steps` on the device."""
        return jax.device_put(self.steps)

    @cached_property
    def split_row(self) -> int:
        """The first held-out row: the start of a sequence, if one is near the configured row."""
        count, starts = len(self.steps.first), np.flatnonzero(self.steps.first)
        row = round((1 - self.config.held_out) * count)
        nearest = int(starts[np.abs(starts - row).argmin()])
        return nearest if 4 * abs(nearest - row) < count - row else row

    @cached_property
    def training_rows(self) -> np.ndarray:
        """The steps before `split_row`."""
        return np.flatnonzero(self.steps.is_step[: self.split_row])

    @cached_property
    def held_out_rows(self) -> np.ndarray:
        """The steps from `split_row` on."""
        return self.split_row + np.flatnonzero(self.steps.is_step[self.split_row :])

    @cached_property
    def reward_scale(self) -> float:
        """The standard deviation of the reward, or 1 if it is constant."""
        return float(self.steps.reward[self.steps.is_step].std(dtype=float)) or 1.0

    @cached_property
    def features(self) -> np.ndarray:
        """The features of every row."""
        return np.asarray(self.encoder.features(self.device_steps.memory))

    @cached_property
    def input_gain(self) -> np.ndarray:
        """1 for each feature that a network may read, and 0 for the others."""
        gain, size = self.features.std(axis=0, dtype=float) > MIN_SCALE, self.encoder.action_size
        # Without a memory, the last action would only invite the policy to repeat it.
        gain[: size if len(self.encoder.band_scale) > 1 else 2 * size] = False
        return gain.astype(np.float32)

    @cached_property
    def signal_units(self) -> tuple[np.ndarray, np.ndarray]:
        """The offset and the scale that convert each encoded signal to the log's units."""
        signal, is_indicator, center, scale = jax.device_get(self.encoder.signals)
        origin = np.array(self.dataset.observations.origin)[signal]
        return np.where(is_indicator, 0, origin + center), scale.astype(float)

    @cached_property
    def action_units(self) -> tuple[np.ndarray, np.ndarray]:
        """The same for each encoded action."""
        dimension, is_indicator, center, scale = jax.device_get(self.encoder.actions)
        points = np.outer([0.0, 1.0], np.array(self.dataset.actions.levels) == 0)
        zero, one = self.dataset.actions.to_logged_values(points)[:, dimension]
        offset = np.where(is_indicator, 0, zero + (one - zero) * center)
        return offset, np.where(is_indicator, 1, (one - zero) * scale)

    def get_columns(self, signals: Sequence[int]) -> np.ndarray:
        """Return the indices of the encoded columns of `signals`, in the encoder's order."""
        return np.flatnonzero(np.isin(self.encoder.signals.signal, signals))

    def create_network(self, method: str, rng: np.random.Generator) -> ControllerNetwork:
        """Return an untrained controller with the limits of this log."""
        encoder, input_gain = self.encoder, self.input_gain
        levels = self.dataset.actions.levels
        network = ControllerNetwork.create_untrained(encoder.size, levels, method, sample_key(rng))
        limits = compute_action_limits(self.dataset, self.config).encode_limits(
            self.dataset, encoder
        )
        parts = {"center": encoder.actions.center, "scale": encoder.actions.scale}
        return jax.device_put(network.replace_parts(input_gain=input_gain, limits=limits, **parts))


def resample_blocks(rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return as many rows as `rows` has, drawn with replacement in consecutive blocks."""
    blocks = np.array_split(rows, BLOCK_COUNT)
    return np.concatenate([blocks[x] for x in rng.integers(BLOCK_COUNT, size=BLOCK_COUNT)])


def _fit_columns(
    values: np.ndarray, indices: Sequence[int], levels: Sequence[int]
) -> SignalColumns:
    mean, std = values.mean(axis=0, dtype=float), values.std(axis=0, dtype=float)
    std = np.where(np.ptp(values, axis=0) > 0, std, 1)
    columns = [
        (index, True, category, 1) if levels[index] else (index, False, mean[index], std[index])
        for index in indices
        for category in range(levels[index] or 1)
    ]
    dtypes = np.int32, bool, np.float32, np.float32
    return SignalColumns(*map(np.array, zip(*columns, strict=True), dtypes, strict=True))


def _fit_encoder(
    dataset: OfflineDataset, obs: np.ndarray, action: np.ndarray, roles: SignalRoles, depth: int
) -> HistoryEncoder:
    layout = dataset.observations
    actions = _fit_columns(action, range(action.shape[1]), dataset.actions.levels)
    signals, offset = _fit_columns(obs, roles.read, layout.levels), len(actions.signal)
    reference = np.eye(offset + len(signals.signal), dtype=np.float32)
    for output, setpoint in roles.setpoint_by_output.items():
        column, setpoint_column = signals.signal.searchsorted([output, setpoint])
        # In the same units, their difference is zero where the output is on target.
        origin_shift = layout.origin[output] - layout.origin[setpoint]
        signals.center[setpoint_column] = signals.center[column] + origin_shift
        signals.scale[setpoint_column] = signals.scale[column]
        reference[offset + setpoint_column, offset + column] = -1
    inputs = np.c_[signals.encode_row(obs), np.ones(len(obs))]
    gram = inputs.T @ inputs + MIN_SCALE * len(inputs) * np.eye(inputs.shape[1])
    initial_action = np.linalg.solve(gram, inputs.T @ actions.encode_row(action)).astype(np.float32)
    band_scale = np.ones((depth, len(reference)), np.float32)
    logged_range = np.array([obs.min(axis=0), obs.max(axis=0)])
    encoder = HistoryEncoder(actions, signals, reference, initial_action, band_scale, logged_range)
    return jax.device_put(encoder)


@eqx.filter_jit
def _compute_memories(encoder: HistoryEncoder, obs: Array, action: Array, first: Array) -> Array:
    def encode_row(memory: Array, row: tuple[Array, ...]) -> tuple[Array, Array]:
        row_obs, last_action, is_first = row
        advanced = encoder.update_memory(memory, last_action, row_obs)
        memory = jax.numpy.where(is_first, encoder.init_memory(row_obs), advanced)
        return memory, memory

    rows = obs, jax.numpy.roll(action, 1, axis=0), first
    return jax.lax.scan(encode_row, encoder.init_memory(obs[0]), rows)[1]
