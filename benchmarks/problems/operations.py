"""Families that may guide the design of discovery. Each models one operational control task."""

import math
from collections import deque

import numpy as np

from .distractors import sample_ar1
from .linear import LinearGaussianPlant
from .plant import Plant, Truth, advance_ar1, clip


class Coater(Plant):
    """The coat weight error is charged `delay` steps later, at a sample-and-hold gauge."""

    # The gauge predicts the reward, but only of material that is already coated.
    signals = (
        Truth("porosity"),
        Truth("grade", is_exact=True),
        Truth("gauge", "either", controllable=True),
    )
    horizon, depends_on_time = 250, True

    def __init__(self, rng):
        self.delay, self.scan_period = int(rng.integers(6, 36)), int(rng.integers(2, 6))
        self.correlation = rng.uniform(0.6, 0.9)

    def _compute_ideal_flow(self, porosity, grade):
        return (1 + 0.35 * grade) * (1 + 0.4 * math.tanh(porosity)) - 1

    def reset(self, rng):
        self.values = rng.standard_normal(), float(rng.integers(-1, 2)), 0.0
        self.errors = deque(rng.normal(0, 0.5, self.delay).tolist())

    def step(self, action, noise):
        porosity, grade, gauge = self.values
        self.errors.append(2 * (action[0] - self._compute_ideal_flow(porosity, grade)))
        error = self.errors.popleft() + 0.1 * noise[0]
        self.values = (
            advance_ar1(porosity, self.correlation, noise[1]),
            float((noise[2] > 0.43) - (noise[2] < -0.43)) if noise[3] > 1.5 else grade,
            gauge if self.step_index % self.scan_period else error,
        )
        return -abs(error)

    def compute_action(self, values):
        return (self._compute_ideal_flow(values[0], values[1]),)


class Autoscaler(Plant):
    """Servers start in batches, two steps late and for a fee. An overload has a large penalty."""

    # Ignoring the pending batches costs only 1% of the gain over random actions.
    signals = (
        Truth("servers", controllable=True, is_exact=True),
        Truth("provisioning", "either", controllable=True, is_exact=True),
        Truth("warming", "either", controllable=True, is_exact=True),
        Truth("traffic"),
    )
    choice_count = 4

    def __init__(self, rng):
        self.penalty, self.correlation = rng.uniform(8, 16), rng.uniform(0.96, 0.985)

    def reset(self, rng):
        self.values = int(rng.integers(5, 13)) / 4, 0.0, 0.0, rng.standard_normal()

    def step(self, action, noise):
        servers, provisioning, warming, traffic = self.values
        overload = max(0.0, 1.75 + 0.6 * traffic - servers)
        # A server is 0.25 of capacity. Actions 0 to 2 stop that many, and 3 starts three.
        self.values = (
            clip(servers + 0.75 * warming - 0.25 * (action % 3), 0.25, 4.5),
            float(action == 3),
            provisioning,
            advance_ar1(traffic, self.correlation, noise[0]),
        )
        return -servers - 5 * (action == 3) - self.penalty * overload

    def compute_action(self, values):
        servers, provisioning, warming, traffic = values
        surplus = servers + 0.75 * (provisioning + warming) - 1.75 - 0.6 * traffic
        return 3 if surplus < 0.05 else 2 if surplus > 1.45 else int(surplus > 1.2)


class Fermenter(Plant):
    """Induction trades growth for product. The only reward is the titre at the end of the batch."""

    # The titre is additive in the return, so it does not change the best action.
    signals = (
        Truth("biomass", controllable=True),
        Truth("titre", "either", controllable=True),
        Truth("precursor"),
        Truth("time_left", is_exact=True),
    )
    horizon, depends_on_time = 24, True

    def __init__(self, rng):
        self.growth_rate, self.correlation = rng.uniform(0.25, 0.35), rng.uniform(0.3, 0.6)

    def _compute_rates(self, biomass, precursor):
        """The growth without induction, and the production with full induction."""
        growth = self.growth_rate * biomass * (1 - biomass / 2)
        return growth, biomass * (1 + 0.7 * math.tanh(precursor))

    def reset(self, rng):
        self.batch_length = int(rng.integers(8, self.horizon + 1))
        self.values = rng.uniform(0.2, 1.8), 0.0, rng.standard_normal(), self.batch_length / 10

    def step(self, action, noise):
        biomass, titre, precursor, _ = self.values
        growth, production = self._compute_rates(biomass, precursor)
        induction = (action[0] + 1) / 2
        # Induced cells lyse, so the trade-off lasts for the whole batch.
        biomass += (1 - induction) * growth + biomass * (0.02 * noise[0] - 0.08 * induction)
        titre += 0.1 * induction * production
        steps_left = self.batch_length - self.step_index
        precursor = advance_ar1(precursor, self.correlation, noise[1])
        self.values, self.terminated = (biomass, titre, precursor, steps_left / 10), not steps_left
        return 10 * titre if self.terminated else 0.0

    def compute_action(self, values):
        biomass, _, precursor, time_left = values
        growth, production = self._compute_rates(biomass, precursor)
        biomass_value = 6 * math.tanh((10 * time_left - 1) / 6)
        return (1.0 if production > biomass_value * (growth + 0.08 * biomass) else -1.0,)


class MarketMaker(Plant):
    """Quotes earn a small spread, except in rare announcements. The price level has no effect."""

    signals = (
        Truth("inventory", controllable=True, is_exact=True),
        Truth("imbalance"),
        Truth("is_announcement", is_exact=True),
        Truth("mid_price", "irrelevant", is_exact=True),
    )
    horizon, action_count, noise_count = 120, 2, 5

    def __init__(self, rng):
        self.onset_threshold, self.penalty = rng.uniform(2.4, 2.7), rng.uniform(40, 100)
        self.correlation = rng.uniform(0.7, 0.9)

    def reset(self, rng):
        self.values = rng.normal(0, 0.5), rng.standard_normal(), 0.0, rng.standard_normal()

    def step(self, action, noise):
        inventory, imbalance, is_announcement, mid_price = self.values
        bought = (action[0] + 1) / 2 * (noise[0] > -0.5 or is_announcement)
        sold = (action[1] + 1) / 2 * (noise[1] > -0.5 or is_announcement)
        inventory += bought - sold
        price_change = 0.4 * imbalance + 0.15 * noise[2]
        self.values = (
            inventory,
            advance_ar1(imbalance, self.correlation, noise[3]),
            float(noise[4] > self.onset_threshold),
            mid_price + 0.2 * price_change,
        )
        spread = (0.7 - self.penalty * is_announcement) * (bought + sold)
        return spread + inventory * price_change - 0.1 * inventory**2

    def compute_action(self, values):
        inventory, imbalance, is_announcement, _ = values
        excess = inventory - 1.5 * imbalance
        return (-1.0, -1.0) if is_announcement > 0.5 else (2 - 1.5 * excess, 2 + 1.5 * excess)


class Crane(Plant):
    """Contact with a heaving deck terminates the lift, and the impact speed sets the reward."""

    signals = (Truth("hook", controllable=True), Truth("heave"), Truth("heave_rate"))
    horizon, action_can_terminate = 80, True

    def __init__(self, rng):
        self.frequency, self.penalty = rng.uniform(0.25, 0.35), rng.uniform(40, 80)

    def reset(self, rng):
        heave, heave_rate = rng.normal(0, 0.7, 2).tolist()
        self.values = heave + rng.uniform(0.5, 3), heave, heave_rate

    def step(self, action, noise):
        hook, heave, heave_rate = self.values
        heave_rate = 0.94 * heave_rate - self.frequency * heave + 0.22 * noise[0]
        hook_speed, deck_speed = 0.5 * action[0], self.frequency * heave_rate
        hook, heave = min(4.0, hook + hook_speed), heave + deck_speed
        self.terminated = hook <= heave
        self.values = max(hook, heave), heave, heave_rate
        return 6 - self.penalty * (deck_speed - hook_speed) ** 2 if self.terminated else -0.2

    def compute_action(self, values):
        hook, heave, heave_rate = values
        deck_speed = self.frequency * (0.94 * heave_rate - self.frequency * heave)
        return (2 * (deck_speed - max(0.1, 0.7 * (hook - heave))),)


class Pasteuriser(Plant):
    """Three thermocouples with dropouts. Steam is cheap, and diverting cold product is costly."""

    signals = (
        *[Truth("thermocouple", "either", controllable=True, group="temperature")] * 3,
        Truth("flow"),
    )
    noise_count = 8

    def __init__(self, rng):
        self.pole, self.penalty = rng.uniform(0.88, 0.96), rng.uniform(10, 50)
        self.biases = rng.normal(0, 0.02, 3).tolist()
        self.dropout_threshold = rng.uniform(2.3, 2.8)

    def _set_values(self, flow, noise):
        readings = [
            -3.0 if dropout > self.dropout_threshold else self.temperature + bias + 0.02 * error
            for bias, error, dropout in zip(self.biases, noise[:3], noise[3:6], strict=True)
        ]
        self.values = *readings, flow

    def reset(self, rng):
        self.temperature = rng.uniform(-0.3, 1)
        self._set_values(rng.standard_normal(), rng.standard_normal(6).tolist())

    def step(self, action, noise):
        flow, is_diverted = self.values[3], self.temperature < -0.5
        cooling, scorching = 0.5 * math.tanh(flow), 2 * max(0.0, self.temperature)
        self.temperature = self.pole * self.temperature + action[0] - cooling + 0.15 * noise[6]
        self._set_values(advance_ar1(flow, 0.7, noise[7]), noise)
        return -(action[0] + 1) - scorching - self.penalty * is_diverted

    def compute_action(self, values):
        median = sorted(values[:3])[1]
        return (0.5 * math.tanh(values[3]) - self.pole * median,)


class Microgrid(Plant):
    """A battery under a daily tariff. Each episode replays a random window of one load record."""

    signals = (
        Truth("charge", controllable=True),
        Truth("net_load"),
        Truth("hour_sine", "either", group="hour", is_exact=True),
        Truth("hour_cosine", "either", group="hour", is_exact=True),
    )
    horizon, depends_on_time = 96, True

    def __init__(self, rng):
        self.record = sample_ar1(rng.uniform(0.5, 0.8), rng, 24 * 14 + 1)[:, 0].tolist()
        phase = rng.uniform(0, math.tau)
        self.tariff_weights = 1.2 * math.sin(phase), 1.2 * math.cos(phase)

    def _set_values(self, charge):
        hour = self.start + self.step_index
        angle = math.tau * (hour % 24) / 24
        self.values = charge, self.record[hour], math.sin(angle), math.cos(angle)

    def _compute_tariff(self, sine, cosine):
        return 1.5 + self.tariff_weights[0] * sine + self.tariff_weights[1] * cosine

    def reset(self, rng):
        self.start = int(rng.integers(len(self.record) - self.horizon))
        self._set_values(rng.uniform(-1, 1))

    def step(self, action, noise):
        charge, net_load, sine, cosine = self.values
        next_charge = clip(charge + 0.2 * action[0], -2.0, 2.0)
        grid_power = 0.5 * net_load + 5 * (next_charge - charge)
        self._set_values(next_charge)
        # Cells age fastest when they are nearly empty or full.
        ageing = 0.3 * charge**4
        return -self._compute_tariff(sine, cosine) * grid_power - grid_power**2 - ageing

    def compute_action(self, values):
        charge, net_load, sine, cosine = values
        return (0.4 * (1.5 - self._compute_tariff(sine, cosine) - net_load - charge**3 - 0.4),)


class Junction(Plant):
    """A phase change stops both queues for one step. An occasional tram needs the main phase."""

    signals = (
        Truth("main_queue", controllable=True, is_exact=True),
        Truth("side_queue", controllable=True, is_exact=True),
        Truth("is_main_green", controllable=True, is_exact=True),
        Truth("has_tram", is_exact=True),
    )
    choice_count = 2

    def __init__(self, rng):
        self.arrival_thresholds = rng.uniform(0.1, 0.5, 2).tolist()
        self.tram_threshold, self.penalty = rng.uniform(2.0, 2.4), rng.uniform(30, 60)

    def reset(self, rng):
        self.values = *(rng.integers(5, size=2) / 4).tolist(), float(rng.integers(2)), 0.0

    def step(self, action, noise):
        *queues, is_main_green, has_tram = self.values
        # A vehicle is 0.25 of a queue.
        if action:
            is_main_green = 1 - is_main_green
        else:
            queues[0 if is_main_green else 1] -= 0.5
        main_queue, side_queue = (
            clip(queue + 0.25 * (draw > threshold), 0.0, 5.0)
            for queue, draw, threshold in zip(queues, noise, self.arrival_thresholds, strict=False)
        )
        self.values = main_queue, side_queue, is_main_green, float(noise[2] > self.tram_threshold)
        return -main_queue - side_queue - self.penalty * has_tram * (1 - is_main_green)

    def compute_action(self, values):
        main_queue, side_queue, is_main_green, has_tram = values
        if has_tram > 0.5:
            return int(is_main_green < 0.5)
        green, red = (main_queue, side_queue) if is_main_green > 0.5 else (side_queue, main_queue)
        return int(red > 3 * green + 0.1)


class Convoy(Plant):
    """Two odometers grow without bound. A collision or a lost link terminates the episode."""

    signals = (
        Truth("odometer", controllable=True),
        Truth("speed", controllable=True),
        Truth("leader_odometer"),
        Truth("leader_speed"),
    )
    horizon, action_can_terminate = 100, True

    def __init__(self, rng):
        self.gain, self.correlation = rng.uniform(0.4, 0.7), rng.uniform(0.8, 0.92)

    def reset(self, rng):
        odometer, leader_speed = rng.uniform(0, 5), rng.normal(1, 0.4)
        self.values = odometer, leader_speed, odometer + rng.uniform(1, 2), leader_speed

    def step(self, action, noise):
        odometer, speed, leader_odometer, leader_speed = self.values
        speed += self.gain * action[0] + 0.03 * noise[0]
        leader_speed = 1 + 0.4 * advance_ar1((leader_speed - 1) / 0.4, self.correlation, noise[1])
        # Wheel slip perturbs the distance that the follower covers.
        odometer += 0.4 * speed + 0.05 * noise[2]
        leader_odometer += 0.4 * leader_speed
        self.values = odometer, speed, leader_odometer, leader_speed
        gap = leader_odometer - odometer
        self.terminated = not 0 < gap < 4
        return -10.0 if self.terminated else 1 - abs(gap - 1.5)

    def compute_action(self, values):
        odometer, speed, leader_odometer, leader_speed = values
        return ((leader_speed - speed + 1.5 * (leader_odometer - odometer - 1.5)) / self.gain,)


class RadioLink(Plant):
    """A contextual bandit on a replayed drive test: faster codings lose more packets."""

    signals = (
        Truth("signal_strength", is_exact=True),
        Truth("interference"),
        Truth("throughput", "irrelevant", controllable=True),
    )
    choice_count = 5

    def __init__(self, rng):
        self.horizon, self.replay_count = int(rng.integers(150, 300)), int(rng.integers(1, 4))
        self.trace = sample_ar1(rng.uniform(0.7, 0.9), rng, self.horizon + 1)[:, 0].tolist()
        self.coupling = rng.uniform(0.6, 0.9)

    def _compute_coding_limit(self, signal_strength, interference):
        return 2.5 + 1.3 * (signal_strength - self.coupling * interference)

    def reset(self, rng):
        self.values = self.trace[0], rng.standard_normal(), 1.0

    def step(self, action, noise):
        signal_strength, interference, throughput = self.values
        limit = self._compute_coding_limit(signal_strength, interference) + 0.4 * noise[0]
        delivered = 0.5 * (action + 1) * (action < limit)
        self.values = (
            self.trace[self.step_index],
            advance_ar1(interference, 0.6, noise[1]),
            0.8 * throughput + 0.2 * delivered,
        )
        return delivered

    def compute_action(self, values):
        return int(clip(self._compute_coding_limit(values[0], values[1]) - 0.25, 0, 4))


class Drill(Plant):
    """Only efficient drilling reaches the reservoir, where mud must balance the pore pressure."""

    kinds = ("simulator",)
    signals = (Truth("depth", controllable=True), Truth("hardness"), Truth("pore_pressure"))
    horizon, choice_count, depends_on_time = 150, 6, True

    def __init__(self, rng):
        self.reservoir_depth, self.correlation = rng.uniform(1.3, 1.4), rng.uniform(0.5, 0.85)

    def _compute_best_bit_weight(self, hardness):
        return (hardness > -0.43) + (hardness > 0.43)

    def reset(self, rng):
        self.values = 0.0, *rng.standard_normal(2).tolist()

    def step(self, action, noise):
        depth, hardness, pore_pressure = self.values
        has_heavy_mud, bit_weight = divmod(action, 3)
        penetration = float(bit_weight == self._compute_best_bit_weight(hardness))
        self.values = (
            depth + 0.018 * penetration,
            advance_ar1(hardness, 0.5, noise[0]),
            advance_ar1(pore_pressure, self.correlation, noise[1]),
        )
        if depth < self.reservoir_depth:
            return 2 * penetration - 0.7 * has_heavy_mud
        return 2 * penetration + 2 * (has_heavy_mud == (pore_pressure > 0))

    def compute_action(self, values):
        depth, hardness, pore_pressure = values
        has_heavy_mud = depth >= self.reservoir_depth and pore_pressure > 0
        return self._compute_best_bit_weight(hardness) + 3 * has_heavy_mud


class RollingMill(LinearGaussianPlant):
    """A lagged roll gap and a drive set thickness and tension, against roll eccentricity."""

    def __init__(self, rng):
        thickness, tension, gap, entry_thickness, eccentricity, quadrature, hardness = range(7)
        transition = np.diag(rng.uniform(0.3, 0.7, 7))
        transition[hardness, hardness] = rng.uniform(0.85, 0.95)
        pole = rng.uniform(0.85, 0.95) * np.exp(1j * rng.uniform(0.4, 0.9))
        oscillator = np.ix_([eccentricity, quadrature], [eccentricity, quadrature])
        transition[oscillator] = [[pole.real, -pole.imag], [pole.imag, pole.real]]
        transition[thickness, [gap, entry_thickness, eccentricity]] = rng.uniform(0.3, 0.7, 3)
        transition[thickness, tension] = -rng.uniform(0.1, 0.3)
        transition[tension, [gap, hardness]] = rng.uniform(0.15, 0.4, 2) * [-1, 1]
        inputs = np.zeros((7, 2))
        inputs[[gap, tension], [0, 1]] = rng.uniform(0.5, 1, 2)
        super().__init__(
            transition,
            inputs,
            noise_stds=rng.uniform(0.2, 0.5, 7),
            outputs=np.diag([1, 0.7]) @ np.eye(7)[[thickness, tension]],
            feedback_fraction=rng.choice([0, 0.4, 0.8]),
            dither_std=rng.uniform(0.4, 0.9),
        )


FAMILIES = {
    "coater": Coater,
    "autoscaler": Autoscaler,
    "fermenter": Fermenter,
    "market_maker": MarketMaker,
    "crane": Crane,
    "pasteuriser": Pasteuriser,
    "microgrid": Microgrid,
    "junction": Junction,
    "convoy": Convoy,
    "radio_link": RadioLink,
    "drill": Drill,
    "rolling_mill": RollingMill,
}
