from dataclasses import replace
from types import SimpleNamespace

import pytest

from endorl.discovery.result import Signal
from endorl.training import history


@pytest.fixture
def mock_discovery(monkeypatch):
    """Replace discovery with given verdicts, to test how training handles a wrong one.

    The fixture takes one string for each call to discovery, and repeats the last one. It returns
    the list in which the calls are recorded. A string has one code for each signal: k for keep,
    c for keep and controllable, d for drop, u for unsure, i for idle, and x for dropped with its
    value subtracted from the reward.
    """

    def install_mock(*verdict_codes):
        calls = []

        def discover_signals(recordings, actions, prior, config, *, action_invariant=None):
            codes = verdict_codes[min(len(calls), len(verdict_codes) - 1)]
            steps = sum(int(rollout.valid.sum()) for rollouts in recordings for rollout in rollouts)
            calls.append(
                SimpleNamespace(
                    recordings=recordings, prior=prior, invariant=action_invariant, steps=steps
                )
            )
            verdicts = {"k": "keep", "c": "keep", "d": "drop", "x": "drop"}
            signals = tuple(
                signal
                if signal.verdict == "keep"
                else Signal(signal.name, verdicts.get(x, "unsure"), "", x == "c", idle=x == "i")
                for signal, x in zip(prior.signals, codes, strict=True)
            )
            linear = prior.exogenous_reward.linear.copy()
            linear[: len(codes)] = [x == "x" for x in codes]
            model = prior.exogenous_reward._replace(linear=linear, offset=float(len(calls)))
            return replace(
                prior,
                signals=signals,
                exogenous_reward=model if linear.any() else prior.exogenous_reward,
                steps=steps,
            )

        monkeypatch.setattr(history, "discover_signals", discover_signals)
        return calls

    return install_mock
