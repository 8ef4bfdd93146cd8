"""SAC's distribution, projection and networks against oracles, and its update on small problems."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from endorl.advantages.normalization import MAX_VALUE, VALUE_HEADROOM, RangeNormalizer
from endorl.algorithms.config import SacConfig
from endorl.algorithms.replay_buffer import Transitions
from endorl.algorithms.sac import Sac, predict_returns
from endorl.algorithms.value_heads import CategoricalHead, create_support
from endorl.core.trajectory import Trajectory
from endorl.maths.distributions import TanhGaussian
from endorl.networks.normalized_mlp import NormalizedMlpFactory, normalize_weights


def create_custom_network(input_size, output_size, key):
    return eqx.nn.MLP(input_size, output_size, 32, 1, key=key)


def test_log_density_matches_the_change_of_variables():
    rng, distribution = np.random.default_rng(0), TanhGaussian(3)
    parameters, noise = 0.3 * rng.standard_normal((20, 6)), rng.standard_normal((20, 3))
    jacobians = jax.vmap(jax.jacobian(distribution.sample, argnums=1))(parameters, noise)
    noise_density = np.prod(np.exp(-(noise**2) / 2) / np.sqrt(2 * np.pi), axis=-1)
    expected = np.log(noise_density / np.linalg.det(jacobians))
    actual = distribution.compute_sample_log_prob(parameters, noise)
    np.testing.assert_allclose(actual, expected, atol=2e-3)


def test_log_density_is_finite_for_saturated_actions():
    parameters = jnp.array([50.0, -50.0, 2.0, -5.0])
    assert np.isfinite(TanhGaussian(2).compute_sample_log_prob(parameters, jnp.ones(2)))


def test_projection_matches_a_loop_over_atoms():
    support = create_support(11)
    reward = np.array([0.0, 0.3, 2.0, -1.7, 9.0, -9.0, MAX_VALUE])
    discount = np.array([1.0, 0.9, 1.0, 0.0, 0.5, 0.99, 0.0])
    probabilities = np.random.default_rng(0).dirichlet(np.ones(11), len(reward))
    expected = np.zeros_like(probabilities)
    for row, atom in np.ndindex(probabilities.shape):
        value = reward[row] + discount[row] * support[atom]
        weights = [np.interp(value, support, one_hot) for one_hot in np.eye(11)]
        expected[row] += probabilities[row, atom] * np.array(weights)
    actual = jax.jit(CategoricalHead().compute_targets)(np.log(probabilities), reward, discount)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_each_row_uses_the_critic_with_the_lowest_mean():
    critics = [lambda x: jnp.array([0.0, x[0]]), lambda x: jnp.array([x[0], 0.0])]
    actual = predict_returns(critics, jnp.zeros((2, 1)), jnp.array([[1.0], [-1.0]]))
    np.testing.assert_allclose(actual, [[1, 0], [0, -1]])


def test_only_hidden_weights_get_unit_norms():
    network = jax.tree.map(lambda x: 3 * x, NormalizedMlpFactory((8,))(3, 2, jax.random.key(0)))
    (normalized,) = normalize_weights([network])
    np.testing.assert_allclose(np.linalg.norm(normalized.weights[0], axis=0), 1, rtol=1e-5)
    np.testing.assert_array_equal(normalized.weights[1], network.weights[1])


@pytest.fixture(
    scope="module", params=[(NormalizedMlpFactory((32,)), 1), (create_custom_network, 64)]
)
def trained_sac(request):
    """Train on a task whose best action is obs[0] / 2, with a reward of 1 and a discount of 0.5."""
    network_factory, bins = request.param
    config = SacConfig(hidden=(32,), minibatch=64, target_rate=0.1, bins=bins)
    sac, rng = Sac(config, 1, network_factory), np.random.default_rng(0)
    shape = 600, sac.minibatches_per_update, config.minibatch
    obs, next_obs = rng.uniform(-1, 1, (2, *shape, 2))
    action, noise = rng.uniform(-1, 1, (*shape, 1)), rng.standard_normal((*shape, 1))
    reward = 1 - 2 * (action[..., 0] - obs[..., 0] / 2) ** 2
    batches = Transitions(obs, next_obs, action, reward, np.ones(shape), np.full(shape, 0.5))
    arrays, static = eqx.partition(sac.init(2, rng), eqx.is_array)

    def run_update(arrays, samples):
        state, metrics = sac.update_networks(eqx.combine(arrays, static), *samples)
        return eqx.filter(state, eqx.is_array), metrics

    learning_rates = np.linspace(1e-2, 0, shape[0])
    arrays, metrics = jax.lax.scan(run_update, arrays, (batches, noise, learning_rates))
    return sac, eqx.combine(arrays, static), metrics


def compute_actions_and_values(sac, state, features):
    networks = sac.get_actor_critic(state, 0.0)

    def evaluate_row(row):
        return networks.policy(row, jnp.zeros(1))[0], sac.estimate_value(networks, row)

    return jax.jit(jax.vmap(evaluate_row))(features)


def test_learns_the_best_action_and_its_value(trained_sac):
    sac, state, _ = trained_sac
    features = np.random.default_rng(1).uniform(-0.9, 0.9, (50, 2))
    actions, values = compute_actions_and_values(sac, state, features)
    np.testing.assert_allclose(actions, features[:, 0] / 2, atol=0.12)
    np.testing.assert_allclose(values, 1 / (1 - 0.5), atol=0.2)


def test_temperature_rises_while_entropy_is_below_its_target(trained_sac):
    sac, _, metrics = trained_sac
    entropy, temperature = metrics["entropy"][:400], metrics["temperature"][:401]
    is_too_low = entropy < sac.config.target_entropy
    assert is_too_low.any()
    np.testing.assert_array_equal(np.diff(temperature)[is_too_low] >= 0, True)
    assert temperature[-1] > 2 * temperature[0]


def test_remapping_preserves_the_policy_and_the_value(trained_sac):
    sac, state, _ = trained_sac
    rng = np.random.default_rng(1)
    remapped = sac.remap_inputs(state, np.array([1, -1, 0]), rng)
    features = rng.uniform(-1, 1, (20, 3))
    expected = compute_actions_and_values(sac, state, features[:, [2, 0]])
    actual = compute_actions_and_values(sac, remapped, features)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize(("scale", "offset"), [(1e-4, 0), (1e4, -3e4)])
def test_normalized_rewards_ignore_the_reward_scale_and_offset(scale, offset):
    reward = np.random.default_rng(0).standard_normal((50, 2), np.float32)
    flags = np.zeros((51, 2), bool)
    trajectory = Trajectory(None, flags, None, reward, flags[1:], flags[1:])
    _, expected = RangeNormalizer.empty().update_and_normalize(trajectory, 0.9)
    transformed = trajectory._replace(reward=scale * reward + offset)
    _, actual = RangeNormalizer.empty().update_and_normalize(transformed, 0.9)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_range_covers_a_return_that_accumulates_over_short_rollouts():
    flags = np.zeros((5, 1), bool)
    trajectory = Trajectory(None, flags, None, np.ones((4, 1), np.float32), flags[1:], flags[1:])
    normalizer, update = (
        RangeNormalizer.empty(),
        eqx.filter_jit(RangeNormalizer.update_and_normalize),
    )
    for _ in range(30):
        normalizer, _ = update(normalizer, trajectory, 0.9)
    assert normalizer.denormalize(MAX_VALUE) == pytest.approx(VALUE_HEADROOM / (1 - 0.9), rel=1e-3)


def test_centred_features_recover_the_noise_of_a_squashed_action():
    distribution, noise = TanhGaussian(2), np.float32([0.7, -1.2])
    parameters = np.float32([1.5, -0.3, -1.0, 0.2])
    features = distribution.compute_centred_features(
        parameters, distribution.sample(parameters, noise)
    )
    np.testing.assert_allclose(features[:2], noise, atol=1e-4)
