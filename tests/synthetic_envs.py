"""Small environments with known causal structure, each a different hard case for discovery."""

from typing import ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class DampedMassEnv(gym.Env):
    """A damped mass that should stay at zero, among AR(1) distractors `d0`, `d1`, ...

    Each subclass overrides a part of the dynamics or of the reward.

    Attributes:
        relevant_signals: The ground truth: the signals that discovery must keep.
        extra_signals: The names of signals beyond the mass and the distractors.
    """

    relevant_signals: ClassVar = ("x", "v")
    extra_signals: ClassVar = ()
    distractor_count = 6
    length = 100
    action_space = spaces.Box(-1, 1, (1,), np.float32)

    def __init__(self):
        self.names = [
            "x",
            "v",
            *self.extra_signals,
            *(f"d{i}" for i in range(self.distractor_count)),
        ]
        self.observation_space = spaces.Dict(
            [(name, spaces.Box(-np.inf, np.inf, (), np.float64)) for name in self.names]
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        self.state = dict(
            zip(self.names, self.np_random.standard_normal(len(self.names)), strict=True)
        )
        return self.compute_observation(), {}

    def step(self, action):
        previous, action = self.state, float(action[0])
        noise = self.np_random.standard_normal(len(self.names))
        self.state = {
            name: 0.9 * previous[name] + 0.436 * e
            for name, e in zip(self.names, noise, strict=True)
        }
        self.state["v"] = (
            0.9 * previous["v"] + 0.3 * self.compute_force(previous, action) + 0.01 * noise[1]
        )
        self.state["x"] = 0.98 * previous["x"] + 0.1 * previous["v"]
        self.update_state(previous, action)
        self.t += 1
        obs, reward = self.compute_observation(), self.compute_reward(previous, action)
        return obs, reward, self.is_terminal(), self.t >= self.length, {}

    def compute_observation(self):
        return {name: np.array(value) for name, value in self.state.items()}

    def compute_force(self, state, action):
        return action

    def update_state(self, previous, action):
        pass

    def compute_reward(self, state, action):
        return -abs(state["x"])

    def is_terminal(self):
        return False


class ExogenousRewardEnv(DampedMassEnv):
    """`d0` and `d1` add to the reward, whatever the action."""

    def compute_reward(self, state, action):
        return -abs(state["x"]) + 5 * state["d0"] - 3 * state["d1"]


class PostStepExogenousRewardEnv(DampedMassEnv):
    """The reward is computed from the next state."""

    def compute_reward(self, state, action):
        return -abs(self.state["x"]) + 5 * self.state["d0"] - 3 * self.state["d1"]


class NonlinearExogenousRewardEnv(DampedMassEnv):
    def compute_reward(self, state, action):
        return (
            -abs(state["x"])
            + 3 * np.sin(2 * state["d0"])
            + 2 * state["d1"] * state["d2"]
            + state["d3"] ** 2
        )


class NoisyRewardEnv(ExogenousRewardEnv):
    def compute_reward(self, state, action):
        return super().compute_reward(state, action) + 0.5 * self.np_random.standard_normal()


class CoupledDistractorEnv(ExogenousRewardEnv):
    """Each distractor is a cause of another."""

    def update_state(self, previous, action):
        for i in range(self.distractor_count):
            self.state[f"d{i}"] += 0.2 * (
                previous[f"d{(i + 1) % self.distractor_count}"] - previous[f"d{i}"]
            )


class ExtremeScaleEnv(ExogenousRewardEnv):
    """The signals have extreme scales and offsets."""

    def compute_observation(self):
        scales = [1e-3, 1e4, 1e-6, 1e6, 1, 1e-2, 1, 1e3]
        offsets = [1e9, -5e4, 0, 1e7, 1e9, 273.15, 0, 0]
        readings = zip(self.state.items(), scales, offsets, strict=True)
        return {name: np.array(value * scale + offset) for (name, value), scale, offset in readings}


class ActionPriceEnv(DampedMassEnv):
    """`d0` is the unit cost of the action."""

    relevant_signals = ("x", "v", "d0")

    def compute_reward(self, state, action):
        return -abs(state["x"]) - 0.5 * state["d0"] * action + 5 * state["d1"]


class SetpointEnv(DampedMassEnv):
    relevant_signals = ("x", "v", "d0")

    def compute_reward(self, state, action):
        return -abs(state["x"] - state["d0"]) + 5 * state["d1"]


class FixedGoalEnv(SetpointEnv):
    def update_state(self, previous, action):
        self.state["d0"] = previous["d0"]


class ControlReversalEnv(ExogenousRewardEnv):
    """The sign of `d2` reverses the controls, so neither it nor the action has a main effect."""

    relevant_signals = ("x", "v", "d2")

    def compute_force(self, state, action):
        return action * np.sign(state["d2"])


class ParityEnv(DampedMassEnv):
    """The best action is the product of the signs of `d0` and `d1`."""

    relevant_signals = ("x", "v", "d0", "d1")

    def compute_reward(self, state, action):
        return -abs(state["x"]) + action * np.sign(state["d0"] * state["d1"])


class WeakDisturbanceEnv(ExogenousRewardEnv):
    relevant_signals = ("x", "v", "d2")

    def compute_force(self, state, action):
        return action + 0.03 * state["d2"]


class DelayedDisturbanceEnv(ExogenousRewardEnv):
    """The disturbance `d2` acts five steps later, through an unobserved state."""

    relevant_signals = ("x", "v", "d2")

    def reset(self, *, seed=None, options=None):
        self.queue = [0.0] * 5
        return super().reset(seed=seed)

    def compute_force(self, state, action):
        self.queue.append(state["d2"])
        return action + 0.5 * self.queue.pop(0)


class DisturbanceForecastEnv(ExogenousRewardEnv):
    """`d2` is white noise that becomes the disturbance `d3` one step later."""

    relevant_signals = ("x", "v", "d2", "d3")

    def compute_force(self, state, action):
        return action + 0.5 * state["d3"]

    def update_state(self, previous, action):
        self.state["d3"], self.state["d2"] = previous["d2"], self.np_random.standard_normal()


class RareDisturbanceEnv(ExogenousRewardEnv):
    relevant_signals = ("x", "v", "d2")

    def compute_force(self, state, action):
        return action + 3 * (state["d2"] > 2)


class CollisionEnv(DampedMassEnv):
    """The episode ends when the mass is close to `d0`."""

    relevant_signals = ("x", "v", "d0")

    def compute_reward(self, state, action):
        return 1.0

    def is_terminal(self):
        return abs(self.state["x"] - self.state["d0"]) < 0.1


class TerminatingExogenousRewardEnv(DampedMassEnv):
    """Actions can end the episode, so they decide how much exogenous reward is collected."""

    relevant_signals = ("x", "v", "d0")

    def compute_reward(self, state, action):
        return 2 * state["d0"] - 0.1 * abs(state["x"])

    def is_terminal(self):
        return abs(self.state["x"]) > 2


class TimeLimitTerminationEnv(ExogenousRewardEnv):
    """The time limit is reported as a termination."""

    def is_terminal(self):
        return self.t >= self.length


class SlowIntegratorEnv(DampedMassEnv):
    """A slow integrator of the effort, which costs only once it is high."""

    relevant_signals = ("x", "v", "heat")
    extra_signals = ("heat",)

    def update_state(self, previous, action):
        self.state["heat"] = previous["heat"] + 0.01 * action**2

    def compute_reward(self, state, action):
        return -abs(state["x"]) - 5 * max(state["heat"] - 4.5, 0)


class ControllableDistractorEnv(ExogenousRewardEnv):
    """The action drives `lamp`, which affects nothing."""

    extra_signals = ("lamp",)

    def update_state(self, previous, action):
        self.state["lamp"] = (
            0.5 * previous["lamp"] + action + 0.1 * self.np_random.standard_normal()
        )


class DuplicateSensorEnv(ExogenousRewardEnv):
    relevant_signals = ("x", "v", "copy")
    extra_signals = ("copy",)

    def compute_observation(self):
        return super().compute_observation() | {"copy": np.array(2 * self.state["x"])}


class NoisySensorEnv(ExogenousRewardEnv):
    def compute_observation(self):
        noise = 0.1 * self.np_random.standard_normal(len(self.names))
        return {
            name: np.array(self.state[name] + e) for name, e in zip(self.names, noise, strict=True)
        }


class CategoricalSignalEnv(DampedMassEnv):
    """Moving costs while the light shows 2. The other category, `d0`, only adds to the reward."""

    relevant_signals = ("x", "v", "light")
    extra_signals = ("light",)

    def __init__(self):
        super().__init__()
        self.observation_space["light"] = spaces.Discrete(3)
        self.observation_space["d0"] = spaces.Discrete(3)

    def compute_observation(self):
        return super().compute_observation() | {
            name: self.discretize(self.state[name]) for name in ("light", "d0")
        }

    def discretize(self, value):
        return int(value > -0.5) + int(value > 0.5)

    def compute_reward(self, state, action):
        exogenous_reward = (0, 6, -2)[self.discretize(state["d0"])]
        return (
            -abs(state["x"])
            - abs(state["v"]) * (self.discretize(state["light"]) == 2)
            + exogenous_reward
        )


class NonstationaryDistractorEnv(DampedMassEnv):
    """Periodic, random-walk and heavy-tailed distractors, which add to the reward."""

    def update_state(self, previous, action):
        self.state["d0"] = np.cos(0.2) * previous["d0"] - np.sin(0.2) * previous["d1"]
        self.state["d1"] = np.sin(0.2) * previous["d0"] + np.cos(0.2) * previous["d1"]
        self.state["d2"] = previous["d2"] + 0.2 * self.np_random.standard_normal()
        self.state["d3"] = self.np_random.standard_t(2)

    def compute_reward(self, state, action):
        return -abs(state["x"]) + 4 * state["d0"] + 3 * state["d2"] + state["d3"] + 100


class TimeLockedDistractorEnv(DampedMassEnv):
    """Functions of the episode's time, which correlate with a state that starts at rest."""

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state |= {"x": 0.0, "v": 0.0, "d0": 0.0, "d1": 0.0, "d2": 0.0}
        return self.compute_observation(), {}

    def update_state(self, previous, action):
        self.state["d0"] = np.sin(0.05 * (self.t + 1))
        self.state["d1"] = (self.t + 1) / self.length
        self.state["d2"] = np.sin(0.21 * (self.t + 1)) + 0.05 * self.np_random.standard_normal()

    def compute_reward(self, state, action):
        return -abs(state["x"]) + 4 * state["d0"] + 3 * state["d1"] + 2 * state["d2"]


class HeteroscedasticEnv(DampedMassEnv):
    """The velocity changes the variance of `d0`, but not its mean."""

    relevant_signals = ("x", "v", "d0")

    def update_state(self, previous, action):
        self.state["d0"] = previous["v"] * self.np_random.standard_normal()

    def compute_reward(self, state, action):
        return -abs(state["x"]) - state["d0"] ** 2


class TripleIntegratorEnv(ExogenousRewardEnv):
    """Three integrators and a short time step, so that `x` is nearly a function of its past."""

    relevant_signals = ("x", "v", "push")
    extra_signals = ("push",)

    def update_state(self, previous, action):
        self.state["push"] = previous["push"] + 0.01 * action
        self.state["v"] = previous["v"] + 0.01 * previous["push"]
        self.state["x"] = previous["x"] + 0.01 * previous["v"]


ENV_CLASSES = [
    value
    for value in globals().values()
    if isinstance(value, type) and issubclass(value, DampedMassEnv)
]
