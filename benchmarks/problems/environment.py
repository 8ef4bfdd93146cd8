"""A problem as a Gymnasium environment."""

import copy

import gymnasium as gym
import numpy as np


class ProblemEnv(gym.Env):
    """`reset` draws all of an episode's noise, so it does not depend on the actions."""

    def __init__(self, problem, sensor_noise_std=0.0):
        self.problem, self.names = problem, problem.names
        self.plant = plant = copy.copy(problem.plant)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (len(self.names),))
        self.action_space = (
            gym.spaces.Discrete(plant.choice_count)
            if plant.choice_count
            else gym.spaces.Box(-1, 1, (plant.action_count,))
        )
        self._sensor_stds = [sensor_noise_std * (not x.is_exact) for x in plant.signals]
        self._has_sensor_noise = any(self._sensor_stds)
        self._stepped_count = len(plant.signals) + len(problem.followers)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        rng, problem, plant = self.np_random, self.problem, self.plant
        length, follower_count = plant.horizon + 1, len(problem.followers)
        blocks = [process.sample(rng, length) for process in problem.processes]
        self._rows = np.hstack([np.zeros((length, self._stepped_count)), *blocks])
        self._exogenous_rewards = np.zeros(length)
        for process, block in zip(problem.processes, blocks, strict=True):
            if process.reward_weight:
                self._exogenous_rewards += process.reward_weight * process.reward_curve(block[:, 0])
        self._plant_noise = rng.standard_normal((length, plant.noise_count))
        self._follower_noise = rng.standard_normal((length, follower_count))
        self._follower_values = (0.3 * self._follower_noise[-1]).tolist()
        plant.step_index, plant.terminated = 0, False
        plant.reset(rng)
        if self._has_sensor_noise:
            self._sensor_noise = rng.normal(0, self._sensor_stds, (length, len(plant.signals)))
        return self._observe(), {}

    def step(self, action):
        plant, index = self.plant, self.plant.step_index
        if plant.choice_count:
            action = drive = int(action)
        else:
            action = np.asarray(action).tolist()
            drive = action[0]
        # Followers filter the measured values, so they reveal nothing more about the true state.
        self._follower_values = [
            x.advance(value, drive if x.source_index is None else self.measured[x.source_index], e)
            for x, value, e in zip(
                self.problem.followers,
                self._follower_values,
                self._follower_noise[index].tolist(),
                strict=True,
            )
        ]
        plant.step_index += 1
        reward = plant.step(action, self._plant_noise[index].tolist())
        reward = self.problem.reward_scale * (reward + self._exogenous_rewards.item(index))
        truncated = plant.step_index >= plant.horizon and not plant.terminated
        return self._observe(), reward, plant.terminated, truncated, {}

    def _observe(self):
        problem, index = self.problem, self.plant.step_index
        self.measured = self.plant.values
        if self._has_sensor_noise:
            self.measured = (self._sensor_noise[index] + self.measured).tolist()
        row = self._rows[index]
        row[: self._stepped_count] = [*self.measured, *self._follower_values]
        return (row[problem.order] * problem.scales + problem.offsets).astype(np.float32)
