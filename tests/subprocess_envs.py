"""Environments for subprocesses. This module must not import JAX."""

import os
import signal
import sys
import time

import gymnasium as gym
import numpy as np


class RandomWalkEnv(gym.Env):
    """Episodes of random lengths. At its step `fault_step`, it raises or kills its process."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float32)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, fault=None, fault_step=0, step_seconds=0.0):
        self.fault, self.fault_step, self.step_seconds = fault, fault_step, step_seconds
        self.step_count = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.normal(size=2)
        return np.float32(self.position), {}

    def step(self, action):
        self.step_count += 1
        if self.step_count == self.fault_step:
            if self.fault == "kill":
                os.kill(os.getpid(), signal.SIGTERM)
            raise RuntimeError("overheated")
        start_time = time.time()
        time.sleep(self.step_seconds)
        self.position += self.np_random.normal(action - 0.5, size=2)
        info = {"start_time": start_time, "end_time": time.time()}
        terminated = bool(abs(self.position[0]) > 3)
        return np.float32(self.position), self.position[0], terminated, False, info

    def get_process_status(self):
        return os.getpid(), "jax" in sys.modules


class MaskedRandomWalkEnv(RandomWalkEnv):
    def action_masks(self):
        return np.array([True, self.position[1] > 0])


gym.register("RandomWalk-v0", RandomWalkEnv)
