"""Irrelevant signals: exogenous processes, and filters of the action or the plant."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.signal import lfilter

from .plant import Truth

REWARD_CURVES = (np.positive, np.tanh, np.abs, np.sin)


class Process(NamedTuple):
    """Signals that may depend on one another, and on nothing else."""

    label: str
    width: int
    sample: Callable
    """`sample(rng, length)` returns an array of shape (length, width)."""
    reward_weight: float = 0.0
    reward_curve: Callable = np.positive


class Follower(NamedTuple):
    """A noisy low-pass filter of the first action, or of the measured signal `source_index`."""

    truth: Truth
    source_index: int | None
    pole: float
    noise_std: float
    saturates: bool

    def advance(self, value, drive, noise):
        drive = math.tanh(drive) if self.saturates else drive
        return self.pole * value + (1 - self.pole) * drive + self.noise_std * noise


def sample_ar1(correlation, rng, length):
    noise = rng.standard_normal((length, 1))
    noise[1:] *= math.sqrt(1 - correlation**2)
    return lfilter([1], [1, -correlation], noise, axis=0)


def sample_white_noise(degrees_of_freedom, rng, length):
    return rng.standard_t(degrees_of_freedom, (length, 1))


def sample_flag(correlation, threshold, rng, length):
    return 1.0 * (sample_ar1(correlation, rng, length) > threshold)


def sample_random_walk(rng, length):
    return rng.standard_normal() + 0.1 * rng.standard_normal((length, 1)).cumsum(0)


def sample_oscillator(pole, rng, length):
    noise = rng.standard_normal((length, 2)).view(complex)
    noise[1:] *= math.sqrt(1 - abs(pole) ** 2)
    return np.ascontiguousarray(lfilter([1], [1, -pole], noise, axis=0)).view(float)


def sample_cascade(pole, rng, length):
    stages = [sample_ar1(pole, rng, length)]
    for _ in range(2):
        drive = np.tanh(stages[-1]) + 0.2 * rng.standard_normal((length, 1))
        stages.append(lfilter([0, 1 - pole], [1, -pole], drive, axis=0))
    return np.hstack(stages)


def replay_series(series, rng, length):
    return series[:length]


def draw_process(rng, plant):
    correlation = 1 - 10 ** rng.uniform(-2, -0.3)
    pole = rng.uniform(0.9, 0.995) * np.exp(1j * rng.uniform(0.1, 0.8))
    options = [
        (3, Process("white_noise", 1, partial(sample_white_noise, rng.choice([3, 100])))),
        (4, Process("ar1", 1, partial(sample_ar1, correlation))),
        (1, Process("flag", 1, partial(sample_flag, correlation, rng.uniform(0, 1)))),
        (1, Process("random_walk", 1, sample_random_walk)),
        (1, Process("oscillator", 2, partial(sample_oscillator, pole))),
        (1, Process("cascade", 3, partial(sample_cascade, rng.uniform(0.6, 0.95)))),
    ]
    if not plant.depends_on_time:
        schedule = np.sin(np.arange(plant.horizon + 1)[:, None] / rng.uniform(2, 15))
        options.append((1, Process("schedule", 1, partial(replay_series, schedule))))
    if not plant.action_can_terminate:
        sample, curve = partial(sample_ar1, correlation), rng.choice(REWARD_CURVES)
        options.append((3, Process("reward_input", 1, sample, rng.uniform(0.3, 2), curve)))
    weights = np.array([weight for weight, _ in options])
    return options[rng.choice(len(options), p=weights / weights.sum())][1]


def draw_processes(rng, plant, signal_count):
    """Processes with `signal_count` signals in total, and at least the plant's replayed ones."""
    processes = []
    for _ in range(plant.replay_count):
        series = sample_ar1(rng.uniform(0.7, 0.98), rng, plant.horizon + 1)
        processes.append(Process("replayed", 1, partial(replay_series, series)))
    while (remaining := signal_count - sum(process.width for process in processes)) > 0:
        if (process := draw_process(rng, plant)).width <= remaining:
            processes.append(process)
    return processes


def draw_follower(rng, plant):
    if rng.random() < 0.4:
        source_index, truth = None, Truth("follows_action", "irrelevant", controllable=True)
    else:
        source_index = int(rng.integers(len(plant.signals)))
        source = plant.signals[source_index]
        truth = Truth(f"follows_{source.label}", "irrelevant", source.controllable)
    # tanh of a one-sided or drifting signal can be constant, which would falsify `controllable`.
    saturates = source_index is None and rng.random() < 0.5
    return Follower(truth, source_index, rng.uniform(0.3, 0.9), rng.uniform(0.03, 0.2), saturates)
