"""Random process plants under PID control, with known roles, gains and dead times.

Each state is a first-order lag of delayed inputs, as a deviation from its operating point.
"""

from typing import NamedTuple

import numpy as np
import polars as pl

from endorl.maths.graph import find_ancestors, find_descendants

ROW_COUNT, MAX_DELAY = 20_000, 16
VALVE_BIAS, VALVE_LIMIT, VALVE_SCALE = 50.0, 50.0, 25.0


class Link(NamedTuple):
    source: int
    target: int
    gain: float
    delay: int
    curvature: float = 0.0
    """The gain's relative change when `modifier` is 1."""
    modifier: int = 0


class Loop(NamedTuple):
    valve: int
    output: int
    gain: float
    integral_time: float
    derivative_time: float
    setpoint_step: float
    setpoint_interval: float


class ProcessPlant:
    """One to three loops, each with disturbances, among signals that no decision needs."""

    def __init__(self, seed):
        self.seed, self._rng = seed, np.random.default_rng([seed, 0])
        self.names, self.links, self.loops, self._nodes = [], [], [], []
        rng, self.is_nonlinear = self._rng, seed % 2 == 1
        for index in range(rng.choice([1, 2, 3], p=[0.5, 0.35, 0.15])):
            self._add_loop(index)
        for loop, other in zip(self.loops, self.loops[1:], strict=False):
            source = loop.output if rng.random() < 0.5 else loop.valve
            gain = self._draw_gain(0.15, 0.4) * (1 if source == loop.output else 0.3)
            self.links.append(Link(source, other.output, gain, rng.integers(6)))
        self._add_irrelevant_signals()
        self._rates, self._process_noise, self._sensor_noise = np.transpose(self._nodes)
        self._origins = np.where(self._rates > 0, rng.uniform(10, 90, len(self.names)), VALVE_BIAS)
        self.actions = [self.names[loop.valve] for loop in self.loops]
        self.setpoints = [f"setpoint{index}" for index in range(len(self.loops))]
        self.reward = " ".join(f"-abs(output{i} - setpoint{i})" for i in range(len(self.loops)))

    def _draw_gain(self, low, high):
        return self._rng.choice([-1, 1]) * self._rng.uniform(low, high)

    def _add_node(self, name, time_constant, std=0.0, sensor_noise=0.0):
        """`std` is what its own process noise causes. A name that starts with _ is not logged."""
        rate = 1 / time_constant
        self.names.append(name)
        self._nodes.append((rate, std * np.sqrt(rate * (2 - rate)), sensor_noise))
        return len(self.names) - 1

    def _add_drift(self, name, low, high):
        time_constant = np.exp(self._rng.uniform(np.log(low), np.log(high)))
        return self._add_node(name, time_constant, 1.0, self._rng.uniform(0.02, 0.15))

    def _add_loop(self, index):
        rng = self._rng
        valve = source = self._add_node(f"valve{index}", np.inf)
        lag, time_constant, delay = 0.0, rng.uniform(5, 40), rng.integers(9)
        if rng.random() < 0.7:
            name, lag = f"{'_' * (rng.random() < 0.3)}flow{index}", rng.uniform(1.5, 5)
            source = self._add_node(name, lag, rng.choice([0, 0.5]), rng.uniform(0.2, 1))
            self.links.append(Link(valve, source, 1.0, 0))
        output = self._add_node(f"output{index}", time_constant, 0, rng.uniform(0.03, 0.3))
        disturbances = [
            self._add_drift(f"load{index}{letter}", 15, 250)
            for letter in "abc"[: rng.integers(1, 4)]
        ]
        for disturbance in disturbances:
            self.links.append(Link(disturbance, output, self._draw_gain(0.5, 3), rng.integers(6)))
        hidden = self._add_drift(f"_hidden{index}", 10, 100)
        self.links.append(Link(hidden, output, rng.uniform(0.2, 0.8), 0))
        gain, link = self._draw_gain(0.3, 0.8), Link(source, output, 0, delay)
        if self.is_nonlinear:
            # A valve's characteristic, a level-dependent outflow, or a load-dependent gain.
            choices = (source, 0.3 / VALVE_SCALE), (output, 0.025), (disturbances[0], 0.15)
            modifier, curvature = choices[rng.integers(3)]
            link = link._replace(curvature=curvature, modifier=modifier)
        self.links.append(link._replace(gain=gain))
        # Skogestad's rule, detuned at random.
        dead_time = delay + lag + 1
        closed_loop_time = max(dead_time, time_constant / 4) * rng.uniform(1, 3) + dead_time
        tuning = time_constant / gain / closed_loop_time, min(time_constant, 4 * closed_loop_time)
        changes = rng.uniform(2, 5), rng.uniform(150, 500)
        self.loops.append(Loop(valve, output, *tuning, rng.choice([0, 1]) * lag / 2, *changes))

    def _add_irrelevant_signals(self):
        rng = self._rng
        loads = [index for index, name in enumerate(self.names) if name.startswith("load")]
        sources = [("casing", loop.output, 4, 80) for loop in self.loops]
        sources += [("downstream", rng.choice(loads), 10, 60)] * rng.integers(2)
        sources += [("actuator_heat", self.loops[0].valve, 60, 120)] * (rng.random() < 0.3)
        for index, (name, source, low, high) in enumerate(sources):
            noise = rng.choice([0, 0.3]), rng.uniform(0.03, 0.2)
            node = self._add_node(f"{name}{index}", rng.uniform(low, high), *noise)
            self.links.append(Link(source, node, rng.uniform(0.3, 1), rng.integers(4)))
        for index in range(rng.integers(3, 7)):
            self._add_drift(f"unrelated{index}", 2, 500)

    def _build_adjacency(self):
        edges = np.zeros((len(self.names),) * 2, bool)
        for link in self.links:
            edges[link.source, link.target] = True
        return edges

    def get_truths(self):
        """Return, for each logged signal, whether it is needed and whether actions move it."""
        nodes, edges = np.arange(len(self.names)), self._build_adjacency()
        is_needed = find_ancestors(edges, np.isin(nodes, [x.output for x in self.loops]))
        is_moved = find_descendants(edges, np.isin(nodes, [x.valve for x in self.loops]))
        return dict.fromkeys(self.setpoints, (True, False)) | {
            name: (bool(is_needed[index]), bool(is_moved[index]))
            for index, name in enumerate(self.names)
            if not (name.startswith("_") or name in self.actions)
        }

    def _create_step_function(self):
        source, target, gain, delay, curvature, modifier = map(
            np.array, zip(*self.links, strict=True)
        )

        def compute_next_state(states, row):
            drives = gain * states[row - delay, source]
            drives *= 1 + curvature * states[row - delay, modifier]
            forcing = np.bincount(target, drives, len(self.names))
            return states[row] + self._rates * (forcing - states[row])

        return compute_next_state

    def get_responses(self):
        """Return (gain, dead time) at the operating point, by (source, needed signal)."""
        truths, compute_next_state, responses = self.get_truths(), self._create_step_function(), {}
        sources = [*self.actions, *(x for x in truths if x.startswith("load"))]
        for source in map(self.names.index, sources):
            states, size = np.zeros((MAX_DELAY + 1_000, len(self.names))), 1e-6
            for row in range(MAX_DELAY, len(states) - 1):
                states[row, source] = size
                states[row + 1] = compute_next_state(states, row)
            for name, response in zip(self.names, states[MAX_DELAY:].T / size, strict=True):
                if truths.get(name) == (True, True) and response.any():
                    dead_time = int(np.flatnonzero(response)[0]) - 1
                    responses[self.names[source], name] = float(response[-1]), dead_time
        return responses

    def simulate_log(self, row_count=ROW_COUNT, *, is_proportional=False, offsets=None, stream=1):
        """Return a log. `is_proportional` holds the set points, and leaves only the P term.

        `offsets`, with axes (row, loop), are added to the controllers' outputs.
        """
        rng, node_count = np.random.default_rng([self.seed, stream]), len(self.names)
        valves, outputs, gain, integral_time, derivative_time, step, interval = map(
            np.array, zip(*self.loops, strict=True)
        )
        shape = row_count, len(self.loops)
        segments = np.cumsum((rng.random(shape) < 1 / interval) & (not is_proportional), axis=0)
        levels = rng.uniform(-1, 1, shape) * step * (np.arange(row_count) > 0)[:, None]
        setpoints = np.take_along_axis(levels, segments, axis=0).round(1)
        process_noise = self._process_noise * rng.standard_normal((row_count, node_count))
        measured = self._sensor_noise * rng.standard_normal((row_count, node_count))
        offsets = np.zeros(shape) if offsets is None else offsets
        states = np.zeros((MAX_DELAY + row_count + 1, node_count))
        compute_next_state, integral, filtered = self._create_step_function(), 0.0, 0.0
        for index in range(row_count):
            row = MAX_DELAY + index
            output = states[row, outputs] + measured[index, outputs]
            error, slope = setpoints[index] - output, (output - filtered) / 2
            filtered = filtered + slope
            valve = gain * error + offsets[index]
            if not is_proportional:
                integral = (integral + gain * error / integral_time).clip(-VALVE_LIMIT, VALVE_LIMIT)
                valve += integral - gain * derivative_time * slope
            states[row, valves] = valve.clip(-VALVE_LIMIT, VALVE_LIMIT)
            states[row + 1] = compute_next_state(states, row) + process_noise[index]
        measured += states[MAX_DELAY:-1] + self._origins
        columns = {x: measured[:, i] for i, x in enumerate(self.names) if not x.startswith("_")}
        columns |= dict(zip(self.setpoints, (setpoints + self._origins[outputs]).T, strict=True))
        return pl.DataFrame(columns).select(pl.all().round(3))
