"""How `train` handles verdicts that are wrong or premature."""

import numpy as np
import pytest
from gymnasium import spaces
from probe_envs import SignMatchingEnv, assert_same_run, create_crash_callback, train_small_agent

from endorl.training.representation_learners import signal_selection

OFF_POLICY_SETTINGS = {"hidden": (16,), "gamma": 0.5, "updates": 8, "minibatch": 64}
SETTINGS = {"explore_steps": 2_048, "dqn": OFF_POLICY_SETTINGS, "ddpg": OFF_POLICY_SETTINGS}
PROBE_OBSERVATIONS = np.float32([[-1, 0, 0], [1, 0, 0]])


class MatchSignEnv(SignMatchingEnv):
    """Only obs[0] matters."""

    def compute_reward(self, action):
        return super().compute_reward(action) - 3 * float(self.obs[1])


def record_history(env, **settings):
    """Train, and return each iteration's metrics and agent."""
    history = []
    train_small_agent(env, callback=lambda *entry: history.append(entry), **SETTINGS | settings)
    return history


@pytest.mark.parametrize("algo", ["ppo", "dqn", "ddpg"])
def test_restores_a_wrongly_dropped_signal_without_another_discovery(algo, mock_discovery):
    calls = mock_discovery("dkd")
    actions = spaces.Box(-1, 1, (1,)) if algo == "ddpg" else None
    _, agent = record_history(lambda: MatchSignEnv(actions=actions), algo=algo, steps=4_200)[-1]
    assert agent.signals == ["obs[0]", "obs[1]"]
    assert "advantage test" in agent.relevance.signals[0].reason
    assert len(calls) == 1


def test_only_restored_signals_and_user_overrides_persist_across_discoveries(mock_discovery):
    calls = mock_discovery("dkk", "ddd")
    _, agent = record_history(MatchSignEnv, steps=5_200, keep=["obs[2]"])[-1]
    assert calls[-1].prior.get_verdict_mask("keep").tolist() == [True, False, True]
    assert agent.signals == ["obs[0]", "obs[2]"]


def test_restoring_an_idle_signal_preserves_the_policy(mock_discovery):
    mock_discovery("iii")
    history = record_history(MatchSignEnv, steps=4_200, ppo={"learning_rate": 0.0})
    agents = [agent for _, agent in history if agent.relevance.steps]
    assert [agent.selection.get_signal_gains()[0] for agent in (agents[0], agents[-1])] == [
        np.float32(0.1),
        1,
    ]
    logits = [
        x.networks.policy.network(x.selection.gain * PROBE_OBSERVATIONS)
        for x in (agents[0], agents[-1])
    ]
    np.testing.assert_allclose(*logits, atol=1e-7)


class SingleOutlierRewardEnv(MatchSignEnv):
    def compute_reward(self, action):
        return super().compute_reward(action) - 500 * (self.total_steps == 650)


def test_extreme_reward_triggers_a_discovery_and_is_retained(mock_discovery, monkeypatch):
    monkeypatch.setattr(signal_selection, "RECENT_STEPS", 512)
    monkeypatch.setattr(signal_selection, "ARCHIVED_STEPS", 0)
    calls = mock_discovery("kdd")
    train_small_agent(SingleOutlierRewardEnv, steps=7_000, **SETTINGS)
    assert len(calls) == 3
    assert calls[1].steps < 2_900 and calls[2].steps < 2_048 + 8 * 256
    for call in calls[1:]:
        assert min(x.reward.min() for rollouts in call.recordings for x in rollouts) < -400


def test_unsure_signals_that_explain_the_reward_extend_the_exploration(mock_discovery):
    calls = mock_discovery("kuu", "kuu", "kxd")
    train_small_agent(
        SignMatchingEnv, steps=10**5, callback=lambda m, _: "critic_loss" not in m, **SETTINGS
    )
    assert [call.steps for call in calls] == pytest.approx([2_048, 4_096, 8_192], rel=0.1)


def test_unsure_signals_that_explain_nothing_do_not_extend_the_exploration(mock_discovery):
    calls = mock_discovery("kuu")
    train_small_agent(
        MatchSignEnv, steps=10**5, callback=lambda m, _: "critic_loss" not in m, **SETTINGS
    )
    assert len(calls) == 1


class IntegratorEnv(SignMatchingEnv):
    """obs[0] sums the actions."""

    def __init__(self):
        super().__init__(length=200)

    def reset(self, **options):
        self.position = 0
        return super().reset(**options)

    def compute_observation(self):
        return np.float32([self.position, *self.np_random.standard_normal(2)])

    def compute_reward(self, action):
        self.position += 2 * action - 1
        return -float(abs(self.position))


def test_held_actions_reach_discovery_but_not_the_normaliser(mock_discovery):
    calls = mock_discovery("cdd")
    agent = train_small_agent(
        IntegratorEnv, steps=10**5, callback=lambda _, agent: not agent.relevance.steps
    )
    positions = [
        np.concatenate([x.obs[:-1, :, 0][x.valid] for x in rollouts])
        for rollouts in (calls[0].recordings[0][:4], calls[0].recordings[0][4:])
    ]
    assert positions[0].var() > 2 * positions[1].var()
    assert agent.selection.moments.variance[0] == pytest.approx(positions[1].var(), rel=1e-3)
    assert calls[0].invariant.tolist() == [False, True, True]


class CombinationLockEnv(IntegratorEnv):
    """Twelve consecutive correct actions end the episode, which random actions never achieve."""

    action_space = spaces.Discrete(5)

    def compute_reward(self, action):
        self.position = (self.position + 1) * (action == (3 * self.position + 1) % 5)
        return float(self.obs[1])

    def is_terminal(self):
        return self.position == 12


def test_subtraction_waits_for_a_search_for_terminations(mock_discovery):
    calls = mock_discovery("cxd", "ckd")
    agent = train_small_agent(
        CombinationLockEnv, steps=10**5, callback=lambda _, x: not x.relevance.steps
    )
    exploration, search = calls[1].recordings
    assert not any(x.terminated.any() for x in exploration)
    assert any(x.terminated.any() for x in search)
    assert agent.signals == ["obs[0]", "obs[1]"]


def test_every_reward_model_gives_the_net_return_the_same_offset(mock_discovery):
    calls = mock_discovery("kxd")
    history = record_history(SignMatchingEnv, steps=5_200)
    offsets = {float(x.relevance.exogenous_reward.offset) for _, x in history if x.relevance.steps}
    assert len(calls) == 2 and np.ptp(list(offsets)) < 1e-6


@pytest.mark.parametrize("length", [10, np.inf])
def test_rolls_back_a_selection_that_lowers_the_return(length, mock_discovery, monkeypatch):
    # Otherwise the advantage test would restore the signal first.
    monkeypatch.setattr(
        signal_selection.AdvantageMonitor, "update", lambda _, state, actor: (state, {})
    )
    monkeypatch.setattr("endorl.rollout.episode_statistics.SEGMENT_STEPS", 128)
    mock_discovery("kkk", "dkk")
    monkeypatch.setattr(signal_selection, "compute_growth_factor", lambda *_, **__: 3)
    history = record_history(lambda: MatchSignEnv(length=length), steps=9_000)
    signal_counts = [metrics["signals"] for metrics, _ in history]
    assert 2 in signal_counts
    metrics, agent = history[signal_counts.index(3, signal_counts.index(2)) + 1]
    assert metrics["reward"] > 0.7
    assert agent.relevance.signals[0].verdict == "keep"


def test_resumes_exactly_during_a_trial(mock_discovery, tmp_path):
    settings = SETTINGS | {"steps": 6_000, "algo": "dqn"}
    mock_discovery("kkk", "dkd")
    train_small_agent(MatchSignEnv, out=tmp_path / "uninterrupted", **settings)
    calls = mock_discovery("kkk", "dkd")
    with pytest.raises(RuntimeError, match="power cut"):
        train_small_agent(
            MatchSignEnv,
            out=tmp_path / "resumed",
            callback=create_crash_callback(4_600),
            **settings,
        )
    assert len(calls) == 2
    train_small_agent(MatchSignEnv, out=tmp_path / "resumed", resume=True, **settings)
    assert_same_run(tmp_path / "uninterrupted", tmp_path / "resumed")
