"""Adapters for the vector environments of Gymnasium, EnvPool and Stable-Baselines3."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from endorl.adapters.action_masks import MASK_METHOD, convert_mask
from endorl.adapters.host_env import HostEnv, StepResult
from endorl.adapters.infos import get_info_value
from endorl.adapters.options import EnvOptions
from endorl.core.errors import SimulatorError, UsageError
from endorl.core.observations import MASK_KEY


def is_envpool(env: Any) -> bool:
    """Return True if `env` is an unwrapped EnvPool."""
    return type(env).__name__.endswith("EnvPool")


def check_synchronous(env: Any) -> None:
    """Raise `UsageError` if `env` is, or wraps, an EnvPool that returns partial batches."""
    pool = getattr(env, "unwrapped", env)
    if is_envpool(pool) and pool.is_async:
        raise UsageError(
            f"An asynchronous EnvPool is not supported: batch_size={pool.config['batch_size']} "
            f"differs from num_envs={pool.config['num_envs']}. Omit batch_size."
        )


class _VectorAdapter(HostEnv):
    def __init__(self, env: Any, options: EnvOptions, *, owns_env: bool) -> None:
        super().__init__(env.num_envs, *self._get_spaces(env), options)
        self._env, self._owns_env = env, owns_env
        self._get_method_masks: Callable[[], Any]
        """Returns the result of `action_masks()` for each environment."""

    def _get_spaces(self, env: Any) -> tuple[Space, Space]:
        """Return the observation space and the action space of one environment."""
        return env.single_observation_space, env.single_action_space

    def _flatten_batch(
        self, obs: Any, info: Any, is_final: np.ndarray | bool = False
    ) -> np.ndarray:
        """Return the values of the current observations, and of their action masks."""
        values = self.observations.flatten(obs, (self.num_envs,))
        if not self.observations.has_separate_mask:
            return values
        if self._uses_mask_method:
            masks = self._get_method_masks()
        else:
            masks = [get_info_value(info, MASK_KEY, index) for index in range(self.num_envs)]
        pairs = zip(masks, np.broadcast_to(is_final, self.num_envs), strict=True)
        return np.hstack([values, [convert_mask(x, self.actions, is_final=y) for x, y in pairs]])

    def _get_final_info(self, info: Any, index: int) -> dict[str, Any]:
        """Return the `info` from before the same-step autoreset of one environment."""
        return get_info_value(info, "final_info", index) or {}

    def _get_final_values(
        self, values: np.ndarray, ended: np.ndarray, info: Any, key: str
    ) -> np.ndarray:
        """Return `values` with the final observation of each episode that ended.

        That observation is under `key` in `info`, and any mask in `_get_final_info`.
        """
        final = values.copy()
        for index in np.flatnonzero(ended).tolist():
            if (final_obs := get_info_value(info, key, index)) is None:
                raise SimulatorError(
                    f"Environment {index} was reset within the step that ended its episode, but "
                    f"info has no '{key}' for it, so the last transition is unknown. Store the "
                    f"observation from before the reset under '{key}', or use next-step autoreset."
                )
            size = self.observations.observation_size
            final[index, :size] = self.observations.flatten(final_obs, ())
            if self.observations.has_separate_mask:
                mask = self._get_final_info(info, index).get(MASK_KEY)
                final[index, size:] = convert_mask(mask, self.actions, is_final=True)
        return final

    def close(self) -> None:
        if self._owns_env:
            self._env.close()


class GymnasiumVectorAdapter(_VectorAdapter):
    """A Gymnasium `VectorEnv` in any autoreset mode."""

    def __init__(self, env: VectorEnv, options: EnvOptions, *, owns_env: bool) -> None:
        options.check_no_wrappers()
        super().__init__(env, options, owns_env=owns_env)
        # EnvPool takes its seed at construction, and warns about one given to `reset`.
        self._seed = None if is_envpool(env.unwrapped) else options.seed
        # `metadata` is shared by all vector environments of one class, so it may be another's.
        declared_mode = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(env.unwrapped, "autoreset_mode", declared_mode))
        # EnvPool has no masks, and a further reset would change its episodes.
        if self._seed is not None:
            self._detect_masks(self._find_mask_method, lambda: self._reset_batch()[1])

    def _find_mask_method(self) -> bool:
        """Set `_get_method_masks` if the batch, a wrapper or each environment has the method."""
        env = self._env
        while not hasattr(env, MASK_METHOD) and isinstance(env, VectorWrapper):
            env = env.env
        if hasattr(env, MASK_METHOD):
            self._get_method_masks = getattr(env, MASK_METHOD)
            return True
        self._get_method_masks = lambda: env.call(MASK_METHOD)
        return hasattr(env, "call") and all(env.call("has_wrapper_attr", MASK_METHOD))

    def _reset_batch(self) -> tuple[Any, Any]:
        seed = None if self._seed is None else self._seed + int(self.steps.sum())
        return self._call_reset(self._env.reset, seed=seed)

    def _reset_envs(self) -> np.ndarray:
        return self._flatten_batch(*self._reset_batch())

    def _step_envs(self, actions: np.ndarray) -> StepResult:
        actions = self.actions.unflatten(actions)
        obs, reward, terminated, truncated, info = self._call_step(self._env.step, actions)
        self.infos = info
        ended = np.logical_or(terminated, truncated)
        values = self._flatten_batch(obs, info, ended & (self._mode is not AutoresetMode.SAME_STEP))
        if self._mode is AutoresetMode.NEXT_STEP:
            return StepResult(values, reward, terminated, truncated)
        if self._mode is AutoresetMode.SAME_STEP:
            final = self._get_final_values(values, ended, info, "final_obs")
            return StepResult(values, reward, terminated, truncated, final)
        # Copied, because resetting may clear the simulator's own arrays.
        reward, terminated, truncated = map(np.copy, (reward, terminated, truncated))
        final = values
        if ended.any():
            obs, info = self._call_reset(self._env.reset, options={"reset_mask": ended})
            # The others have no mask in this `info`, and their rows are discarded.
            values = np.where(ended[:, None], self._flatten_batch(obs, info, ~ended), final)
        return StepResult(values, reward, terminated, truncated, final)


class EnvPoolAdapter(_VectorAdapter):
    """An EnvPool that is stepped and reset by `env_id`, for action repeat and episode limits."""

    def __init__(self, env: Any, options: EnvOptions, *, owns_env: bool) -> None:
        options.check_no_distraction()
        super().__init__(env, options, owns_env=owns_env)

    def _reset_envs(self) -> np.ndarray:
        return self._flatten_batch(*self._call_reset(self._env.reset))

    def _step_envs(self, actions: np.ndarray) -> StepResult:
        values = np.zeros((self.num_envs, len(self.observations.names)))
        total_reward = np.zeros(self.num_envs)
        terminated, truncated = np.zeros((2, self.num_envs), bool)
        if (env_ids := np.flatnonzero(self.ended)).size:
            obs, info = self._call_reset(self._env.reset, env_ids.astype(np.int32))
            values[info["env_id"]] = self.observations.flatten(obs, env_ids.shape)
        env_ids = np.flatnonzero(~self.ended).astype(np.int32)
        # The batched form of `RepeatAction`: an environment leaves the loop when its episode ends.
        for remaining_repeats in reversed(range(self.options.control.repeat)):
            if not env_ids.size:
                break
            obs, reward, *flags, info = self._call_step(self._env.step, actions[env_ids], env_ids)
            env_ids, ended = info["env_id"], np.logical_or(*flags)
            total_reward[env_ids] += reward
            terminated[env_ids], truncated[env_ids] = flags
            if ended.any() or not remaining_repeats:
                values[env_ids] = self.observations.flatten(obs, env_ids.shape)
            env_ids = env_ids[~ended]
        return StepResult(values, total_reward, terminated, truncated)


class StableBaselinesAdapter(_VectorAdapter):
    """A Stable-Baselines3 `VecEnv`, which reports truncations and final observations in `infos`."""

    def __init__(self, env: Any, options: EnvOptions, *, owns_env: bool) -> None:
        options.check_no_wrappers()
        super().__init__(env, options, owns_env=owns_env)
        self._get_method_masks = lambda: env.env_method(MASK_METHOD)
        self._detect_masks(self._has_mask_method, lambda: self._reset_batch()[1])

    def _has_mask_method(self) -> bool:
        return hasattr(self._env, "has_attr") and self._env.has_attr(MASK_METHOD)

    def _get_final_info(self, info: Any, index: int) -> dict[str, Any]:
        return info[index]

    def _get_reset_infos(self) -> Any:
        # A `VecEnvWrapper` has a list of its own, which stays empty.
        return getattr(getattr(self._env, "unwrapped", self._env), "reset_infos", {})

    def _get_spaces(self, env: Any) -> tuple[Space, Space]:
        return env.observation_space, env.action_space

    def _reset_batch(self) -> tuple[Any, Any]:
        self._env.seed(self.options.seed + int(self.steps.sum()))
        return self._call_reset(self._env.reset), self._get_reset_infos()

    def _reset_envs(self) -> np.ndarray:
        return self._flatten_batch(*self._reset_batch())

    def _step_envs(self, actions: np.ndarray) -> StepResult:
        env_actions = self._unbatch_actions(actions) if self.actions.parts else actions
        obs, reward, ended, infos = self._call_step(self._env.step, env_actions)
        self.infos = current_infos = infos
        if self.observations.has_separate_mask and not self._uses_mask_method:
            current_infos = np.where(ended, self._get_reset_infos(), infos).tolist()
        values = self._flatten_batch(obs, current_infos)
        truncated = ended & np.array([info.get("TimeLimit.truncated", False) for info in infos])
        final = self._get_final_values(values, ended, infos, "terminal_observation")
        return StepResult(values, reward, ended & ~truncated, truncated, final)
