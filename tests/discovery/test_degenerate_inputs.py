"""Degenerate signals, rewards and episodes in random combinations."""

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import example, given
from hypothesis import strategies as st
from probe_envs import ProbeEnv

import endorl

# Each is a function of (rng, time step, previous action, controllable state).
SIGNAL_FUNCTIONS = {
    "state": lambda rng, t, a, x: x,
    "state, tiny units": lambda rng, t, a, x: 1e-12 * x,
    "sign of state": lambda rng, t, a, x: float(x > 0),
    "action": lambda rng, t, a, x: a,
    "constant": lambda rng, t, a, x: 7.0,
    "clock": lambda rng, t, a, x: t,
    "first step": lambda rng, t, a, x: float(t == 0),
    "noise": lambda rng, t, a, x: rng.standard_normal(),
    "heavy-tailed noise": lambda rng, t, a, x: rng.standard_cauchy() ** 3,
    "rare spike": lambda rng, t, a, x: 1e6 * (rng.random() < 0.001),
}
SIGNAL_NAMES = st.sampled_from(list(SIGNAL_FUNCTIONS))


class DegenerateEnv(ProbeEnv):
    def __init__(self, signals, reward_signal, length, can_terminate):
        super().__init__(spaces.Box(-np.inf, np.inf, (len(signals),), np.float64), length=length)
        self.signals, self.reward_signal, self.can_terminate = signals, reward_signal, can_terminate
        self.a, self.x = 0, 0.0

    def sample_signal(self, name):
        return SIGNAL_FUNCTIONS[name](self.np_random, self.t, self.a, self.x)

    def compute_observation(self):
        return np.array([self.sample_signal(name) for name in self.signals], float)

    def compute_reward(self, action):
        reward = self.sample_signal(self.reward_signal)
        self.a, self.x = action, 0.9 * self.x + action - 0.5
        return reward

    def is_terminal(self):
        return self.can_terminate and abs(self.x) > 2


@pytest.mark.filterwarnings("error::RuntimeWarning")
@example(["first step", "rare spike", "constant", "clock"], "clock", np.inf, True)
@example(["clock", "clock", "noise"], "first step", 50, True)
@given(
    st.lists(SIGNAL_NAMES, min_size=1, max_size=4),
    SIGNAL_NAMES,
    st.sampled_from([1, 2, 50, np.inf]),
    st.booleans(),
)
def test_evidence_is_finite_and_some_signal_is_retained(
    signals, reward_signal, length, can_terminate
):
    relevance = endorl.discover(
        lambda: DegenerateEnv(signals, reward_signal, length, can_terminate),
        steps=2_000,
        progress=False,
    )
    assert relevance.keep
    assert np.isfinite(relevance.exogenous_reward.linear).all()
    for signal in relevance.signals:
        assert all(0 <= e.low <= e.effect <= e.high < np.inf for e in signal.evidence.values())
