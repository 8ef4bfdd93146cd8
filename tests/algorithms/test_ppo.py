"""PPO, trained end to end on probe environments."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from probe_envs import ProbeEnv, SignMatchingEnv, SingleStateEnv, train_small_agent

import endorl


@pytest.mark.parametrize("advantage", ["gae", "dae"])
def test_truncated_episodes_are_bootstrapped(advantage):
    agent = train_small_agent(
        SingleStateEnv, steps=12_000, state="all", advantage=advantage, ppo={"gamma": 0.9}
    )
    assert agent.value(np.zeros(2)) == pytest.approx(1 / (1 - 0.9), abs=0.3)


def test_termination_takes_precedence_over_truncation():
    agent = train_small_agent(
        lambda: SingleStateEnv(True), steps=6_000, state="all", ppo={"gamma": 0.9, "lam": 1}
    )
    returns = [(1 - 0.9**remaining) / (1 - 0.9) for remaining in range(1, 6)]
    assert agent.value(np.zeros(2)) == pytest.approx(np.mean(returns), abs=0.2)


@pytest.mark.parametrize("advantage", ["gae", "dae"])
@pytest.mark.parametrize("actions", [spaces.Discrete(2), spaces.Box(-1, 1, (1,))])
def test_learns_to_match_the_sign_of_an_observation(actions, advantage):
    agent = train_small_agent(
        lambda: SignMatchingEnv(actions=actions), steps=6_000, advantage=advantage
    )
    (negative_action, positive_action), _ = agent.predict(np.array([[-1.0, 0, 0], [1.0, 0, 0]]))
    assert positive_action - negative_action > 0.9


class RewardOffsetEnv(SignMatchingEnv):
    def compute_reward(self, action):
        return super().compute_reward(action) - 3 * self.obs[1] + 10_000


def test_learns_policy_and_value_despite_large_reward_offset():
    agent = train_small_agent(RewardOffsetEnv, steps=3_000, state="all", ppo={"gamma": 0.9})
    observations = np.random.default_rng(0).standard_normal((200, 3))
    assert np.mean(agent.predict(observations)[0] == (observations[:, 0] > 0)) > 0.9
    assert agent.value(np.zeros(3)) == pytest.approx(10_000 / (1 - 0.9), abs=20)


@pytest.mark.parametrize("backend", ["gymnasium", "envpool", "gymnax"])
def test_defaults_learn_cartpole_on_every_backend(backend):
    agent = endorl.train("CartPole-v1", steps=40_000, backend=backend, progress=False)
    assert endorl.evaluate(agent, "CartPole-v1", episodes=5).returns.mean() > 300


@pytest.mark.parametrize(
    ("observations", "actions", "names"),
    [
        (spaces.Discrete(5, start=2), spaces.Discrete(3, start=-1), ["obs"]),
        (spaces.MultiBinary(2), spaces.MultiDiscrete([[2], [3]]), ["obs[0]", "obs[1]"]),
        (
            spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 255, (1,), np.uint8)]),
            spaces.MultiBinary(3),
            ["obs[0]", "obs[1]"],
        ),
        (
            spaces.Dict([("z", spaces.Discrete(4)), ("a", spaces.Dict(b=spaces.Box(0, 1, (2,))))]),
            spaces.Box(np.float32([0, -np.inf, 2]), np.float32([100, np.inf, 2])),
            ["z", "a.b[0]", "a.b[1]"],
        ),
    ],
)
def test_trains_and_predicts_on_every_space_type(observations, actions, names):
    agent = train_small_agent(lambda: ProbeEnv(observations, actions), steps=2_600)
    assert [signal.name for signal in agent.relevance.signals] == names
    for deterministic in (True, False):
        assert actions.contains(
            agent.predict(observations.sample(), deterministic=deterministic)[0]
        )
    batch = gym.vector.utils.batch_space(observations, 3).sample()
    assert gym.vector.utils.batch_space(actions, 3).contains(agent.predict(batch)[0])


@pytest.mark.parametrize("advantage", ["gae", "dae"])
def test_losses_are_finite_with_an_odd_rollout_size(advantage):
    losses = []
    train_small_agent(
        SignMatchingEnv(),
        steps=260,
        state="all",
        advantage=advantage,
        ppo={"round_steps": 65},
        callback=lambda metrics, _: losses.append([metrics["actor_loss"], metrics["critic_loss"]]),
    )
    assert len(losses) >= 4
    assert np.isfinite(losses).all()


def test_small_image_trains_as_a_vector_but_discovery_rejects_it():
    image = spaces.Box(0, 255, (48, 48, 1), np.uint8)
    agent = train_small_agent(lambda: ProbeEnv(image), steps=512, state="all")
    assert np.isfinite(agent.value(image.sample()))
    with pytest.raises(endorl.EndorlError, match="pixels are not signals"):
        endorl.discover(lambda: ProbeEnv(image))
