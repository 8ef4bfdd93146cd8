import gymnasium as gym
import jax
import numpy as np
import pytest
import synthetic_envs
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from probe_envs import ProbeEnv, SignMatchingEnv, train_small_agent

import endorl
from endorl.core.errors import DivergedError, UsageError


def test_solves_distracted_pendulum_and_drops_the_distractors():
    env_id = "endorl/DistractedPendulum-v0"
    agent = endorl.train(env_id, steps=100_000, progress=False)
    roles = np.array(gym.make(env_id).reset()[1][endorl.TRUTH_KEY]["roles"])
    assert {f"obs[{i}]" for i in np.flatnonzero(roles == "plant")} <= set(agent.signals)
    assert len(agent.signals) <= 4
    assert endorl.evaluate(agent, env_id).clean_returns.mean() > -250


def test_a_dropped_signal_cannot_change_the_action_even_as_nan():
    agent = train_small_agent(
        lambda: SignMatchingEnv(actions=gym.spaces.Box(-1, 1, (1,))), steps=3_000
    )
    assert agent.signals == ["obs[0]"]
    assert agent.predict([0.1, np.nan, 1e9])[0] == agent.predict([0.1, 0, 0])[0]
    with pytest.raises(UsageError, match=r"obs\[0\] is nan"):
        agent.predict([np.nan, 0, 0])


class TwoStageEnv(SignMatchingEnv):
    """The reward depends on obs[2] after 14 consecutive correct actions, a rarity at random."""

    def __init__(self):
        super().__init__(length=40)

    def reset(self, **options):
        self.streak = 0
        return super().reset(**options)

    def compute_reward(self, action):
        direction = 2 * action - 1
        if self.streak >= 14:
            return float(direction * np.sign(self.obs[2]))
        self.streak = (self.streak + 1) * (direction * self.obs[0] > 0)
        return float(direction * np.sign(self.obs[0]))


def test_restores_a_signal_that_matters_only_to_a_good_policy():
    history = []
    train_small_agent(
        TwoStageEnv, steps=20_000, callback=lambda _, agent: history.append(agent.signals)
    )
    assert ["obs[0]"] in history
    assert history[-1] == ["obs[0]", "obs[2]"]


def test_drops_unsure_signals_once_there_is_enough_data():
    history = []
    train_small_agent(
        synthetic_envs.ExogenousRewardEnv,
        steps=5_000,
        explore_steps=512,
        callback=lambda _, a: history.append(a.relevance),
    )
    assert history[2].steps and history[2].get_verdict_mask("unsure").all()
    assert history[-1].keep[:2] == ["x", "v"]
    assert history[-1].get_verdict_mask("drop").sum() >= 5


class LateTerminationEnv(SignMatchingEnv):
    """From each environment's 1,200th step on, a wrong action ends the episode."""

    def compute_reward(self, action):
        self.is_wrong = (2 * action - 1) * self.obs[0] < 0
        return super().compute_reward(action)

    def is_terminal(self):
        return self.total_steps > 1_200 and self.is_wrong


def test_subtraction_stops_once_actions_are_seen_to_end_episodes():
    subtracting = {}

    def record_subtraction(metrics, agent):
        subtracting[metrics["step"]] = not agent.relevance.exogenous_reward.is_zero

    train_small_agent(LateTerminationEnv, steps=9_000, callback=record_subtraction)
    assert 4_300 < max(step for step, active in subtracting.items() if active) < 5_600


class LongTimeLimitEnv(SignMatchingEnv):
    def is_terminal(self):
        return self.t == 1_200


def test_a_long_time_limit_reported_as_termination_does_not_stop_subtraction():
    agent = train_small_agent(lambda: LongTimeLimitEnv(length=np.inf), steps=9_000)
    assert agent.signals == ["obs[0]"]
    assert not agent.relevance.exogenous_reward.is_zero


def test_handles_a_last_rollout_of_only_resets():
    agent = train_small_agent(
        lambda: SignMatchingEnv(length=1), steps=6, num_envs=1, state="all", ppo={"round_steps": 9}
    )
    assert np.isfinite(agent.value(np.zeros(3)))


def test_pretrains_on_the_exploration():
    agent = train_small_agent(
        SignMatchingEnv, steps=9_000, callback=lambda _, agent: not agent.relevance.steps
    )
    assert agent.predict([[-1, 0, 0], [1, 0, 0]])[0].tolist() == [0, 1]
    assert agent.selection.moments.samples > 2_700


@pytest.mark.parametrize("state", ["auto", "all"])
def test_keep_and_drop_override_the_verdicts(state):
    agent = train_small_agent(
        SignMatchingEnv, steps=2_600, state=state, keep=["obs[2]"], drop=["obs[0]", "obs[1]"]
    )
    assert agent.signals == ["obs[2]"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"keep": ["obs[7]"]}, "no signal"),
        ({"keep": ["obs[0]"], "drop": ["obs[0]"]}, "both keep and drop"),
        ({"drop": ["obs"]}, "No signal is left"),
        ({"ppo": {"round_steps": 10**13}}, r"would need about [\d,.]+ GB"),
        ({"steps": 10**13, "explore_steps": 10**12}, r"would need about [\d,.]+ GB"),
    ],
)
def test_rejects_invalid_settings_before_the_first_step(settings, message, tmp_path):
    env = SignMatchingEnv()
    with pytest.raises(UsageError, match=message):
        train_small_agent(env, out=tmp_path / "run", **settings)
    assert env.total_steps == 0
    assert not (tmp_path / "run").exists()


def test_uses_stored_verdicts_from_the_first_iteration(tmp_path):
    endorl.discover(
        synthetic_envs.ExtremeScaleEnv, steps=3_000, seed=7, out=tmp_path, progress=False
    )
    logged = []
    agent = train_small_agent(
        synthetic_envs.ExtremeScaleEnv, signals=tmp_path, callback=lambda m, _: logged.append(m)
    )
    assert agent.signals == endorl.load(tmp_path).keep == ["x", "v"]
    assert "critic_loss" in logged[0]
    assert agent.relevance.observations == endorl.load(tmp_path).observations
    with pytest.raises(UsageError, match="other observations"):
        train_small_agent(SignMatchingEnv, signals=tmp_path)


@pytest.mark.parametrize("mode", [None, AutoresetMode.SAME_STEP])
@pytest.mark.parametrize("steps", [10_000, 50])
def test_environment_step_count_never_exceeds_the_budget(steps, mode):
    envs, logged = [], []

    def make_env():
        envs.append(SignMatchingEnv())
        return envs[-1]

    train_small_agent(
        make_env if mode is None else SyncVectorEnv([make_env] * 3, autoreset_mode=mode),
        steps=steps,
        ppo={"round_steps": 2_048},
        callback=lambda metrics, _: logged.append(metrics["step"]),
    )
    assert 0.85 * steps < sum(env.total_steps for env in envs) == logged[-1] <= steps


class VariableLengthEnv(SignMatchingEnv):
    def reset(self, **options):
        self.length = self.length % 50 + 1
        return super().reset(**options)


def test_compilations_stop_after_warm_up():
    is_compilation, counts = [], []

    def record_event(event, *_, **__):
        is_compilation.append("backend_compile" in event)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:
        train_small_agent(
            VariableLengthEnv,
            steps=9_000,
            ppo={"hidden": (7,)},
            callback=lambda *_: counts.append(sum(is_compilation)),
        )
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)
    assert counts[-1] == counts[len(counts) * 2 // 3] > 0


class HugeRewardEnv(ProbeEnv):
    def compute_reward(self, action):
        return 1e37


def test_divergence_stops_the_run():
    with pytest.raises(DivergedError, match="diverged"):
        train_small_agent(HugeRewardEnv, state="all")
