"""SAC (Haarnoja et al., 2018) with normalised networks, sized for CPUs."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Scalar

from endorl.advantages.normalization import RangeNormalizer
from endorl.algorithms.config import SacConfig
from endorl.algorithms.off_policy import ActorCriticState, OffPolicy, TargetTrainState
from endorl.algorithms.replay_buffer import Transitions
from endorl.algorithms.value_heads import Outputs, select_value_head
from endorl.maths.distributions import Gaussian, TanhGaussian
from endorl.networks.mlp import MlpFactory, NetworkFactory, sample_key
from endorl.networks.normalized_mlp import NormalizedMlpFactory, normalize_weights
from endorl.networks.policy import ActorCritic, NetworkPolicy

MIN_LOG_STD, MAX_LOG_STD = -5.0, 2.0
# With this offset, an actor whose outputs are zero has a standard deviation near 0.5.
LOG_STD_OFFSET = 0.25
INITIAL_TEMPERATURE = 0.01
# At these sizes, flattening the parameters would cost more than it saves.
OPTIMIZER = optax.scale_by_adam(b2=0.99)
# The temperature's learning rate, as a multiple of the networks'.
TEMPERATURE_RATE_RATIO = 2.0

Features = Float[Array, "batch features"]
Actions = Float[Array, "batch actions"]


class BoundedLogStd(eqx.Module):
    """An actor that outputs means, then log standard deviations within smooth bounds."""

    network: Any

    def __call__(self, features: Float[Array, " features"]) -> Float[Array, " parameters"]:
        mean, unbounded = jnp.split(self.network(features), 2)
        fraction = (1 + jnp.tanh(unbounded + LOG_STD_OFFSET)) / 2
        return jnp.concatenate([mean, MIN_LOG_STD + (MAX_LOG_STD - MIN_LOG_STD) * fraction])


class SacState(NamedTuple):
    """The training state of `Sac`. The actor's target network is not used."""

    networks: ActorCriticState
    log_temperature: Scalar


def predict_returns(critics: list[Any], features: Features, action: Actions) -> Outputs:
    """Return, in each row, the outputs of the critic that predicts the lowest mean return."""
    inputs = jnp.concatenate([action, features], axis=-1)
    lowest, *others = (jax.vmap(critic)(inputs) for critic in critics)
    head = select_value_head(lowest)
    for other in others:
        is_lower = head.compute_means(other) < head.compute_means(lowest)
        lowest = jnp.where(is_lower[:, None], other, lowest)
    return lowest


def compute_q_values(
    critics: list[Any], features: Features, action: Actions
) -> Float[Array, " batch"]:
    """Return the lowest mean return that `critics` predict in each row."""
    outputs = predict_returns(critics, features, action)
    return select_value_head(outputs).compute_means(outputs)


def compute_td_targets(
    actor: BoundedLogStd,
    target_critics: list[Any],
    transitions: Transitions,
    noise: Actions,
    temperature: Scalar,
) -> Outputs:
    """Return the targets for reward + discount * (Q(s', a') - temperature * log pi(a' | s')).

    Args:
        actor: Gives the distribution of the next action a'.
        target_critics: Predict Q.
        transitions: With one leading axis.
        noise: Standard normal samples, which select a'.
        temperature: The weight of the entropy bonus.
    """
    parameters = jax.vmap(actor)(transitions.next_obs)
    distribution = TanhGaussian(noise.shape[-1])
    next_action = distribution.sample(parameters, noise)
    entropy_bonus = -temperature * distribution.compute_sample_log_prob(parameters, noise)
    outputs = predict_returns(target_critics, transitions.next_obs, next_action)
    reward = transitions.reward + transitions.discount * entropy_bonus
    return select_value_head(outputs).compute_targets(outputs, reward, transitions.discount)


def compute_critic_loss(
    critics: list[Any], obs: Features, action: Actions, td_target: Outputs
) -> Scalar:
    """Return the mean loss of `critics` against `td_target`."""
    inputs, head = jnp.concatenate([action.clip(-1, 1), obs], axis=-1), select_value_head(td_target)
    return jnp.stack([head.compute_losses(jax.vmap(x)(inputs), td_target) for x in critics]).mean()


def compute_actor_loss(
    actor: BoundedLogStd, critics: list[Any], obs: Features, noise: Actions, temperature: Scalar
) -> tuple[Scalar, Scalar]:
    """Return -mean Q(obs, action) - temperature * entropy, and the entropy.

    Args:
        actor: Outputs the parameters of a `TanhGaussian`.
        critics: Predict Q.
        obs: The features.
        noise: Standard normal samples, which select the actions.
        temperature: The weight of the entropy.
    """
    parameters, distribution = jax.vmap(actor)(obs), TanhGaussian(noise.shape[-1])
    entropy = -distribution.compute_sample_log_prob(parameters, noise).mean()
    q_values = compute_q_values(critics, obs, distribution.sample(parameters, noise))
    return -q_values.mean() - temperature * entropy, entropy


def _apply_gradients(
    state: TargetTrainState, gradients: Any, learning_rate: Scalar
) -> TargetTrainState:
    state = state.apply_gradients(gradients, learning_rate, OPTIMIZER)
    return state._replace(network=normalize_weights(state.network))


@dataclass(frozen=True)
class Sac:
    """The `OffPolicyUpdate` of SAC."""

    config: SacConfig
    action_size: int
    network_factory: NetworkFactory

    @property
    def minibatches_per_update(self) -> int:
        """Number of critic steps for each step of the actor and of the target networks."""
        return self.config.actor_delay

    def _create_actor(self, feature_count: int, rng: np.random.Generator) -> BoundedLogStd:
        network = self.network_factory(feature_count, 2 * self.action_size, sample_key(rng))
        return BoundedLogStd(network)

    def _create_critics(self, input_size: int, rng: np.random.Generator) -> list[Any]:
        keys = [sample_key(rng) for _ in range(self.config.critics)]
        return [self.network_factory(input_size, self.config.bins, key) for key in keys]

    def init(self, feature_count: int, rng: np.random.Generator) -> SacState:
        """Create the actor, the critics and the temperature."""
        critics = self._create_critics(self.action_size + feature_count, rng)
        actor = self._create_actor(feature_count, rng)
        networks = ActorCriticState.from_networks(actor, critics, OPTIMIZER)
        return SacState(networks, jax.device_put(np.float32(math.log(INITIAL_TEMPERATURE))))

    def remap_inputs(
        self, state: SacState, source_indices: np.ndarray, rng: np.random.Generator
    ) -> SacState:
        """Transfer the actor and the critics to new features."""
        actor, critics = state.networks.remap_networks(
            self._create_actor, self._create_critics, self.action_size, source_indices, rng
        )
        return state._replace(networks=ActorCriticState.from_networks(actor, critics, OPTIMIZER))

    def get_actor_critic(self, state: SacState, progress: Scalar) -> ActorCritic:
        """Return the policy and the first critic."""
        actor, critics = state.networks
        # The actor itself outputs the standard deviations.
        empty_log_std = jax.device_put(np.zeros(0, np.float32))
        policy = NetworkPolicy(actor.network, empty_log_std, TanhGaussian(self.action_size))
        return ActorCritic(policy, critics.network[0])

    def set_actor_critic(self, state: SacState, actor_critic: ActorCritic) -> SacState:
        """Return `state` with the networks of a stored agent."""
        actor, critics = state.networks.unpack_networks(actor_critic)
        return state._replace(networks=ActorCriticState.from_networks(actor, critics, OPTIMIZER))

    def estimate_value(self, actor_critic: ActorCritic, features: Array) -> Scalar:
        """Return the normalized Q-value of the deterministic action."""
        action = actor_critic.policy(features, jnp.zeros(self.action_size))
        return compute_q_values([actor_critic.critic], features[None], action[None])[0]

    def update_networks(
        self, state: SacState, batches: Transitions, noise: Array, learning_rate: Scalar
    ) -> tuple[SacState, dict[str, Scalar]]:
        """Update the critics on each minibatch, the actor on the last one, then the targets."""
        config, (actor, critics) = self.config, state.networks
        temperature = jnp.exp(state.log_temperature)
        # The policy and the targets are constant over these minibatches, so one pass serves all.
        merged, merged_noise = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), (batches, noise))
        td_targets = compute_td_targets(
            actor.network, critics.target, merged, merged_noise, temperature
        )
        td_targets = td_targets.reshape(*batches.reward.shape, config.bins)
        for batch in zip(batches.obs, batches.action, td_targets, strict=True):
            critic_loss, gradients = eqx.filter_value_and_grad(compute_critic_loss)(
                critics.network, *batch
            )
            critics = _apply_gradients(critics, gradients, learning_rate)
        # The first minibatch's noise is independent of the last minibatch's states.
        (actor_loss, entropy), gradients = eqx.filter_value_and_grad(
            compute_actor_loss, has_aux=True
        )(actor.network, critics.network, batches.obs[-1], noise[0], temperature)
        actor = _apply_gradients(actor, gradients, learning_rate)
        entropy_error = (entropy / self.action_size - config.target_entropy).clip(-1, 1)
        temperature_step = TEMPERATURE_RATE_RATIO * learning_rate * entropy_error
        # An n-step target moves values n steps back at each update, which tau compensates for.
        tau = config.target_rate * jnp.minimum(config.n_step / batches.discounted_steps.mean(), 1)
        networks = ActorCriticState(actor, critics.update_target(tau))
        metrics = {"actor_loss": actor_loss, "critic_loss": critic_loss}
        metrics |= {"entropy": entropy, "temperature": temperature}
        return SacState(networks, state.log_temperature - temperature_step), metrics


def build_sac(
    config: SacConfig, distribution: Gaussian, network_factory: NetworkFactory
) -> OffPolicy:
    """Build the SAC `Algorithm`. Normalised networks replace the default MLPs."""
    if isinstance(network_factory, MlpFactory):
        network_factory = NormalizedMlpFactory(config.hidden)
    return OffPolicy(Sac(config, distribution.dimensions, network_factory), RangeNormalizer)
