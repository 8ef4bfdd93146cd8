"""The parts that off-policy algorithms share: replay, target networks and the update loop."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import reduce
from typing import Any, ClassVar, NamedTuple, Protocol

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Scalar

from endorl.advantages.normalization import Normalizer, ValueNormalizer
from endorl.algorithms.config import ReplayConfig
from endorl.algorithms.replay_buffer import ReplayBuffer, Transitions, unpack_transitions
from endorl.algorithms.schedules import create_learning_rate_schedule
from endorl.core.protocols import Algorithm, FeatureExtractor, PyTree
from endorl.core.trajectory import Array, Trajectory
from endorl.networks.mlp import transfer_weights
from endorl.networks.policy import ActorCritic

MAX_GRADIENT_NORM = 10.0
# Identical critics would get identical gradients, so copies of one retain some initial weights.
INITIAL_WEIGHT_FRACTION = 0.02
# On a flattened parameter vector, an update is a few large operations instead of many small ones.
OPTIMIZER = optax.flatten(
    optax.chain(optax.clip_by_global_norm(MAX_GRADIENT_NORM), optax.scale_by_adam())
)


class TargetTrainState(NamedTuple):
    """An online network, its target network and its optimizer state."""

    network: Any
    target: Any
    optimizer_state: PyTree

    @staticmethod
    def from_network(network: Any, optimizer: Any = OPTIMIZER) -> TargetTrainState:
        """Create a state whose target network equals `network`."""
        optimizer_state = jax.jit(optimizer.init)(eqx.filter(network, eqx.is_inexact_array))
        return TargetTrainState(network, network, optimizer_state)

    def apply_gradients(
        self, gradients: Any, learning_rate: Scalar, optimizer: Any = OPTIMIZER
    ) -> TargetTrainState:
        """Return the state after one Adam step on the online network."""
        updates, optimizer_state = optimizer.update(gradients, self.optimizer_state)
        updates = jax.tree.map(lambda update: -learning_rate * update, updates)
        network = eqx.apply_updates(self.network, updates)
        return TargetTrainState(network, self.target, optimizer_state)

    def update_target(self, tau: float | Scalar) -> TargetTrainState:
        """Return the state after a Polyak update: target += tau * (network - target)."""
        online, target = eqx.filter((self.network, self.target), eqx.is_inexact_array)
        target = eqx.combine(optax.incremental_update(online, target, tau), self.target)
        return self._replace(target=target)


class ActorCriticState(NamedTuple):
    """An actor, and a list of critics whose input is the action followed by the features."""

    actor: TargetTrainState
    critics: TargetTrainState

    @staticmethod
    def from_networks(
        actor: Any, critics: list[Any], optimizer: Any = OPTIMIZER
    ) -> ActorCriticState:
        """Create a state with new targets and optimizer states."""
        return ActorCriticState(
            *(TargetTrainState.from_network(x, optimizer) for x in (actor, critics))
        )

    def remap_networks(
        self,
        create_actor: Callable,
        create_critics: Callable,
        action_size: int,
        source_indices: np.ndarray,
        rng: np.random.Generator,
    ) -> tuple[Any, list[Any]]:
        """Return the networks on new features. `transfer_weights` describes the arguments."""
        actor = transfer_weights(self.actor.network, create_actor, source_indices, rng)
        shifted_indices = np.where(source_indices >= 0, source_indices + action_size, -1)
        critic_indices = np.concatenate([np.arange(action_size), shifted_indices])
        critics = transfer_weights(self.critics.network, create_critics, critic_indices, rng)
        return actor, critics

    def unpack_networks(self, actor_critic: ActorCritic) -> tuple[Any, list[Any]]:
        """Return the actor of `actor_critic`, and perturbed copies of its critic."""
        policy, critic = actor_critic
        copies = [
            TargetTrainState(initial, critic, None).update_target(INITIAL_WEIGHT_FRACTION).target
            for initial in self.critics.network[1:]
        ]
        return policy.network, [critic, *copies]


class OffPolicyUpdate(Protocol):
    """The networks and the update rule of one off-policy algorithm."""

    @property
    def config(self) -> ReplayConfig:
        """The hyperparameters."""

    @property
    def action_size(self) -> int:
        """The number of action dimensions."""

    @property
    def minibatches_per_update(self) -> int:
        """Number of minibatches that one call of `update_networks` consumes."""

    def init(self, feature_count: int, rng: np.random.Generator) -> Any:
        """Return new networks with their targets and optimizer states."""

    def remap_inputs(self, state: Any, source_indices: np.ndarray, rng: np.random.Generator) -> Any:
        """Transfer the networks to new features, given each one's old index, or -1 if it is new."""

    def get_actor_critic(self, state: Any, progress: Array) -> ActorCritic:
        """Return the policy and the critic, after the fraction `progress` of the step budget."""

    def set_actor_critic(self, state: Any, actor_critic: ActorCritic) -> Any:
        """Return `state`, a result of `init`, with the networks that `get_actor_critic` gave."""

    def update_networks(
        self, state: Any, batches: Transitions, noise: Array, learning_rate: Scalar
    ) -> tuple[Any, dict[str, Scalar]]:
        """Take a gradient step on each minibatch, then update the target networks.

        Args:
            state: What `init` returns.
            batches: Features and normalized rewards, with leading axes (minibatches, batch).
            noise: Standard normal samples, in the shape of `batches.action`.
            learning_rate: Adam's learning rate.

        Returns:
            The new state, and the metrics.
        """

    def estimate_value(self, actor_critic: ActorCritic, features: Array) -> Scalar:
        """Return the normalized Q-value of the deterministic action."""


class OffPolicyState(NamedTuple):
    """The training state of `OffPolicy`."""

    networks: PyTree
    """The state of the update rule."""
    scale: Normalizer
    replay: ReplayBuffer
    progress: Array
    """Fraction of the step budget that has been used."""


@dataclass(frozen=True)
class OffPolicy(Algorithm):
    """An `Algorithm` that applies `update_rule` to samples from a replay buffer.

    Without an environment, call `add_experience` with the data, and then `update_from_replay`.
    """

    update_rule: OffPolicyUpdate
    normalizer_class: type[Normalizer] = ValueNormalizer
    has_replay_buffer: ClassVar[bool] = True

    def init(self, feature_count: int, rng: np.random.Generator) -> OffPolicyState:
        """Create new networks and an empty replay buffer."""
        networks, progress = self.update_rule.init(feature_count, rng), np.zeros((), np.float32)
        return OffPolicyState(
            networks, self.normalizer_class.empty(), ReplayBuffer.empty(), progress
        )

    def get_networks(self, state: OffPolicyState) -> ActorCritic:
        """Return the current policy and critic."""
        return self.update_rule.get_actor_critic(state.networks, state.progress)

    def set_networks(self, state: OffPolicyState, networks: ActorCritic) -> OffPolicyState:
        """Return the new `state` with the trained `networks`, at the end of their schedule."""
        rule_state = self.update_rule.set_actor_critic(state.networks, networks)
        return state._replace(networks=rule_state, progress=np.ones((), np.float32))

    def remap_inputs(
        self, state: OffPolicyState, source_indices: np.ndarray, rng: np.random.Generator
    ) -> OffPolicyState:
        """Transfer the online networks to new features, and reset the targets and optimizers."""
        networks = self.update_rule.remap_inputs(state.networks, source_indices, rng)
        return state._replace(networks=networks)

    def to_device(self, state: OffPolicyState, obs_size: int) -> OffPolicyState:
        """Return `state` with its replay buffer on the device, at its full capacity."""
        rule = self.update_rule
        replay = state.replay.to_device(rule.config.capacity, obs_size, rule.action_size)
        return state._replace(replay=replay)

    def refill_replay_buffer(
        self, state: OffPolicyState, trajectories: Iterable[Trajectory]
    ) -> OffPolicyState:
        """Replace the contents of the replay buffer with `trajectories`."""
        cleared = state._replace(replay=ReplayBuffer.empty())
        return reduce(self._insert_trajectory, trajectories, cleared)

    def add_experience(self, state: OffPolicyState, trajectory: Trajectory) -> OffPolicyState:
        """Add `trajectory` to the replay buffer and to the value normalizer's statistics."""
        normalizer = _update_normalizer(state.scale, trajectory, self.update_rule.config.gamma)
        return self._insert_trajectory(state, trajectory)._replace(scale=normalizer)

    def _insert_trajectory(self, state: OffPolicyState, trajectory: Trajectory) -> OffPolicyState:
        config = self.update_rule.config
        n_step = config.n_step
        if config.max_n_step > n_step:
            has_termination = state.replay.has_termination | trajectory.terminated.any()
            n_step = n_step + (config.max_n_step - n_step) * has_termination
        buffer = state.replay.insert(
            trajectory, config.max_n_step, config.gamma, config.capacity, step_limit=n_step
        )
        return state._replace(replay=buffer)

    def update(
        self,
        state: OffPolicyState,
        feature_extractor: FeatureExtractor,
        trajectory: Trajectory,
        progress: Array,
        rng: np.random.Generator,
    ) -> tuple[OffPolicyState, dict[str, Any]]:
        """Call `add_experience`, and after the warm-up `update_from_replay`."""
        state = self.add_experience(state, trajectory)._replace(progress=progress)
        is_warm = state.replay.inserted_count >= max(1, self.update_rule.config.warm_up)
        if state.replay.is_on_host and not is_warm:
            return state, {}
        return self.update_from_replay(state, feature_extractor, progress, rng, is_enabled=is_warm)

    def update_from_replay(
        self,
        state: OffPolicyState,
        feature_extractor: FeatureExtractor,
        progress: Array,
        rng: np.random.Generator,
        *,
        is_enabled: Array = np.True_,
    ) -> tuple[OffPolicyState, dict[str, Any]]:
        """Take `config.updates` gradient steps on the replay buffer, which must not be empty.

        If `is_enabled` is False, which may be traced, the learning rate is zero.
        """
        rule, config = self.update_rule, self.update_rule.config
        update_count = math.ceil(config.updates / rule.minibatches_per_update)
        shape = update_count, rule.minibatches_per_update, config.minibatch
        rows = state.replay.sample(shape, rng, prefer_recent=config.prefer_recent)
        noise = rng.standard_normal((*shape, rule.action_size), np.float32)
        networks, metrics = _run_updates(
            rule, state.networks, state.scale, feature_extractor, rows, noise, progress, is_enabled
        )
        return state._replace(networks=networks, progress=progress), metrics

    def compute_value(self, actor_critic: ActorCritic, features: Array) -> Scalar:
        """Return the normalized value of `features`."""
        return self.update_rule.estimate_value(actor_critic, features)


@eqx.filter_jit
def _update_normalizer(normalizer: Normalizer, trajectory: Trajectory, gamma: float) -> Normalizer:
    return normalizer.update_and_normalize(trajectory, gamma)[0]


@eqx.filter_jit
def _run_updates(
    rule: OffPolicyUpdate,
    networks: PyTree,
    normalizer: Normalizer,
    feature_extractor: FeatureExtractor,
    rows: Array,
    noise: Array,
    progress: Scalar,
    is_enabled: Scalar,
) -> tuple[PyTree, dict[str, Scalar]]:
    """Scan `rule.update_networks` over the leading axis of the replay `rows` and of `noise`."""
    batches = unpack_transitions(rows, noise.shape[-1])
    extract_features = jnp.vectorize(feature_extractor.features, signature="(row)->(features)")
    reward_shift = normalizer.offset * (1 - rule.config.gamma)
    batches = batches._replace(
        obs=extract_features(batches.obs),
        next_obs=extract_features(batches.next_obs),
        reward=(batches.reward - reward_shift * batches.discounted_steps) / normalizer.value_scale,
    )
    learning_rate = is_enabled * create_learning_rate_schedule(rule.config)(progress)
    arrays, static = eqx.partition(networks, eqx.is_array)

    def run_update(
        arrays: PyTree, samples: tuple[Transitions, Array]
    ) -> tuple[PyTree, dict[str, Scalar]]:
        updated, metrics = rule.update_networks(
            eqx.combine(arrays, static), *samples, learning_rate
        )
        return eqx.filter(updated, eqx.is_array), metrics

    arrays, metrics = jax.lax.scan(run_update, arrays, (batches, noise))
    return eqx.combine(arrays, static), jax.tree.map(jnp.mean, metrics)
