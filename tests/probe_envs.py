"""Minimal environments with known optimal behaviour, and helpers that train on them."""

import json

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import endorl
from endorl.storage.files import read_arrays

# Shared by most tests, so that they share compiled programs too.
SMALL_PPO_SETTINGS = {
    "round_steps": 256,
    "minibatch": 64,
    "epochs": 4,
    "hidden": (16,),
    "learning_rate": 3e-3,
    "gamma": 0.9,
}


def train_small_agent(env, *, steps=1024, ppo=None, **settings):
    """Train with small networks and few steps. `ppo` overrides single PPO settings."""
    settings = {"num_envs": 4, "progress": False} | settings
    return endorl.train(env, steps=steps, ppo=SMALL_PPO_SETTINGS | (ppo or {}), **settings)


def read_run_metrics(run_directory):
    """Return the logged metrics of each iteration."""
    return [json.loads(line) for line in (run_directory / "metrics.jsonl").read_text().splitlines()]


def assert_same_run(left, right):
    """Assert that two run directories hold the same metrics and the same weights."""
    assert read_run_metrics(left) == read_run_metrics(right)
    np.testing.assert_equal(*(read_arrays(run / "model.safetensors") for run in (left, right)))


def create_crash_callback(step):
    """Return a training callback that raises `RuntimeError` from environment step `step` on."""

    def callback(metrics, agent):
        if metrics["step"] >= step:
            raise RuntimeError("power cut")

    return callback


def _to_signed(action):
    return 2 * action - 1 if np.ndim(action) == 0 else action[0]


class ProbeEnv(gym.Env):
    """Random observations from any space, and a constant reward. Subclasses override the hooks."""

    observation_space = spaces.Box(-1, 1, (2,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, observations=None, actions=None, length=10):
        self.observation_space = observations or self.observation_space
        self.action_space = actions or self.action_space
        self.length, self.total_steps, self.closed = length, 0, False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        self.obs = self.compute_observation()
        return self.obs, {}

    def step(self, action):
        assert self.action_space.contains(action), action
        reward = self.compute_reward(action)
        self.t += 1
        self.total_steps += 1
        self.obs = self.compute_observation()
        return self.obs, reward, self.is_terminal(), self.t >= self.length, {}

    def compute_observation(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample()

    def compute_reward(self, action):
        return 1.0

    def is_terminal(self):
        return False

    def close(self):
        self.closed = True


class SignMatchingEnv(ProbeEnv):
    """Rewards an action with the sign of obs[0]. obs[1] is exogenous reward, and obs[2] noise."""

    observation_space = spaces.Box(-np.inf, np.inf, (3,), np.float32)

    def compute_observation(self):
        return self.np_random.standard_normal(3).astype(np.float32)

    def compute_reward(self, action):
        return float(_to_signed(action) * np.sign(self.obs[0]) + 3 * self.obs[1])


class SingleStateEnv(ProbeEnv):
    """A constant observation. With `also_terminates`, the truncated step is terminal too."""

    def __init__(self, also_terminates=False, actions=None):
        super().__init__(actions=actions, length=5)
        self.also_terminates = also_terminates

    def compute_observation(self):
        return np.zeros(2, np.float32)

    def is_terminal(self):
        return self.also_terminates and self.t == 5


class HiddenVelocityEnv(ProbeEnv):
    """Observes a position, and rewards an action with the sign of its hidden velocity."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float32)

    def __init__(self, actions=None):
        super().__init__(actions=actions, length=30)

    def compute_observation(self):
        if self.t == 0:
            self.position, self.velocity = self.np_random.normal(0, [3, 0.3])
        self.velocity = 0.7 * self.velocity + 0.2 * self.np_random.normal()
        self.position += self.velocity
        return np.float32([self.position])

    def compute_reward(self, action):
        return float(_to_signed(action) * np.sign(self.velocity))


class CounterEnv(ProbeEnv):
    """Observes 0, 1, 2, 3 and then terminates. Each reward is the next observation."""

    observation_space = spaces.Box(0, np.inf, (1,), np.float32)

    def compute_observation(self):
        return np.array([self.t], np.float32)

    def compute_reward(self, action):
        return self.t + 1.0

    def is_terminal(self):
        return self.t == 3 and self.length >= 3


class NanObservationEnv(ProbeEnv):
    """obs[1] is NaN after `nan_step` steps in total."""

    nan_step = 37

    def compute_observation(self):
        obs = super().compute_observation()
        obs[1] = np.nan if self.total_steps == self.nan_step else obs[1]
        return obs


class CrashingEnv(ProbeEnv):
    """Raises `RuntimeError` in step 201."""

    def compute_reward(self, action):
        if self.total_steps == 200:
            raise RuntimeError("the valve is stuck")
        return 1.0


gym.register("SignMatching-v0", SignMatchingEnv)
gym.register("BrokenSensor-v0", NanObservationEnv)
gym.register("Words-v0", lambda: ProbeEnv(observations=spaces.Text(4)))
