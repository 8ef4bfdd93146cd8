"""DQN, DDPG, CMA-ES and the replay buffer."""

from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from probe_envs import (
    ProbeEnv,
    SignMatchingEnv,
    SingleStateEnv,
    assert_same_run,
    create_crash_callback,
    train_small_agent,
)

import endorl
from endorl.algorithms.config import SacConfig
from endorl.algorithms.replay_buffer import ReplayBuffer, unpack_transitions
from endorl.algorithms.sac import build_sac
from endorl.core.trajectory import Trajectory, merge_rollouts
from endorl.maths.distributions import Gaussian
from endorl.networks.mlp import MlpFactory

BOX = spaces.Box(-1, 1, (1,))
ACTION_SPACES = {"dqn": spaces.Discrete(2), "ddpg": BOX, "sac": BOX, "cmaes": BOX}
OFF_POLICY_SETTINGS = {
    "hidden": (16,),
    "gamma": 0.9,
    "updates": 64,
    "minibatch": 64,
    "learning_rate": 3e-3,
}
FAST_SETTINGS = {
    "dqn": OFF_POLICY_SETTINGS,
    "ddpg": OFF_POLICY_SETTINGS,
    "sac": OFF_POLICY_SETTINGS | {"round_steps": 256},
    "cmaes": {"population": 8, "episodes": 1, "round_steps": 64},
}


class NoExogenousRewardEnv(SignMatchingEnv):
    def compute_reward(self, action):
        return super().compute_reward(action) - 3 * self.obs[1]


@pytest.mark.parametrize(
    ("algo", "state"),
    [*((x, "auto") for x in ACTION_SPACES), ("sac", "endogenous"), ("cmaes", "endogenous")],
)
def test_learns_to_match_the_sign_of_an_observation_and_reloads(algo, state, tmp_path):
    settings = {"algo": algo, "state": state, "encoder": {"hidden": (8,), "updates": 300}}
    settings |= FAST_SETTINGS
    env = partial(
        NoExogenousRewardEnv if algo == "cmaes" else SignMatchingEnv, actions=ACTION_SPACES[algo]
    )
    agent = train_small_agent(
        env, steps=12_000, explore_steps=2_000, recheck=False, out=tmp_path, **settings
    )
    observations = np.random.default_rng(0).standard_normal((200, 3))
    actions, recurrent_state = agent.predict(observations)
    assert np.mean((actions.ravel() > 0) == (observations[:, 0] > 0)) > 0.8
    assert recurrent_state is None
    np.testing.assert_array_equal(endorl.load(tmp_path).predict(observations)[0], actions)


@pytest.mark.parametrize(
    ("algo", "backend", "state"),
    [("dqn", "gymnasium", "auto"), ("cmaes", "gymnasium", "all"), ("cmaes", "gymnax", "all")],
)
def test_resumed_run_equals_uninterrupted_run(algo, backend, state, tmp_path):
    settings = {"steps": 5_000, "explore_steps": 1_000, "algo": algo, "backend": backend}
    settings |= FAST_SETTINGS
    train_small_agent("CartPole-v1", out=tmp_path / "uninterrupted", state=state, **settings)
    with pytest.raises(RuntimeError, match="power cut"):
        train_small_agent(
            "CartPole-v1",
            out=tmp_path / "resumed",
            state=state,
            callback=create_crash_callback(3_000),
            **settings,
        )
    endorl.train("CartPole-v1", out=tmp_path / "resumed", resume=True, progress=False)
    assert_same_run(tmp_path / "uninterrupted", tmp_path / "resumed")


@pytest.mark.parametrize("algo", ["dqn", "ddpg", "sac"])
def test_truncated_episodes_are_bootstrapped(algo):
    settings = {"algo": algo, algo: OFF_POLICY_SETTINGS | {"learning_rate": 0.03}, "state": "all"}
    agent = train_small_agent(
        lambda: SingleStateEnv(actions=ACTION_SPACES[algo]), steps=10_000, **settings
    )
    assert agent.value(np.zeros(2)) == pytest.approx(1 / (1 - 0.9), abs=0.3)


def test_sac_resumes_exactly_and_exports(tmp_path):
    pytest.importorskip("onnxruntime")
    settings = {"algo": "sac", "state": "all", "steps": 2_000} | FAST_SETTINGS
    train_small_agent("Pendulum-v1", out=tmp_path / "uninterrupted", **settings)
    stop = {"out": tmp_path / "resumed", "callback": lambda metrics, _: metrics["step"] < 1_400}
    train_small_agent("Pendulum-v1", **stop, **settings)
    agent = endorl.train("Pendulum-v1", out=tmp_path / "resumed", resume=True, progress=False)
    assert_same_run(tmp_path / "uninterrupted", tmp_path / "resumed")
    assert endorl.export(agent, tmp_path / "agent.onnx") < 1e-4


def test_recent_transitions_are_sampled_in_proportion_to_their_rank():
    # The buffer has wrapped around, so row 1 is the newest and row 2 the oldest.
    buffer = ReplayBuffer(np.arange(4.0)[:, None], np.array(6))
    rows = buffer.sample((40_000,), np.random.default_rng(0), prefer_recent=True)
    frequencies = np.bincount(rows[:, 0].astype(int)) / len(rows)
    assert frequencies == pytest.approx(np.array([5, 7, 1, 3]) / 16, abs=0.01)


def test_dqn_learns_multi_discrete_actions_and_samples_epsilon_greedily():
    class MultiDiscreteEnv(SignMatchingEnv):
        def compute_reward(self, action):
            return float(action[0] == (self.obs[0] > 0)) + float(action[1] == 2)

    settings = {
        "algo": "dqn",
        "dqn": OFF_POLICY_SETTINGS | {"gamma": 0, "epsilon": 0.3},
        "state": "all",
    }
    agent = train_small_agent(
        lambda: MultiDiscreteEnv(actions=spaces.MultiDiscrete([2, 3])), steps=4_000, **settings
    )
    assert agent.predict([[-1.0, 0, 0], [1.0, 0, 0]])[0].tolist() == [[0, 2], [1, 2]]
    sampled = agent.predict(np.ones((4_000, 3)), deterministic=False)[0]
    assert np.bincount(sampled[:, 1]) / 4_000 == pytest.approx([0.1, 0.1, 0.8], abs=0.03)


def test_cmaes_truncates_unfinished_episodes_at_max_steps():
    logged, cmaes = [], FAST_SETTINGS["cmaes"] | {"max_steps": 30}
    settings = {"algo": "cmaes", "cmaes": cmaes, "callback": lambda m, _: logged.append(m)}
    agent = train_small_agent(lambda: ProbeEnv(length=10**9), state="all", **settings)
    assert {m["mean_fitness"] for m in logged if "mean_fitness" in m} == {32}
    with pytest.raises(endorl.EndorlError, match="no critic"):
        agent.value(np.zeros(2))


def make_random_trajectory(rng, step_count=12, num_envs=3):
    """Return a trajectory whose observations are unique, with random episode ends."""
    done = rng.random((step_count, num_envs)) < 0.3
    for step in range(1, step_count):
        done[step] &= ~done[step - 1]
    terminated = done & (rng.random(done.shape) < 0.5)
    first = np.zeros((step_count + 1, num_envs), bool)
    first[0], first[2:] = True, done[:-1]
    obs = np.arange(first.size, dtype=np.float32).reshape(*first.shape, 1)
    reward = np.float32(rng.normal(size=done.shape))
    return Trajectory(obs, first, obs[:-1], reward, terminated, done & ~terminated)


@given(st.integers(0, 2**31))
def test_n_step_transitions_match_a_reference_loop(seed):
    trajectory, expected = make_random_trajectory(np.random.default_rng(seed)), []
    for step, env_index in np.argwhere(trajectory.valid):
        end, total, discount = step, 0.0, 1.0
        while end < min(step + 3, 12) and trajectory.valid[end, env_index]:
            total += discount * trajectory.reward[end, env_index]
            discount, end = discount * 0.9 * (not trajectory.terminated[end, env_index]), end + 1
        expected.append((trajectory.obs[end, env_index, 0], total, discount))
    buffer = ReplayBuffer.empty().insert(trajectory, 3, 0.9, capacity=100)
    transitions = unpack_transitions(buffer.rows[: buffer.inserted_count], 1)
    np.testing.assert_allclose(
        np.c_[transitions.next_obs, transitions.reward, transitions.discount], expected, atol=1e-5
    )


def test_full_replay_buffer_keeps_the_newest_transitions():
    trajectory = make_random_trajectory(np.random.default_rng(0))
    buffer = ReplayBuffer.empty().insert(trajectory._replace(obs=-trajectory.obs), 1, 0.9, 10)
    buffer = buffer.insert(trajectory, 1, 0.9, capacity=10)
    sampled_obs = buffer.sample((500,), np.random.default_rng(0))[:, 0]
    assert set(sampled_obs) == set(trajectory.obs[:-1][trajectory.valid][-10:, 0])


@given(st.integers(0, 2**31), st.integers(1, 11))
def test_concatenating_rollouts_preserves_the_set_of_transitions(seed, split_index):
    original = make_random_trajectory(np.random.default_rng(seed))
    prefix = Trajectory(
        *(x[: split_index + 1] for x in original[:2]), *(x[:split_index] for x in original[2:])
    )
    concatenated = merge_rollouts([prefix, Trajectory(*(x[split_index:] for x in original))])

    def list_transitions(trajectory):
        obs = trajectory.obs[..., 0]
        fields = obs[:-1], obs[1:], trajectory.first[:-1], *trajectory[3:]
        return sorted(zip(*(x[trajectory.valid].tolist() for x in fields), strict=True))

    assert list_transitions(concatenated) == list_transitions(original)


@pytest.mark.parametrize(
    ("actions", "settings", "message"),
    [
        (BOX, {"algo": "dqn"}, "dqn requires discrete actions.*one of ppo, sac, ddpg"),
        (spaces.Discrete(2), {"algo": "ddpg"}, "ddpg requires Box actions.*one of ppo, dqn, cmaes"),
        (spaces.Box(-np.inf, np.inf, (1,)), {"algo": "ddpg"}, "infinite bounds.*one of ppo, cmaes"),
        (
            BOX,
            {"algo": "ddpg", "steps": 10**12, "ddpg": {"capacity": 10**12}},
            "Lower --ddpg.capacity",
        ),
        (BOX, {"algo": "cmaes", "cmaes": {"hidden": (64, 64)}}, "CMA-ES takes up to"),
        (BOX, {"asr": {"imagined": 2}}, "need --state asr"),
    ],
)
def test_invalid_settings_are_rejected_before_the_first_step(actions, settings, message):
    env = ProbeEnv(actions=actions)
    with pytest.raises(endorl.EndorlError, match=message):
        train_small_agent(env, **settings)
    assert env.total_steps == 0


def test_sac_lengthens_its_returns_while_its_buffer_holds_a_termination():
    config = SacConfig(gamma=0.5, capacity=16, hidden=(4,))
    algorithm = build_sac(config, Gaussian(1), MlpFactory((4,)))
    zeros, is_last = np.zeros((8, 1), np.float32), np.arange(8)[:, None] == 7
    obs, first = np.zeros((9, 1, 1), np.float32), np.arange(9)[:, None] == 0
    ongoing = Trajectory(obs, first, obs[1:], zeros, zeros > 0, zeros > 0)
    rollouts = [ongoing, ongoing._replace(terminated=is_last), ongoing, ongoing, ongoing]
    state, discounts = algorithm.init(1, np.random.default_rng(0)), []
    for index, rollout in enumerate(rollouts):
        state = algorithm.add_experience(state, rollout)
        discounts.append(unpack_transitions(state.replay.rows, 1).discount[8 * index % 16])
    assert discounts == [0.5, 0.5**3, 0.5**3, 0.5**3, 0.5]
