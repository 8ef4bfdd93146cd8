import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.sparse.csgraph import breadth_first_order

from endorl.maths.distributions import Categorical, Gaussian
from endorl.maths.graph import find_ancestors, find_descendants
from endorl.maths.moments import Moments
from endorl.maths.returns import compute_lambda_returns

SEEDS = st.integers(0, 2**31)


@given(seed=SEEDS, lam=st.sampled_from([0.0, 0.7, 1.0]))
def test_lambda_returns_are_the_weighted_mean_of_n_step_returns(seed, lam):
    rng, gamma, length = np.random.default_rng(seed), 0.9, 12
    reward, next_value = rng.standard_normal((2, length))
    valid, terminated = np.ones(length, bool), np.zeros(length, bool)
    for end in (3, 8):
        valid[end + 1], terminated[end] = False, rng.random() < 0.5

    def compute_n_step_return(t, last):
        rewards = sum(gamma ** (k - t) * reward[k] for k in range(t, last + 1))
        return rewards + gamma ** (last + 1 - t) * next_value[last] * (not terminated[last])

    returns = compute_lambda_returns(reward, next_value, terminated, valid, gamma=gamma, lam=lam)
    for t in np.flatnonzero(valid):
        end = min(last for last in (3, 8, length - 1) if last >= t)
        truncated_sum = sum(
            (1 - lam) * lam ** (last - t) * compute_n_step_return(t, last) for last in range(t, end)
        )
        expected = truncated_sum + lam ** (end - t) * compute_n_step_return(t, end)
        assert returns[t] == pytest.approx(expected, abs=1e-4)


@given(seed=SEEDS)
def test_running_moments_equal_those_of_all_valid_rows(seed):
    rng = np.random.default_rng(seed)
    values = rng.normal([0, 100, 0.3], [1e-4, 5, 0], (3, 6, 4, 3)).astype(np.float32)
    valid = rng.random((3, 6, 4)) < 0.7
    moments = Moments.empty(3)
    for batch, mask in zip(values, valid, strict=True):
        moments = moments.update(jnp.where(mask[..., None], batch, 1e9), mask)
    np.testing.assert_allclose(moments.mean, values[valid].mean(0, float), rtol=1e-4, atol=1e-9)
    np.testing.assert_allclose(moments.variance, values[valid].var(0, float), rtol=1e-3, atol=1e-20)


@given(seed=SEEDS)
def test_reachability_agrees_with_breadth_first_search(seed):
    adjacency, start = np.random.default_rng(seed).random((9, 9)) < 0.15, np.arange(9) == 0
    for find_reachable, graph in ((find_descendants, adjacency), (find_ancestors, adjacency.T)):
        expected, _ = breadth_first_order(graph, 0)
        assert set(np.flatnonzero(find_reachable(adjacency, start))) == set(expected)


def test_gaussian_agrees_with_scipy_and_its_features_are_centred():
    gaussian, parameters = Gaussian(2), jnp.array([0.5, -1.0, 0.3, -0.7])
    oracle = stats.norm(parameters[:2], np.exp(parameters[2:]))
    actions = gaussian.sample(
        parameters, gaussian.sample_noise(np.random.default_rng(0), (50_000,))
    )
    expected = oracle.logpdf(actions).sum(axis=1)
    np.testing.assert_allclose(gaussian.log_prob(parameters, actions), expected, atol=1e-4)
    assert gaussian.entropy(parameters) == pytest.approx(oracle.entropy().sum(), abs=1e-5)
    np.testing.assert_allclose(
        gaussian.compute_centred_features(parameters, actions).mean(axis=0), 0, atol=0.02
    )


def test_categorical_with_unequal_category_counts_matches_its_probabilities():
    categorical, parameters = Categorical((2, 3)), jnp.array([0.0, 1.0, 9.0, -1.0, 0.5, 0.0])
    all_actions = np.array(list(itertools.product(range(2), range(3))))
    probs = np.exp(categorical.log_prob(parameters, all_actions))
    samples = categorical.sample(
        parameters, categorical.sample_noise(np.random.default_rng(0), (50_000,))
    )
    assert probs.sum() == pytest.approx(1)
    np.testing.assert_allclose((samples[:, None] == all_actions).all(-1).mean(0), probs, atol=0.01)
    centred = jax.vmap(categorical.compute_centred_features, (None, 0))(parameters, all_actions)
    np.testing.assert_allclose(probs @ centred, 0, atol=1e-6)
    assert categorical.entropy(parameters) == pytest.approx(stats.entropy(probs), abs=1e-5)
