import jax
import numpy as np
import pytest
from probe_envs import SignMatchingEnv, train_small_agent

import endorl
from endorl.tabular import ExoMdp, TabularEnv, solve


def compute_relative_error(actual, expected):
    return np.linalg.norm(np.subtract(actual, expected)) / np.linalg.norm(expected)


def test_skill_and_luck_agree_with_dynamic_programming_at_every_step():
    mdp, time = ExoMdp.random(3, 3, 3, seed=5).joint(), np.arange(6)
    agent = train_small_agent(lambda: TabularEnv(mdp, len(time)), state="all")
    features = jax.vmap(agent.representation.features)(np.arange(9.0)[:, None])
    policy = jax.nn.softmax(
        jax.vmap(agent.networks.policy.compute_distribution_parameters)(features)
    )
    solution = solve(mdp, policy, horizon=len(time))
    result = endorl.evaluate(agent, lambda: TabularEnv(mdp, len(time)), explain=True)
    actual, expected = [], []
    for episode, episode_return in zip(result.explanations, result.returns, strict=True):
        states, actions = episode.observations[:, 0].astype(int), episode.actions
        mean_next = np.sum(mdp.transitions[states, actions][:-1] * solution.v[1:], axis=1)
        luck = np.append(solution.v[time, states][1:] - mean_next, 0)
        expected.append(
            ([solution.v[0, states[0]]], solution.advantage[time, states, actions], luck)
        )
        actual.append(([episode.start_value], episode.skill, episode.luck))
        assert np.concatenate(actual[-1]).sum() == pytest.approx(episode_return, abs=1e-4)
    for estimate, exact in zip(zip(*actual, strict=True), zip(*expected, strict=True), strict=True):
        assert compute_relative_error(estimate, exact) < 0.12


def test_exogenous_reward_counts_as_luck_and_explain_does_not_change_the_episodes():
    agent = train_small_agent(SignMatchingEnv, steps=3_000)
    assert agent.signals == ["obs[0]"]
    result = endorl.evaluate(agent, SignMatchingEnv, episodes=3, explain=True, explain_steps=20_000)
    np.testing.assert_array_equal(
        result.returns, endorl.evaluate(agent, SignMatchingEnv, episodes=3).returns
    )
    # The exogenous reward is observed one step before it is received, so that step has the luck.
    luck = [episode.luck[:-1] for episode in result.explanations]
    exogenous_rewards = [3 * episode.observations[1:, 1] for episode in result.explanations]
    assert compute_relative_error(luck, exogenous_rewards) < 0.25
