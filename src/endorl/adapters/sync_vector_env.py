"""The adapter for Gymnasium `Env` instances, stepped sequentially."""

from collections import deque
from contextlib import ExitStack
from functools import cached_property, partial
from itertools import islice
from typing import Any

import gymnasium as gym
import numpy as np

from endorl.adapters.action_masks import MASK_METHOD, convert_mask, get_mask
from endorl.adapters.action_repeat import to_scalar
from endorl.adapters.ground_truth import TRUTH_KEY
from endorl.adapters.host_env import HostEnv, StepResult
from endorl.adapters.options import EnvOptions
from endorl.core.errors import SimulatorError, UsageError
from endorl.core.protocols import Arrays

# Longer episodes are not replayed when a run resumes.
MAX_REPLAY_STEPS = 10_000


class SyncVectorEnv(HostEnv):
    """Parallel environments with next-step autoreset.

    Every episode has its own seed, so `restore` can replay it from that seed and its actions.
    """

    def __init__(self, envs: list[gym.Env], options: EnvOptions, *, owns_env: bool) -> None:
        if len({id(env.unwrapped) for env in envs}) < len(envs):
            raise UsageError(
                "The factory returned the same environment twice. Create a new instance on every "
                "call, or pass the environment itself."
            )
        space = envs[0].observation_space
        super().__init__(len(envs), space, envs[0].action_space, options)
        self.envs = list(map(self._wrap_env, envs))
        self._owns_env = owns_env
        self._is_flat_box = isinstance(space, gym.spaces.Box) and not self.observations.images
        self._shape = self.observations.parts[0].shape if self._is_flat_box else (-1,)
        self._episode_counts = np.zeros(len(envs), np.int64)
        self._episode_start_steps = np.zeros(len(envs), np.int64)
        self._recent_actions: deque[np.ndarray] = deque(maxlen=MAX_REPLAY_STEPS)
        self._first_reset: tuple[Any, Any] | None = None
        """The result of `_probe_reset`, until an episode starts."""
        self._detect_masks(partial(self.envs[0].has_wrapper_attr, MASK_METHOD), self._probe_reset)

    def _probe_reset(self) -> list[dict[str, Any]]:
        """Start the first episode early, and return its `info`."""
        obs, info = self._call_reset(self.envs[0].reset, seed=self.options.seed)
        # The user's own instance may be stepped elsewhere before `reset`, so it is reset again.
        self._first_reset = (obs, info) if self._owns_env else None
        return [info]

    @cached_property
    def _values(self) -> np.ndarray:
        """The observation buffer. Lazy, since a stored layout with another crop may be applied."""
        return np.zeros((self.num_envs, len(self.observations.names)))

    @cached_property
    def _buffer_views(self) -> list[np.ndarray]:
        """One view of `_values` per environment, without a separate action mask."""
        size = self.observations.observation_size
        return [row[:size].reshape(self._shape) for row in self._values]

    @cached_property
    def _scalar_keys(self) -> list[str | int]:
        """The keys of a flat Dict or Tuple of scalars, for a fast path that skips `flatten`."""
        parts = self.observations.parts
        is_flat = all(len(part.path) == 1 and not part.shape for part in parts)
        return [part.path[0] for part in parts] if is_flat else []

    def _write_observation(self, env_index: int, obs: Any, info: Any, is_final: bool) -> None:
        # Copied immediately, because an environment may overwrite the array that it returned.
        if self._is_flat_box:
            self._buffer_views[env_index][...] = obs
        elif self._scalar_keys:
            self._buffer_views[env_index][...] = [to_scalar(obs[key]) for key in self._scalar_keys]
        else:
            self._buffer_views[env_index][...] = self.observations.flatten(obs, ())
        if self.observations.has_separate_mask:
            mask = get_mask(self.envs[env_index], info, has_method=self._uses_mask_method)
            mask = convert_mask(mask, self.actions, is_final=is_final)
            self._values[env_index, -len(mask) :] = mask

    def _wrap_env(self, env: gym.Env) -> gym.Env:
        return self.options.wrap(env)

    def _get_next_seed(self, env_index: int) -> int:
        episode_index = int(self._episode_counts[env_index]) * self.num_envs + env_index
        return (self.options.seed + episode_index) % 2**31

    def _start_episode(self, env_index: int) -> None:
        seed = self._get_next_seed(env_index)
        is_first = env_index == 0 and self._episode_counts[0] == 0
        result, self._first_reset = self._first_reset if is_first else None, None
        obs, info = result or self._call_reset(self.envs[env_index].reset, seed=seed)
        # Checked once per episode, since NumPy would broadcast one value to all the signals.
        if self._is_flat_box and np.size(obs) != self.observations.observation_size:
            raise SimulatorError(
                f"The environment returned an observation of shape {np.shape(obs)}, but its "
                f"observation_space has shape {self._shape}. They must be equal."
            )
        self._write_observation(env_index, obs, info, False)
        self._episode_counts[env_index] += 1
        self._episode_start_steps[env_index] = self.steps[env_index]

    def _reset_envs(self) -> np.ndarray:
        for env_index in range(self.num_envs):
            self._start_episode(env_index)
        return self._values

    def _step_envs(self, actions: np.ndarray) -> StepResult:
        self._recent_actions.append(actions)
        results: list[tuple[float, bool, bool, dict[str, Any]]] = []
        inputs = zip(self.envs, self._unbatch_actions(actions), self.ended.tolist(), strict=True)
        for env_index, (env, action, ended) in enumerate(inputs):
            if ended:
                self._start_episode(env_index)
                results.append((0.0, False, False, {}))
            else:
                obs, reward, terminated, truncated, info = self._call_step(env.step, action)
                self._write_observation(env_index, obs, info, terminated or truncated)
                results.append((to_scalar(reward), bool(terminated), bool(truncated), info))
        rewards, terminations, truncations, self.infos = zip(*results, strict=True)
        clean_reward = _get_clean_rewards(self.infos) if self.options.scoring else None
        return StepResult(self._values, rewards, terminations, truncations, None, clean_reward)

    def rewind_seeds(self) -> None:
        self._episode_counts = np.zeros_like(self._episode_counts)

    def snapshot(self, state: None) -> Arrays:
        max_episode_length = int((self.steps - self._episode_start_steps).max())
        actions = list(islice(reversed(self._recent_actions), max_episode_length))[::-1]
        actions_shape = -1, self.num_envs, *self.actions.shape
        return super().snapshot(state) | {
            "episodes": self._episode_counts,
            "started_at": self._episode_start_steps,
            "ended": self.ended,
            "values": self._values,
            "actions": np.array(actions, self.actions.dtype).reshape(actions_shape),
        }

    def restore(self, snapshot: Arrays) -> tuple[None, bool]:
        super().restore(snapshot)
        self._episode_counts = snapshot["episodes"].copy()
        actions, episode_lengths = snapshot["actions"], self.steps - snapshot["started_at"]
        if episode_lengths.max() > len(actions):
            return None, False
        self._episode_counts -= 1
        self._reset_envs()
        for env_index, env in enumerate(self.envs):
            ended, start = False, len(actions) - episode_lengths[env_index]
            for action in self._unbatch_actions(actions[start:, env_index]):
                if ended:
                    return None, False
                obs, _, terminated, truncated, info = env.step(action)
                ended = terminated or truncated
                self._write_observation(env_index, obs, info, ended)
        self._recent_actions.extend(actions)
        self._episode_start_steps, self.ended = snapshot["started_at"].copy(), snapshot["ended"]
        return None, np.array_equal(self._values, snapshot["values"])

    def close(self) -> None:
        if self._owns_env:
            with ExitStack() as stack:
                for env in self.envs:
                    stack.callback(env.close)


def _get_clean_rewards(infos: tuple[dict[str, Any], ...]) -> np.ndarray | None:
    if not any(TRUTH_KEY in info for info in infos):
        return None
    return np.array([info[TRUTH_KEY]["clean_reward"] if info else 0.0 for info in infos])
