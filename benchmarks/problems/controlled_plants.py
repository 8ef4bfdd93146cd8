"""The random process plants, in closed loop with any controller, and a tuner that knows them."""

from typing import NamedTuple

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import polars as pl
from cmaes import CMA

from problems.control_loops import MAX_DELAY, VALVE_BIAS, VALVE_LIMIT, ProcessPlant

CONDITIONS = ("mediocre", "well tuned", "poorly excited")
TUNING_ROW_COUNT, POPULATION_SIZE, GENERATION_COUNT = 8_000, 16, 120
LOG_STREAM, TUNING_STREAM, SCORING_STREAM = 11, 12, 13


class Tuning(NamedTuple):
    """PID settings for each loop, and feed-forward gains with axes (loop, load)."""

    gain: np.ndarray
    integral_time: np.ndarray
    derivative_time: np.ndarray
    feed_forward: np.ndarray


class ControlledPlant(ProcessPlant):
    """A plant whose logged controller is in one of `CONDITIONS`."""

    def __init__(self, seed, condition):
        super().__init__(seed)
        self.condition, rng = condition, np.random.default_rng([seed, 7])
        self._valves, self._outputs, *settings, self._steps, self._intervals = map(
            np.array, zip(*self.loops, strict=True)
        )
        self._loads = np.flatnonzero([name.startswith("load") for name in self.names])
        self._design = Tuning(*settings, np.zeros((len(self.loops), len(self._loads))))
        self._is_sensor = np.array([x[0] != "_" and x not in self.actions for x in self.names])
        self.signals = [*np.array(self.names)[self._is_sensor].tolist(), *self.setpoints]
        self._score_population = jax.jit(jax.vmap(self._score_tuning, (0, None)))
        self._advance = jax.jit(self._advance_plant)
        # Most mediocre loops are sluggish. The others ring, from too much integral action.
        is_sluggish = rng.random(len(self.loops)) < 0.75
        self.logged_tuning = self._design._replace(
            gain=settings[0] * np.where(is_sluggish, rng.uniform(0.2, 0.6, len(self.loops)), 0.7),
            integral_time=settings[1] * np.where(is_sluggish, rng.uniform(1, 2), 0.35),
        )
        if condition == "well tuned":
            self.logged_tuning = self.tune_controller()
        elif condition == "poorly excited":
            self.logged_tuning = self.tune_controller() if seed % 4 < 2 else self._design
            self._intervals = self._intervals * rng.choice([10, 40, np.inf])

    def sample_inputs(self, row_count, stream):
        """Return the set points, the process noise and the sensor noise of each row."""
        rng, shape = np.random.default_rng([self.seed, stream]), (row_count, len(self.loops))
        segments = np.cumsum(rng.random(shape) < 1 / self._intervals, axis=0)
        levels = rng.uniform(-1, 1, shape) * self._steps * (np.arange(row_count) > 0)[:, None]
        noise = rng.standard_normal((2, row_count, len(self.names)))
        setpoints = np.take_along_axis(levels, segments, axis=0).round(1)
        return setpoints, self._process_noise * noise[0], self._sensor_noise * noise[1]

    def _advance_plant(self, history, valve, process_noise):
        """`history` has the latest states first."""
        source, target, gain, delay, curvature, modifier = map(
            np.array, zip(*self.links, strict=True)
        )
        history = history.at[0, self._valves].set(valve.clip(-VALVE_LIMIT, VALVE_LIMIT))
        drives = gain * history[delay, source] * (1 + curvature * history[delay, modifier])
        forcing = drives @ np.eye(len(self.names))[target]
        state = history[0] + self._rates * (forcing - history[0]) + process_noise
        return jnp.concatenate([state[None], history[:-1]])

    def _run_tuning(self, tuning, inputs):
        def run_row(carry, row):
            (history, integral, filtered), (setpoint, process_noise, sensor_noise) = carry, row
            measured = history[0] + sensor_noise
            error, slope = setpoint - measured[self._outputs], (measured - filtered) / 2
            filtered = filtered + slope
            integral = integral + tuning.gain * error / tuning.integral_time
            integral = integral.clip(-VALVE_LIMIT, VALVE_LIMIT)
            valve = integral + tuning.gain * (error - tuning.derivative_time * slope[self._outputs])
            valve = (valve + tuning.feed_forward @ filtered[self._loads]).clip(
                -VALVE_LIMIT, VALVE_LIMIT
            )
            history = self._advance_plant(history, valve, process_noise)
            return (history, integral, filtered), (measured, valve, -abs(error).sum())

        history = jnp.zeros((MAX_DELAY, len(self.names)))
        start = history, jnp.zeros(len(self.loops)), history[0]
        return jax.lax.scan(run_row, start, inputs)[1]

    def _score_tuning(self, tuning, inputs):
        return self._run_tuning(tuning, inputs)[2].mean()

    def score_tuning(self, tuning, row_count):
        """Return the mean reward of `tuning` under the disturbances that score every controller."""
        return float(self._score_tuning(tuning, self.sample_inputs(row_count, SCORING_STREAM)))

    def tune_controller(self):
        """Return the PID and feed-forward settings that CMA-ES finds on the true plant."""
        count, design = len(self.loops), self._design
        is_own = np.array(
            [[x[4] == str(i) for x in np.take(self.names, self._loads)] for i in range(count)]
        )
        inputs = self.sample_inputs(TUNING_ROW_COUNT, TUNING_STREAM)

        def decode_tunings(vectors):
            factors = np.exp(vectors[:, : 3 * count]).reshape(-1, 3, count).swapaxes(0, 1)
            feed_forward = 3 * is_own * vectors[:, None, 3 * count :]
            times = design.integral_time * factors[1], factors[2]
            return Tuning(design.gain * factors[0], *times, feed_forward)

        search = CMA(
            np.zeros(3 * count + len(self._loads)), 0.4, seed=0, population_size=POPULATION_SIZE
        )
        for _ in range(GENERATION_COUNT * count // 3 + 10):
            vectors = np.array([search.ask() for _ in range(POPULATION_SIZE)])
            scores = np.nan_to_num(
                self._score_population(decode_tunings(vectors), inputs), nan=-1e9
            )
            search.tell(list(zip(vectors, -scores, strict=True)))
        return jax.tree.map(lambda x: x[0], decode_tunings(search.mean[None]))

    def _read_sensors(self, measured, setpoints):
        values = (measured + self._origins)[..., self._is_sensor]
        return np.concatenate([values, setpoints + self._origins[self._outputs]], axis=-1).round(3)

    def record_log(self, row_count):
        """Return the log of `logged_tuning`."""
        inputs = self.sample_inputs(row_count, LOG_STREAM)
        measured, valve, _ = map(np.float64, self._run_tuning(self.logged_tuning, inputs))
        values = np.c_[self._read_sensors(measured, inputs[0]), (valve + VALVE_BIAS).round(3)]
        return pl.DataFrame(values, [*self.signals, *self.actions])

    def score_agent(self, agent, row_count):
        """Return the mean reward of `agent.predict`, which receives each row as a mapping."""
        env, state, total = PlantEnv(self, row_count), None, 0.0
        obs, _ = env.reset(seed=SCORING_STREAM)
        for _ in range(row_count):
            action, state = agent.predict(dict(zip(self.signals, obs, strict=True)), state)
            obs, reward, *_ = env.step(action)
            total += reward
        return total / row_count


class PlantEnv(gym.Env):
    """A `ControlledPlant` as an environment. The seed selects its disturbances."""

    def __init__(self, plant, row_count):
        self._plant, self._row_count = plant, row_count
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (len(plant.signals),), float)
        self.action_space = gym.spaces.Box(0.0, 100.0, (len(plant.actions),), float)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        stream = int(self.np_random.integers(2**31)) if seed is None else seed
        self._inputs, self._row = self._plant.sample_inputs(self._row_count, stream), 0
        self._history = np.zeros((MAX_DELAY, len(self._plant.names)), np.float32)
        return self._observe_row(), {}

    def _observe_row(self):
        setpoints, _, sensor_noise = (x[self._row % self._row_count] for x in self._inputs)
        measured = np.asarray(self._history)[0] + sensor_noise
        self._reward = -np.abs(setpoints - measured[self._plant._outputs]).sum()
        return self._plant._read_sensors(measured, setpoints)

    def step(self, action):
        valve, reward = np.asarray(action, float) - VALVE_BIAS, self._reward
        self._history = self._plant._advance(self._history, valve, self._inputs[1][self._row])
        self._row += 1
        return self._observe_row(), reward, False, self._row == self._row_count, {}
