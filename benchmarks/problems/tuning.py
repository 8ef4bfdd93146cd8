"""Families that may guide the design of discovery. Each isolates one mechanism."""

import math
from collections import deque

import numpy as np

from .distractors import sample_ar1
from .linear import LinearGaussianPlant
from .plant import Plant, Truth, advance_ar1, clip


class DeadTime(Plant):
    """Feed and dryer act on the moisture `delay` steps later. A costly trim acts at once."""

    signals = (Truth("moisture", controllable=True), Truth("feed"))
    horizon, action_count, depends_on_time = 250, 2, True

    def __init__(self, rng):
        self.delay = int(rng.integers(4, 61))
        self.pole, self.correlation = rng.uniform(0.5, 0.85), rng.uniform(0.3, 0.9)

    def reset(self, rng):
        self.values = rng.standard_normal(2).tolist()
        self.conveyor = deque(rng.normal(0, 0.4, self.delay).tolist())

    def step(self, action, noise):
        (moisture, feed), (dryer, trim) = self.values, action
        self.conveyor.append(0.4 * feed - 0.7 * dryer)
        self.values = (
            self.pole * moisture + self.conveyor.popleft() + 0.3 * trim + 0.15 * noise[0],
            advance_ar1(feed, self.correlation, noise[1]),
        )
        return -(moisture**2) - 0.1 * trim**2

    def compute_action(self, values):
        return values[1] / 1.75, -1.2 * values[0]


class FiniteHorizon(Plant):
    """Sell a stock before a deadline. Fast selling lowers the price, and leftovers are lost."""

    signals = (Truth("stock", controllable=True), Truth("price"), Truth("time_left", is_exact=True))
    depends_on_time = True

    def __init__(self, rng):
        self.horizon, self.correlation = int(rng.integers(12, 50)), rng.uniform(0.3, 0.8)

    def reset(self, rng):
        self.values = rng.uniform(0.5, 1.5), rng.standard_normal(), 1.0

    def step(self, action, noise):
        stock, price, _ = self.values
        rate = min(action[0] + 1, stock * self.horizon)
        self.values = (
            stock - rate / self.horizon,
            advance_ar1(price, self.correlation, noise[0]),
            1 - self.step_index / self.horizon,
        )
        self.terminated = self.step_index >= self.horizon
        return rate * (4 + 0.8 * price - rate)

    def compute_action(self, values):
        stock, price, time_left = values
        return (stock / max(time_left, 0.01) - 1 + 0.35 * price,)


class RareEvent(Plant):
    """In 30 to 100 steps of 20,000 the pressure surges, and any opening of the valve is costly."""

    signals = (Truth("level", controllable=True), Truth("pressure"))

    def __init__(self, rng):
        self.surge_threshold, self.penalty = rng.uniform(2.6, 2.95), 10 ** rng.uniform(2, 3.3)
        self.pole, self.correlation = rng.uniform(0.7, 0.9), rng.uniform(0, 0.7)

    def reset(self, rng):
        self.values = rng.standard_normal(2).tolist()

    def step(self, action, noise):
        level, pressure = self.values
        self.values = (
            self.pole * level + 0.5 * action[0] + 0.25 * noise[0],
            advance_ar1(pressure, self.correlation, noise[1]),
        )
        damage = self.penalty * (action[0] + 1) * (pressure > self.surge_threshold)
        return -((level - 0.5) ** 2) - damage

    def compute_action(self, values):
        level, pressure = values
        return (-1.0 if pressure > self.surge_threshold else 1 - 2 * self.pole * level,)


class PenaltyAndCost(Plant):
    """An overload penalty dominates random play. Good play chooses a fuel by a small price gap."""

    signals = (Truth("load"), Truth("price_gap"), Truth("fuel_mix", controllable=True))
    action_count = 2

    def __init__(self, rng):
        self.penalty, self.correlation = 10 ** rng.uniform(1.7, 3), rng.uniform(0.6, 0.95)

    def reset(self, rng):
        self.values = *rng.standard_normal(2).tolist(), rng.uniform(-1, 1)

    def step(self, action, noise):
        (load, price_gap, previous_mix), (capacity, mix) = self.values, action
        self.values = (
            advance_ar1(load, self.correlation, noise[0]),
            advance_ar1(price_gap, 0.6, noise[1]),
            mix,
        )
        cost = capacity + 0.8 * price_gap * mix + 0.8 * (mix - previous_mix) ** 2
        return -cost - self.penalty * (capacity < 0.7 * math.tanh(load))

    def compute_action(self, values):
        load, price_gap, previous_mix = values
        return 0.7 * math.tanh(load) + 0.15, 0.7 * previous_mix - 0.55 * price_gap


class UnboundedDrift(Plant):
    """A vessel without drag holds a moving station. Random thrust takes it far away."""

    signals = (
        Truth("position", controllable=True),
        Truth("velocity", controllable=True),
        Truth("station", is_exact=True),
        Truth("current"),
    )

    def __init__(self, rng):
        self.horizon, self.gain = int(rng.integers(100, 300)), rng.uniform(0.15, 0.4)
        self.exponent = int(rng.integers(1, 3))

    def reset(self, rng):
        self.values = rng.standard_normal(), 0.0, *rng.standard_normal(2).tolist()

    def step(self, action, noise):
        position, velocity, station, current = self.values
        self.values = (
            position + 0.5 * velocity,
            velocity + self.gain * (action[0] + 0.4 * current + 0.05 * noise[0]),
            noise[1] if noise[2] > 2 else station,
            advance_ar1(current, 0.85, noise[3]),
        )
        return -(abs(position - station) ** self.exponent)

    def compute_action(self, values):
        position, velocity, station, current = values
        return ((0.25 * (station - position) - 0.7 * velocity) / self.gain - 0.4 * current,)


class GatedRegion(Plant):
    """Matching a reference builds up lock. Only in lock does transmitting pay, by the channel."""

    kinds = ("simulator",)
    signals = (Truth("lock", controllable=True), Truth("reference"), Truth("channel"))
    horizon, choice_count = 120, 4

    def __init__(self, rng):
        self.threshold, self.correlation = rng.uniform(0.75, 0.8), rng.uniform(0.3, 0.9)

    def reset(self, rng):
        self.values = 0.0, *rng.standard_normal(2).tolist()

    def step(self, action, noise):
        lock, reference, channel = self.values
        transmits, is_match = action // 2, action % 2 == (reference > 0)
        self.values = (
            0.95 * lock + 0.05 * is_match,
            noise[0],
            advance_ar1(channel, self.correlation, noise[1]),
        )
        return 2 * is_match + transmits * (2 * channel if lock > self.threshold else -1.5)

    def compute_action(self, values):
        lock, reference, channel = values
        return (reference > 0) + 2 * (lock > self.threshold and channel > 0)


class Schedule(Plant):
    """The comfort target is an unobserved function of the hour, and the tariff an observed one."""

    signals = (
        Truth("temperature", controllable=True),
        Truth("hour", is_exact=True),
        Truth("tariff", "either", is_exact=True),
        Truth("weather"),
    )
    depends_on_time = True

    def __init__(self, rng):
        self.period, self.has_random_start = int(rng.integers(16, 49)), rng.random() < 0.5
        self.occupied_from, self.pole = rng.uniform(0.15, 0.4), rng.uniform(0.6, 0.85)

    def _get_schedule(self):
        hour = (self.start + self.step_index) % self.period / self.period
        return hour, 1 + 0.5 * math.sin(4 * math.pi * hour)

    def _get_target(self, hour):
        return 0.8 if self.occupied_from < hour % 1 < self.occupied_from + 0.5 else -0.8

    def reset(self, rng):
        self.start = int(rng.integers(self.period)) * self.has_random_start
        self.values = rng.standard_normal(), *self._get_schedule(), rng.standard_normal()

    def step(self, action, noise):
        temperature, hour, tariff, weather = self.values
        self.values = (
            self.pole * temperature + 0.8 * action[0] + 0.25 * weather + 0.15 * noise[0],
            *self._get_schedule(),
            advance_ar1(weather, 0.9, noise[1]),
        )
        return -((temperature - self._get_target(hour)) ** 2) - 0.1 * tariff * (action[0] + 1)

    def compute_action(self, values):
        temperature, hour, _, weather = values
        target = self._get_target(hour + 1 / self.period)
        return ((target - self.pole * temperature - 0.25 * weather) / 0.8,)


class Contact(Plant):
    """A tool must press on a moving surface with a given force, and rebounds from it."""

    signals = (
        Truth("position", controllable=True),
        Truth("velocity", controllable=True),
        Truth("surface"),
        Truth("is_touching", "either", controllable=True, is_exact=True),
    )

    def __init__(self, rng):
        self.stiffness, self.correlation = rng.uniform(1, 2.5), rng.uniform(0.97, 0.99)

    def reset(self, rng):
        surface = rng.standard_normal()
        self.values = surface - rng.uniform(0.2, 1), 0.0, surface, 0.0

    def step(self, action, noise):
        position, velocity, surface, _ = self.values
        force = self.stiffness * max(0.0, position - surface)
        velocity = 0.9 * velocity + 0.6 * (action[0] - force) + 0.1 * noise[0]
        # A hard stop bounds the retraction.
        position = max(-4.0, position + 0.4 * velocity)
        surface = advance_ar1(surface, self.correlation, noise[1])
        self.values = position, velocity, surface, float(position > surface)
        return -abs(force - 0.4)

    def compute_action(self, values):
        position, velocity, surface, _ = values
        depth = position - surface
        force = self.stiffness * max(0.0, depth)
        return (force + 3 * (0.4 / self.stiffness - depth) - 1.3 * velocity,)


class RedundantSensors(Plant):
    """The level and the inflow each have several sensors, from exact copies to noisy ones."""

    def __init__(self, rng):
        level_count, inflow_count = rng.integers(2, 4, 2).tolist()
        self.signals = (
            *[Truth("level", "either", controllable=True, group="level")] * level_count,
            *[Truth("inflow", "either", group="inflow")] * inflow_count,
            Truth("set_point", is_exact=True),
        )
        self.source_indices = [0] * level_count + [1] * inflow_count + [2]
        self.sensor_stds = [*rng.choice([0, 0.01, 0.1], level_count + inflow_count).tolist(), 0]
        self.noise_count, self.pole = len(self.signals) + 3, rng.uniform(0.7, 0.95)

    def _measure(self, noise):
        sensors = zip(self.source_indices, self.sensor_stds, noise, strict=False)
        self.values = [self.state[index] + std * draw for index, std, draw in sensors]

    def reset(self, rng):
        self.state = rng.standard_normal(3).tolist()
        self._measure(rng.standard_normal(self.noise_count).tolist())

    def step(self, action, noise):
        level, inflow, set_point = self.state
        self.state = (
            self.pole * level + 0.8 * action[0] + 0.3 * inflow + 0.1 * noise[-1],
            advance_ar1(inflow, 0.8, noise[-2]),
            advance_ar1(set_point, 0.98, noise[-3]),
        )
        self._measure(noise)
        return -abs(level - set_point)

    def compute_action(self, values):
        return ((values[-1] - self.pole * values[0] - 0.3 * values[-2]) / 0.8,)


class ReplayedSeries(Plant):
    """Every episode replays one recorded demand, and several unrelated recordings.

    Only the current demand affects the best action, so the others are of no use as clocks.
    """

    signals = (Truth("frequency", controllable=True), Truth("demand"))
    action_count = 2

    def __init__(self, rng):
        self.horizon, self.replay_count = int(rng.integers(100, 400)), int(rng.integers(3, 7))
        self.demand = sample_ar1(rng.uniform(0.7, 0.95), rng, self.horizon + 1)[:, 0].tolist()

    def reset(self, rng):
        self.values = rng.standard_normal(), self.demand[0]

    def step(self, action, noise):
        frequency, demand = self.values
        self.values = (
            0.9 * frequency + 0.5 * action[0] + 0.2 * noise[0],
            self.demand[self.step_index],
        )
        return -abs(frequency) - 2 * (action[1] - 0.5 * demand) ** 2

    def compute_action(self, values):
        return -1.8 * values[0], 0.5 * values[1]


class EarlyTermination(Plant):
    """The reward is constant, so the signals matter only through a fall."""

    signals = (Truth("lean", controllable=True), Truth("rate", controllable=True), Truth("gust"))
    action_can_terminate = True

    def __init__(self, rng):
        self.instability, self.correlation = rng.uniform(0.08, 0.15), rng.uniform(0.6, 0.85)

    def reset(self, rng):
        self.values = *rng.normal(0, 0.2, 2).tolist(), rng.standard_normal()

    def step(self, action, noise):
        lean, rate, gust = self.values
        rate += self.instability * lean + 0.3 * action[0] + 0.17 * gust + 0.05 * noise[0]
        lean += 0.3 * rate
        self.values = lean, rate, advance_ar1(gust, self.correlation, noise[1])
        self.terminated = abs(lean) > 0.7
        return 1.0

    def compute_action(self, values):
        lean, rate, gust = values
        return (clip(-2.5 * lean - 2.5 * rate - 0.6 * gust),)


class LinearGaussian(LinearGaussianPlant):
    """A chain from the action to the output, with one disturbance for each stage."""

    def __init__(self, rng):
        stage_count = int(rng.integers(2, 4))
        transition = np.diag(rng.uniform(0.5, 0.9, 2 * stage_count))
        for stage in range(stage_count):
            transition[stage, stage_count + stage] = rng.uniform(0.1, 0.5)
            if stage:
                transition[stage, stage - 1] = rng.uniform(0.3, 0.7)
        identity = np.eye(2 * stage_count)
        super().__init__(
            transition,
            inputs=rng.uniform(0.4, 1) * identity[:, :1],
            noise_stds=rng.uniform(0.2, 0.6, 2 * stage_count),
            outputs=identity[[stage_count - 1]],
            feedback_fraction=rng.choice([0, 0.3]),
            dither_std=rng.uniform(0.4, 0.8),
        )


FAMILIES = {
    "dead_time": DeadTime,
    "finite_horizon": FiniteHorizon,
    "rare_event": RareEvent,
    "penalty_and_cost": PenaltyAndCost,
    "unbounded_drift": UnboundedDrift,
    "gated_region": GatedRegion,
    "schedule": Schedule,
    "contact": Contact,
    "redundant_sensors": RedundantSensors,
    "replayed_series": ReplayedSeries,
    "early_termination": EarlyTermination,
    "linear_gaussian": LinearGaussian,
}
