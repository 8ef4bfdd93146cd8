"""Behaviour cloning by gradient steps on a controller's correction."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Scalar

from endorl.core.trajectory import Array
from endorl.networks.controller import ControllerNetwork, Correction
from endorl.offline.encoded_log import EncodedLog
from endorl.offline.optimization import minimize_loss, sample_batches

UPDATE_COUNT, LEARNING_RATE = 8_000, 2e-3
MIN_ERROR_RATIO = 2.0
"""A linear law is corrected only if that divides its held-out error by this."""


def compute_imitation_losses(network: ControllerNetwork, outputs: Array, action: Array) -> Array:
    """Return the squared error, or twice the cross-entropy, of each action dimension."""
    parts = zip(
        *map(network.split_dimensions, (outputs, action)), network.category_counts, strict=True
    )
    losses = [
        -2 * jnp.sum(logged * jax.nn.log_softmax(x), axis=-1)
        if count
        else (x - logged)[..., 0] ** 2
        for x, logged, count in parts
    ]
    return jnp.stack(losses, axis=-1)


def imitate_actions(
    log: EncodedLog, network: ControllerNetwork, rng: np.random.Generator
) -> ControllerNetwork:
    """Return `network` with a correction that imitates the actions of the training rows."""
    batches = sample_batches(log.training_rows, UPDATE_COUNT, rng)
    constants = network, log.encoder, log.device_steps
    correction = minimize_loss(_compute_loss, network.correction, constants, batches, LEARNING_RATE)
    return network.replace_parts(correction=correction)


def _compute_loss(correction: Correction, constants: tuple, rows: Array) -> Scalar:
    network, encoder, steps = constants
    network, step = network.replace_parts(correction=correction), steps.take_rows(rows)
    outputs = network.compute_outputs(encoder.features(step.memory))
    return compute_imitation_losses(network, outputs, step.action).mean()


def correct_nonlinear_law(
    log: EncodedLog, clone: ControllerNetwork, rng: np.random.Generator
) -> ControllerNetwork:
    """Return the linear `clone`, with a correction if the logged law is clearly not linear."""
    features, logged = log.features[log.held_out_rows], log.steps.action[log.held_out_rows]

    def measure_errors(network: ControllerNetwork) -> np.ndarray:
        return np.abs(np.asarray(network.select_action(features)) - logged).mean(axis=0)

    errors = measure_errors(clone)
    gain = jax.device_put(np.where(clone.is_continuous, errors, 1).astype(np.float32))
    corrected = imitate_actions(log, clone.replace_parts(output_gain=gain), rng)
    return corrected if MIN_ERROR_RATIO * measure_errors(corrected).sum() < errors.sum() else clone
