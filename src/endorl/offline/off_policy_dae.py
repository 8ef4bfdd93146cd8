"""Off-policy Direct Advantage Estimation (Pan and Schölkopf, 2024), to evaluate a fixed policy.

A return is the start's value, plus each action's advantage A, plus each transition's luck B. With
A centred under the policy, the logged actions lose -A each against it, so the mean of -A over the
logged steps is the policy's improvement per step (Kakade and Langford, 2002).
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Scalar

from endorl.core.trajectory import Array
from endorl.maths.moments import compute_masked_mean
from endorl.maths.returns import compute_lambda_returns
from endorl.networks.controller import ControllerNetwork
from endorl.networks.mlp import Mlp, MlpFactory, sample_key
from endorl.offline.encoded_log import EncodedLog
from endorl.offline.optimization import minimize_loss, sample_batches

HIDDEN_SIZES, LEARNING_RATE = (96, 96), 3e-3
SEGMENT_ROWS, SEGMENT_COUNT = 32, 8


class DaeSteps(NamedTuple):
    """The rows of a log, as the estimator reads them."""

    features: Array
    action: Array
    policy_action: Array
    surprise: Array
    """The next signals less their prediction, which has a mean of zero given the action."""
    reward: Array
    is_step: Array
    terminated: Array


def _compute_terms(mlp: Mlp, steps: DaeSteps) -> tuple[Array, Array, Array]:
    """Return V, A and B. A is quadratic in the action, and B is linear in the surprise."""
    outputs, size = mlp(steps.features), steps.action.shape[-1]
    slope, curvature, luck = jnp.split(outputs[..., 1:], [size, 2 * size], axis=-1)
    change = steps.action - steps.policy_action
    advantage = jnp.sum(change * (slope + curvature * change), axis=-1)
    # A value is many rewards, so its output is scaled to be learnt as quickly.
    return SEGMENT_ROWS * outputs[..., 0], advantage, jnp.sum(luck * steps.surprise, axis=-1)


def _compute_loss(mlp: Mlp, constants: tuple, starts: Array) -> Scalar:
    steps, gamma = constants
    rows = starts + np.arange(SEGMENT_ROWS + 1)[:, None]
    segment = jax.tree.map(lambda x: x.take(rows, 0, mode="clip"), steps)
    values, advantage, luck = _compute_terms(mlp, segment)
    # No stop_gradient: the luck accounts for the noise in the next value.
    inputs = (segment.reward - advantage - luck)[:-1], values[1:], segment.terminated[:-1]
    returns = compute_lambda_returns(*inputs, segment.is_step[:-1], gamma=gamma, lam=1.0)
    return compute_masked_mean((returns - values[:-1]) ** 2, segment.is_step[:-1])


_compute_all_terms = eqx.filter_jit(_compute_terms)


def estimate_advantages(
    log: EncodedLog,
    network: ControllerNetwork,
    surprise: np.ndarray,
    rows: np.ndarray,
    update_count: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return the advantage of the logged action of every row, against the action of `network`.

    Args:
        log: The log.
        network: The policy to evaluate.
        surprise: For every row, the residuals of a model of the next signals.
        rows: The steps at which the fitted segments start.
        update_count: The number of gradient steps.
        rng: The source of all randomness.
    """
    logged, gamma = log.steps, log.config.gamma
    # Without terminations, a constant in the reward changes no advantage.
    offset = 0 if logged.terminated.any() else logged.reward[rows].mean()
    scale = np.sqrt(np.mean((logged.reward[rows] - offset) ** 2)) or 1
    steps = DaeSteps(
        log.input_gain * log.features,
        logged.action,
        network.select_action(log.features),
        surprise,
        (logged.reward - offset) / scale,
        logged.is_step,
        logged.terminated,
    )
    steps, output_size = jax.device_put(steps), 1 + 2 * logged.action.shape[1] + surprise.shape[1]
    mlp = MlpFactory(HIDDEN_SIZES, relu=True)(log.encoder.size, output_size, sample_key(rng))
    batches = sample_batches(rows, update_count, rng, SEGMENT_COUNT)
    mlp = minimize_loss(_compute_loss, mlp, (steps, gamma), batches, LEARNING_RATE)
    return scale * np.asarray(_compute_all_terms(mlp, steps)[1])
