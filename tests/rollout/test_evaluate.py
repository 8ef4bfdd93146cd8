"""`endorl.evaluate`: episode sampling, limits and net returns."""

import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv
from probe_envs import ProbeEnv, SignMatchingEnv, train_small_agent

import endorl
from endorl.core.errors import UsageError


@pytest.fixture(scope="module")
def agent():
    return train_small_agent(ProbeEnv, steps=256, state="all")


def test_short_episodes_are_not_overrepresented(agent):
    env = SyncVectorEnv([lambda: ProbeEnv(length=5), lambda: ProbeEnv(length=500)])
    result = endorl.evaluate(agent, env, episodes=5)
    assert result.lengths.tolist() == result.returns.tolist() == [5, 500, 5, 500, 5]
    assert result.clean_returns is None


def test_a_nonterminating_episode_is_truncated_at_max_steps(agent):
    result = endorl.evaluate(agent, lambda: ProbeEnv(length=np.inf), episodes=2)
    assert result.lengths.tolist() == [10_000] * 2
    assert result.cut_short.all()


@pytest.mark.parametrize("backend", ["gymnasium", "envpool", "gymnax"])
def test_no_episode_is_repeated(backend):
    agent = train_small_agent("Pendulum-v1", steps=256, state="all")
    result = endorl.evaluate(agent, "Pendulum-v1", episodes=20, backend=backend)
    assert len(set(result.returns)) == 20
    assert (result.lengths == 200).all()


def test_the_net_return_excludes_the_exogenous_reward_variance():
    result = endorl.evaluate(train_small_agent(SignMatchingEnv, steps=6_000), SignMatchingEnv)
    assert result.net_returns.mean() == pytest.approx(10, abs=2)
    assert result.net_returns.std() < result.returns.std() / 4


def test_rejects_an_environment_with_other_spaces(agent):
    with pytest.raises(UsageError, match="other observations"):
        endorl.evaluate(agent, "CartPole-v1")
    with pytest.raises(UsageError, match="same action space"):
        endorl.evaluate(agent, ProbeEnv(actions=ProbeEnv.observation_space))
