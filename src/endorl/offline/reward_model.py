"""A differentiable model of a plant's reward."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Scalar

from endorl.core.trajectory import Array
from endorl.networks.mlp import Mlp, MlpFactory, sample_key
from endorl.offline.encoded_log import MIN_SCALE, EncodedLog
from endorl.offline.optimization import minimize_loss, sample_batches

HIDDEN_SIZES, UPDATE_COUNT, LEARNING_RATE = (48, 24), 4_000, 5e-3
INPUT_PENALTY = 1e-3
"""The weight of a group lasso on the inputs, so that a stand-in for a true input is not used."""


def build_reward_inputs(latest: Array, next_latest: Array, action_size: int) -> Array:
    """Return a step's action and signals, and the changes of both.

    Args:
        latest: The first row of the memory before the step: the last action and the signals.
        next_latest: The same after the step.
        action_size: The number of columns of an encoded action.
    """
    xp = latest.__array_namespace__()
    values = next_latest[..., :action_size], latest[..., action_size:]
    return xp.concat([*values, next_latest - latest], axis=-1)


class RewardModel(NamedTuple):
    """Predicts the standardised reward from `build_reward_inputs`."""

    mlp: Mlp
    center: Array
    gain: Array

    def __call__(self, inputs: Array) -> Array:
        return self.mlp((inputs - self.center) * self.gain)[..., 0]


def fit_reward_model(log: EncodedLog, rows: np.ndarray, rng: np.random.Generator) -> RewardModel:
    """Fit a model of the reward, divided by `log.reward_scale`, to the steps `rows`."""
    steps, size = log.steps, log.encoder.action_size
    rows = rows[~log.dataset.last[rows]]
    latest = steps.memory[:, 0].copy()
    inputs = build_reward_inputs(latest[rows], latest[rows + 1], size)
    std = inputs.std(axis=0, dtype=float)
    gain = _mark_inputs(log) * (std > MIN_SCALE) / np.maximum(std, MIN_SCALE)
    model = RewardModel(
        MlpFactory(HIDDEN_SIZES, relu=True)(len(gain), 1, sample_key(rng)),
        inputs.mean(axis=0, dtype=float).astype(np.float32),
        gain.astype(np.float32),
    )
    targets = (steps.reward[rows] - steps.reward[rows].mean()) / log.reward_scale
    data = (inputs - model.center) * model.gain, targets
    batches = sample_batches(np.arange(len(rows)), UPDATE_COUNT, rng)
    mlp = minimize_loss(_compute_loss, model.mlp, data, batches, LEARNING_RATE)
    return jax.device_put(model._replace(mlp=mlp))


def _mark_inputs(log: EncodedLog) -> np.ndarray:
    """Mark the entries of `build_reward_inputs` that the reward may read."""
    dataset, encoder = log.dataset, log.encoder
    if not dataset.has_known_reward:
        return np.ones(2 * encoder.band_scale.shape[1], bool)
    is_read_action = np.isin(dataset.action_names, dataset.reward_inputs)
    is_input = np.append(
        is_read_action[np.asarray(encoder.actions.signal)],
        np.isin(encoder.signals.signal, log.roles.reward_inputs),
    )
    # The column of an output holds its error, which needs the set point to give its value.
    is_input |= (np.asarray(encoder.reference) != 0)[:, is_input].any(axis=1)
    return np.tile(is_input, 2)


def _compute_loss(mlp: Mlp, data: tuple[Array, Array], rows: Array) -> Scalar:
    inputs, targets = data
    error = jnp.sqrt(jnp.mean((mlp(inputs[rows])[:, 0] - targets[rows]) ** 2) + MIN_SCALE**2)
    norms = jnp.sqrt(jnp.sum(mlp.weights[0] ** 2, axis=1) + MIN_SCALE**2)
    return error + INPUT_PENALTY * norms.sum()
