import gymnasium as gym
import jax
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from hypothesis import given
from hypothesis import strategies as st

import endorl
from endorl.envs.latent_jax_env import LatentJaxEnv
from endorl.envs.registry import STRUCTURED_TASKS
from endorl.envs.structured import StructuredConfig, StructuredEnv, StructuredSystem


@given(st.integers(0, 2**31), st.integers(1, 5), st.integers(0, 3))
def test_only_relevant_and_exogenous_states_are_reward_ancestors(seed, relevant, exogenous):
    config = StructuredConfig(system_seed=seed, relevant=relevant, exogenous=exogenous)
    graph = StructuredSystem.from_config(config).graph
    assert (
        graph.find_sufficient_states().tolist() == (np.arange(10) < relevant + exogenous).tolist()
    )
    assert not graph.action_to_state[:, relevant : relevant + exogenous].any()


@pytest.mark.parametrize("nonlinear", [False, True])
def test_graph_matches_the_jacobian_sparsity(nonlinear):
    system = StructuredSystem.from_config(StructuredConfig(exogenous=2, nonlinear=nonlinear))

    def step(state, action):
        next_state, clean_reward, exogenous_reward, _ = system.step(state, action, np.zeros(42))
        return next_state, clean_reward + exogenous_reward

    state_jacobians, reward_jacobians = jax.jacobian(step, (0, 1))(np.full(10, 0.3), np.ones(2))
    np.testing.assert_equal(
        [np.array(x.T != 0) for x in (*state_jacobians, *reward_jacobians)], system.graph[:4]
    )


@pytest.mark.filterwarnings("ignore:.*infinity")
@pytest.mark.parametrize("task", [*STRUCTURED_TASKS, "endorl/HiddenCartPole-v0"])
def test_gymnasiums_checker_passes(task):
    check_env(gym.make(task).unwrapped, skip_render_check=True)


@pytest.mark.parametrize("task", STRUCTURED_TASKS)
def test_jax_and_numpy_agree(task):
    settings = STRUCTURED_TASKS[task] | {"noise": 0.0, "sensor_noise": 0.0, "discrete": True}
    gymnasium_env, env, key = (
        gym.make(task, **settings),
        LatentJaxEnv(StructuredEnv(**settings)),
        jax.random.key(0),
    )
    _, state = env.reset_env(key, env.default_params)
    gymnasium_env.reset(seed=0)
    step = jax.jit(lambda state, action: env.step_env(key, state, action, env.default_params))
    action = np.ones(gymnasium_env.action_space.shape, int)[()]
    for _ in range(12):
        obs, state, *reward_and_terminated, _ = step(state, action)
        expected = gymnasium_env.step(action)
        np.testing.assert_allclose(obs, expected[0], atol=1e-4)
        np.testing.assert_allclose(reward_and_terminated, expected[1:3], rtol=1e-4)


def test_crossing_rewards_green_and_can_terminate_on_red():
    env, rows = gym.make("endorl/Crossing-v0").unwrapped, []
    for seed in range(300):
        light = env.reset(seed=seed)[1][endorl.TRUTH_KEY]["state"][0]
        rows.append((light > 0, *env.step(1)[1:3]))
    assert set(rows) == {(True, 1, False), (False, -1, False), (False, -1, True)}


def test_hidden_cartpole_renders():
    with gym.make("endorl/HiddenCartPole-v0", render_mode="rgb_array") as env:
        env.reset()
        assert env.render().shape == (400, 600, 3)
