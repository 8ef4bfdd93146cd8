import gymnasium as gym
import jax
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import endorl
from endorl.adapters.factory import open_env
from endorl.envs.latent_jax_env import LatentEnvState
from endorl.envs.registry import TOY_TASKS
from endorl.envs.toy import BLOCK_SIZE, HORIZON, ToyConfig, ToyEnv, ToySystem
from endorl.envs.toy_jax import ToyJaxEnv, sample_uniform_episodes


def run_actions(env, actions):
    _, info = env.reset(seed=0)
    steps = [env.step(action) for action in actions]
    infos = [info, *(step[4] for step in steps)]
    return np.array([info[endorl.TRUTH_KEY]["state"] for info in infos]), steps


@pytest.mark.filterwarnings("ignore:.*infinity")
@pytest.mark.parametrize("task", TOY_TASKS)
def test_gymnasium_and_jax_episodes_agree(task):
    check_env(gym.make(task).unwrapped, skip_render_check=True)
    actions = np.arange(HORIZON) % 4
    states, steps = run_actions(gym.make(task), actions)
    env, env_state = (
        ToyJaxEnv(mixing=TOY_TASKS[task]),
        LatentEnvState(jax.numpy.array(states[0]), 0),
    )
    for action, (obs, reward, _, truncated, _) in zip(actions, steps, strict=True):
        jax_obs, env_state, jax_reward, _, _ = env.step_env(
            jax.random.key(0), env_state, action, env.default_params
        )
        np.testing.assert_allclose([*jax_obs, jax_reward], [*obs, reward], atol=1e-4)
        assert (
            truncated
            == env.is_truncated(env_state, env.default_params)
            == (env_state.time == HORIZON)
        )
    assert np.allclose(steps[-1][0], states[-1]) == (TOY_TASKS[task] == "identity")


def test_actions_affect_only_the_endogenous_block_and_exogenous_settings_only_the_other():
    states, _ = run_actions(ToyEnv(), [0, 1, 2])
    other_action_states, _ = run_actions(ToyEnv(), [3, 3, 3])
    other_seed_states, _ = run_actions(ToyEnv(exogenous_seed=1, exogenous_growth=1.1), [0, 1, 2])
    assert (other_action_states[-1] != states[-1]).tolist() == [True] * BLOCK_SIZE + [
        False
    ] * BLOCK_SIZE
    assert (other_seed_states[-1] != states[-1]).tolist() == [False] * BLOCK_SIZE + [
        True
    ] * BLOCK_SIZE
    norms = np.linalg.norm(other_seed_states.reshape(4, 2, BLOCK_SIZE), axis=-1)
    np.testing.assert_allclose(norms[-1] / norms[0], [1, 1.1**3], rtol=1e-4)


def test_return_minus_true_advantages_is_linear_in_the_initial_state():
    system = ToySystem.from_config(ToyConfig(system_seed=1))
    episodes, states = jax.device_get(sample_uniform_episodes(system, jax.random.key(0), 200))
    advantages = np.sum(
        states[..., :BLOCK_SIZE] @ system.compute_advantage_weights() * episodes.one_hot_action, -1
    )
    residual = np.sum(episodes.reward - advantages, axis=0)
    assert np.linalg.lstsq(states[0], residual)[1] < 1e-6 * np.sum(residual**2)


@pytest.mark.parametrize("scoring", [True, False])
def test_jax_task_reports_clean_reward_only_for_evaluation(scoring):
    env = open_env("endorl/ToyExoMDP-v0", num_envs=2, seed=0, backend="gymnax", scoring=scoring)
    state, first = env.reset()
    _, step = env.step(state, np.zeros((2, 1), np.int32))
    if scoring:
        exogenous = first.obs[:, BLOCK_SIZE:] @ ToyEnv().system.exogenous_reward
        np.testing.assert_allclose(step.reward - step.clean_reward, exogenous, atol=1e-5)
    else:
        assert step.clean_reward is None
