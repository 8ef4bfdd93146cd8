import jax
import numpy as np
import optax
import pytest
from scipy import stats
from scipy.linalg import block_diag

from endorl.maths.graph import StructuralMatrices
from endorl.maths.soap import SoapState
from endorl.world_model.config import ModelConfig
from endorl.world_model.encoder import GaussianPosterior
from endorl.world_model.information_losses import ReturnPredictors, compute_information_losses
from endorl.world_model.model_env import ClippedDynamics
from endorl.world_model.sequences import SequenceBatch
from endorl.world_model.transition import GaussianMixture
from endorl.world_model.vae import Vae, VaeNetworks, create_dense_masks

ACTION_ENTRIES = np.array([0, 0, 1])


def create_random_vae(rng):
    networks = VaeNetworks.create(ModelConfig(hidden=8), 5, len(ACTION_ENTRIES), 4, rng)
    networks = jax.tree.map(lambda x: rng.normal(0, 0.3, x.shape).astype(np.float32), networks)
    masks = StructuralMatrices(
        *(np.float32(rng.random(mask.shape) < 0.5) for mask in create_dense_masks(4, 2))
    )
    return Vae(networks, masks, ACTION_ENTRIES)


@pytest.mark.parametrize("seed", range(3))
def test_output_depends_on_an_input_if_and_only_if_its_mask_is_one(seed):
    rng = np.random.default_rng(seed)
    vae, inputs = create_random_vae(rng), rng.normal(size=(6, 7)).astype(np.float32)

    def compute_outputs(inputs):
        states, actions = inputs[:, :4], inputs[:, 4:]
        transition = np.reshape(np.array(vae.predict_transition(states, actions)), (-1, 4)).T
        return [
            *transition,
            vae.predict_reward(states, actions),
            vae.predict_termination(states, actions),
            vae.predict_observation(states),
        ]

    masks = vae.masks
    for column in range(7):
        perturbed = compute_outputs(inputs + np.float32(1e3) * np.eye(7, dtype=np.float32)[column])
        changed = [
            not np.array_equal(*pair)
            for pair in zip(compute_outputs(inputs), perturbed, strict=True)
        ]
        if column < 4:
            reward, observation = masks.state_to_reward[column], masks.state_to_observation[column]
            assert changed == [*masks.state_to_state[column], reward, reward, observation]
        else:
            reward = masks.action_to_reward[ACTION_ENTRIES[column - 4]]
            assert changed == [
                *masks.action_to_state[ACTION_ENTRIES[column - 4]],
                reward,
                reward,
                False,
            ]


def test_mixture_samples_and_kl_bound_match_its_density():
    rng, weights, means, stds = np.random.default_rng(0), [0.3, 0.7], [-2, 2], [0.5, 0.2]
    parts = np.log(weights), np.array(means, float), np.log(stds)
    mixture = GaussianMixture(*(x.reshape(2, 1, 1) for x in parts))
    samples = mixture.sample_states(rng.random((5_000, 1)), rng.standard_normal((5_000, 1)))[:, 0]

    def compute_cdf(x):
        return stats.norm.cdf(x[:, None], means, stds) @ weights

    assert stats.kstest(np.asarray(samples), compute_cdf).pvalue > 0.01
    x = rng.normal(1.8, 0.1, 50_000)
    ratio = stats.norm.pdf(x, 1.8, 0.1) / (stats.norm.pdf(x[:, None], means, stds) @ weights)
    kl = mixture.compute_kl(GaussianPosterior(np.array(1.8), np.log(0.1)))
    assert kl.item() == pytest.approx(np.log(ratio).mean(), abs=0.02)


def test_information_losses_converge_to_the_gaussian_closed_form():
    rng = np.random.default_rng(0)
    states, noise = rng.standard_normal((2, 2, 4_000, 2), np.float32)
    returns, all_false = (
        noise + states[..., :1] * np.float32([3**0.5, 0]),
        np.zeros((2, 4_000), bool),
    )
    window = SequenceBatch(
        None, all_false, ~all_false, np.zeros((2, 4_000, 1)), None, all_false, ~all_false, returns
    )
    weights, unflatten = jax.flatten_util.ravel_pytree(ReturnPredictors.create(2, 1, rng))

    @jax.jit
    def compute_losses(weights, asr_mask):
        return compute_information_losses(unflatten(weights), window, states, asr_mask)

    gradient = jax.jit(jax.grad(lambda *x: sum(compute_losses(*x).values())))
    for asr_mask, expected in [([1.0, 0], (-np.log(2), 0)), ([0, 1.0], (0, np.log(2)))]:
        fitted = weights
        for _ in range(400):
            fitted -= 0.1 * gradient(fitted, np.array(asr_mask))
        losses = compute_losses(fitted, np.array(asr_mask))
        assert (losses["sufficiency"], losses["minimality"]) == pytest.approx(expected, abs=0.05)


def test_out_of_range_state_is_clipped_and_gets_the_minimum_reward():
    vae = create_random_vae(np.random.default_rng(0))._replace(masks=create_dense_masks(4, 2))
    states, actions, key = np.zeros((50, 4)), np.zeros((50, 3)), jax.random.key(0)
    for bound, is_clipped in [(1e-3, True), (1e3, False)]:
        dynamics = ClippedDynamics(
            vae, states, np.array([[-bound] * 4, [bound] * 4]), np.array([-9.0, 9.0])
        )
        next_states, reward, _ = dynamics.sample_transition(states, actions, key)
        assert abs(next_states).max() <= np.float32(bound)
        assert (reward == -9).tolist() == [is_clipped] * 50


def test_soap_is_adam_in_the_basis_that_decorrelates_the_gradients():
    rng, shapes = np.random.default_rng(0), [(4, 3), (2,)]
    matrices = rng.normal(size=(4, 4)) @ rng.normal(size=(20, 4, 3))
    gradients = np.float32(np.c_[matrices.reshape(20, -1), rng.normal(size=(20, 2))])
    soap = SoapState.create(shapes).update_bases(gradients, shapes)
    basis = np.asarray(soap.bases[0])
    products = basis @ np.hstack(matrices) @ np.hstack(matrices).T @ basis.T
    np.testing.assert_allclose(products, np.diag(products.diagonal()), atol=1e-3)
    rotation, adam = block_diag(np.kron(basis, np.eye(3)), np.eye(2)), optax.scale_by_adam(b2=0.98)
    moments = adam.init(gradients[0])
    for gradient in gradients[:4]:
        soap, direction = soap.compute_update(gradient, shapes)
        expected, moments = adam.update(rotation @ gradient, moments)
        np.testing.assert_allclose(direction, rotation.T @ expected, atol=1e-4)
