"""DAE on a linear-quadratic problem: s' = F s + G a, with reward -(s.s + a R a)."""

from itertools import product

import numpy as np
import pytest
from scipy.linalg import solve_discrete_lyapunov

from endorl.advantages.estimators import Dae
from endorl.advantages.return_decomposition import estimate_values
from endorl.core.protocols import Experience
from endorl.maths.distributions import Categorical, Gaussian

F, G = np.array([[0.9, 0.3], [-0.2, 0.8]]), np.array([[0.5, 0.4], [0.1, 0.6]])
R, GAIN = np.array([[1.0, 0.8], [0.8, 1.0]]), np.array([[-0.5, 0.1], [0.0, -0.4]])
STD = np.array([0.8, 0.5])
CONTINUE_PROBABILITY = 0.8


def make_dae(distribution, **settings):
    return Dae(distribution=distribution, gamma=1.0, lam=0.5, segment_steps=1, **settings)


def compute_true_advantage(state, action):
    """V(s) = -s P s + constant, so Q is quadratic in the action, with the matrix `curvature`."""
    closed_loop = F + G @ GAIN
    p = solve_discrete_lyapunov(
        CONTINUE_PROBABILITY**0.5 * closed_loop.T, np.eye(2) + GAIN.T @ R @ GAIN
    )
    curvature = R + CONTINUE_PROBABILITY * G.T @ p @ G
    noise = action - state @ GAIN.T
    slope = 2 * state @ (GAIN.T @ R + CONTINUE_PROBABILITY * closed_loop.T @ p @ G)
    return -np.sum((slope + noise @ curvature) * noise, axis=1) + curvature.diagonal() @ STD**2


def sample_episodes(step_count, rng):
    """Return consecutive episodes of the policy a = GAIN s + noise."""
    terminated = rng.random(step_count) > CONTINUE_PROBABILITY
    terminated[-1] = True
    noise = STD * rng.standard_normal((step_count, 2))
    state = rng.standard_normal((step_count, 2))
    for t in np.flatnonzero(~terminated):
        state[t + 1] = (F + G @ GAIN) @ state[t] + G @ noise[t]
    action = state @ GAIN.T + noise
    reward = -np.sum(state**2 + action @ R * action, axis=1)
    behaviour = np.column_stack([state @ GAIN.T, np.tile(np.log(STD), (step_count, 1))])
    columns = state, action, reward, terminated, np.ones(step_count, bool), behaviour
    return Experience(*(column[:, None] for column in columns))


@pytest.mark.parametrize(
    ("max_cross_terms", "min_error", "max_error"), [(256, 0, 0.01), (0, 0.05, 1)]
)
def test_dae_recovers_quadratic_advantage_only_with_cross_terms(
    max_cross_terms, min_error, max_error
):
    rng = np.random.default_rng(0)
    train_data, test_data = sample_episodes(50_000, rng), sample_episodes(1_000, rng)
    dae = make_dae(Gaussian(2), max_cross_terms=max_cross_terms)
    estimates = estimate_values(dae, train_data, test_data, rng)
    expected = compute_true_advantage(test_data.features[:, 0], test_data.action[:, 0])
    assert min_error < np.mean((estimates.advantage - expected) ** 2) / expected.var() < max_error


def test_gaussian_features_are_exactly_centred():
    # Three-point quadrature is exact for polynomials of this degree.
    nodes, weights = np.polynomial.hermite_e.hermegauss(3)
    u, weight = (np.array(list(product(x, repeat=3))) for x in (nodes, weights / weights.sum()))
    mean, log_std = np.array([0.3, -2, 5]), np.array([0.0, -1, 0.5])
    behaviour, actions = np.append(mean, log_std), mean + np.exp(log_std) * u
    features = make_dae(Gaussian(3)).compute_action_features(behaviour, actions)
    assert features.shape == (27, 3 + 6)
    np.testing.assert_allclose(weight.prod(axis=1) @ features, 0, atol=1e-5)


def test_multi_discrete_features_are_centred_and_span_all_advantages():
    distribution, actions = Categorical((2, 3)), np.array(list(product(range(2), range(3))))
    logits = np.tile(np.random.default_rng(0).standard_normal(6), (6, 1))
    features = make_dae(distribution).compute_action_features(logits, actions)
    np.testing.assert_allclose(
        np.exp(distribution.log_prob(logits, actions)) @ features, 0, atol=1e-6
    )
    assert np.linalg.matrix_rank(features, tol=1e-4) == len(actions) - 1
