"""The VAE's likelihood losses, in nats per step, under the names that `LossWeights` uses."""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Scalar

from endorl.core.protocols import PyTree
from endorl.maths.moments import compute_masked_mean
from endorl.world_model.encoder import GaussianPosterior
from endorl.world_model.sequences import SequenceBatch
from endorl.world_model.vae import Vae, compute_gaussian_nll

Losses = dict[str, Scalar]


def _flatten_steps(tree: PyTree, steps: slice) -> PyTree:
    """Select `steps` along the time axis, and merge that axis with the batch axis."""
    return jax.tree.map(lambda x: x[steps].reshape(-1, *x.shape[2:]), tree)


def compute_likelihood_losses(
    vae: Vae,
    window: SequenceBatch,
    posteriors: GaussianPosterior,
    states: Float[Array, "time batch latent"],
) -> Losses:
    """Return the ELBO terms and the one-step prediction loss. `states` samples `posteriors`."""
    log_stds = vae.networks.log_stds
    current, state, posterior = _flatten_steps((window, states, posteriors), slice(-1))
    successor, next_posterior = _flatten_steps((window, posteriors), slice(1, None))
    has_successor = current.valid & successor.is_observed & ~successor.first
    prior = vae.predict_transition(state, current.action)

    state_and_next = jnp.concatenate([state, prior.expectation])
    # The antithetic sample cancels most of the gradient's noise, which is ten times its mean.
    decoded = vae.predict_observation(jnp.concatenate([2 * posterior.mean - state, state_and_next]))
    obs_reconstruction = decoded.reshape(3, len(state), -1)[:2]
    next_obs_prediction = decoded[-len(state) :]
    actions = jnp.concatenate([current.action, successor.action])
    rewards = vae.predict_reward(state_and_next, actions)
    reward_prediction, next_reward_prediction = jnp.split(rewards, 2)
    termination_nll = optax.sigmoid_binary_cross_entropy(
        vae.predict_termination(state, current.action), current.terminated
    )
    # An episode's first state has a standard normal prior.
    initial_kl = (posterior.mean**2 + jnp.exp(2 * posterior.log_std) - 1) / 2 - posterior.log_std
    kl = has_successor * prior.compute_kl(next_posterior).sum(-1)
    kl += current.first * initial_kl.sum(-1)
    prediction_nll = compute_gaussian_nll(
        next_obs_prediction - successor.features, log_stds.next_observation
    ).sum(-1)
    prediction_nll += successor.valid * compute_gaussian_nll(
        next_reward_prediction - successor.reward, log_stds.next_reward
    )
    obs_nll = compute_gaussian_nll(obs_reconstruction - current.features, log_stds.observation)
    reward_nll = compute_gaussian_nll(reward_prediction - current.reward, log_stds.reward)
    return {
        "observation": compute_masked_mean(obs_nll.sum(-1).mean(0), current.is_observed),
        "reward": compute_masked_mean(reward_nll, current.valid),
        "termination": compute_masked_mean(termination_nll, current.valid),
        "prediction": compute_masked_mean(prediction_nll, has_successor),
        "dynamics": compute_masked_mean(kl, current.is_observed),
    }
