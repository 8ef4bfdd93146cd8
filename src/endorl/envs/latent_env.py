"""The Gymnasium environment of a system whose latent state is observed through a mixing."""

from typing import Any, Protocol

import gymnasium as gym
import numpy as np

from endorl.adapters.ground_truth import TRUTH_KEY
from endorl.core.trajectory import Array


class LatentSystem(Protocol):
    """Dynamics that run on NumPy and JAX arrays alike. `noise` is a standard normal vector."""

    def compute_initial_state(self, noise: Array) -> Array:
        """Return an episode's first state."""

    def compute_observation(self, state: Array, noise: Array) -> Array:
        """Return the observation of `state`."""

    def step(self, state: Array, action: Array, noise: Array) -> tuple[Array, Array, Array, Any]:
        """Return the next state, the clean reward, the exogenous reward and `terminated`."""


def apply_mixing(state: Array, mixing: tuple[Array, ...]) -> Array:
    """Multiply `state` by each matrix of `mixing`, with a tanh between consecutive ones."""
    for index, matrix in enumerate(mixing):
        state = (state.__array_namespace__().tanh(state) if index else state) @ matrix
    return state


class LatentEnv[System: LatentSystem](gym.Env):
    """`info[TRUTH_KEY]` holds the state and the clean reward, for evaluation only.

    A subclass sets the spaces and the attributes below.
    """

    system: System
    horizon: int
    """The episode length at which an episode is truncated."""
    reset_noise_size: int
    step_noise_size: int

    def _create_info(self, clean_reward: float) -> dict[str, Any]:
        return {TRUTH_KEY: {"state": self._state.copy(), "clean_reward": clean_reward}}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        noise = self.np_random.standard_normal(self.reset_noise_size, np.float32)
        self._state, self._time = self.system.compute_initial_state(noise), 0
        return self.system.compute_observation(self._state.copy(), noise), self._create_info(0.0)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        noise = self.np_random.standard_normal(self.step_noise_size, np.float32)
        results = self.system.step(self._state, np.asarray(action), noise)
        self._state, clean_reward, exogenous_reward, terminated = results
        self._time += 1
        obs = self.system.compute_observation(self._state.copy(), noise)
        reward, info = clean_reward + exogenous_reward, self._create_info(float(clean_reward))
        return obs, float(reward), bool(terminated), self._time >= self.horizon, info
