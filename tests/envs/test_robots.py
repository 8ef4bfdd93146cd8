"""The MuJoCo robots among distractors, against Gymnasium's own robots."""

import gymnasium as gym
import numpy as np
import pytest

import endorl
from endorl.envs.registry import ROBOT_TASKS
from endorl.envs.robots import DistractedRobot

pytest.importorskip("mujoco")


def run_steps(env, step_count=5):
    """Return the observations, the rewards and the clean rewards under a constant action."""
    observations, rewards, clean_rewards = [env.reset(seed=3)[0]], [], []
    for _ in range(step_count):
        obs, reward, _, _, info = env.step(np.full(env.action_space.shape, 0.1))
        observations.append(obs)
        rewards.append(reward)
        clean_rewards.append(info[endorl.TRUTH_KEY]["clean_reward"])
    return np.array(observations), np.array(rewards), np.array(clean_rewards)


@pytest.mark.parametrize("task_id", [x for x in ROBOT_TASKS if "Windy" not in x])
def test_distractors_change_neither_the_robot_nor_its_clean_reward(task_id):
    expected_obs, expected_rewards, _ = run_steps(DistractedRobot(ROBOT_TASKS[task_id]["robot"]))
    obs, rewards, clean_rewards = run_steps(gym.make(task_id))
    np.testing.assert_array_equal(obs[:, : expected_obs.shape[1]], expected_obs)
    np.testing.assert_array_equal(clean_rewards, expected_rewards)
    assert np.array_equal(rewards, clean_rewards) == (task_id != "endorl/CrowdedHalfCheetah-v0")


@pytest.mark.parametrize(("noise_fraction", "expected_count"), [(0.9, 170), (0.98, 850)])
def test_noise_is_the_stated_fraction_of_the_signals(noise_fraction, expected_count):
    obs, _, _ = run_steps(gym.make("endorl/NoisyHalfCheetah-v0", noise_fraction=noise_fraction))
    assert obs.shape[1] == expected_count
    assert obs[:, 17:].std() == pytest.approx(1, abs=0.1)


def test_observed_wind_accelerates_the_robot_in_its_direction():
    calm, _, _ = run_steps(DistractedRobot("HalfCheetah"), 1)
    windy, _, _ = run_steps(gym.make("endorl/WindyHalfCheetah-v0"), 1)
    wind, velocity_change = windy[0, 17], windy[1, 8] - calm[1, 8]
    # Newton's second law, for half of gravity during one step of 0.05 s.
    assert velocity_change == pytest.approx(0.5 * 9.81 * 0.05 * wind, rel=0.5)


def test_creating_a_robot_writes_no_log_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    gym.make("endorl/NoisyHalfCheetah-v0").close()
    assert not list(tmp_path.iterdir())


def test_rejects_a_noise_fraction_of_one():
    with pytest.raises(endorl.EndorlError, match="noise_fraction=1"):
        gym.make("endorl/NoisyAnt-v0", noise_fraction=1)
