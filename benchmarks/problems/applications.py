"""Families that may guide the design of discovery. Each combines mechanisms in one application."""

import math
from collections import deque

import numpy as np

from .distractors import sample_ar1
from .linear import LinearGaussianPlant
from .plant import Plant, Truth, advance_ar1, clip


class Orchard(Plant):
    """Planting pays by the soil at that time, much later, and through no observed signal."""

    signals = (Truth("soil"), Truth("water", controllable=True))
    horizon, action_count, depends_on_time = 300, 2, True

    def __init__(self, rng):
        self.delay, self.correlation = int(rng.integers(10, 50)), rng.uniform(0.4, 0.9)
        self.harvest_length = int(rng.integers(1, 5))

    def reset(self, rng):
        self.values = rng.standard_normal(2).tolist()
        self.crops = deque([0.0] * (self.delay + self.harvest_length))

    def step(self, action, noise):
        (soil, water), (planting, irrigation) = self.values, action
        self.crops.popleft()
        self.crops.append((planting + 1) * (1 + 0.8 * soil))
        harvest = sum(self.crops[index] for index in range(self.harvest_length))
        self.values = (
            advance_ar1(soil, self.correlation, noise[0]),
            0.8 * water + 0.5 * irrigation + 0.3 * noise[1],
        )
        return harvest / self.harvest_length - 0.5 * (planting + 1) ** 2 - abs(water)

    def compute_action(self, values):
        return 0.8 * values[0], -1.6 * values[1]


class Auction(Plant):
    """Optimal stopping: accept an offer, or collect an exogenous rent until the lot expires."""

    signals = (Truth("offer"), Truth("rent"), Truth("rounds_left", is_exact=True))
    horizon, choice_count = 16, 4
    action_can_terminate = depends_on_time = True

    def __init__(self, rng):
        self.rent_weight, self.correlation = rng.uniform(0.6, 1.0), rng.uniform(0.8, 0.95)

    def reset(self, rng):
        self.round_count = int(rng.integers(3, self.horizon + 1))
        self.values = *rng.standard_normal(2).tolist(), self.round_count / 8

    def step(self, action, noise):
        offer, rent, _ = self.values
        rounds_left = self.round_count - self.step_index
        self.values = noise[0], advance_ar1(rent, self.correlation, noise[1]), rounds_left / 8
        self.terminated = action == 0 or rounds_left == 0
        return 4 + 1.5 * offer if action == 0 else self.rent_weight * rent - 0.05 * action

    def compute_action(self, values):
        offer, rent, rounds_left = values
        reserve = 0.3 * math.log(8 * rounds_left) + self.rent_weight * rent * min(
            2, 4 * rounds_left
        )
        return 0 if rounds_left < 0.2 or offer > reserve else 1


class Turbine(Plant):
    """Wear and gusts show only in the probability of a rare failure, which terminates."""

    signals = (Truth("wear", controllable=True), Truth("gust"), Truth("price"))
    choice_count, action_can_terminate = 3, True

    def __init__(self, rng):
        self.wear_rate, self.correlation = rng.uniform(0.06, 0.1), rng.uniform(0.5, 0.8)

    def reset(self, rng):
        self.values = rng.uniform(0, 1.5), *rng.standard_normal(2).tolist()

    def step(self, action, noise):
        wear, gust, price = self.values
        self.terminated = action > 0 and wear + 0.6 * gust + 0.3 * noise[0] > 2.2
        self.values = (
            wear + self.wear_rate * action if action else 0.8 * wear,
            advance_ar1(gust, self.correlation, noise[1]),
            advance_ar1(price, 0.8, noise[2]),
        )
        return action * (0.6 + 0.6 * price)

    def compute_action(self, values):
        wear, gust, price = values
        return 0 if wear + 0.6 * gust > 1.5 or price < -0.3 else 2


class Mixer(Plant):
    """Two routing valves each reverse the pump, so no pair of variables shows its effect."""

    signals = (
        Truth("ratio", controllable=True),
        Truth("first_valve", is_exact=True),
        Truth("second_valve", is_exact=True),
    )

    def __init__(self, rng):
        self.pole, self.switch_threshold = rng.uniform(0.7, 0.95), rng.uniform(0.8, 1.8)

    def reset(self, rng):
        self.values = rng.standard_normal(), *rng.choice([-1.0, 1.0], 2).tolist()

    def step(self, action, noise):
        ratio, first, second = self.values
        self.values = (
            self.pole * ratio + 0.5 * first * second * action[0] + 0.25 * noise[0],
            -first if noise[1] > self.switch_threshold else first,
            -second if noise[2] > self.switch_threshold else second,
        )
        return -abs(ratio)

    def compute_action(self, values):
        return (-2 * self.pole * math.prod(values),)


class Gearbox(Plant):
    """An unbounded motor angle drives a load through backlash. The load has two encoders."""

    signals = (
        Truth("motor", controllable=True),
        Truth("load", "either", controllable=True, group="load"),
        Truth("load_counts", "either", controllable=True, group="load", is_exact=True),
        Truth("command", is_exact=True),
    )

    def __init__(self, rng):
        self.gap, self.resolution = rng.uniform(0.25, 0.5), rng.choice([0.01, 0.05])

    def _set_values(self, motor, load, command):
        self.values = motor, load, self.resolution * round(load / self.resolution), command

    def reset(self, rng):
        load, command = rng.standard_normal(2).tolist()
        self._set_values(load + self.gap * rng.uniform(-1, 1), load, command)

    def step(self, action, noise):
        motor, load, _, command = self.values
        reward = -abs(load - command)
        motor += action[0] + 0.02 * noise[0]
        load = clip(load + 0.05 * noise[1], motor - self.gap, motor + self.gap)
        self._set_values(motor, load, advance_ar1(command, 0.97, noise[2]))
        return reward

    def compute_action(self, values):
        motor, load, _, command = values
        return (command + self.gap * clip(10 * (command - load)) - motor,)


class Greenhouse(Plant):
    """Turbulence changes only the variance of what the vent does, and so how far to open it."""

    signals = (Truth("humidity", controllable=True), Truth("turbulence"))

    def __init__(self, rng):
        self.pole, self.sensitivity = rng.uniform(0.7, 0.9), rng.uniform(1.5, 3)

    def _compute_gain_std(self, turbulence):
        return 0.9 * (1 + math.tanh(self.sensitivity * turbulence))

    def reset(self, rng):
        self.values = rng.standard_normal(2).tolist()

    def step(self, action, noise):
        humidity, turbulence = self.values
        gain = 0.7 + self._compute_gain_std(turbulence) * noise[0]
        self.values = (
            self.pole * humidity + gain * action[0] + 0.3 * noise[1],
            advance_ar1(turbulence, 0.8, noise[2]),
        )
        return -(humidity**2)

    def compute_action(self, values):
        humidity, turbulence = values
        return (-0.7 * self.pole * humidity / (0.49 + self._compute_gain_std(turbulence) ** 2),)


class Launcher(Plant):
    """An unstable ascent meets wind shear at an altitude that only a stabilising policy reaches."""

    kinds = ("simulator",)
    signals = (Truth("tilt", controllable=True), Truth("altitude", is_exact=True), Truth("shear"))
    horizon, action_can_terminate, depends_on_time = 100, True, True

    def __init__(self, rng):
        self.pole, self.shear_altitude = rng.uniform(1.15, 1.25), rng.uniform(0.35, 0.5)

    def _compute_torque(self, altitude, shear):
        return 0.5 * math.tanh(shear) * (altitude > self.shear_altitude)

    def reset(self, rng):
        self.values = rng.normal(0, 0.2), 0.0, rng.standard_normal()

    def step(self, action, noise):
        tilt, altitude, shear = self.values
        tilt = self.pole * tilt + 0.7 * action[0] + self._compute_torque(altitude, shear)
        tilt += 0.08 * noise[0]
        self.values = tilt, self.step_index / self.horizon, advance_ar1(shear, 0.5, noise[1])
        self.terminated = abs(tilt) > 2
        return 1 - 0.5 * abs(tilt)

    def compute_action(self, values):
        tilt, altitude, shear = values
        return (-(self.pole * tilt + self._compute_torque(altitude, shear)) / 0.7,)


class Warehouse(Plant):
    """A lead time, a weekly demand pattern, an unbounded backlog, and a stock-out penalty."""

    signals = (
        Truth("stock", controllable=True),
        Truth("in_transit", controllable=True),
        Truth("bookings"),
        Truth("weekday", is_exact=True),
    )
    depends_on_time = True

    def __init__(self, rng):
        self.pattern = rng.permutation(np.linspace(0.5, 1.5, 7)).tolist()
        self.penalty = rng.uniform(10, 100)

    def reset(self, rng):
        self.values = rng.uniform(0, 2), 1.0, rng.standard_normal(), int(rng.integers(7))

    def step(self, action, noise):
        stock, in_transit, bookings, weekday = self.values
        demand = self.pattern[weekday] + 0.25 * bookings + 0.05 * noise[0]
        self.values = (
            stock + in_transit - demand,
            1.2 * (action[0] + 1),
            advance_ar1(bookings, 0.7, noise[1]),
            (weekday + 1) % 7,
        )
        return -abs(stock) - self.penalty * (stock < 0)

    def compute_action(self, values):
        stock, in_transit, bookings, weekday = values
        demand = self.pattern[int(weekday)] + self.pattern[int(weekday + 1) % 7] + 0.43 * bookings
        return ((0.65 + demand - stock - in_transit) / 1.2 - 1,)


class Ferry(Plant):
    """The payload is constant within an episode and scales the thrust. The tide is replayed."""

    signals = (Truth("speed", controllable=True), Truth("payload", is_exact=True), Truth("tide"))

    def __init__(self, rng):
        self.horizon, self.replay_count = int(rng.integers(60, 160)), int(rng.integers(1, 4))
        self.tide = np.tanh(sample_ar1(0.8, rng, self.horizon + 1))[:, 0].tolist()

    def reset(self, rng):
        self.values = rng.standard_normal(), rng.uniform(0.3, 1.0), self.tide[0]

    def step(self, action, noise):
        speed, payload, tide = self.values
        self.values = (
            0.6 * speed + 1.3 * action[0] / payload + 0.5 * tide + 0.15 * noise[0],
            payload,
            self.tide[self.step_index],
        )
        return -((speed - 1.5) ** 2)

    def compute_action(self, values):
        speed, payload, tide = values
        return (payload * (1.5 - 0.6 * speed - 0.5 * tide) / 1.3,)


class Substation(Plant):
    """Several correlated feeders each add a small load. A rare islanding moves the set point."""

    def __init__(self, rng):
        self.weights = rng.uniform(0.15, 0.25, rng.integers(3, 7)).tolist()
        self.signals = (
            Truth("voltage", controllable=True),
            Truth("is_islanded", is_exact=True),
            *[Truth("feeder")] * len(self.weights),
        )
        self.noise_count, self.onset_threshold = len(self.weights) + 3, rng.uniform(2.8, 3.1)

    def _compute_load(self, feeders):
        return sum(weight * feeder for weight, feeder in zip(self.weights, feeders, strict=True))

    def reset(self, rng):
        self.values = rng.standard_normal(), 0.0, *rng.standard_normal(len(self.weights)).tolist()

    def step(self, action, noise):
        voltage, is_islanded, *feeders = self.values
        self.values = (
            0.7 * voltage + 1.5 * action[0] - self._compute_load(feeders) + 0.15 * noise[-1],
            float(noise[-2] > (-1.2 if is_islanded else self.onset_threshold)),
            *[
                advance_ar1(feeder, 0.8, 0.8 * draw + 0.6 * noise[-3])
                for feeder, draw in zip(feeders, noise, strict=False)
            ],
        )
        return -((voltage - 2 * is_islanded) ** 2)

    def compute_action(self, values):
        voltage, is_islanded, *feeders = values
        return ((1.8 * is_islanded - 0.7 * voltage + self._compute_load(feeders)) / 1.5,)


class Compressor(Plant):
    """Slow heating has no effect until it latches a trip, which holds until the unit has cooled."""

    signals = (
        Truth("heat", controllable=True),
        Truth("is_tripped", controllable=True, is_exact=True),
        Truth("demand"),
        Truth("ambient", "either"),
    )
    horizon = 300

    def __init__(self, rng):
        self.heating_rate, self.trip_heat = rng.uniform(0.03, 0.06), rng.uniform(0.9, 1.05)

    def reset(self, rng):
        self.values = rng.uniform(0.3, 0.9), 0.0, *rng.standard_normal(2).tolist()

    def step(self, action, noise):
        heat, is_tripped, demand, ambient = self.values
        power = action[0] + 1
        output = 0.0 if is_tripped else power
        heat += self.heating_rate * (output + 0.15 * ambient - heat) + 0.005 * noise[0]
        self.values = (
            heat,
            float(heat > (0.3 if is_tripped else self.trip_heat)),
            advance_ar1(demand, 0.7, noise[1]),
            advance_ar1(ambient, 0.95, noise[2]),
        )
        return output * (1.8 + 0.6 * demand) - 0.5 * power**2

    def compute_action(self, values):
        heat, is_tripped, demand, _ = values
        limit = 0.4 * (self.trip_heat - heat - 0.04) / self.heating_rate
        return (-1.0 if is_tripped else min(0.25 + 0.5 * demand, limit),)


class Refinery(LinearGaussianPlant):
    """Two actions, cross-coupled outputs, and a disturbance that has a leading indicator."""

    def __init__(self, rng):
        transition = np.diag(rng.uniform(0.4, 0.75, 6))
        transition[5, 5] = rng.uniform(0.9, 0.98)
        # Opposite signs make the cross-coupling a stable oscillation.
        transition[0, 1], transition[1, 0] = rng.uniform(0.15, 0.45, 2) * [1, -1]
        transition[[1, 0, 3, 1], [2, 3, 4, 5]] = rng.uniform(0.15, 0.6, 4) * rng.choice([-1, 1], 4)
        inputs = np.zeros((6, 2))
        inputs[[0, 2, 2], [0, 0, 1]] = rng.uniform([0.3, 0.05, 0.3], [0.9, 0.3, 0.9])
        super().__init__(
            transition,
            inputs,
            noise_stds=rng.uniform(0.2, 0.7, 6),
            outputs=np.eye(6)[:2],
            feedback_fraction=rng.choice([0, 0.5, 1]),
            dither_std=rng.uniform(0.4, 1),
        )


FAMILIES = {
    "orchard": Orchard,
    "auction": Auction,
    "turbine": Turbine,
    "mixer": Mixer,
    "gearbox": Gearbox,
    "greenhouse": Greenhouse,
    "launcher": Launcher,
    "warehouse": Warehouse,
    "ferry": Ferry,
    "substation": Substation,
    "compressor": Compressor,
    "refinery": Refinery,
}
