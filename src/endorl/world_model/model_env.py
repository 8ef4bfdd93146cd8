"""The world model as an environment.

A policy exploits model errors. So episodes are short and start from real states, the transition is
stochastic, rewards are clipped to the observed range, and a step that leaves the range of the real
states is clipped to it and gets the minimum reward.
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from endorl.core.actions import ActionLayout
from endorl.core.observations import ObservationLayout
from endorl.core.protocols import Arrays
from endorl.core.trajectory import Array, TimeStep, Trajectory
from endorl.storage.serialization import cast_like, from_arrays, to_arrays
from endorl.world_model.normalization import InputNormalizer
from endorl.world_model.representation import LatentProjection, LatentSlice
from endorl.world_model.sequences import SequenceBatch
from endorl.world_model.vae import Actions, States, Vae

START_STATE_COUNT = 4_096
# How far a state may exceed the range of the real states, in standard deviations.
STATE_MARGIN = 0.5


class ClippedDynamics(NamedTuple):
    """The VAE's dynamics, clipped to the range of the data, in normalized units."""

    vae: Vae
    initial_states: Float[Array, "starts latent"]
    state_range: Float[Array, "2 latent"]
    reward_range: Float[Array, " 2"]

    @staticmethod
    def from_sequence(
        vae: Vae, sequence: SequenceBatch, states: np.ndarray, rng: np.random.Generator
    ) -> ClippedDynamics:
        """Take the initial states and the ranges from `sequence` and its latent `states`."""
        observed, rewards = states[sequence.is_observed], sequence.reward[sequence.valid]
        margin = STATE_MARGIN * observed.std(axis=0)
        return ClippedDynamics(
            vae,
            rng.choice(states[sequence.valid], START_STATE_COUNT),
            np.array([observed.min(axis=0) - margin, observed.max(axis=0) + margin]),
            np.array([rewards.min(), rewards.max()]),
        )

    def sample_transition(
        self, states: States, actions: Actions, key: Array, *, stochastic: bool = True
    ) -> tuple[States, Array, Array]:
        """Return the next states, the rewards and the terminations.

        If `stochastic` is False, the next state is the prior's mean. Termination is always sampled.
        """
        uniform_key, normal_key = jax.random.split(key)
        uniform = jax.random.uniform(uniform_key, (len(states), 1 + self.vae.latent_size))
        prior = self.vae.predict_transition(states, actions)
        next_states = prior.expectation
        if stochastic:
            normal = jax.random.normal(normal_key, states.shape)
            next_states = prior.sample_states(uniform[:, 1:], normal)
        clipped = next_states.clip(*self.state_range)
        # A policy can gain from leaving the range only in coordinates that are reward inputs.
        out_of_range = ((clipped != next_states) * self.vae.masks.state_to_reward).any(axis=-1)
        reward = self.vae.predict_reward(states, actions).clip(*self.reward_range)
        terminated = uniform[:, 0] < jax.nn.sigmoid(self.vae.predict_termination(states, actions))
        return clipped, jnp.where(out_of_range, self.reward_range[0], reward), terminated


@eqx.filter_jit
def rollout_mean_dynamics(
    dynamics: ClippedDynamics, actions: Float[Array, "time starts features"], key: Array
) -> Trajectory:
    """Roll out one episode per initial state, without transition noise to mask the actions."""

    def step_episodes(carry: tuple[States, Array], inputs: tuple) -> tuple[tuple, tuple]:
        states, done = carry
        states, reward, terminated = dynamics.sample_transition(states, *inputs, stochastic=False)
        carry = cast_like((states, done | terminated), carry)
        return carry, (states, done, reward * ~done, terminated & ~done)

    starts = dynamics.initial_states
    all_false, keys = jnp.zeros(len(starts), bool), jax.random.split(key, len(actions))
    carry = starts, all_false
    _, (states, done, reward, terminated) = jax.lax.scan(step_episodes, carry, (actions, keys))
    obs, first = jnp.concatenate([starts[None], states]), jnp.concatenate([~all_false[None], done])
    return Trajectory(obs, first, actions, reward, terminated, jnp.zeros_like(terminated))


class ModelEnvState(NamedTuple):
    """The state of every parallel environment of a `ModelEnv`."""

    states: States
    elapsed_steps: Array
    """The number of steps since the episode's start."""
    ended: Array
    """Whether the last step ended the episode, so that the next one resets it."""
    key: Array


class ModelEnv(eqx.Module):
    """An `Env` whose observations are a view of the latent state, with unnormalized rewards."""

    dynamics: ClippedDynamics
    normalizer: InputNormalizer
    view: LatentProjection | LatentSlice
    key: Array
    observations: ObservationLayout = eqx.field(static=True)
    actions: ActionLayout = eqx.field(static=True)
    num_envs: int = eqx.field(static=True)
    horizon: int = eqx.field(static=True)
    is_jittable: bool = eqx.field(static=True, default=True)
    dropped: tuple[str, ...] = eqx.field(static=True, default=())

    def _sample_initial_states(self, key: Array) -> States:
        return jax.random.choice(key, self.dynamics.initial_states, (self.num_envs,))

    @eqx.filter_jit
    def reset(self) -> tuple[ModelEnvState, TimeStep]:
        """Start every episode from a random real state."""
        key, start_key = jax.random.split(self.key)
        states, all_false = self._sample_initial_states(start_key), jnp.zeros(self.num_envs, bool)
        step = TimeStep(
            self.view(states), ~all_false, jnp.zeros(self.num_envs), all_false, all_false
        )
        return ModelEnvState(states, jnp.zeros(self.num_envs, int), all_false, key), step

    def step(self, state: ModelEnvState, action: Array) -> tuple[ModelEnvState, TimeStep]:
        """Step the running episodes, and reset those that ended in the previous step."""
        key, start_key, step_key = jax.random.split(state.key, 3)
        actions, running = self.normalizer.normalize_action(action), ~state.ended
        next_states, reward, terminated = self.dynamics.sample_transition(
            state.states, actions, step_key
        )
        states = jnp.where(running[:, None], next_states, self._sample_initial_states(start_key))
        elapsed, moments = running * (state.elapsed_steps + 1), self.normalizer.reward
        reward = running * (moments.mean + jnp.sqrt(moments.variance) * reward)
        terminated, truncated = running & terminated, elapsed >= self.horizon
        step = TimeStep(self.view(states), state.ended, reward, terminated, truncated)
        return ModelEnvState(states, elapsed, terminated | truncated, key), step

    def rewind_seeds(self) -> None:
        """Do nothing: `reset` always starts from `key`."""

    def snapshot(self, state: ModelEnvState) -> Arrays:
        """Return `state` as named arrays."""
        return to_arrays("imagined", state)

    def restore(self, snapshot: Arrays) -> tuple[ModelEnvState, bool]:
        """Return the stored state, and True since it is restored exactly."""
        return from_arrays("imagined", self.reset()[0], snapshot), True

    def close(self) -> None:
        """Do nothing: there are no resources to release."""
