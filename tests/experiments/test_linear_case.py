"""The predictions of docs/advantage.md, for φ(s) = s W and scores φ(s) U."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from endorl.envs.toy import ACTION_COUNT, BLOCK_SIZE, HORIZON, STATE_SIZE, ToyConfig, ToySystem
from endorl.envs.toy_jax import sample_uniform_episodes
from endorl.experiments.endogenous_representation.training import compute_dae_loss, compute_q_loss

UNITS = 32
SYSTEM = ToySystem.from_config(ToyConfig(system_seed=3))
COVARIANCE = (np.eye(ACTION_COUNT) - 1 / ACTION_COUNT) / ACTION_COUNT
RNG = np.random.default_rng(0)
W = RNG.normal(0, STATE_SIZE**-0.5, (STATE_SIZE, UNITS)).astype(np.float32)
U = RNG.normal(0, UNITS**-0.5, (UNITS, ACTION_COUNT)).astype(np.float32)


def compute_zero_baseline_dae_loss(scores, episodes):
    # The expected gradient does not depend on V.
    return compute_dae_loss(scores, 0.0, episodes)


def compute_gradients(loss, weights, key, episode_count, system=SYSTEM):
    episodes, _ = sample_uniform_episodes(system, key, episode_count)
    return jax.grad(lambda w: loss(episodes.obs @ w[0] @ w[1], episodes))(weights)


def estimate_exogenous_gradient(loss, w, system=SYSTEM):
    keys = jax.random.split(jax.random.key(0), 40)
    batches = jax.lax.map(lambda key: compute_gradients(loss, (w, U), key, 2_000, system)[0], keys)
    return np.asarray(batches.mean(axis=0)[BLOCK_SIZE:])


def run_sgd(steps, learning_rate, episode_count, *, train_head, decay=0.0):
    def step(weights, key):
        grads = compute_gradients(compute_zero_baseline_dae_loss, weights, key, episode_count)
        w, u = (
            x - learning_rate * (grad + decay * x) for x, grad in zip(weights, grads, strict=True)
        )
        product = compute_gradients(
            compute_zero_baseline_dae_loss,
            (weights[0] @ weights[1], jnp.eye(ACTION_COUNT)),
            key,
            episode_count,
        )[0]
        return (w, u if train_head else weights[1]), jnp.sum(product[BLOCK_SIZE:] ** 2) / BLOCK_SIZE

    (w, u), noise = jax.lax.scan(step, (W, U), jax.random.split(jax.random.key(1), steps))
    return np.asarray(w[BLOCK_SIZE:]), np.asarray(u), np.asarray(noise)


def compute_null_projector(u):
    """Return the projector onto the directions of φ that no advantage depends on."""
    readout = u @ COVARIANCE
    return np.eye(UNITS) - readout @ np.linalg.pinv(readout, rcond=1e-5)


def compute_relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("reward_scale", [0, 1])
def test_expected_gradient_is_a_weight_decay_for_any_exogenous_reward(reward_scale):
    system = SYSTEM._replace(exogenous_reward=reward_scale * SYSTEM.exogenous_reward)
    predicted = 2 * HORIZON * W[BLOCK_SIZE:] @ U @ COVARIANCE @ U.T
    assert (
        compute_relative_error(
            estimate_exogenous_gradient(compute_zero_baseline_dae_loss, W, system), predicted
        )
        < 0.05
    )


def test_zero_exogenous_weights_are_stationary_for_dae_but_not_for_q():
    endogenous_only = W * (np.arange(STATE_SIZE) < BLOCK_SIZE)[:, None]
    reward_to_go, values = np.zeros(BLOCK_SIZE), []
    for _ in range(HORIZON):
        reward_to_go = SYSTEM.exogenous_reward + SYSTEM.exogenous @ reward_to_go
        values.append(reward_to_go)
    predicted = -2 * np.outer(np.mean(values, axis=0), U.mean(axis=1))
    assert (
        compute_relative_error(
            estimate_exogenous_gradient(compute_q_loss, endogenous_only), predicted
        )
        < 0.05
    )
    at_zero, at_init = (
        np.linalg.norm(estimate_exogenous_gradient(compute_zero_baseline_dae_loss, w))
        for w in (endogenous_only, W)
    )
    assert at_zero < 0.05 * at_init


@pytest.mark.parametrize("decay", [0.0, 0.5])
def test_small_steps_preserve_the_null_space_component_of_the_initial_weights(decay):
    steps, learning_rate = 3_000, 5e-4
    exogenous, _, _ = run_sgd(steps, learning_rate, 128, train_head=False, decay=decay)
    assert (
        compute_relative_error(
            exogenous,
            W[BLOCK_SIZE:] @ compute_null_projector(U) * (1 - learning_rate * decay) ** steps,
        )
        < 0.05
    )
    assert compute_relative_error(exogenous, W[BLOCK_SIZE:]) > 0.25


def test_gradient_noise_shrinks_the_null_space_component_at_the_predicted_rate():
    learning_rate = 2e-3
    exogenous, u, noise = run_sgd(15_000, learning_rate, 16, train_head=True)
    remaining_fraction = np.sum((exogenous @ compute_null_projector(u)) ** 2) / np.sum(
        (W[BLOCK_SIZE:] @ compute_null_projector(U)) ** 2
    )
    predicted_exponent = learning_rate**2 * noise.sum()
    assert predicted_exponent > 0.7
    assert -np.log(remaining_fraction) == pytest.approx(predicted_exponent, rel=0.15)
