"""Gymnasium wrappers that expose selected signals or a learnt encoding to other RL libraries."""

import warnings
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from endorl.adapters.action_masks import MASK_METHOD, convert_mask, get_mask
from endorl.adapters.factory import make_gymnasium
from endorl.core.actions import ActionLayout
from endorl.core.categories import describe_invalid_category
from endorl.core.errors import SimulatorError, UsageError
from endorl.core.observations import ObservationLayout

# (observation row, the action that led to it or None, memory) -> (features, memory)
Encode = Callable[[np.ndarray, np.ndarray | None, Any], tuple[Any, Any]]

TERMINATION_WARNING = (
    "An episode terminated before any known time limit, so the wrapper no longer subtracts the "
    "exogenous reward: that would change the value of ending an episode. Dropped signals may "
    "matter too. Run discovery again on data with such terminations."
)


def to_gymnasium_env(env: gym.Env | str) -> gym.Env:
    """Return `env` itself, or a new environment if it is an id.

    Raises:
        UsageError: `env` is neither a Gymnasium `Env` nor an id.
    """
    if isinstance(env, str):
        return make_gymnasium(env)
    if not isinstance(env, gym.Env):
        raise UsageError(
            f"wrap takes a Gymnasium Env or its id, not a {type(env).__name__}. For a vector "
            "environment, wrap each sub-environment in its factory."
        )
    return env


class _ObservationWrapper(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Flattens and validates observations, and puts their signals in a stored layout's order.

    If that layout has an action mask, the wrapper has an `action_masks` method.
    """

    def __init__(
        self, env: gym.Env, observations: ObservationLayout, kept: np.ndarray, **arguments: Any
    ) -> None:
        gym.utils.RecordConstructorArgs.__init__(
            self, _disable_deepcopy=True, observations=observations, kept=kept, **arguments
        )
        gym.Wrapper.__init__(self, env)
        space, image = env.observation_space, observations.image_config
        env_layout = ObservationLayout.from_space(space, image, observations.omitted)
        if observations.mask_size:
            self._env_actions = ActionLayout.from_space(env.action_space)
            self._has_mask_method = env.has_wrapper_attr(MASK_METHOD)
            env_layout = env_layout.with_action_mask(self._env_actions)
            self.action_masks = self._get_action_mask
        if image:
            # The stored layout has the crop and the downsampling factor.
            observations.check_compatible(env_layout, "This result")
            env_layout, self._signal_order = observations, np.arange(len(observations.names))
        else:
            self._signal_order = np.array(observations.get_indices_in(env_layout, "This result"))
        self._stored_layout, self._env_layout = observations, env_layout
        self._is_dropped = ~kept[np.argsort(self._signal_order)]

    def _get_action_mask(self) -> np.ndarray:
        return self._values[-self._env_layout.mask_size :].astype(bool)

    def _flatten_observation(self, obs: Any, info: Any, *, is_final: bool = False) -> np.ndarray:
        values = self._env_layout.flatten(obs, ())
        if self._env_layout.has_separate_mask:
            mask = get_mask(self.env, info, has_method=self._has_mask_method)
            values = np.append(values, convert_mask(mask, self._env_actions, is_final=is_final))
        self._values = values
        if self._env_layout.categorical_signals[0].size:
            row = self._env_layout.to_rows(values)
            if message := describe_invalid_category(self._env_layout, row, self._is_dropped):
                raise SimulatorError(f"{message} Correct the environment's observation_space.")
        return values[self._signal_order]


class SelectObservation(_ObservationWrapper):
    """One Box of the kept signals in their own units, with categories one-hot encoded.

    Args:
        env: The environment to wrap.
        observations: The layout that `kept` and `exogenous_reward` refer to.
        kept: Boolean mask of the signals to return.
        exogenous_reward: Function of the rows before and after a step, or None. It is subtracted
            from the reward until the first termination that is not a time limit.
        time_limit: Episode length at which `env` reports its time limit as a termination, if any.
    """

    def __init__(
        self,
        env: gym.Env,
        observations: ObservationLayout,
        kept: np.ndarray,
        exogenous_reward: Any,
        time_limit: int | None = None,
    ) -> None:
        super().__init__(
            env, observations, kept, exogenous_reward=exogenous_reward, time_limit=time_limit
        )
        if observations.images:
            raise UsageError(
                "Signal selection requires vector observations; this result has images."
            )
        # One (signal index, category code) per output entry. A continuous signal's code is NaN.
        category_counts = observations.levels
        entries = [
            (signal, observations.origin[signal] + offset if category_counts[signal] else np.nan)
            for signal in np.flatnonzero(kept)
            for offset in range(category_counts[signal] or 1)
        ]
        if not entries:
            raise UsageError("No signal is left in the observation: every signal was dropped.")
        self._signal_indices, self._category_codes = map(np.array, zip(*entries, strict=True))
        self.names = [
            observations.names[signal] + ("" if np.isnan(code) else f"={code:g}")
            for signal, code in entries
        ]
        self._exogenous_reward, self._time_limit = exogenous_reward, time_limit
        self._episode_length = 0
        float_dtypes = [name for name in self._env_layout.dtypes if "float" in name]
        dtype: Any = np.result_type(np.float32, *float_dtypes)
        low, high = self._get_bounds("low", 0), self._get_bounds("high", 1)
        self.observation_space = gym.spaces.Box(low.astype(dtype), high.astype(dtype), dtype=dtype)

    def _get_bounds(self, name: str, binary_bound: int) -> np.ndarray:
        """Return each entry's "low" or "high", which is `binary_bound` for a 0/1 entry."""
        spaces = (part.get_leaf(self.env.observation_space) for part in self._env_layout.parts)
        bounds = [
            np.broadcast_to(getattr(space, name, bool(binary_bound)), space.shape).ravel()
            for space in spaces
        ]
        # A separate action mask is categorical, so its bounds are never read.
        padding = np.zeros(len(self._env_layout.names) - self._env_layout.observation_size, bool)
        selected = np.concatenate([*bounds, padding])[self._signal_order][self._signal_indices]
        return np.where(np.isnan(self._category_codes), selected, binary_bound)

    def _transform_observation(self, values: np.ndarray) -> np.ndarray:
        # A dropped signal may be NaN, which would reach the reward even with a weight of zero.
        self._row = np.nan_to_num(self._stored_layout.to_rows(values), posinf=0, neginf=0)
        selected = values[self._signal_indices]
        codes = self._category_codes
        entries = np.where(np.isnan(codes), selected, selected == codes)
        return entries.astype(self.observation_space.dtype)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, Any]:
        obs, info = self.env.reset(seed=seed, options=options)
        self._episode_length = 0
        return self._transform_observation(self._flatten_observation(obs, info)), info

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        values = self._flatten_observation(obs, info, is_final=terminated or truncated)
        previous_row, obs, exogenous_reward = self._row, self._transform_observation(values), 0.0
        self._episode_length += 1
        is_time_limit = truncated or self._episode_length == self._time_limit
        if terminated and not is_time_limit and self._exogenous_reward is not None:
            self._exogenous_reward = None
            warnings.warn(TERMINATION_WARNING, stacklevel=2)
        if self._exogenous_reward is not None:
            exogenous_reward = float(self._exogenous_reward(previous_row, self._row))
        info = {**info, "exogenous_reward": exogenous_reward}
        return obs, float(reward) - exogenous_reward, terminated, truncated, info


class EncodeObservation(_ObservationWrapper):
    """Replaces the observation by a learnt encoding of the episode so far. Rewards are unchanged.

    Args:
        env: The environment to wrap.
        observations: The observation layout that `encode` was trained on.
        actions: The action layout that `encode` was trained on.
        encode: One step of the encoder.
        size: Number of features that `encode` returns.
        kept: Boolean mask of the signals whose categories are validated.
    """

    def __init__(
        self,
        env: gym.Env,
        observations: ObservationLayout,
        actions: ActionLayout,
        encode: Encode,
        size: int,
        kept: np.ndarray,
    ) -> None:
        super().__init__(env, observations, kept, actions=actions, encode=encode, size=size)
        if (action_size := ActionLayout.from_space(env.action_space).size) != actions.size:
            raise UsageError(
                f"This result requires actions of size {actions.size}; the environment's "
                f"action_space has size {action_size}."
            )
        self._actions, self._encode, self._memory = actions, encode, None
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (size,), np.float32)

    def _transform_observation(self, obs: Any, action: np.ndarray | None) -> np.ndarray:
        row = self._stored_layout.to_rows(self._flatten_observation(obs, {}))
        features, self._memory = self._encode(row, action, self._memory)
        return np.array(features)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, Any]:
        obs, info = self.env.reset(seed=seed, options=options)
        return self._transform_observation(obs, None), info

    def step(self, action: Any) -> tuple[Any, ...]:
        policy_action = self._actions.from_env(action).astype(np.float32)
        obs, *step_results = self.env.step(action)
        return self._transform_observation(obs, policy_action), *step_results
