from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import synthetic_envs
from dataset_helpers import discover_from_table, generate_table
from gymnasium.utils.env_checker import check_env
from probe_envs import CounterEnv, HiddenVelocityEnv, SignMatchingEnv, train_small_agent

import endorl
from endorl.adapters.wrappers import SelectObservation
from endorl.core.observations import ObservationLayout

pytestmark = pytest.mark.filterwarnings("ignore:.*WARN")
STORED_RUNS = Path(__file__).parents[1] / "store"


def test_wrapped_task_matches_the_undistracted_task(tmp_path):
    task = "endorl/DistractedPendulum-v0"
    endorl.discover(task, steps=4_096, out=tmp_path, progress=False)
    env, clean_env = endorl.load(tmp_path).wrap(task), gym.make("Pendulum-v1")
    check_env(env, skip_render_check=True)
    env = gym.make(env.spec)
    env.reset(seed=1), clean_env.reset(seed=1)
    errors = []
    for torque in np.float32(np.sin(np.arange(100)))[:, None]:
        (obs, reward, *_), (true_obs, true_reward, *_) = env.step(torque), clean_env.step(torque)
        np.testing.assert_allclose(sorted(obs), sorted(true_obs), atol=1e-5)
        errors.append(reward - true_reward)
    assert np.std(errors) < 0.2


def test_one_hot_encodes_a_categorical_signal():
    env = endorl.discover(synthetic_envs.CategoricalSignalEnv, steps=6_000, progress=False).wrap(
        synthetic_envs.CategoricalSignalEnv()
    )
    check_env(env, skip_render_check=True)
    assert env.names == ["x", "v", "light=0", "light=1", "light=2"]
    assert (
        env.reset(seed=0)[0][2:].argmax()
        == synthetic_envs.CategoricalSignalEnv().reset(seed=0)[0]["light"]
    )


def test_a_result_from_a_dataset_matches_signals_by_name(tmp_path):
    table = generate_table(synthetic_envs.ExogenousRewardEnv)
    relevance, _ = discover_from_table(table[table.columns[::-1]], out=tmp_path)
    agent = train_small_agent(
        synthetic_envs.ExogenousRewardEnv, steps=8, algo="cmaes", signals=tmp_path
    )
    assert agent.signals == ["x", "v"]
    assert agent.relevance.exogenous_reward.linear[2:4] == pytest.approx([5, -3], abs=0.05)
    env = relevance.wrap(synthetic_envs.ExogenousRewardEnv())
    (v, x), _ = env.reset(seed=0)
    assert (x, v) == (env.unwrapped.state["x"], env.unwrapped.state["v"])
    offset = env.step([0.0])[1] + abs(x)
    x = env.unwrapped.state["x"]
    assert env.step([0.0])[1] + abs(x) == pytest.approx(offset, abs=0.1)
    with pytest.raises(endorl.EndorlError, match="made for other observations"):
        relevance.wrap(SignMatchingEnv())
    with pytest.raises(endorl.EndorlError, match="wrap each sub-environment"):
        relevance.wrap(gym.make_vec("CartPole-v1"))


def test_world_model_wrapper_matches_encode():
    agent = endorl.load(STORED_RUNS / "format_1_asr")
    check_env(agent.wrap(HiddenVelocityEnv()), skip_render_check=True)
    env, actions = agent.model.wrap(HiddenVelocityEnv()), [0, 1, 1, 0, 1]
    check_env(env, skip_render_check=True)
    encoded, raw_obs = [env.reset(seed=3)[0]], [env.unwrapped.obs]
    for action in actions[:-1]:
        encoded.append(env.step(action)[0])
        raw_obs.append(env.unwrapped.obs)
    np.testing.assert_allclose(encoded, agent.model.encode(raw_obs, actions), atol=1e-5)


def get_subtracted_rewards(env, time_limit=None):
    """Return what a wrapper subtracts at each step of two three-step episodes."""
    layout = ObservationLayout.from_space(env.observation_space)
    env = SelectObservation(env, layout, np.ones(1, bool), lambda obs, next_obs: 5.0, time_limit)
    subtracted = []
    for _ in range(2):
        env.reset()
        subtracted += [step + 1 - env.step(0)[1] for step in range(3)]
    return subtracted


def test_stops_subtracting_at_the_first_termination_and_warns_once():
    with pytest.warns(UserWarning, match="no longer subtracts") as records:
        assert get_subtracted_rewards(CounterEnv()) == [5, 5, 0, 0, 0, 0]
    assert len(records) == 1


@pytest.mark.filterwarnings("error")
def test_keeps_subtracting_after_a_termination_at_the_time_limit():
    assert get_subtracted_rewards(gym.wrappers.TimeLimit(CounterEnv(), 3)) == [5] * 6
    assert get_subtracted_rewards(CounterEnv(), time_limit=3) == [5] * 6
