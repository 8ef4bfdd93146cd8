"""DDPG (Lillicrap et al., 2016), by default with the changes of TD3 (Fujimoto et al., 2018)."""

import math
from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Scalar

from endorl.algorithms.config import DdpgConfig
from endorl.algorithms.off_policy import ActorCriticState, OffPolicy
from endorl.algorithms.replay_buffer import Transitions
from endorl.maths.distributions import Gaussian
from endorl.networks.mlp import NetworkFactory, sample_key
from endorl.networks.policy import ActorCritic, NetworkPolicy

MAX_TARGET_NOISE = 0.5
# Beyond this pre-activation, tanh's gradient vanishes and a saturated actor could not recover.
SATURATION_THRESHOLD = 2.5


class TanhActor(eqx.Module):
    """A deterministic actor whose outputs are squashed into [-1, 1]."""

    network: Any

    def __call__(self, features: Float[Array, " features"]) -> Float[Array, " actions"]:
        return jnp.tanh(self.network(features))


def _compute_q_values(critic: Any, features: Array, action: Array) -> Float[Array, " batch"]:
    return jax.vmap(critic)(jnp.concatenate([action, features], axis=-1))[:, 0]


def compute_td_targets(
    target_actor: TanhActor, target_critics: list[Any], transitions: Transitions, noise: Array
) -> Array:
    """Return TD3's targets: reward + discount * the minimum Q-value of a smoothed next action.

    Args:
        target_actor: Selects the next action.
        target_critics: Evaluate it.
        transitions: With any leading axes, which the result has too.
        noise: Target policy smoothing noise before clipping, in the shape of the actions.
    """
    next_obs, noise = (x.reshape(-1, x.shape[-1]) for x in (transitions.next_obs, noise))
    noise = noise.clip(-MAX_TARGET_NOISE, MAX_TARGET_NOISE)
    next_action = (jax.vmap(target_actor)(next_obs) + noise).clip(-1, 1)
    next_q_values = [_compute_q_values(critic, next_obs, next_action) for critic in target_critics]
    next_q = jnp.stack(next_q_values).min(axis=0)
    return transitions.reward + transitions.discount * next_q.reshape(transitions.reward.shape)


def compute_critic_loss(
    critics: list[Any],
    obs: Float[Array, "batch features"],
    action: Float[Array, "batch actions"],
    td_target: Float[Array, " batch"],
) -> Scalar:
    """Return the mean squared TD error over `critics`, with `action` clipped to [-1, 1]."""
    errors = [_compute_q_values(critic, obs, action.clip(-1, 1)) - td_target for critic in critics]
    return jnp.mean(jnp.stack(errors) ** 2)


def compute_actor_loss(
    actor: TanhActor, critic: Any, obs: Float[Array, "batch features"]
) -> Scalar:
    """Return -mean Q(obs, actor(obs)), plus a penalty on saturated pre-activations."""
    pre_activation = jax.vmap(actor.network)(obs)
    excess = jnp.maximum(abs(pre_activation) - SATURATION_THRESHOLD, 0)
    return jnp.mean(excess**2) - _compute_q_values(critic, obs, jnp.tanh(pre_activation)).mean()


@dataclass(frozen=True)
class Ddpg:
    """The `OffPolicyUpdate` of DDPG and TD3."""

    config: DdpgConfig
    distribution: Gaussian
    network_factory: NetworkFactory

    @property
    def minibatches_per_update(self) -> int:
        """Number of critic steps for each step of the actor and of the target networks."""
        return self.config.actor_delay

    @property
    def action_size(self) -> int:
        """The number of action dimensions."""
        return self.distribution.dimensions

    def _create_actor(self, feature_count: int, rng: np.random.Generator) -> TanhActor:
        return TanhActor(self.network_factory(feature_count, self.action_size, sample_key(rng)))

    def _create_critics(self, input_size: int, rng: np.random.Generator) -> list[Any]:
        keys = [sample_key(rng) for _ in range(self.config.critics)]
        return [self.network_factory(input_size, 1, key) for key in keys]

    def init(self, feature_count: int, rng: np.random.Generator) -> ActorCriticState:
        """Create the actor and the critics."""
        critics = self._create_critics(self.action_size + feature_count, rng)
        actor = self._create_actor(feature_count, rng)
        return ActorCriticState.from_networks(actor, critics)

    def remap_inputs(
        self, state: ActorCriticState, source_indices: np.ndarray, rng: np.random.Generator
    ) -> ActorCriticState:
        """Transfer the actor and the critics to new features."""
        networks = state.remap_networks(
            self._create_actor, self._create_critics, self.action_size, source_indices, rng
        )
        return state.from_networks(*networks)

    def get_actor_critic(self, state: ActorCriticState, progress: Scalar) -> ActorCritic:
        """Return the actor with Gaussian exploration noise, and the first critic."""
        log_std = np.full(self.action_size, math.log(self.config.noise), np.float32)
        policy = NetworkPolicy(state.actor.network, jax.device_put(log_std), self.distribution)
        return ActorCritic(policy, state.critics.network[0])

    def set_actor_critic(
        self, state: ActorCriticState, actor_critic: ActorCritic
    ) -> ActorCriticState:
        """Return `state` with the networks of a stored agent."""
        return state.from_networks(*state.unpack_networks(actor_critic))

    def estimate_value(self, actor_critic: ActorCritic, features: Array) -> Scalar:
        """Return the normalized Q-value of the actor's action."""
        action = actor_critic.policy.network(features)
        return _compute_q_values(actor_critic.critic, features[None], action[None])[0]

    def update_networks(
        self, state: ActorCriticState, batches: Transitions, noise: Array, learning_rate: Scalar
    ) -> tuple[ActorCriticState, dict[str, Scalar]]:
        """Update the critics on each minibatch, the actor on the last one, then the targets."""
        actor, critics = state
        # The target networks are constant over these minibatches, so one pass serves them all.
        td_targets = compute_td_targets(
            actor.target, critics.target, batches, self.config.target_noise * noise
        )
        for batch in zip(batches.obs, batches.action, td_targets, strict=True):
            critic_loss, gradients = eqx.filter_value_and_grad(compute_critic_loss)(
                critics.network, *batch
            )
            critics = critics.apply_gradients(gradients, learning_rate)
        actor_loss, gradients = eqx.filter_value_and_grad(compute_actor_loss)(
            actor.network, critics.network[0], batches.obs[-1]
        )
        actor = actor.apply_gradients(gradients, learning_rate)
        tau = self.config.target_rate
        metrics = {"actor_loss": actor_loss, "critic_loss": critic_loss}
        return ActorCriticState(actor.update_target(tau), critics.update_target(tau)), metrics


def build_ddpg(
    config: DdpgConfig, distribution: Gaussian, network_factory: NetworkFactory
) -> OffPolicy:
    """Build the DDPG `Algorithm`."""
    return OffPolicy(Ddpg(config, distribution, network_factory))
