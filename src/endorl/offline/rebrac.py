"""ReBRAC (Tarasov et al., 2023): TD3 with normalised critics and a penalty for leaving the log.

The weight of the penalty is a Lagrange multiplier, so that no setting has to be chosen by the true
return. Discrete actions pass through the critics as straight-through samples.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Scalar

from endorl.algorithms.off_policy import TargetTrainState
from endorl.core.trajectory import Array
from endorl.networks.controller import ControllerNetwork, Correction
from endorl.networks.mlp import sample_key
from endorl.networks.normalized_mlp import NormalizedMlpFactory, normalize_weights
from endorl.offline.encoded_log import EncodedLog, LoggedSteps
from endorl.offline.imitation import compute_imitation_losses
from endorl.offline.optimization import (
    BATCH_SIZE,
    create_learning_rates,
    sample_batches,
)
from endorl.representations.history_features import HistoryEncoder

CRITIC_HIDDEN_SIZES, CRITIC_COUNT, ACTOR_DELAY = (128, 128), 2, 2
LEARNING_RATE, MULTIPLIER_RATE = 1e-3, 0.01
TARGET_NOISE = 0.5
"""Smooths the targets, in standard deviations of the logged policy."""
CHUNK_SIZE = 500
"""Updates of the actor in one call of the compiled program."""
OPTIMIZER = optax.scale_by_adam(b2=0.99)


class _Regime(NamedTuple):
    n_step: int
    target_rate: float
    departure: float


CONTINUING, TERMINATING = _Regime(1, 0.02, 1.0), _Regime(10, 0.1, 0.15)
"""A termination cannot be undone, and its cause lies many steps before it. A log that has any
therefore gets longer returns and a smaller default departure."""


class _Problem(NamedTuple):
    clone: ControllerNetwork
    encoder: HistoryEncoder
    steps: LoggedSteps
    variance: Array
    """Of the logged policy, for each continuous action dimension; 1 for a discrete one."""
    regime: _Regime
    gamma: Array
    reward_scale: Array


class _State(NamedTuple):
    actor: TargetTrainState
    critics: TargetTrainState
    log_multiplier: Scalar


def train_rebrac(
    log: EncodedLog, clone: ControllerNetwork, update_count: int, rng: np.random.Generator
) -> ControllerNetwork:
    """Return the policy after `update_count` steps of the critics, starting from `clone`."""
    config, rows = log.config, log.training_rows
    outputs = clone.compute_outputs(log.features[rows])
    losses = np.asarray(compute_imitation_losses(clone, outputs, log.steps.action[rows]))
    variance = np.where(clone.category_counts, 1, losses.mean(axis=0).clip(1e-6))
    rewards = log.steps.reward[rows].astype(float)
    value_scale = (np.sqrt(np.mean(rewards**2)) or 1) / (1 - config.gamma)
    scalars = config.gamma, 1 / value_scale
    regime = TERMINATING if log.steps.terminated.any() else CONTINUING
    if config.departure is not None:
        regime = regime._replace(departure=config.departure)
    data = log.encoder, log.device_steps, np.float32(variance)
    problem = _Problem(clone, *data, regime, *map(np.float32, scalars))
    factory, input_size = (
        NormalizedMlpFactory(CRITIC_HIDDEN_SIZES),
        outputs.shape[1] + log.encoder.size,
    )
    critics = [factory(input_size, 1, sample_key(rng)) for _ in range(CRITIC_COUNT)]
    state = _State(
        TargetTrainState.from_network(clone.correction, OPTIMIZER),
        TargetTrainState.from_network(critics, OPTIMIZER),
        jnp.zeros(()),
    )
    chunk_size = min(CHUNK_SIZE, -(-update_count // ACTOR_DELAY))
    chunk_count = -(-update_count // (ACTOR_DELAY * chunk_size))
    for rates in create_learning_rates(LEARNING_RATE, chunk_count * chunk_size).reshape(
        chunk_count, -1
    ):
        shape = chunk_size, ACTOR_DELAY, BATCH_SIZE
        batches = sample_batches(rows, chunk_size * ACTOR_DELAY, rng).reshape(shape)
        noise = rng.standard_normal((*shape, outputs.shape[1]), np.float32)
        state = _run_updates(state, problem, batches, noise, rates)
    return clone.replace_parts(correction=state.actor.network)


def _compute_q_values(
    critics: list[Any], problem: _Problem, features: Array, action: Array
) -> Array:
    inputs = jnp.concatenate([action, problem.clone.input_gain * features], axis=-1)
    return jnp.stack([jax.vmap(critic)(inputs)[:, 0] for critic in critics])


def _compute_td_targets(state: _State, problem: _Problem, rows: Array, noise: Array) -> Array:
    network = problem.clone.replace_parts(correction=state.actor.target)
    offsets = np.arange(problem.regime.n_step)
    window = problem.steps.take_rows(rows + offsets[:, None])
    is_step = window.is_step.at[1:].set(window.is_step[1:] & ~window.first[1:])
    valid = jnp.cumprod(is_step, axis=0)
    step_count, has_terminated = valid.sum(axis=0), (valid * window.terminated).any(axis=0)
    rewards = problem.gamma**offsets @ (valid * window.reward)
    following = problem.steps.take_rows(rows + step_count)
    features = problem.encoder.features(following.memory)
    counts = np.array(network.category_counts).clip(1)
    std = TARGET_NOISE * jnp.repeat(problem.variance, counts) ** 0.5 * network.is_continuous
    action = network.apply_limits(network.select_action(features) + std * noise, features)
    value = _compute_q_values(state.critics.target, problem, features, action).min(axis=0)
    return problem.reward_scale * rewards + problem.gamma**step_count * ~has_terminated * value


def _compute_critic_loss(
    critics: list[Any], problem: _Problem, rows: Array, targets: Array
) -> Scalar:
    step = problem.steps.take_rows(rows)
    q_values = _compute_q_values(
        critics, problem, problem.encoder.features(step.memory), step.action
    )
    return jnp.mean((q_values - targets) ** 2)


def _compute_actor_loss(
    correction: Correction, state: _State, problem: _Problem, rows: Array
) -> tuple[Scalar, Scalar]:
    """Return the loss, and the departure: the excess of the imitation loss over the clone's."""
    network, step = (
        problem.clone.replace_parts(correction=correction),
        problem.steps.take_rows(rows),
    )
    features = problem.encoder.features(step.memory)
    outputs = network.compute_outputs(features)
    relaxed = network.compute_probabilities(network.apply_limits(outputs, features))
    action = relaxed + jax.lax.stop_gradient(network.select_action(features) - relaxed)
    q_values = _compute_q_values(state.critics.network, problem, features, action).min(axis=0)
    losses, baseline = (
        jnp.mean(compute_imitation_losses(network, x, step.action) / problem.variance)
        for x in (outputs, problem.clone.compute_outputs(features))
    )
    # In units of one step's reward, so that the multiplier starts near its final value.
    value = q_values.mean() / (1 - problem.gamma)
    multiplier = jnp.exp(state.log_multiplier)
    return (multiplier * losses - value) / (1 + multiplier), losses - baseline


@eqx.filter_jit
def _run_updates(
    state: _State, problem: _Problem, batches: Array, noise: Array, rates: Array
) -> _State:
    def run_update(state: _State, inputs: tuple[Array, ...]) -> tuple[_State, None]:
        rows, noise, rate = inputs
        merged = (jax.lax.collapse(x, 0, 2) for x in (rows, noise))
        targets, critics = _compute_td_targets(state, problem, *merged), state.critics
        for batch in zip(rows, targets.reshape(rows.shape), strict=True):
            gradients = jax.grad(_compute_critic_loss)(critics.network, problem, *batch)
            critics = critics.apply_gradients(gradients, rate, OPTIMIZER)
            critics = critics._replace(network=normalize_weights(critics.network))
        gradients, departure = jax.grad(_compute_actor_loss, has_aux=True)(
            state.actor.network, state._replace(critics=critics), problem, rows[-1]
        )
        actor = state.actor.apply_gradients(gradients, rate, OPTIMIZER)
        excess = (departure / (problem.regime.departure + 1e-6) - 1).clip(-1, 1)
        log_multiplier = (state.log_multiplier + MULTIPLIER_RATE * excess).clip(-6, 6)
        actor, critics = (x.update_target(problem.regime.target_rate) for x in (actor, critics))
        return _State(actor, critics, log_multiplier), None

    return jax.lax.scan(run_update, state, (batches, noise, rates))[0]
