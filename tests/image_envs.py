"""A small environment with image observations and a known optimal return."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

IMAGE_SIZE, LANE_COUNT, TRIAL_COUNT = 48, 3, 10


class DotLaneEnv(gym.Env):
    """Choose the lane of a 2 × 2 pixel dot, or the next lane if the flag is set.

    A large patch behind the dot is a distractor. The optimal return is the number of trials.

    Args:
        trial_length: The number of steps in one trial, during which the observation is constant.
        flag_count: The number of values that the flag takes.
    """

    observation_space = spaces.Dict(
        {
            "flag": spaces.Discrete(2),
            "screen": spaces.Box(0, 255, (3, IMAGE_SIZE, IMAGE_SIZE), np.uint8),
        }
    )
    action_space = spaces.Discrete(LANE_COUNT)

    def __init__(self, trial_length=1, flag_count=2):
        self.trial_length, self.flag_count, self.total_steps = trial_length, flag_count, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.compute_observation(), {}

    def compute_observation(self):
        if self.t % self.trial_length == 0:
            self.lane, self.flag, *self.patch = self.np_random.integers(
                [LANE_COUNT, self.flag_count, 24, 24]
            )
        screen = np.full((3, IMAGE_SIZE, IMAGE_SIZE), 60, np.uint8)
        screen[2, self.patch[0] : self.patch[0] + 24, self.patch[1] : self.patch[1] + 24] = 130
        screen[0, 22:24, 6 + 16 * self.lane : 8 + 16 * self.lane] = 255
        return {"flag": int(self.flag), "screen": screen}

    def step(self, action):
        reward = (action == (self.lane + self.flag) % LANE_COUNT) / self.trial_length
        self.t, self.total_steps = self.t + 1, self.total_steps + 1
        return (
            self.compute_observation(),
            reward,
            False,
            self.t >= TRIAL_COUNT * self.trial_length,
            {},
        )
