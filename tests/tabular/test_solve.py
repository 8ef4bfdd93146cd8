from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from endorl import EndorlError
from endorl.tabular import ExoMdp, Mdp, TabularEnv, solve

MDP = replace(Mdp.random(3, 2, seed=0), ends=[[0.1, 0.3], [0.0, 0.2], [0.5, 0.1]])
UNIFORM = np.full((3, 2), 0.5)


def test_single_state_value_is_a_geometric_series():
    mdp = Mdp([[[1.0], [1.0]]], [[1.0, 3.0]], [1.0])
    assert solve(mdp, [[0.5, 0.5]], gamma=0.9).v == pytest.approx([2 / (1 - 0.9)])
    assert solve(mdp, gamma=0.5, horizon=3).v[:, 0] == pytest.approx([5.25, 4.5, 3])


def test_optimal_values_match_enumeration_and_a_long_horizon():
    all_values = [solve(MDP, np.eye(2)[list(actions)]).v for actions in product(range(2), repeat=3)]
    np.testing.assert_allclose(solve(MDP).v, np.max(all_values, axis=0))
    np.testing.assert_allclose(solve(MDP, horizon=500).q[0], solve(MDP).q)


def test_mean_episode_return_matches_the_solved_value():
    env, rng, returns = TabularEnv(MDP, 4), np.random.default_rng(0), np.zeros(4_000)
    check_env(env, skip_render_check=True)
    env.reset(seed=0)
    for episode in range(len(returns)):
        env.reset()
        done = False
        while not done:
            _, reward, *flags, _ = env.step(rng.integers(2))
            returns[episode], done = returns[episode] + reward, any(flags)
    expected = MDP.start @ solve(MDP, UNIFORM, horizon=4).v[0]
    assert returns.mean() == pytest.approx(expected, abs=4 * returns.std() / len(returns) ** 0.5)


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (
            lambda: replace(MDP, transitions=0.9 * MDP.transitions),
            r"transitions\[0, 0\] sums to 0.9",
        ),
        (lambda: replace(MDP, start=[0.5, 0.2, 0.2]), "start sums to 0.9. Probabilities must sum"),
        (lambda: replace(MDP, start=[1.5, -0.5, 0]), r"start\[1\] is -0.5"),
        (lambda: replace(MDP, start=[1.0]), r"shape \(3,\)"),
        (lambda: replace(MDP, rewards=np.nan * MDP.rewards), "must be finite"),
        (lambda: replace(MDP, rewards=[[1, 2], [3]]), "array of numbers"),
        (lambda: replace(MDP, ends=2), "between 0 and 1"),
        (lambda: solve(MDP, np.ones((3, 2))), r"policy\[0\] sums to 2"),
        (lambda: solve(MDP, horizon=0), "horizon"),
        (lambda: solve(MDP, gamma=1.5), "gamma"),
        (lambda: solve(replace(MDP, ends=0), UNIFORM), "never terminates"),
        (lambda: ExoMdp(MDP, MDP), "has 2 actions"),
        (lambda: ExoMdp.random(1_000, 1_000, 2).joint(), "would need about"),
    ],
)
def test_rejects_invalid_arguments(invalid_call, message):
    with pytest.raises(EndorlError, match=message):
        invalid_call()
