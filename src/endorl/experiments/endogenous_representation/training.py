"""Train φ on the toy ExoMDP, on new episodes of the uniform policy at every gradient step."""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, PRNGKeyArray, Scalar

from endorl.advantages.config import EncoderConfig, Objective
from endorl.advantages.controllability_loss import ControllabilityHead
from endorl.advantages.estimators import compute_action_advantages
from endorl.core.protocols import PyTree
from endorl.envs.toy import ACTION_COUNT, STATE_SIZE, ToySystem
from endorl.envs.toy_jax import Episodes, sample_uniform_episodes
from endorl.networks.mlp import Mlp, create_uniform_mlp
from endorl.representations.endogenous_encoder import EndogenousEncoder, compute_whitening_matrix

HIDDEN_SIZES = (128, 128)
EPISODES_PER_STEP = 64
LEARNING_RATE = 1e-3
WHITENING_EPISODES = 512

Scores = Float[Array, "time episodes actions"]


def compute_q_loss(scores: Scores, episodes: Episodes) -> Scalar:
    """Return the mean of (Q(s_t, a_t) - the rewards from t on)^2.

    Args:
        scores: The Q-value of every action at each step.
        episodes: The actions taken and their rewards.
    """
    returns = jnp.cumsum(episodes.reward[::-1], axis=0)[::-1]
    return jnp.mean((jnp.sum(scores * episodes.one_hot_action, axis=-1) - returns) ** 2)


def compute_dae_loss(
    scores: Scores, start_value: Float[Array, " episodes"], episodes: Episodes
) -> Scalar:
    """Return Equation 1, the mean of (sum_t (r_t - A(s_t, a_t)) - V(s_0))^2.

    Args:
        scores: The uncentred advantage of every action at each step.
        start_value: V(s_0).
        episodes: The actions taken and their rewards.
    """
    advantages = compute_action_advantages(scores, episodes.centred_action)
    return jnp.mean((jnp.sum(episodes.reward - advantages, axis=0) - start_value) ** 2)


class ToyNetworks(NamedTuple):
    """The trainable networks. One that the objective does not use is None."""

    scores: Mlp
    """Q-values or uncentred advantages. Its last hidden layer is φ."""
    value: Mlp | None
    effects: ControllabilityHead | None


class ToyTrainState(NamedTuple):
    """The state of one training run. `whitening` is None except for the effects objective."""

    params: ToyNetworks
    whitening: Array | None
    opt_state: PyTree

    @property
    def encoder(self) -> EndogenousEncoder:
        """The current φ."""
        whitening = jnp.eye(STATE_SIZE) if self.whitening is None else self.whitening
        return EndogenousEncoder(whitening, self.params.scores)


@dataclass(frozen=True)
class ToyLearner:
    """Trains φ with one objective, for `steps` gradient steps in total."""

    objective: Objective
    steps: int
    encoder_config: EncoderConfig = field(default_factory=EncoderConfig)
    """The loss weights and optimizer settings of the effects objective."""

    @property
    def _optimizer(self) -> optax.GradientTransformation:
        if self.objective != "effects":
            return optax.adam(LEARNING_RATE)
        schedule = optax.linear_schedule(self.encoder_config.learning_rate, 0, self.steps)
        return optax.adamw(schedule, weight_decay=self.encoder_config.weight_decay)

    def init_networks(self, rng: np.random.Generator) -> ToyNetworks:
        """Return initial networks. For equal states of `rng`, all objectives get the same φ."""
        scores = create_uniform_mlp([STATE_SIZE, *HIDDEN_SIZES, ACTION_COUNT], rng)
        value = create_uniform_mlp([STATE_SIZE, *HIDDEN_SIZES, 1], rng)
        effects = ControllabilityHead.create(HIDDEN_SIZES[-1], ACTION_COUNT, rng)
        if self.objective == "effects":
            return ToyNetworks(scores, value, effects)
        return ToyNetworks(scores, value if self.objective == "dae" else None, None)

    def init_state(
        self, system: ToySystem, networks: ToyNetworks, key: PRNGKeyArray
    ) -> ToyTrainState:
        """Return the initial training state.

        Args:
            system: The ExoMDP.
            networks: The result of `init_networks`.
            key: Samples the episodes that the whitening is fitted to.
        """
        whitening = None
        if self.objective == "effects":
            episodes, _ = sample_uniform_episodes(system, key, WHITENING_EPISODES)
            whitening = compute_whitening_matrix(episodes.obs, jnp.ones_like(episodes.reward, bool))
        return ToyTrainState(networks, whitening, self._optimizer.init(networks))

    def _compute_loss(self, networks: ToyNetworks, episodes: Episodes) -> Scalar:
        batch_shape = episodes.reward.shape
        phi = networks.scores.hidden(episodes.obs.reshape(-1, STATE_SIZE))
        scores = networks.scores.head(phi).reshape(*batch_shape, ACTION_COUNT)
        if networks.value is None:
            return compute_q_loss(scores, episodes)
        loss = compute_dae_loss(scores, networks.value(episodes.obs[0])[:, 0], episodes)
        if networks.effects is None:
            return loss
        config, valid = self.encoder_config, jnp.ones(batch_shape, bool)
        penalty = networks.effects.compute_penalty(
            phi.reshape(*batch_shape, -1), episodes.centred_action, valid, config.crowding_weight
        )
        return loss / episodes.reward.sum(axis=0).var() + config.effects_weight * penalty

    def train(
        self, system: ToySystem, state: ToyTrainState, key: PRNGKeyArray, start: Array, stop: Array
    ) -> ToyTrainState:
        """Return `state` after a range of gradient steps.

        Args:
            system: The ExoMDP.
            state: The state before step `start`.
            key: With the step index, it determines each batch of episodes.
            start: Index of the first step.
            stop: Index after the last step.
        """

        def update_state(step_index: Array, state: ToyTrainState) -> ToyTrainState:
            step_key = jax.random.fold_in(key, step_index)
            episodes, _ = sample_uniform_episodes(system, step_key, EPISODES_PER_STEP)
            if state.whitening is not None:
                episodes = episodes._replace(obs=episodes.obs @ state.whitening)
            gradient = jax.grad(self._compute_loss)(state.params, episodes)
            updates, opt_state = self._optimizer.update(gradient, state.opt_state, state.params)
            params = optax.apply_updates(state.params, updates)
            return ToyTrainState(params, state.whitening, opt_state)

        return jax.lax.fori_loop(start, stop, update_state, state)
