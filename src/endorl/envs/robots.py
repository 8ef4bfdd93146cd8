"""Gymnasium's MuJoCo robots among white noise, other robots or a wind."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np

from endorl.adapters.ground_truth import TRUTH_KEY
from endorl.core.errors import UsageError, import_extra

# Without its contact forces, Ant has the 27 signals of the published results.
ROBOT_KEYWORDS: dict[str, dict[str, Any]] = {
    "HalfCheetah": {},
    "Hopper": {},
    "Walker2d": {},
    "Ant": {"include_cfrc_ext_in_observation": False},
}
WIND_PERSISTENCE = 0.95
"""The wind's autocorrelation over one step."""
# Separates the distractors from the robot's own stream, which starts from the same seed.
DISTRACTOR_STREAM = 1


class DistractedRobot(gym.Wrapper):
    """Appends a wind, other robots and white noise to a robot's observation, in that order.

    Args:
        robot: A key of `ROBOT_KEYWORDS`.
        noise_fraction: The fraction of all signals that are standard normal noise, as in Grooten
            et al. (2023).
        neighbours: The number of HalfCheetahs in view, which take random actions.
        neighbour_reward: The factor by which their speeds add to the reward.
        wind: The standard deviation of a horizontal force on the torso, as a fraction of the
            robot's weight. If it is not zero, the force is observed.
        **keywords: Passed to the robot's constructor.

    Raises:
        UsageError: MuJoCo is not installed, or an argument is out of range.
    """

    metadata = {"render_modes": ["human", "rgb_array"]}  # noqa: RUF012

    def __init__(
        self,
        robot: str,
        noise_fraction: float = 0.0,
        neighbours: int = 0,
        neighbour_reward: float = 0.0,
        wind: float = 0.0,
        **keywords: Any,
    ) -> None:
        if robot not in ROBOT_KEYWORDS or not 0 <= noise_fraction < 1 or min(neighbours, wind) < 0:
            raise UsageError(
                f"robot must be one of {', '.join(ROBOT_KEYWORDS)}, noise_fraction in [0, 1), and "
                f"neighbours and wind at least 0; got {robot=}, {noise_fraction=}, {neighbours=} "
                f"and {wind=}."
            )
        self._robot = _create_robot(robot, ROBOT_KEYWORDS[robot] | keywords)
        super().__init__(self._robot)
        self.metadata = self._robot.metadata
        self._neighbours = [_create_robot("HalfCheetah", {}) for _ in range(neighbours)]
        self._neighbour_reward, self._rng = neighbour_reward, np.random.default_rng()
        model = self._robot.model
        self._wind_scale, self._wind = wind * model.body_mass.sum() * -model.opt.gravity[2], 0.0
        roles = ["plant"] * self._robot.observation_space.shape[0] + ["wind"] * bool(wind)
        roles += ["neighbour"] * sum(env.observation_space.shape[0] for env in self._neighbours)
        self._noise_count = round(len(roles) * noise_fraction / (1 - noise_fraction))
        self._roles = tuple(roles + ["noise"] * self._noise_count)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (len(self._roles),))

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """Reset the robot, the wind and the other robots."""
        if seed is not None:
            self._rng = np.random.default_rng([seed, DISTRACTOR_STREAM])
        obs, info = self.env.reset(seed=seed, options=options)
        self._wind = self._rng.standard_normal()
        others = [env.reset(seed=int(self._rng.integers(2**31)))[0] for env in self._neighbours]
        return self._build_observation(obs, others), info | {TRUTH_KEY: {"roles": self._roles}}

    def step(self, action: Any) -> tuple[np.ndarray, SupportsFloat, bool, bool, dict[str, Any]]:
        """Step the robot under the observed wind, and each other robot with a random action."""
        if self._wind_scale:
            self._robot.data.body("torso").xfrc_applied[0] = self._wind_scale * self._wind
            innovation = math.sqrt(1 - WIND_PERSISTENCE**2) * self._rng.standard_normal()
            self._wind = WIND_PERSISTENCE * self._wind + innovation
        obs, clean_reward, terminated, truncated, info = self._robot.step(action)
        others, reward = [], clean_reward
        for env in self._neighbours:
            other_obs, *_, other_info = env.step(self._rng.uniform(-1, 1, env.action_space.shape))
            others.append(other_obs)
            reward += self._neighbour_reward * other_info["x_velocity"]
        info[TRUTH_KEY] = {"clean_reward": clean_reward}
        return self._build_observation(obs, others), reward, terminated, truncated, info

    def close(self) -> None:
        """Close every robot."""
        for env in (self._robot, *self._neighbours):
            env.close()

    def _build_observation(self, obs: np.ndarray, others: list[np.ndarray]) -> np.ndarray:
        wind = [self._wind] if self._wind_scale else []
        noise = self._rng.standard_normal(self._noise_count)
        return np.concatenate([obs, wind, *others, noise], dtype=np.float32)


def _create_robot(name: str, keywords: dict[str, Any]) -> Any:
    """Return the robot without wrappers, since the outer `gym.make` adds the time limit."""
    with _log_mujoco_warnings():
        return gym.make(f"{name}-v5", **keywords).unwrapped


@contextmanager
def _log_mujoco_warnings() -> Iterator[None]:
    # Gymnasium's models have deprecated attributes. For each instance, MuJoCo's default handler
    # would print a warning and append it to MUJOCO_LOG.TXT in the working directory.
    mujoco = import_extra("mujoco", extra="mujoco", feature="A robot task")
    previous_handler = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(logging.getLogger(__name__).info)
    try:
        yield
    finally:
        mujoco.set_mju_user_warning(previous_handler)
