"""An oven with a dead time, as a simulator and as the logs of several controllers."""

import gymnasium as gym
import numpy as np
import polars as pl

ROLES = {"action": "power", "setpoint": "target", "reward": "-abs(temp - target)"}
NAMES = ("temp", "draft", "humidity", "target")
GAIN, DRAFT_GAIN, DEAD_TIME = 0.6, -2.0, 2


class OvenEnv(gym.Env):
    """power and draft -> temp, with a time constant of 10 rows. `humidity` is unrelated."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (4,), float)
    action_space = gym.spaces.Box(0.0, 100.0, (1,), float)

    def __init__(self, row_count=1_500, has_steps=True):
        self.row_count, self.has_steps = row_count, has_steps

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.row, self.temp, self.target, self.drifts = 0, 0.0, 0.0, np.zeros(2)
        self.powers = [0.0] * DEAD_TIME
        return self.measure_signals(), {}

    def measure_signals(self):
        temp = self.temp + 0.05 * self.np_random.standard_normal()
        self.reward = -abs(temp - self.target)
        return np.array([180 + temp, *self.drifts, 180 + self.target]).round(3)

    def step(self, action):
        reward, rng = self.reward, self.np_random
        self.powers.append(float(action[0]) - 50)
        self.temp += (GAIN * self.powers.pop(0) + DRAFT_GAIN * self.drifts[0] - self.temp) / 10
        self.drifts = 0.97 * self.drifts + 0.24 * rng.standard_normal(2)
        self.row += 1
        if self.has_steps and self.row % 80 == 0:
            self.target = float(rng.integers(-3, 4))
        return self.measure_signals(), reward, False, self.row == self.row_count, {}


def control_sluggishly(row, state):
    """A PI controller with a tenth of the usual gain. The state is the integral."""
    error = row["target"] - row["temp"]
    state = (state or 0) + error / 20
    return [50 + 0.5 * (error + state)], state


def control_proportionally(row, state):
    return [50 + 2 * (row["target"] - row["temp"])], None


def control_with_dead_band(row, state):
    error = row["target"] - row["temp"]
    return [50 + 4 * (error - np.clip(error, -0.7, 0.7))], None


def switch_late(row, state):
    """A thermostat with a wide dead band. The state is the last power."""
    error = row["target"] - row["temp"]
    state = 60 if error > 2 else 40 if error < -2 else state or 40
    return [state], state


def record_log(predict, row_count, *, seed=0, has_steps=True):
    """Return the rows that `predict(row, state)` produces, with a column of rewards."""
    env, state, rows = OvenEnv(row_count, has_steps), None, []
    obs, _ = env.reset(seed=seed)
    for _ in range(row_count):
        row = dict(zip(NAMES, obs, strict=True))
        action, state = predict(row, state)
        obs, reward, *_ = env.step(action)
        rows.append(row | {"power": round(float(action[0]), 3), "reward": reward})
    return pl.DataFrame(rows)
