"""The JAX counterpart of a `LatentEnv`."""

from typing import Any, NamedTuple

import gymnasium as gym
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from endorl.adapters.ground_truth import TRUTH_KEY
from endorl.envs.latent_env import LatentEnv, LatentSystem


class LatentEnvState(NamedTuple):
    """The latent state and the time step. Its field names are checkpoint keys."""

    state: Float[Array, " state"]
    time: Array


class LatentJaxEnv:
    """Pure functions with gymnax's signatures, whose parameters are the `system` of `env`."""

    def __init__(self, env: LatentEnv) -> None:
        self._env, self.default_params = env, env.system

    def observation_space(self, params: LatentSystem) -> gym.Space:
        return self._env.observation_space

    def action_space(self, params: LatentSystem) -> gym.Space:
        return self._env.action_space

    def reset_env(self, key: Array, params: LatentSystem) -> tuple[Array, LatentEnvState]:
        noise = jax.random.normal(key, (self._env.reset_noise_size,))
        state = params.compute_initial_state(noise)
        return params.compute_observation(state, noise), LatentEnvState(state, jnp.zeros((), int))

    def step_env(
        self, key: Array, env_state: LatentEnvState, action: Array, params: LatentSystem
    ) -> tuple[Array, LatentEnvState, Array, Array, dict[str, Any]]:
        noise = jax.random.normal(key, (self._env.step_noise_size,))
        results = params.step(env_state.state, action, noise)
        state, clean_reward, exogenous_reward, terminated = results
        info = {TRUTH_KEY: {"state": state, "clean_reward": clean_reward}}
        obs, env_state = (
            params.compute_observation(state, noise),
            LatentEnvState(state, env_state.time + 1),
        )
        return obs, env_state, clean_reward + exogenous_reward, terminated, info

    def is_truncated(self, env_state: LatentEnvState, params: LatentSystem) -> Array:
        return env_state.time >= self._env.horizon
