"""Double DQN (van Hasselt et al., 2016) with n-step returns.

For a multi-dimensional action, Q is the sum of one term for each dimension.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Scalar

from endorl.algorithms.config import DqnConfig
from endorl.algorithms.off_policy import OffPolicy, TargetTrainState
from endorl.algorithms.replay_buffer import Transitions
from endorl.maths.distributions import Categorical
from endorl.networks.mlp import NetworkFactory, sample_key, transfer_weights
from endorl.networks.policy import ActorCritic, NetworkPolicy

# In gradient steps. It exceeds 1 because a Polyak update costs as much as a small gradient step.
TARGET_UPDATE_INTERVAL = 4


def _select_greedy_action(distribution: Categorical, q_values: Array, features: Array) -> Array:
    return distribution.sample(distribution.apply_mask(q_values, features), jnp.zeros(()))


def _gather_q_value(distribution: Categorical, q_values: Array, action: Array) -> Array:
    """Return the Q-value of `action`: the sum of its terms in `q_values`."""
    one_hot = jax.nn.one_hot(action, max(distribution.levels)).reshape(q_values.shape)
    return jnp.sum(q_values * one_hot, axis=-1)


def compute_td_targets(
    q_network: Any, target_network: Any, distribution: Categorical, transitions: Transitions
) -> Array:
    """Return Double DQN's targets: reward + discount * Q_target(next_obs, argmax Q(next_obs)).

    Args:
        q_network: Selects the next action.
        target_network: Evaluates it.
        distribution: Gives the layout of the networks' outputs, and masks the argmax.
        transitions: With any leading axes, which the result has too.
    """
    next_obs = transitions.next_obs.reshape(-1, transitions.next_obs.shape[-1])
    next_action = _select_greedy_action(distribution, jax.vmap(q_network)(next_obs), next_obs)
    next_q = _gather_q_value(distribution, jax.vmap(target_network)(next_obs), next_action)
    return transitions.reward + transitions.discount * next_q.reshape(transitions.reward.shape)


def compute_td_loss(
    q_network: Any,
    distribution: Categorical,
    obs: Float[Array, "batch features"],
    action: Float[Array, "batch actions"],
    td_target: Float[Array, " batch"],
) -> Scalar:
    """Return the mean Huber loss between Q(obs, action) and `td_target`."""
    q_value = _gather_q_value(distribution, jax.vmap(q_network)(obs), action.astype(int))
    return optax.huber_loss(q_value, td_target).mean()


class EpsilonGreedy(eqx.Module):
    """Maps features to the logits of an epsilon-greedy policy."""

    values: Any
    """The Q-network."""
    epsilon: Scalar
    distribution: Categorical = eqx.field(static=True)

    def __call__(self, features: Float[Array, " features"]) -> Float[Array, " logits"]:
        action_counts = np.array(self.distribution.levels)
        greedy_action = _select_greedy_action(self.distribution, self.values(features), features)
        is_greedy = jax.nn.one_hot(greedy_action, action_counts.max())
        # With 1.001, the greedy action remains the mode even when epsilon is 1.
        probabilities = self.epsilon / action_counts[:, None] + (1.001 - self.epsilon) * is_greedy
        return jnp.log(probabilities).ravel()


@dataclass(frozen=True)
class Dqn:
    """An `OffPolicyUpdate` with one Q-network."""

    config: DqnConfig
    distribution: Categorical
    network_factory: NetworkFactory
    minibatches_per_update: ClassVar[int] = TARGET_UPDATE_INTERVAL

    @property
    def action_size(self) -> int:
        """The number of action dimensions."""
        return len(self.distribution.levels)

    def _create_network(self, feature_count: int, rng: np.random.Generator) -> Any:
        return self.network_factory(feature_count, self.distribution.size, sample_key(rng))

    def init(self, feature_count: int, rng: np.random.Generator) -> TargetTrainState:
        """Create the Q-network, its target and its optimizer state."""
        return TargetTrainState.from_network(self._create_network(feature_count, rng))

    def remap_inputs(
        self, state: TargetTrainState, source_indices: np.ndarray, rng: np.random.Generator
    ) -> TargetTrainState:
        """Transfer the Q-network to new features."""
        network = transfer_weights(state.network, self._create_network, source_indices, rng)
        return TargetTrainState.from_network(network)

    def get_actor_critic(self, state: TargetTrainState, progress: Scalar) -> ActorCritic:
        """Return the epsilon-greedy policy at `progress`. It has no separate critic."""
        decayed_fraction = (progress / self.config.epsilon_share).clip(max=1)
        epsilon = (1 - decayed_fraction * (1 - self.config.epsilon)).astype(np.float32)
        network = EpsilonGreedy(state.network, jax.device_put(epsilon), self.distribution)
        empty_log_std = jax.device_put(np.zeros(0, np.float32))
        return ActorCritic(NetworkPolicy(network, empty_log_std, self.distribution), None)

    def set_actor_critic(
        self, state: TargetTrainState, actor_critic: ActorCritic
    ) -> TargetTrainState:
        """Return a state with the Q-network of `actor_critic`."""
        return TargetTrainState.from_network(actor_critic.policy.network.values)

    def estimate_value(self, actor_critic: ActorCritic, features: Array) -> Scalar:
        """Return the normalized Q-value of the greedy action."""
        q_values = actor_critic.policy.network.values(features)
        greedy_action = _select_greedy_action(self.distribution, q_values, features)
        return _gather_q_value(self.distribution, q_values, greedy_action)

    def update_networks(
        self, state: TargetTrainState, batches: Transitions, noise: Array, learning_rate: Scalar
    ) -> tuple[TargetTrainState, dict[str, Scalar]]:
        """Update the Q-network on each minibatch, then its target. `noise` is unused."""
        td_targets = compute_td_targets(state.network, state.target, self.distribution, batches)
        for batch in zip(batches.obs, batches.action, td_targets, strict=True):
            loss, gradients = eqx.filter_value_and_grad(compute_td_loss)(
                state.network, self.distribution, *batch
            )
            state = state.apply_gradients(gradients, learning_rate)
        tau = 1 - (1 - self.config.target_rate) ** TARGET_UPDATE_INTERVAL
        return state.update_target(tau), {"critic_loss": loss}


def build_dqn(
    config: DqnConfig, distribution: Categorical, network_factory: NetworkFactory
) -> OffPolicy:
    """Build the DQN `Algorithm`."""
    return OffPolicy(Dqn(config, distribution, network_factory))
