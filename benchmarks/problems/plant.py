"""The interface of a family's dynamics, and the ground truth of one signal."""

import math
from typing import NamedTuple


class Truth(NamedTuple):
    label: str
    role: str = "needed"
    """needed, irrelevant, or either: a stand-in for which no verdict is wrong by itself."""
    controllable: bool = False
    group: str = ""
    """Of the redundant signals that share a group, at least one must be retained."""
    is_exact: bool = False
    """Clocks, flags and set points get no sensor noise."""


class Plant:
    """`__init__(rng)` draws the parameters. Signals are of order 1 under the reference policy."""

    kinds = ("simulator", "log")
    signals = ()
    """A `Truth` for each entry of `values`."""
    horizon = 200
    action_count = 1
    choice_count = 0
    """The size of a Discrete action space, or 0 for a Box of `action_count` entries."""
    noise_count = 4
    action_can_terminate = False
    """If so, an additive exogenous reward would change the best action, so none is added."""
    depends_on_time = False
    """If so, an unrelated schedule would be a stand-in for the clock, so none is added."""
    replay_count = 0
    """How many irrelevant signals repeat the same series in every episode."""

    # The episode's state. `ProblemEnv` advances `step_index` before it calls `step`.
    values = ()
    step_index = 0
    terminated = False

    def reset(self, rng):
        """Set `values`, and any hidden state."""
        raise NotImplementedError

    def step(self, action, noise):
        """Advance `values` given `noise_count` standard normal draws, and return the reward."""
        raise NotImplementedError

    def compute_action(self, values):
        """A competent reference policy, which is also the feedback law of the family's logs."""
        raise NotImplementedError


def advance_ar1(value, correlation, noise):
    """One step of an AR(1) process with unit stationary variance."""
    return correlation * value + math.sqrt(1 - correlation * correlation) * noise


def clip(value, low=-1.0, high=1.0):
    return low if value < low else high if value > high else value
