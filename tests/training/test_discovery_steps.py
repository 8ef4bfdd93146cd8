"""Which steps `discover` takes on a simulator, and how it resumes."""

import signal

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from probe_envs import SignMatchingEnv, train_small_agent

import endorl
from endorl.cli import parse_arguments
from endorl.core.errors import UsageError
from endorl.training import discovery


@pytest.fixture(autouse=True)
def shorten_stages(monkeypatch):
    monkeypatch.setattr(discovery, "MIN_RANDOM_STEPS", 2_048)
    monkeypatch.setattr(discovery, "MAX_RANDOM_STEPS", 4_096)
    monkeypatch.setattr(discovery, "MIN_STEPS_TO_DROP", 10_000)
    monkeypatch.setattr(discovery, "PLATEAU_STEPS", 2_048)


class MatchSignEnv(SignMatchingEnv):
    def __init__(self, actions=None):
        super().__init__(actions=actions, length=50)

    def compute_reward(self, action):
        return super().compute_reward(action) - 3 * float(self.obs[1])


def discover(source=MatchSignEnv, **settings):
    return endorl.discover(source, progress=False, **settings)


def compute_mean_reward(rollouts):
    return np.concatenate([x.reward[x.valid] for x in rollouts]).mean()


@pytest.mark.parametrize(
    ("verdict_codes", "settings", "expected"),
    [
        (["kuu"], {}, [4_096]),
        (["kuu"], {"drop": ["obs[2]"]}, [4_096]),
        (["kdd"], {}, [4_096, 10_000]),
        (["kdd"], {"steps": 7_000}, [2_048, 7_000]),
        (["kdd"], {"steps": 3_000}, [3_000]),
        (["kii", "kii", "kdd"], {}, [4_096, 10_000, 20_000]),
        (["kii"], {"steps": 17_000}, [4_096, 10_000, 17_000]),
    ],
)
def test_verdicts_determine_the_step_count(verdict_codes, settings, expected, mock_discovery):
    calls = mock_discovery(*verdict_codes)
    discover(**settings)
    assert [call.steps for call in calls] == pytest.approx(expected, rel=0.1)
    assert calls[-1].steps <= settings.get("steps", np.inf)


def test_later_steps_come_from_a_policy_that_reads_dropped_signals(mock_discovery):
    calls = mock_discovery("dkd")
    discover()
    exploration, later = calls[-1].recordings
    assert abs(compute_mean_reward(exploration)) < 0.1 < 0.4 < compute_mean_reward(later[-2:])


def test_retained_steps_are_bounded(mock_discovery, monkeypatch):
    monkeypatch.setattr(discovery, "MAX_RETAINED_VALUES", 1)
    calls = mock_discovery("kii")
    discover(steps=20_000, policy=lambda obs: 0)
    assert calls[-1].steps <= (1 + 1 + 5) * 1_024


def test_compares_repeated_seeds_only_if_the_adapter_sets_seeds(mock_discovery):
    calls = mock_discovery("kuu")
    discover()
    discover(lambda: SyncVectorEnv([MatchSignEnv] * 8))
    assert calls[0].invariant.all() and calls[1].invariant is None


@pytest.mark.parametrize("actions", [spaces.Discrete(2), spaces.Box(-2, 2, (1,))])
def test_explores_with_a_policy_function_plus_noise(actions, mock_discovery):
    calls = mock_discovery("kdd")
    is_discrete = isinstance(actions, spaces.Discrete)
    discover(
        lambda: MatchSignEnv(actions),
        steps=3_000,
        policy=lambda obs: int(obs[0] > 0) if is_discrete else np.sign(obs[:1]),
    )
    assert 0.6 < compute_mean_reward(calls[0].recordings[1]) < 0.95


def test_explores_with_the_agent_of_a_run_directory(mock_discovery, tmp_path):
    train_small_agent(MatchSignEnv, steps=3_000, state="all", out=tmp_path)
    calls = mock_discovery("kdd")
    discover(steps=3_000, policy=tmp_path)
    assert 0.6 < compute_mean_reward(calls[0].recordings[1]) < 0.95


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (3, "got a int"),
        (lambda obs: 2, "must return an action of Discrete"),
        (lambda obs: [0, 1], "must return a finite action"),
        (lambda obs: obs["angle"], "policy failed"),
    ],
)
def test_rejects_an_invalid_policy(policy, message):
    with pytest.raises(UsageError, match=message):
        discover(steps=3_000, policy=policy)


class InterruptingEnv(MatchSignEnv):
    step_count, interrupt_at = 0, None

    def compute_reward(self, action):
        InterruptingEnv.step_count += 1
        if InterruptingEnv.step_count == self.interrupt_at:
            signal.raise_signal(signal.SIGINT)
        return super().compute_reward(action)


@pytest.mark.parametrize(("step", "resume"), [(1_500, False), (5_000, True), (8_000, False)])
def test_resumes_after_sigint(step, resume, mock_discovery, monkeypatch, tmp_path):
    calls = mock_discovery("cdd")
    discover(InterruptingEnv, seed=3)
    expected = calls[-1]
    monkeypatch.setattr(InterruptingEnv, "step_count", 0)
    monkeypatch.setattr(InterruptingEnv, "interrupt_at", step)
    with pytest.raises(KeyboardInterrupt):
        discover(InterruptingEnv, seed=3, out=tmp_path)
    assert not (tmp_path / "signals.json").exists()
    assert parse_arguments(["discover", "x", "--out", str(tmp_path), "--resume"]).settings.seed == 3
    relevance = discover(
        InterruptingEnv, out=tmp_path, **{"resume": True} if resume else {"seed": 3}
    )
    np.testing.assert_equal(calls[-1].recordings, expected.recordings)
    # Restoring the environment replays the unfinished episodes.
    assert InterruptingEnv.step_count <= expected.steps + 8 * 50
    assert not (tmp_path / "checkpoint.safetensors").exists()
    assert discover(InterruptingEnv, out=tmp_path, resume=True).signals == relevance.signals
