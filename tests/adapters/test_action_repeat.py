from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
from probe_envs import ProbeEnv, train_small_agent

import endorl
from endorl.adapters.action_repeat import EnvWrapperConfig
from endorl.adapters.factory import open_env
from endorl.core.actions import ActionLayout
from endorl.core.image_preprocessing import ImageConfig


class UnitRewardEnv(ProbeEnv):
    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, 1.0, *rest


def run_first_episode(env, action):
    """Return the first environment's rewards for one episode, and whether it terminated."""
    actions = np.tile(action, (env.num_envs, 1))
    with closing(env):
        env.reset()
        steps = [env.step(None, actions)[1]]
        while not (steps[-1].terminated | steps[-1].truncated)[0]:
            steps.append(env.step(None, actions)[1])
        assert env.step(None, actions)[1].first[0]
    return np.array([step.reward[0] for step in steps]), steps[-1].terminated[0]


@pytest.mark.parametrize("backend", ["gymnasium", "envpool"])
def test_action_repeat_sums_rewards_and_respects_episode_limits(backend):
    def run_pendulum(**control):
        options = {
            "num_envs": 3,
            "seed": 0,
            "backend": backend,
            "control": EnvWrapperConfig(**control),
        }
        return run_first_episode(open_env("Pendulum-v1", **options), [0.5])

    (single_rewards, _), (summed_rewards, terminated) = run_pendulum(), run_pendulum(repeat=3)
    np.testing.assert_allclose(
        summed_rewards, np.add.reduceat(single_rewards, range(0, 200, 3)), rtol=1e-5
    )
    assert not terminated
    rewards, terminated = run_pendulum(repeat=3, patience=12)
    assert (len(rewards), terminated) == (4, True)
    rewards, terminated = run_pendulum(repeat=3, time_limit=15)
    assert (len(rewards), terminated) == (5, False)


def test_action_repeat_accepts_a_reward_array_with_one_entry():
    source = gym.wrappers.TransformReward(UnitRewardEnv(), np.atleast_1d)
    env = open_env(source, num_envs=1, seed=0, control=EnvWrapperConfig(repeat=4))
    assert run_first_episode(env, [0])[0].tolist() == [4, 4, 2]


def test_vizdoom_frame_skip_respects_max_episode_steps():
    options = {"keywords": {"max_episode_steps": 40}, "control": EnvWrapperConfig(repeat=4)}
    env = open_env("VizdoomTakeCover-v1", num_envs=1, seed=0, image=ImageConfig(), **options)
    rewards, terminated = run_first_episode(env, [0])
    assert (rewards.tolist(), terminated) == ([4] * 10, False)


def test_reach_rescales_the_policy_range_and_keeps_the_bounds():
    actions = ActionLayout.from_space(gym.spaces.Box(0, 1, (2,))).with_reach((-1, 1, 0, 0.5))
    env_actions = actions.to_env(np.array([[-0.5, 1], [0.5, 9]]))
    np.testing.assert_allclose(env_actions, [[0, 0.5], [0.5, 1]])
    with pytest.raises(endorl.EndorlError, match="a lower and a higher number for each"):
        actions.with_reach((0, 1))


def test_rejects_action_repeat_for_a_vector_env():
    with pytest.raises(endorl.EndorlError, match=r"control\.repeat"):
        train_small_agent(gym.make_vec("CartPole-v1", 2), control={"repeat": 2})


def test_cap_clips_the_training_reward_and_not_the_logged_one():
    logged, settings = [], {"state": "all", "steps": 6_000, "control": {"cap": 0.5}}
    agent = train_small_agent(
        UnitRewardEnv, callback=lambda metrics, _: logged.append(metrics["reward"]), **settings
    )
    assert agent.value([0, 0]) == pytest.approx(0.5 / (1 - 0.9), rel=0.15)
    assert set(logged) == {1}
