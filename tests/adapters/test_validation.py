"""Environments that adapters must reject by name, and similar ones that they must accept."""

import warnings

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from probe_envs import CounterEnv, ProbeEnv, train_small_agent

import endorl
from endorl.adapters.factory import open_env
from endorl.core.errors import SimulatorError, UsageError

# Too few steps for any update.
UNTRAINED = {"steps": 8, "state": "all", "algo": "cmaes"}


def run_steps(source, step_count=4, **options):
    env = open_env(source, num_envs=2, seed=0, **options)
    env.reset()
    return [env.step(None, np.zeros((env.num_envs, 1), int))[1] for _ in range(step_count)]


def make_normalized_env():
    return wrappers.RecordEpisodeStatistics(wrappers.NormalizeObservation(ProbeEnv()))


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(
    "factory",
    [
        make_normalized_env,
        lambda: SyncVectorEnv([make_normalized_env] * 2),
        lambda: AsyncVectorEnv([make_normalized_env], context="fork"),
        lambda: wrappers.vector.NormalizeObservation(SyncVectorEnv([ProbeEnv] * 2)),
    ],
)
def test_rejects_a_running_observation_normalizer(factory):
    with pytest.raises(UsageError, match="wrapped in NormalizeObservation"):
        train_small_agent(factory)


def test_rejects_vec_normalize_unless_it_is_frozen():
    vec_env = pytest.importorskip("stable_baselines3.common.vec_env")
    env = vec_env.VecMonitor(vec_env.VecNormalize(vec_env.DummyVecEnv([ProbeEnv])))
    with pytest.raises(UsageError, match="wrapped in VecNormalize"):
        train_small_agent(env)
    env.venv.training = False
    run_steps(env)


def test_accepts_a_normalizer_that_is_frozen_or_only_evaluated():
    env = wrappers.NormalizeObservation(ProbeEnv())
    run_steps(env, scoring=True)
    env.update_running_mean = False
    run_steps(env)


@pytest.mark.parametrize(
    "factory",
    [
        lambda: wrappers.NormalizeReward(ProbeEnv()),
        lambda: wrappers.vector.NormalizeReward(SyncVectorEnv([ProbeEnv] * 2)),
    ],
)
def test_warns_of_a_running_reward_normalizer(factory):
    with pytest.warns(UserWarning, match="wrapped in NormalizeReward"):
        run_steps(factory)


class Gearbox(ProbeEnv):
    observation_space = spaces.Dict(gear=spaces.Discrete(3, start=1), speed=spaces.Box(-1, 1, (1,)))

    def compute_observation(self):
        return {"gear": 1 + self.t, "speed": np.zeros(1, np.float32)}


def test_rejects_a_category_outside_its_space_unless_it_is_dropped():
    with pytest.raises(SimulatorError, match=r"gear is 4, .* 1 to 3"):
        run_steps(Gearbox)
    run_steps(Gearbox, drop=("gear",))


def test_predict_and_wrap_reject_a_category_outside_its_space():
    agent, dropping_agent = (
        train_small_agent(lambda: Gearbox(length=2), drop=drop, **UNTRAINED)
        for drop in ([], ["gear"])
    )
    for gear in (0, 4, 1.5):
        obs = {"gear": [3, gear], "speed": np.zeros((2, 1))}
        with pytest.raises(UsageError, match=f"gear is {gear}, "):
            agent.predict(obs)
        dropping_agent.predict(obs)
    env = agent.wrap(Gearbox())
    env.reset(), env.step(0), env.step(0)
    with pytest.raises(SimulatorError, match="gear is 4"):
        env.step(0)


def test_a_dropped_key_may_have_an_unsupported_space(tmp_path):
    def make_env():
        task = spaces.Dict(mission=spaces.Text(5), level=spaces.Discrete(2))
        return ProbeEnv(spaces.Dict(task=task, x=spaces.Box(-1, 1, (1,))))

    with pytest.raises(UsageError, match=r"--drop task\.mission"):
        train_small_agent(make_env)
    train_small_agent(make_env, drop=["task.mission"], **UNTRAINED).save(tmp_path)
    agent = endorl.load(tmp_path)
    assert agent.signals == ["task.level", "x"]
    assert agent.predict(make_env().reset()[0])[0] in (0, 1)
    assert agent.wrap(make_env()).reset()[0].shape == (3,)
    assert endorl.evaluate(agent, make_env, episodes=1).returns.tolist() == [10]


def make_same_step_env():
    return SyncVectorEnv([CounterEnv] * 2, autoreset_mode="SameStep")


def test_reads_final_observations_from_a_list_of_infos():
    step = run_steps(wrappers.vector.DictInfoToList(make_same_step_env()), 3)[-1]
    assert (step.final_obs.tolist(), step.obs.tolist()) == ([[3], [3]], [[0], [0]])


def test_names_a_missing_final_obs():
    class ClearInfo(gym.vector.VectorWrapper):
        def step(self, actions):
            return *self.env.step(actions)[:-1], {"other": np.zeros(2)}

    with pytest.raises(SimulatorError, match=r"^Environment 0 .* no 'final_obs'"):
        run_steps(ClearInfo(make_same_step_env()))


def test_rejects_an_asynchronous_envpool():
    with pytest.raises(UsageError, match="batch_size=1 differs from num_envs=2"):
        run_steps("CartPole-v1", backend="envpool", keywords={"batch_size": 1})


def test_does_not_report_an_unreadable_result_as_an_exception_of_the_environment():
    class FourValues(ProbeEnv):
        def step(self, action):
            return super().step(action)[:4]

    with pytest.raises(SimulatorError, match=r"adapter cannot read the result of step\(\)"):
        run_steps(FourValues)


@pytest.mark.filterwarnings("error:.*precision lowered")
@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1"])
def test_envpool_neither_warns_nor_changes_the_warning_filters(env_id):
    pytest.importorskip("envpool")
    expected = list(warnings.filters)
    run_steps(env_id, backend="envpool")
    assert warnings.filters == expected
