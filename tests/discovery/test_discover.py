import gymnasium as gym
import numpy as np
import pytest
import synthetic_envs
from dataset_helpers import get_answers
from probe_envs import ProbeEnv, SignMatchingEnv

import endorl
from endorl.envs.distractors import RELEVANT_ROLES


def discover(source, steps=6_000, **settings):
    relevance = endorl.discover(source, steps=steps, progress=False, **settings)
    return relevance, {signal.name: signal for signal in relevance.signals}


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("env_class", synthetic_envs.ENV_CLASSES)
def test_retains_relevant_signals_and_drops_distractors(env_class, seed):
    relevance, _ = discover(env_class, steps=8_000, seed=seed)
    assert set(env_class.relevant_signals) <= set(relevance.keep)
    assert len(set(relevance.keep) - set(env_class.relevant_signals)) <= 1


@pytest.mark.parametrize(
    "variant",
    ["Distracted", "Nonlinear", "Dashboard", "Windy", "Forecast", "Gated"],
)
def test_verdicts_on_the_pendulum_tasks(variant):
    env_id = f"endorl/{variant}Pendulum-v0"
    is_needed = np.isin(gym.make(env_id).reset()[1][endorl.TRUTH_KEY]["roles"], RELEVANT_ROLES)
    relevance, _ = discover(env_id, steps=4_096)
    assert relevance.get_verdict_mask("keep")[is_needed].all()
    assert (~relevance.get_verdict_mask("drop")[~is_needed]).sum() <= 1


def test_answers_distinguish_state_distractor_and_exogenous_signals():
    _, signals = discover(synthetic_envs.ControllableDistractorEnv)
    assert get_answers(signals["x"]) == (True, True, True, "keep")
    assert get_answers(signals["lamp"]) == (True, False, False, "drop")
    assert get_answers(signals["d0"]) == (False, True, False, "drop")
    assert get_answers(signals["d5"]) == (False, False, False, "drop")
    _, signals = discover(synthetic_envs.CategoricalSignalEnv)
    assert get_answers(signals["light"]) == (False, True, True, "keep")


def test_units_and_offsets_change_no_answer():
    _, original = discover(synthetic_envs.ExogenousRewardEnv)
    _, rescaled = discover(synthetic_envs.ExtremeScaleEnv)
    assert list(map(get_answers, original.values())) == list(map(get_answers, rescaled.values()))


def test_confidence_interval_contains_a_known_effect():
    _, signals = discover(synthetic_envs.ExogenousRewardEnv, steps=20_000)
    evidence = signals["v"].evidence["controllable"]
    # v changes by 0.3 a - 0.1 v, so the action explains nearly all that v itself does not.
    assert (evidence.source, evidence.target) == ("the action", "v")
    assert 0.8 < evidence.low < evidence.effect < evidence.high < 1.1


@pytest.mark.parametrize(
    "env_class",
    [
        synthetic_envs.ExogenousRewardEnv,
        synthetic_envs.PostStepExogenousRewardEnv,
        synthetic_envs.NonlinearExogenousRewardEnv,
        synthetic_envs.TimeLimitTerminationEnv,
    ],
)
def test_the_exogenous_reward_is_recovered_up_to_a_constant(env_class):
    relevance, _ = discover(env_class)
    layout, env, errors = relevance.observations, env_class(), []
    is_post_step = env_class is synthetic_envs.PostStepExogenousRewardEnv
    obs, _ = env.reset(seed=99)
    for _ in range(100):
        next_obs, reward, *_ = env.step([0.0])
        row, next_row = (layout.to_rows(layout.flatten(o, ())) for o in (obs, next_obs))
        endogenous_reward = -abs((next_obs if is_post_step else obs)["x"])
        errors.append(reward - endogenous_reward - relevance.exogenous_reward(row, next_row))
        obs = next_obs
    assert np.std(errors) < 0.2


@pytest.mark.parametrize("steps", [2_000, 3_028, 6_000])
def test_exogenous_reward_excludes_a_signal_that_multiplies_the_action(steps):
    exogenous_reward = discover(SignMatchingEnv, steps=steps, num_envs=4)[0].exogenous_reward
    obs = np.random.default_rng(0).standard_normal((500, 3))
    assert np.std(exogenous_reward(obs, obs) - 3 * obs[:, 1]) < 0.2


def test_nothing_is_subtracted_where_actions_can_end_the_episode():
    relevance, signals = discover(synthetic_envs.TerminatingExogenousRewardEnv)
    assert relevance.exogenous_reward.is_zero
    assert signals["d0"].verdict == "keep"


@pytest.mark.parametrize("length", [10, np.inf])
def test_a_constant_reward_with_no_termination_is_unsure(length):
    relevance, signals = discover(lambda: ProbeEnv(length=length), steps=2_000)
    assert relevance.get_verdict_mask("unsure").all()
    assert "never varied" in signals["obs[0]"].reason


def test_too_few_steps_are_unsure():
    assert (
        discover(synthetic_envs.ExogenousRewardEnv, steps=300)[0].get_verdict_mask("unsure").all()
    )


class ConstantSignalEnv(synthetic_envs.ExogenousRewardEnv):
    def compute_observation(self):
        return super().compute_observation() | {"d5": np.array(4.2)}


def test_a_constant_signal_is_unsure():
    assert get_answers(discover(ConstantSignalEnv)[1]["d5"]) == (None, None, None, "unsure")


class NoisyRewardEnv(synthetic_envs.ActionPriceEnv):
    def compute_reward(self, state, action):
        return super().compute_reward(state, action) + 30 * self.np_random.standard_normal()


def test_nothing_is_dropped_if_the_reward_is_too_noisy():
    assert not discover(NoisyRewardEnv)[0].get_verdict_mask("drop").any()


def test_keep_setting_retains_the_ancestors_of_a_signal():
    relevance, _ = discover(synthetic_envs.CoupledDistractorEnv, keep=["d3"], drop=["v"])
    assert relevance.keep == ["x", *(f"d{i}" for i in range(6))]
    assert relevance.to_frame()["verdict"].to_list() == ["keep", "drop", *["keep"] * 6]
