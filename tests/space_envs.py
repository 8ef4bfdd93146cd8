"""Environments with action masks or nested action spaces, which reject any invalid action."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

EPISODE_LENGTH = 5


class MaskedEnv(gym.Env):
    """Rewards high categories. The mask is random, and allows nothing at the final observation."""

    def __init__(self, source="info", action_space=None):
        self.source, self.action_space = source, action_space or spaces.Discrete(4)
        if isinstance(self.action_space, spaces.MultiBinary):
            self.levels = np.full(self.action_space.n, 2)
        else:
            self.levels = np.ravel(getattr(self.action_space, "nvec", 4))
        self.offsets = np.cumsum(self.levels) - self.levels
        self.observation_space = spaces.Box(-1, 1, (2,))
        if source == "observation":
            mask_space = spaces.Box(0, 1, (self.levels.sum(),), np.int64)
            self.observation_space = spaces.Dict(action_mask=mask_space, x=self.observation_space)
        if source == "method":
            self.action_masks = lambda: self.mask.astype(bool)

    def sample_mask(self):
        mask = self.np_random.integers(2, size=self.levels.sum())
        mask[self.offsets + self.np_random.integers(self.levels)] = 1
        return mask * (self.step_count < EPISODE_LENGTH)

    def create_observation(self):
        self.mask, obs = self.sample_mask(), self.np_random.uniform(-1, 1, 2).astype(np.float32)
        if self.source == "observation":
            return {"action_mask": self.mask, "x": obs}, {}
        return obs, {"action_mask": self.mask} if self.source == "info" else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self.create_observation()

    def step(self, action):
        assert self.mask[self.offsets + action].all(), f"{action} is masked by {self.mask}"
        self.step_count += 1
        obs, info = self.create_observation()
        return obs, float(np.sum(action)), False, self.step_count == EPISODE_LENGTH, info


class CountdownEnv(MaskedEnv):
    """The first signal determines the next mask and nothing else. The second is noise."""

    def reset(self, *, seed=None, options=None):
        self.obs = np.zeros(2)
        return super().reset(seed=seed)

    def create_observation(self):
        self.mask = np.array([1, 1, 1, self.obs[0] > 0])
        self.obs = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        return self.obs, {"action_mask": self.mask}


DISCRETE_ACTIONS = spaces.Dict(
    gear=spaces.Discrete(3, start=-1),
    panel=spaces.Tuple([spaces.MultiBinary(2), spaces.MultiDiscrete([2, 4])]),
)
CONTINUOUS_ACTIONS = spaces.Tuple(
    [
        spaces.Box(0, 10, (2, 1)),
        spaces.Dict(count=spaces.Box(0, 5, (1,), np.int64), level=spaces.Box(-3, -1, (), float)),
    ]
)


class NestedActionEnv(gym.Env):
    """The first signal follows the action's first entry, and is the reward."""

    def __init__(self, action_space):
        self.action_space, self.observation_space = action_space, spaces.Box(-20, 20, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return np.zeros(2, np.float32), {}

    def step(self, action):
        assert action in self.action_space, action
        self.step_count += 1
        entry = action["gear"] if isinstance(action, dict) else action[0][0, 0]
        obs = (self.np_random.uniform(-0.1, 0.1, 2) + np.array([entry, 0])).astype(np.float32)
        return obs, float(obs[0]), False, self.step_count == EPISODE_LENGTH, {}
