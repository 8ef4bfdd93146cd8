"""Proximal policy optimization (Schulman et al., 2017) on the features of any representation."""

from dataclasses import dataclass
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Scalar

from endorl.advantages.estimators import Dae, Gae
from endorl.advantages.normalization import ValueNormalizer
from endorl.algorithms.config import PpoConfig
from endorl.algorithms.schedules import create_learning_rate_schedule
from endorl.core.protocols import (
    AdvantageEstimator,
    Algorithm,
    Experience,
    FeatureExtractor,
    PyTree,
)
from endorl.core.trajectory import Trajectory
from endorl.maths.distributions import Distribution
from endorl.maths.minibatches import (
    MinibatchIndices,
    gather_steps,
    map_over_steps,
    sample_minibatch_indices,
)
from endorl.maths.moments import compute_masked_mean
from endorl.networks.mlp import NetworkFactory, sample_key, transfer_weights
from endorl.networks.policy import ActorCritic, NetworkPolicy

MAX_LOG_RATIO = 20.0

Metrics = dict[str, Scalar]


class PpoState(NamedTuple):
    """The training state of `Ppo`."""

    networks: ActorCritic
    optimizer_states: PyTree
    """The optimizer states of the actor and of the critic."""
    scale: ValueNormalizer


@dataclass(frozen=True)
class Ppo(Algorithm):
    """An `Algorithm`: PPO with the clipped objective, and separate actor and critic networks."""

    config: PpoConfig
    distribution: Distribution
    estimator: AdvantageEstimator
    network_factory: NetworkFactory

    @property
    def _optimizer(self) -> optax.GradientTransformation:
        # On a flattened vector, an update is a few large operations instead of many small ones.
        clip = optax.clip_by_global_norm(self.config.max_gradient_norm)
        return optax.flatten(optax.chain(clip, optax.scale_by_adam(eps=1e-5)))

    def init(self, feature_count: int, rng: np.random.Generator) -> PpoState:
        """Create new networks and optimizer states."""
        networks = self._create_networks(feature_count, rng)
        return PpoState(networks, _init_optimizer_states(self, networks), ValueNormalizer.empty())

    def init_with_policy(
        self, network: PyTree, feature_count: int, rng: np.random.Generator
    ) -> PpoState:
        """Like `init`, but with `network` as the actor."""
        policy, critic = self._create_networks(feature_count, rng)
        networks = ActorCritic(NetworkPolicy(network, policy.log_std, policy.distribution), critic)
        return PpoState(networks, _init_optimizer_states(self, networks), ValueNormalizer.empty())

    def get_networks(self, state: PpoState) -> ActorCritic:
        """Return the current policy and critic."""
        return state.networks

    def set_networks(self, state: PpoState, networks: ActorCritic) -> PpoState:
        """Return the new `state` with the trained `networks`."""
        return state._replace(networks=networks)

    def _create_networks(self, feature_count: int, rng: np.random.Generator) -> ActorCritic:
        policy_key, critic_key = sample_key(rng), sample_key(rng)
        factory, initial_std = self.network_factory, self.config.initial_std
        return ActorCritic(
            NetworkPolicy.create(
                factory, feature_count, self.distribution, policy_key, initial_std
            ),
            factory(feature_count, self.estimator.critic_output_count, critic_key),
        )

    def remap_inputs(
        self, state: PpoState, source_indices: np.ndarray, rng: np.random.Generator
    ) -> PpoState:
        """Transfer the networks to new features, and reset the optimizer states."""
        networks = transfer_weights(state.networks, self._create_networks, source_indices, rng)
        return PpoState(networks, _init_optimizer_states(self, networks), state.scale)

    def compute_value(self, actor_critic: ActorCritic, features: Array) -> Scalar:
        """Return the normalized value of `features`."""
        return actor_critic.critic(features)[0]

    def update(
        self,
        state: PpoState,
        feature_extractor: FeatureExtractor,
        trajectory: Trajectory,
        progress: Scalar,
        rng: np.random.Generator,
    ) -> tuple[PpoState, Metrics]:
        """Run `config.epochs` epochs of minibatch updates on `trajectory`."""
        indices = sample_minibatch_indices(
            trajectory.reward.shape,
            rng,
            length=self.estimator.segment_steps,
            minibatch=self.config.minibatch,
            epochs=self.config.epochs,
        )
        return _jitted_update(self, state, feature_extractor, trajectory, progress, indices)

    def _update(
        self,
        state: PpoState,
        feature_extractor: FeatureExtractor,
        trajectory: Trajectory,
        progress: Scalar,
        minibatch_indices: MinibatchIndices,
    ) -> tuple[PpoState, Metrics]:
        config = self.config
        features = jax.vmap(jax.vmap(feature_extractor.features))(trajectory.obs)
        normalizer, experience, critic_outputs = self._build_experience(state, features, trajectory)
        log_prob = self.distribution.log_prob(experience.behavior_params, experience.action)
        targets = self.estimator.compute_targets(critic_outputs, experience)
        # Gathering before the scan is faster, but a copy of the features per epoch is too large.
        without_features = experience._replace(features=None), log_prob, targets
        minibatches = jax.tree.map(lambda x: gather_steps(x, minibatch_indices), without_features)
        learning_rate = create_learning_rate_schedule(config)(progress)
        params, static = eqx.partition(state.networks, eqx.is_inexact_array)

        def compute_loss(params: ActorCritic, *minibatch: PyTree) -> tuple[Scalar, Metrics]:
            return self._compute_loss(eqx.combine(params, static), *minibatch)

        def update_minibatch(carry: PyTree, minibatch: PyTree) -> tuple[PyTree, Metrics]:
            params, optimizer_states = carry
            indices, (batch, old_log_prob, batch_targets) = minibatch
            batch = batch._replace(features=gather_steps(experience.features, indices))
            gradients, metrics = jax.grad(compute_loss, has_aux=True)(
                params, batch, old_log_prob, batch_targets
            )
            # The actor's and the critic's gradients are clipped separately.
            updates, optimizer_states = zip(
                *map(self._optimizer.update, gradients, optimizer_states, strict=True), strict=True
            )
            params = jax.tree.map(
                lambda param, update: param - learning_rate * update, params, ActorCritic(*updates)
            )
            return (params, optimizer_states), metrics

        (params, optimizer_states), metrics = jax.lax.scan(
            update_minibatch, (params, state.optimizer_states), (minibatch_indices, minibatches)
        )
        state = PpoState(eqx.combine(params, static), optimizer_states, normalizer)
        return state, jax.tree.map(jnp.mean, metrics)

    def _build_experience(
        self, state: PpoState, features: Array, trajectory: Trajectory
    ) -> tuple[ValueNormalizer, Experience, Array]:
        """Return the updated normalizer, the normalized experience and T + 1 critic outputs."""
        policy, critic = state.networks
        normalizer, reward = state.scale.update_and_normalize(trajectory, self.config.gamma)
        experience = Experience(
            features[:-1],
            trajectory.action,
            reward,
            trajectory.terminated,
            trajectory.valid,
            map_over_steps(policy.compute_distribution_parameters, features[:-1]),
        )
        return normalizer, experience, map_over_steps(critic, features)

    def _compute_loss(
        self, actor_critic: ActorCritic, batch: Experience, old_log_prob: Array, targets: PyTree
    ) -> tuple[Scalar, Metrics]:
        config = self.config
        critic_outputs = map_over_steps(actor_critic.critic, batch.features)
        advantages, critic_loss = self.estimator.compute_advantages_and_loss(
            critic_outputs, batch, targets
        )
        distribution_params = map_over_steps(
            actor_critic.policy.compute_distribution_parameters, batch.features
        )
        log_ratio = self.distribution.log_prob(distribution_params, batch.action) - old_log_prob
        ratio = jnp.exp(jnp.minimum(log_ratio, MAX_LOG_RATIO))
        clipped_ratio = ratio.clip(1 - config.clip, 1 + config.clip)
        surrogate = jnp.minimum(ratio * advantages, clipped_ratio * advantages)
        actor_loss = -compute_masked_mean(surrogate, batch.valid)
        entropy = compute_masked_mean(self.distribution.entropy(distribution_params), batch.valid)
        metrics = {
            "actor_loss": actor_loss,
            "critic_loss": critic_loss,
            "entropy": entropy,
            "kl": compute_masked_mean(ratio - 1 - log_ratio, batch.valid),
        }
        return actor_loss + critic_loss - config.entropy * entropy, metrics


_jitted_update = eqx.filter_jit(Ppo._update)


@eqx.filter_jit
def _init_optimizer_states(ppo: Ppo, networks: ActorCritic) -> PyTree:
    return tuple(map(ppo._optimizer.init, eqx.filter(networks, eqx.is_inexact_array)))


def build_ppo(
    config: PpoConfig,
    distribution: Distribution,
    network_factory: NetworkFactory,
    *,
    advantage: str,
) -> Ppo:
    """Build the PPO `Algorithm`, with the estimator that `advantage` names: "gae" or "dae"."""
    estimator: AdvantageEstimator = Gae(gamma=config.gamma, lam=config.lam)
    if advantage == "dae":
        estimator = Dae(
            distribution=distribution,
            gamma=config.gamma,
            lam=config.lam,
            segment_steps=config.segment_steps,
            max_cross_terms=config.max_cross_terms,
            residual_weight=config.residual_weight,
        )
    return Ppo(config, distribution, estimator, network_factory)
