"""The two ways to step a gymnax environment: its raw transitions, or its public `step`."""

import warnings
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from endorl.core.errors import UsageError
from endorl.core.protocols import PyTree


class Transition(NamedTuple):
    """One step of one environment. At the end of an episode, `obs` is its final observation."""

    obs: PyTree
    state: PyTree
    reward: Array
    terminated: Array
    truncated: Array
    info: dict[str, Any]


class Simulator(Protocol):
    """One JAX environment as pure functions, with the reset as a separate step."""

    def init_state(self, key: Array) -> PyTree:
        """Return a state that `start_episode` accepts."""

    def start_episode(self, key: Array, state: PyTree) -> tuple[PyTree, PyTree]:
        """Return the first observation and state, given the state after the last episode."""

    def step(self, key: Array, state: PyTree, action: Array) -> Transition:
        """Return the transition from `state`, without a reset."""


def create_simulator(env: Any, params: Any, action: Array) -> Simulator:
    """Return a `Simulator` that applies every wrapper and override of `env`.

    Args:
        env: A gymnax environment or wrapper, or an object with gymnax's `reset_env`, `step_env`
            and `is_truncated`.
        params: Its parameters.
        action: Any valid action, for one step that tests the results of an overridden `step`.
    """
    if _is_overridden(env, "step") or _is_overridden(env, "reset"):
        return AutoresetSimulator(env, params, action)
    return RawSimulator(env, params)


def _is_overridden(env: Any, method_name: str) -> bool:
    """Return True if the method is defined outside gymnax's own environment classes."""
    method = getattr(env, method_name, None)
    if method is None:
        return False
    # A wrapper forwards what it does not define, so the method may belong to an inner object.
    bases = type(getattr(method, "__self__", None)).__mro__
    module = next((base.__module__ for base in bases if method_name in vars(base)), "")
    return not module.startswith("gymnax.environments.")


class RawSimulator:
    """Calls `reset_env` and `step_env`."""

    def __init__(self, env: Any, params: Any) -> None:
        self._env, self._params = env, params

    def init_state(self, key: Array) -> PyTree:
        return self._env.reset_env(key, self._params)[1]

    def start_episode(self, key: Array, state: PyTree) -> tuple[PyTree, PyTree]:
        return self._env.reset_env(key, self._params)

    def step(self, key: Array, state: PyTree, action: Array) -> Transition:
        obs, state, reward, terminated, info = self._env.step_env(key, state, action, self._params)
        truncated = self._env.is_truncated(state, self._params)
        return Transition(obs, state, reward, terminated, truncated, info)


class AutoresetState(NamedTuple):
    """The state of an `AutoresetSimulator`. Its field names are checkpoint keys."""

    env_state: PyTree
    obs: PyTree
    """The last one returned by `reset` or `step`. After an episode, it starts the next one."""


class AutoresetSimulator:
    """Calls `reset` once and then only `step`, so a wrapper's state carries across episodes."""

    def __init__(self, env: Any, params: Any, action: Array) -> None:
        self._env, self._params = env, params
        self._has_final_observation = self._test_final_observation(action)
        if not self._has_final_observation:
            warnings.warn(
                f"{type(env).__name__}.step returns no info['final_observation'] that matches its "
                "observation, so each episode's last step repeats the previous observation. "
                "Apply the same transformation to both.",
                stacklevel=2,
            )

    def _test_final_observation(self, action: Array) -> bool:
        """Return True if `final_observation` equals `obs` within an episode, as gymnax requires."""
        key = jax.random.PRNGKey(0)
        run_step = jax.jit(lambda key: self._call_step(key, self.init_state(key), action))
        obs, _, _, terminated, truncated, info = run_step(key)
        final_obs = info.get("final_observation")
        if jax.tree.map(jnp.shape, final_obs) != jax.tree.map(jnp.shape, obs):
            return False
        is_equal = jax.tree.all(jax.tree.map(np.allclose, final_obs, obs))
        return bool(is_equal or terminated or truncated)

    def _call_step(self, key: Array, state: AutoresetState, action: Array) -> tuple[Any, ...]:
        result = self._env.step(key, state.env_state, action, self._params)
        if len(result) == 6:
            return result
        info = result[-1]
        if len(result) != 5 or not {"terminated", "truncated"} <= info.keys():
            raise UsageError(
                f"{type(self._env).__name__}.step returned {len(result)} values. It must return "
                "(obs, state, reward, terminated, truncated, info), as in gymnax 1."
            )
        return *result[:3], info["terminated"], info["truncated"], info

    def init_state(self, key: Array) -> AutoresetState:
        obs, env_state = self._env.reset(key, self._params)
        return AutoresetState(env_state, obs)

    def start_episode(self, key: Array, state: AutoresetState) -> tuple[PyTree, AutoresetState]:
        return state.obs, state

    def step(self, key: Array, state: AutoresetState, action: Array) -> Transition:
        obs, env_state, reward, terminated, truncated, info = self._call_step(key, state, action)
        final_obs = info["final_observation"] if self._has_final_observation else state.obs
        done = jnp.logical_or(terminated, truncated).reshape(())
        next_obs = jax.tree.map(lambda final, new: jnp.where(done, final, new), final_obs, obs)
        next_state = AutoresetState(env_state, obs)
        return Transition(next_obs, next_state, reward, terminated, truncated, info)
