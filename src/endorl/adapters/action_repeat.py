"""Action repeat, and the settings for training episode limits, reward clipping and action range."""

from typing import Annotated, Any

import gymnasium as gym
import numpy as np
from msgspec import Meta

from endorl.core.validation import BaseConfig, NonNegativeInt


class EnvWrapperConfig(BaseConfig):
    """Settings that change the environment as the agent experiences it."""

    repeat: Annotated[int, Meta(ge=1, le=1_000)] = 1
    """Action repeat: environment steps per agent decision."""
    patience: NonNegativeInt = 0
    """Terminate a training episode after this many steps with no positive reward. 0 disables it."""
    time_limit: NonNegativeInt = 0
    """Truncate a training episode after this many steps. 0 disables it."""
    cap: float | None = None
    """Upper bound on the reward per decision that the algorithm trains on."""
    reach: tuple[float, ...] = ()
    """LOW HIGH of the policy's initial range, per Box entry. Actions are still clipped."""

    @property
    def requires_individual_stepping(self) -> bool:
        """Whether parallel environments must be stepped and reset individually."""
        return bool(self.repeat > 1 or self.patience or self.time_limit)


def apply_action_repeat(env: gym.Env, repeat: int) -> gym.Env:
    """Return `env` with each action repeated `repeat` times, by native frame skip if it has one."""
    if repeat == 1:
        return env
    if env.has_wrapper_attr("skip_frames"):
        env.get_wrapper_attr("skip_frames")(repeat)
        return env
    # `RepeatAction` rejects a reward of shape (1,).
    return gym.wrappers.RepeatAction(gym.wrappers.TransformReward(env, to_scalar), repeat)


def to_scalar(value: Any) -> float:
    """Convert a number, or an array with one entry, to a Python number."""
    return value.item() if isinstance(value, np.ndarray) else float(value)
