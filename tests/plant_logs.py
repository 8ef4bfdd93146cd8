"""The log of a heater under feedback, whose transfer functions are known."""

import numpy as np
import polars as pl
from scipy.signal import lfilter

ROLES = {"action": "power", "reward": "-abs(temp - target)"}
POWER_GAIN, POWER_DEAD_TIME, DRAFT_GAIN, DRAFT_DEAD_TIME = 0.6, 3, -2.0, 1


def sample_drift(rng, time_constant, row_count):
    pole = np.exp(-1 / time_constant)
    return lfilter([np.sqrt(1 - pole**2)], [1, -pole], rng.standard_normal(row_count))


def simulate_heater(
    seed=0, row_count=6_000, *, has_steps=True, offsets=0.0, logger_noise=0.0, leak=1 / 12
):
    """power -> element -> temp -> wall, and draft -> temp. `humidity` is unrelated.

    Without steps of the target, the law is proportional. The controller never sees `logger_noise`.
    """
    rng = np.random.default_rng(seed)
    draft, hidden, humidity = (sample_drift(rng, x, row_count) for x in (40, 25, 60))
    target = np.repeat(rng.uniform(-3, 3, row_count // 150 + 1), 150)[:row_count] * has_steps
    noise, offsets = 0.1 * rng.standard_normal((6, row_count)), np.resize(offsets, row_count)
    element, temp, wall, power = np.zeros((4, row_count + 1))
    integral = 0.0
    for row in range(row_count):
        error = target[row] - temp[row] - noise[0, row]
        integral += has_steps * error / 12
        power[row] = 2 * (error + integral) + offsets[row]
        element[row + 1] = (element[row] + power[row]) / 2
        heat = POWER_GAIN * element[max(row + 1 - POWER_DEAD_TIME, 0)] + 0.4 * hidden[row]
        heat += DRAFT_GAIN * draft[max(row - DRAFT_DEAD_TIME, 0)]
        temp[row + 1] = (1 - leak) * temp[row] + heat / 12
        wall[row + 1] = wall[row] + (temp[row] - wall[row]) / 30
    columns = {
        "target": 20 + target,
        "power": 50 + power[:-1],
        "temp": 20 + temp[:-1] + noise[0] + 10 * logger_noise * noise[1],
        "element": element[:-1] + 3 * noise[2],
        "draft": draft + noise[3] / 2,
        "wall": wall[:-1] + noise[4],
        "humidity": humidity + noise[5],
    }
    return pl.DataFrame(columns).select(pl.all().round(3))
