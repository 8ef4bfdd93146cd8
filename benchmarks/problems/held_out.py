"""The families that only measure discovery. Do not read this module while changing discovery."""

import math

import numpy as np

from .distractors import sample_ar1
from .linear import LinearGaussianPlant
from .plant import Plant, Truth, advance_ar1, clip


class Canal(Plant):
    """A gate's discharge depends on the head, and passes three gauged reaches before the pool."""

    signals = (
        Truth("level", controllable=True),
        Truth("upper_flow", controllable=True),
        Truth("middle_flow", controllable=True),
        Truth("lower_flow", controllable=True),
        Truth("offtake"),
        Truth("log_head"),
    )
    noise_count = 6

    def __init__(self, rng):
        self.pole, self.correlation = rng.uniform(0.85, 0.92), rng.uniform(0.92, 0.97)

    def reset(self, rng):
        self.values = rng.normal(0, [0.5, 0.3, 0.3, 0.3, 1, 1]).tolist()

    def step(self, action, noise):
        level, upper_flow, middle_flow, lower_flow, offtake, log_head = self.values
        # Flows are deviations from the design flow. Side inflows perturb each reach.
        discharge = (action[0] + 1) * math.exp(0.5 * log_head) - 1
        level = self.pole * level + lower_flow - 0.35 * offtake + 0.2 * noise[0]
        self.values = (
            level,
            discharge + 0.2 * noise[1],
            upper_flow + 0.2 * noise[2],
            middle_flow + 0.2 * noise[3],
            advance_ar1(offtake, self.correlation, noise[4]),
            advance_ar1(log_head, 0.9, noise[5]),
        )
        return -abs(level)

    def compute_action(self, values):
        level, upper_flow, middle_flow, lower_flow, offtake, log_head = values
        for flow in (lower_flow, middle_flow, upper_flow, 0.0):
            level = self.pole * level + flow - 0.35 * offtake
            offtake *= self.correlation
        return ((1 - level) * math.exp(-0.5 * log_head) - 1,)


class Lender(Plant):
    """A loan is declined, halved or granted. It is repaid or defaults after a random dead time."""

    # The default rate describes earlier loans, so it can predict the reward but no best action.
    signals = (
        Truth("credit_score"),
        Truth("debt_ratio"),
        Truth("funding_rate"),
        Truth("default_rate", "either", controllable=True),
    )
    horizon, choice_count, noise_count, depends_on_time = 250, 3, 5, True

    def __init__(self, rng):
        self.min_delay, self.delay_range = int(rng.integers(4, 16)), int(rng.integers(1, 4))
        self.debt_weight, self.correlation = rng.uniform(0.8, 1.2), rng.uniform(0.85, 0.95)

    def _compute_solvency(self, credit_score, debt_ratio):
        return 0.7 + 1.2 * credit_score - self.debt_weight * debt_ratio

    def reset(self, rng):
        self.values = *rng.standard_normal(3).tolist(), 0.3
        self.delays = (self.min_delay + rng.integers(self.delay_range, size=self.horizon)).tolist()
        length = self.horizon + self.min_delay + self.delay_range
        self.repayments, self.defaults = [0.0] * length, [0.0] * length

    def step(self, action, noise):
        credit_score, debt_ratio, funding_rate, default_rate = self.values
        index, principal = self.step_index, action / 2
        maturity = index + self.delays[index - 1]
        if noise[0] < self._compute_solvency(credit_score, debt_ratio):
            self.repayments[maturity] += 2 * principal
        else:
            self.defaults[maturity] += principal
        self.values = (
            noise[1],
            -0.3 * noise[1] + 0.95 * noise[2],
            advance_ar1(funding_rate, self.correlation, noise[3]),
            0.8 * default_rate + 0.5 * self.defaults[index] + 0.02 * noise[4],
        )
        funding_cost = principal * (0.9 + 0.9 * math.tanh(funding_rate) + 0.3 * principal)
        return self.repayments[index] - self.defaults[index] - funding_cost

    def compute_action(self, values):
        credit_score, debt_ratio, funding_rate, _ = values
        solvency = self._compute_solvency(credit_score, debt_ratio)
        repayment_probability = (1 + math.erf(solvency / math.sqrt(2))) / 2
        margin = 3 * repayment_probability - 1.9 - 0.9 * math.tanh(funding_rate)
        return (margin > 0.15) + (margin > 0.45)


class RaceCar(Plant):
    """Worn tyres slow each lap until the finish. A pit stop is cheaper under a yellow flag."""

    signals = (
        Truth("wear", controllable=True),
        Truth("laps_left", is_exact=True),
        Truth("is_yellow", is_exact=True),
    )
    horizon, choice_count, depends_on_time = 12, 2, True

    def __init__(self, rng):
        self.wear_rate, self.stop_cost = rng.uniform(0.2, 0.3), rng.uniform(4, 5)
        self.yellow_threshold = rng.uniform(0.9, 1.2)
        self.wear_thresholds = self._compute_wear_thresholds()

    def _compute_stop_cost(self, is_yellow):
        return self.stop_cost * (1 - 0.6 * is_yellow)

    def _compute_wear_thresholds(self):
        """The least wear at which a stop is optimal, by lap count and flag, at mean wear rate."""
        wear = np.linspace(0, 8, 161)
        cost_to_go, thresholds = np.zeros_like(wear), []
        yellow_probability = math.erfc(self.yellow_threshold / math.sqrt(2)) / 2
        for _ in range(self.horizon + 1):
            stay_costs = wear + np.interp(wear + self.wear_rate, wear, cost_to_go)
            stop_costs = [stay_costs[0] + self._compute_stop_cost(flag) for flag in (0, 1)]
            thresholds.append(np.interp(stop_costs, stay_costs, wear).tolist())
            green_costs, yellow_costs = (np.minimum(stay_costs, x) for x in stop_costs)
            cost_to_go = green_costs + yellow_probability * (yellow_costs - green_costs)
        return thresholds

    def reset(self, rng):
        self.lap_count = int(rng.integers(3, self.horizon + 1))
        self.values = rng.uniform(0, 2), self.lap_count / 10, 0.0

    def step(self, action, noise):
        wear, _, is_yellow = self.values
        lap_cost = self._compute_stop_cost(is_yellow) if action else wear
        wear = wear * (not action) + self.wear_rate * math.exp(0.5 * noise[0] - 0.125)
        laps_left = self.lap_count - self.step_index
        self.values = wear, laps_left / 10, float(noise[1] > self.yellow_threshold)
        self.terminated = not laps_left
        return -lap_cost + 0.05 * noise[2]

    def compute_action(self, values):
        wear, laps_left, is_yellow = values
        return int(wear > self.wear_thresholds[round(10 * laps_left) - 1][is_yellow > 0.5])


class Telescope(Plant):
    """Imaging needs good seeing and spectroscopy a dark sky. A rare transient fades in 5 steps."""

    signals = (Truth("seeing"), Truth("sky_brightness"), Truth("transient", is_exact=True))
    choice_count = 3

    def __init__(self, rng):
        self.onset_threshold, self.transient_value = rng.uniform(2.5, 2.8), rng.uniform(10, 20)
        self.correlations = rng.uniform(0.7, 0.95, 2).tolist()

    def _compute_yields(self, seeing, sky_brightness, transient):
        """The expected yield of imaging, spectroscopy and follow-up."""
        return (
            1 / (0.5 + 0.5 * math.exp(seeing)),
            1 / math.sqrt(0.3 + 0.7 * math.exp(1.5 * sky_brightness)),
            self.transient_value * transient / (1 + 0.2 * math.exp(seeing)),
        )

    def reset(self, rng):
        self.values = *rng.standard_normal(2).tolist(), 0.0

    def step(self, action, noise):
        seeing, sky_brightness, transient = self.values
        reward = self._compute_yields(*self.values)[action] * (1 + 0.1 * noise[0])
        transient = 0.6 * transient if transient > 0.2 else 0.0
        self.values = (
            advance_ar1(seeing, self.correlations[0], noise[1]),
            advance_ar1(sky_brightness, self.correlations[1], noise[2]),
            1.0 if noise[3] > self.onset_threshold else transient,
        )
        return reward

    def compute_action(self, values):
        yields = self._compute_yields(*values)
        return yields.index(max(yields))


class Aerator(Plant):
    """Nitrification has Monod kinetics. Air is cheap, and ammonia above the permit is fined."""

    signals = (
        Truth("ammonia", controllable=True),
        Truth("influent"),
        Truth("water_temperature"),
        Truth("nitrate", "irrelevant", controllable=True),
    )

    def __init__(self, rng):
        self.penalty, self.correlation = rng.uniform(8, 20), rng.uniform(0.6, 0.85)

    def _compute_rates(self, ammonia, influent, water_temperature):
        """The net inflow of ammonia, and its removal under oxygen saturation."""
        inflow = 0.8 + 0.5 * math.tanh(influent) - 0.1 * ammonia
        activity = 2.6 * (1 + 0.45 * math.tanh(water_temperature))
        return inflow, activity * ammonia / (0.6 + ammonia)

    def reset(self, rng):
        self.values = rng.uniform(0.8, 2), *rng.standard_normal(2).tolist(), 0.7

    def step(self, action, noise):
        ammonia, influent, water_temperature, nitrate = self.values
        inflow, max_removal = self._compute_rates(ammonia, influent, water_temperature)
        air = (action[0] + 1) / 2
        removal = max_removal * air / (0.5 + air)
        ammonia = max(0.05, ammonia + inflow - removal + 0.08 * noise[0])
        self.values = (
            ammonia,
            advance_ar1(influent, self.correlation, noise[1]),
            advance_ar1(water_temperature, 0.95, noise[2]),
            0.8 * nitrate + 0.2 * removal + 0.05 * noise[3],
        )
        return -2 * air - self.penalty * (ammonia > 2)

    def compute_action(self, values):
        ammonia = max(0.05, values[0])
        inflow, max_removal = self._compute_rates(ammonia, values[1], values[2])
        saturation = clip((ammonia + inflow - 1.75) / max_removal, 0.0, 2 / 3)
        return (saturation / (1 - saturation) - 1,)


class Winder(Plant):
    """A roll grows without bound and scales the take-up speed. Slack integrates the mismatch."""

    signals = (
        Truth("radius", controllable=True),
        Truth("slack", controllable=True),
        Truth("line_speed"),
    )
    horizon, depends_on_time = 120, True

    def __init__(self, rng):
        self.thickness, self.correlation = rng.uniform(0.03, 0.06), rng.uniform(0.6, 0.85)

    def reset(self, rng):
        self.values = rng.uniform(0.7, 1.5), rng.normal(0, 0.3), rng.standard_normal()

    def step(self, action, noise):
        radius, slack, line_speed = self.values
        spindle_speed = action[0] + 1
        slack += 0.8 + 0.5 * math.tanh(line_speed) - radius * spindle_speed + 0.08 * noise[0]
        self.values = (
            radius + 0.3 * self.thickness * spindle_speed,
            slack,
            advance_ar1(line_speed, self.correlation, noise[1]),
        )
        return -math.log1p(5 * abs(slack))

    def compute_action(self, values):
        radius, slack, line_speed = values
        return ((slack + 0.8 + 0.5 * math.tanh(line_speed)) / radius - 1,)


class Fishery(Plant):
    """Random effort keeps the stock depleted. Only a rebuilt stock is certified for export."""

    kinds = ("simulator",)
    signals = (Truth("stock", controllable=True), Truth("export_premium"), Truth("fuel_price"))
    horizon, action_count, depends_on_time = 150, 2, True

    def __init__(self, rng):
        self.growth_rate, self.certified_stock = rng.uniform(0.2, 0.26), rng.uniform(1.0, 1.1)
        self.correlation = rng.uniform(0.5, 0.8)

    def reset(self, rng):
        self.values = rng.uniform(0.25, 0.5), *rng.standard_normal(2).tolist()

    def step(self, action, noise):
        stock, export_premium, fuel_price = self.values
        effort, export_share = (action[0] + 1) / 2, (action[1] + 1) / 2
        catch = 0.4 * effort * stock
        price = 1 + (stock > self.certified_stock) * export_share * math.tanh(export_premium)
        growth = self.growth_rate * (1 - stock / 2.5) + 0.03 * noise[0]
        self.values = (
            (stock - catch) * math.exp(growth) + 0.005,
            advance_ar1(export_premium, self.correlation, noise[1]),
            advance_ar1(fuel_price, 0.5, noise[2]),
        )
        return 10 * price * catch - 3 * effort * (1 + 0.9 * math.tanh(fuel_price))

    def compute_action(self, values):
        stock, export_premium, fuel_price = values
        # A higher margin lowers the escapement, which is the stock left after the catch.
        margin = max(0.0, math.tanh(export_premium)) - 0.8 * math.tanh(fuel_price)
        escapement = max(self.certified_stock, 1.7 - 0.8 * margin)
        return 5 * (1 - escapement / stock) - 1, math.copysign(1.0, export_premium)


class BikeStation(Plant):
    """Commuters empty and refill a station on weekdays. Leisure trips follow the sunshine."""

    signals = (
        Truth("bikes", controllable=True),
        Truth("hour", is_exact=True),
        Truth("is_weekend", is_exact=True),
        Truth("sunshine"),
    )
    horizon, choice_count, depends_on_time = 168, 5, True

    def __init__(self, rng):
        self.peak_flow, self.correlation = rng.uniform(0.55, 0.75), rng.uniform(0.75, 0.9)
        self.morning_hour, self.evening_hour = rng.uniform(7, 9), rng.uniform(16, 19)

    def _compute_net_flow(self, hour, is_weekend, sunshine):
        departures = math.exp(-(((12 * hour - self.morning_hour) / 3) ** 2))
        arrivals = math.exp(-(((12 * hour - self.evening_hour) / 3) ** 2))
        commuting = self.peak_flow * (1 - is_weekend) * (arrivals - departures)
        return commuting - 0.3 * math.tanh(sunshine) - 0.3 * is_weekend

    def _set_values(self, bikes, sunshine):
        day, hour = divmod((self.start + self.step_index) % 168, 24)
        self.values = bikes, hour / 12, float(day >= 5), sunshine

    def reset(self, rng):
        self.start = int(rng.integers(168))
        self._set_values(rng.uniform(-0.5, 0.5), rng.standard_normal())

    def step(self, action, noise):
        bikes, hour, is_weekend, sunshine = self.values
        # `bikes` is -1 at an empty station and 1 at a full one. A van moves `transfer` of them.
        transfer = 0.35 * (action - 2)
        bikes += self._compute_net_flow(hour, is_weekend, sunshine) + transfer + 0.1 * noise[0]
        self._set_values(clip(bikes), advance_ar1(sunshine, self.correlation, noise[1]))
        return -abs(bikes) - 0.1 * abs(transfer)

    def compute_action(self, values):
        surplus = values[0] + self._compute_net_flow(*values[1:])
        return round(clip(2 - surplus / 0.35, 0, 4))


class Juggler(Plant):
    """A paddle stroke always costs energy, but acts only in the step in which the ball lands."""

    signals = (
        Truth("height", controllable=True),
        Truth("velocity", controllable=True),
        Truth("target_apex", is_exact=True),
    )

    def __init__(self, rng):
        self.restitution, self.time_step = rng.uniform(0.55, 0.75), rng.uniform(0.4, 0.6)

    def _compute_impact(self, height, velocity):
        """The speed at impact and the time until then, under unit gravity."""
        speed = math.sqrt(velocity * velocity + 2 * max(0.0, height))
        return speed, velocity + speed

    def reset(self, rng):
        self.values = rng.uniform(0.5, 2), 0.0, rng.uniform(0.5, 2)

    def step(self, action, noise):
        height, velocity, target_apex = self.values
        speed, impact_time = self._compute_impact(height, velocity)
        flight_time, reward = self.time_step, -0.15 * action[0] ** 2
        if impact_time <= self.time_step:
            # The paddle's spring launches even a resting ball for longer than one step.
            launch_speed = self.restitution * speed + 0.5 + action[0] + 0.04 * noise[0]
            height, velocity = 0.0, max(0.6, launch_speed)
            flight_time -= impact_time
            reward -= 2 * abs(velocity * velocity / 2 - target_apex)
        self.values = (
            height + flight_time * (velocity - flight_time / 2),
            velocity - flight_time,
            1.25 + 0.75 * math.tanh(1.5 * noise[1]) if noise[2] > 1.3 else target_apex,
        )
        return reward

    def compute_action(self, values):
        height, velocity, target_apex = values
        speed, impact_time = self._compute_impact(height, velocity)
        stroke = math.sqrt(2 * target_apex) - self.restitution * speed - 0.5
        return (stroke if impact_time <= self.time_step else 0.0,)


class MagneticBearing(Plant):
    """A rotor is unstable between two stops. Three sensors with different curves measure it."""

    signals = (
        Truth("eddy_probe", "either", controllable=True, group="displacement"),
        Truth("hall_probe", "either", controllable=True, group="displacement"),
        Truth("encoder", "either", controllable=True, group="displacement", is_exact=True),
        Truth("velocity", controllable=True),
        Truth("load"),
    )

    def __init__(self, rng):
        self.stiffness, self.correlation = rng.uniform(0.05, 0.15), rng.uniform(0.7, 0.9)
        self.resolution = rng.uniform(0.02, 0.06)

    def _set_values(self, velocity, load, noise):
        self.values = (
            self.displacement + 0.01 * noise[0],
            3 / (2.5 - self.displacement) + 0.005 * noise[1],
            self.resolution * round(self.displacement / self.resolution),
            velocity,
            load,
        )

    def _compute_passive_velocity(self, displacement, velocity, load):
        return 0.85 * velocity + self.stiffness * displacement + 0.35 * math.tanh(load)

    def reset(self, rng):
        self.displacement, velocity = rng.normal(0, 0.25, 2).tolist()
        self._set_values(velocity, rng.standard_normal(), rng.standard_normal(2).tolist())

    def step(self, action, noise):
        velocity, load = self.values[3:]
        velocity = self._compute_passive_velocity(self.displacement, velocity, load)
        velocity += 0.7 * action[0] + 0.12 * noise[2]
        displacement = self.displacement + 0.5 * velocity
        self.displacement = clip(displacement, -1.2, 1.2)
        if displacement != self.displacement:
            velocity *= -0.4
        self._set_values(velocity, advance_ar1(load, self.correlation, noise[3]), noise)
        return -abs(self.displacement) - 0.05 * action[0] ** 2

    def compute_action(self, values):
        eddy_probe, _, encoder, velocity, load = values
        displacement = (eddy_probe + encoder) / 2
        passive_velocity = self._compute_passive_velocity(displacement, velocity, load)
        return (-(passive_velocity + 1.5 * displacement) / 0.7,)


class VideoPlayer(Plant):
    """Every episode streams the same video. A segment that outlasts the buffer stalls playback."""

    signals = (
        Truth("buffer", controllable=True),
        Truth("log_bandwidth"),
        Truth("complexity", is_exact=True),
    )
    choice_count, depends_on_time = 4, True
    bitrates = (0.25, 0.5, 1.0, 2.0)

    def __init__(self, rng):
        self.horizon, self.replay_count = int(rng.integers(120, 240)), int(rng.integers(1, 3))
        self.video = sample_ar1(rng.uniform(0.4, 0.7), rng, self.horizon + 1)[:, 0].tolist()
        self.penalty, self.correlation = rng.uniform(2, 3), rng.uniform(0.7, 0.9)

    def _compute_unit_download_time(self, log_bandwidth, complexity):
        return math.exp(0.5 * complexity - 0.5 * log_bandwidth)

    def reset(self, rng):
        self.values = rng.uniform(1, 3), rng.standard_normal(), self.video[0]

    def step(self, action, noise):
        buffer, log_bandwidth, complexity = self.values
        unit_time = self._compute_unit_download_time(log_bandwidth + 0.2 * noise[0], complexity)
        buffer -= self.bitrates[action] * unit_time
        self.values = (
            clip(buffer, 0.0, 2.0) + 1,
            advance_ar1(log_bandwidth, self.correlation, noise[1]),
            self.video[self.step_index],
        )
        return math.sqrt(self.bitrates[action]) * 2 + self.penalty * min(0.0, buffer)

    def compute_action(self, values):
        buffer, log_bandwidth, complexity = values
        unit_time = self._compute_unit_download_time(log_bandwidth, complexity)
        # The marginal value of buffered time falls as the buffer fills.
        time_value = 1.7 - 0.45 * buffer
        scores = [
            2 * math.sqrt(bitrate)
            - time_value * bitrate * unit_time
            + self.penalty * min(0.0, buffer - 1.05 * bitrate * unit_time)
            for bitrate in self.bitrates
        ]
        return scores.index(max(scores))


class Economy(LinearGaussianPlant):
    """A policy rate and public spending stabilise output and inflation in an open economy."""

    def __init__(self, rng):
        output, inflation, loan_rate, exchange_rate, wages, exports, oil_price = range(7)
        transition = np.diag(rng.uniform(0.35, 0.6, 7))
        transition[[exports, oil_price], [exports, oil_price]] = rng.uniform(0.75, 0.92, 2)
        transition[output, [loan_rate, exports]] = rng.uniform(0.25, 0.5, 2) * [-1, 1]
        transition[wages, [output, inflation]] = rng.uniform([0.25, 0.1], [0.5, 0.2])
        transition[exchange_rate, [loan_rate, oil_price]] = rng.uniform(0.15, 0.4, 2) * [1, -1]
        cost_weights = rng.uniform(0.2, 0.4, 3) * [1, -1, 1]
        transition[inflation, [wages, exchange_rate, oil_price]] = cost_weights
        inputs = np.zeros((7, 2))
        inputs[[loan_rate, exchange_rate, output], [0, 0, 1]] = rng.uniform(0.3, 0.8, 3)
        super().__init__(
            transition,
            inputs,
            noise_stds=rng.uniform(0.2, 0.5, 7),
            outputs=np.diag([0.7, 1]) @ np.eye(7)[[output, inflation]],
            feedback_fraction=rng.choice([0, 0.5, 0.9]),
            dither_std=rng.uniform(0.4, 0.9),
        )


FAMILIES = {
    "canal": Canal,
    "lender": Lender,
    "race_car": RaceCar,
    "telescope": Telescope,
    "aerator": Aerator,
    "winder": Winder,
    "fishery": Fishery,
    "bike_station": BikeStation,
    "juggler": Juggler,
    "magnetic_bearing": MagneticBearing,
    "video_player": VideoPlayer,
    "economy": Economy,
}
