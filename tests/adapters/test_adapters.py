import multiprocessing

import gymnasium as gym
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from probe_envs import (
    CounterEnv,
    CrashingEnv,
    NanObservationEnv,
    ProbeEnv,
    SignMatchingEnv,
    train_small_agent,
)

import endorl
from endorl.adapters.factory import open_env
from endorl.core.errors import SimulatorError, UsageError
from endorl.discovery.design_matrix import DesignMatrix
from endorl.discovery.transitions import Transitions
from endorl.rollout.collect import reset_rollout
from endorl.training.exploration import collect_random_rollout, select_all_signals
from endorl.training.schedule import RolloutSchedule, StepCounters


def make_jax_counter(length, nan_step=-1):
    environment = pytest.importorskip("gymnax.environments.environment")
    gymnax_spaces = pytest.importorskip("gymnax.environments.spaces")

    class JaxCounter(environment.Environment):
        def __init__(self, length, nan_step=-1):
            self.length, self.nan_step = length, nan_step

        @property
        def default_params(self):
            return environment.EnvParams(max_steps_in_episode=self.length)

        def reset_env(self, key, params):
            return jnp.zeros(1), environment.EnvState(time=0)

        def step_env(self, key, state, action, params):
            time = jnp.asarray(state.time + 1)
            obs = jnp.full(1, jnp.where(time == self.nan_step, jnp.nan, time))
            terminated = (time == 3) & (self.nan_step < 0)
            return obs, environment.EnvState(time=time), time.astype(float), terminated, {}

        def observation_space(self, params):
            return gymnax_spaces.Box(0, 100, (1,))

        def action_space(self, params):
            return gymnax_spaces.Discrete(2)

    return JaxCounter(length, nan_step)


def make_sb3_vec_env(factories):
    # It depends on PyTorch, so only `.[peers]` and `.ci/run` install it.
    return pytest.importorskip("stable_baselines3.common.vec_env").DummyVecEnv(factories)


def create_counter_sources(length):
    factories = [lambda: CounterEnv(length=length)] * 2
    vector_sources = {
        mode.name: lambda mode=mode: SyncVectorEnv(factories, autoreset_mode=mode)
        for mode in AutoresetMode
    }
    other_sources = {"factory": factories[0], "sb3": lambda: make_sb3_vec_env(factories)}
    return vector_sources | other_sources | {"gymnax": lambda: make_jax_counter(length)}


def collect_transitions(source, rollout_count=6, **options):
    """Collect rollouts of seven steps, whose boundaries fall at every offset in an episode."""
    env = open_env(source, num_envs=2, seed=0, **options)
    schedule, counters, trajectories = RolloutSchedule(env, 10_000, 14, 0), StepCounters(), []
    rollout_state = reset_rollout(env, select_all_signals(env))
    for _ in range(rollout_count):
        rollout_state, trajectory = collect_random_rollout(schedule, counters, rollout_state)
        counters, trajectory = schedule.count_rollout(counters, trajectory)
        trajectories.append(trajectory)
    env.close()
    transitions = Transitions.from_recordings([trajectories], env.actions, 10_000)
    return (
        counters,
        trajectories,
        DesignMatrix(transitions, [*env.observations.levels, *env.actions.levels]),
    )


@pytest.mark.parametrize("kind", create_counter_sources(2))
@pytest.mark.parametrize(
    ("length", "expected_episode"),
    [
        (2, [(0, 1, 1, False), (1, 2, 2, False)]),
        (9, [(0, 1, 1, False), (1, 2, 2, False), (2, 3, 3, True)]),
    ],
)
def test_every_adapter_yields_the_same_transitions(kind, length, expected_episode):
    counters, trajectories, design_matrix = collect_transitions(
        create_counter_sources(length)[kind]
    )
    obs, next_obs = design_matrix.get_observation_pairs()
    transitions = list(
        zip(obs[:, 0], next_obs[:, 0], design_matrix.reward, design_matrix.terminated, strict=True)
    )
    assert len(transitions) == counters.step >= 56
    assert transitions == (expected_episode * 99)[: counters.step // 2] * 2
    assert design_matrix.age.tolist() == obs[:, 0].tolist()
    truncation_count = sum(trajectory.truncated.sum() for trajectory in trajectories)
    assert truncation_count == (next_obs[:, 0] == length).sum()


def test_no_envpool_transition_crosses_a_reset():
    _, _, design_matrix = collect_transitions("CartPole-v1", rollout_count=30, backend="envpool")
    obs, next_obs = design_matrix.get_observation_pairs()
    assert design_matrix.terminated.sum() > 5
    np.testing.assert_allclose(next_obs[:, 0], obs[:, 0] + 0.02 * obs[:, 1], atol=1e-6)
    assert (design_matrix.terminated == (np.abs(next_obs[:, 2]) > np.radians(12))).all()
    assert (design_matrix.reward == 1).all()


def test_statistics_exclude_reset_steps():
    logged = []
    agent = train_small_agent(
        CounterEnv, steps=768, state="all", callback=lambda metrics, _: logged.append(metrics)
    )
    assert agent.selection.moments.mean[0] == pytest.approx(1)
    assert {(m["return"], m["episode_length"], m["reward"]) for m in logged} == {(6, 3, 2)}


class ReusedBufferEnv(SignMatchingEnv):
    def compute_observation(self):
        self.buffer = getattr(self, "buffer", np.zeros(3, np.float32))
        self.buffer[:] = super().compute_observation()
        return self.buffer


@pytest.mark.parametrize(
    "wrap", [lambda factory: factory, lambda factory: SyncVectorEnv([factory] * 4, copy=False)]
)
def test_an_overwritten_observation_buffer_does_not_change_training(wrap):
    copied, reused = (
        train_small_agent(wrap(factory), state="all")
        for factory in (SignMatchingEnv, ReusedBufferEnv)
    )
    assert copied.value(np.ones(3)) == reused.value(np.ones(3))


def test_rejects_a_factory_that_returns_one_instance():
    shared = ProbeEnv()
    with pytest.raises(UsageError, match="same environment twice"):
        train_small_agent(lambda: gym.Wrapper(shared))
    assert shared.total_steps == 0


@pytest.mark.parametrize(
    ("source", "name"),
    [(NanObservationEnv, r"obs\[1\]"), (lambda: make_jax_counter(99, nan_step=37), r"obs\[0\]")],
)
@pytest.mark.parametrize("state", ["auto", "all"])
def test_reports_the_signal_and_step_of_a_nan(source, name, state):
    with pytest.raises(SimulatorError, match=f"{name} is nan at step 37"):
        train_small_agent(source, state=state)


@pytest.mark.filterwarnings("ignore")
def test_a_crash_leaves_the_last_checkpoint_and_no_child_process(tmp_path):
    with pytest.raises(SimulatorError, match=r"step 201.*the valve is stuck"):
        train_small_agent(
            lambda: AsyncVectorEnv([CrashingEnv] * 4, context="spawn"), state="all", out=tmp_path
        )
    assert not multiprocessing.active_children()
    assert endorl.load(tmp_path).predict(np.zeros(2))[0] in (0, 1)


class WrongShapeEnv(ProbeEnv):
    def compute_observation(self):
        return np.zeros(1)


def test_rejects_an_observation_whose_shape_differs_from_its_space():
    with pytest.raises(
        SimulatorError, match=r"shape \(1,\), but its observation_space has shape \(2,\)"
    ):
        train_small_agent(WrongShapeEnv)


def test_stable_baselines3_can_evaluate_an_agent():
    evaluation = pytest.importorskip("stable_baselines3.common.evaluation")
    agent = train_small_agent(lambda: make_sb3_vec_env([CounterEnv] * 4), state="all")
    assert evaluation.evaluate_policy(agent, make_sb3_vec_env([CounterEnv] * 2), warn=False) == (
        6,
        0,
    )


def test_closes_only_environments_that_endorl_created():
    user_env, created = ProbeEnv(), []
    train_small_agent(user_env, steps=256, state="all")
    train_small_agent(lambda: created.append(ProbeEnv()) or created[-1], steps=256, state="all")
    assert not user_env.closed
    assert [env.closed for env in created] == [True] * 4
