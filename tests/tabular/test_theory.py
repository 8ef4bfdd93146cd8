"""The claims of Pan and Schölkopf (2023), and a counterexample for each assumption."""

from dataclasses import replace
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from endorl.advantages.estimators import Dae
from endorl.core.protocols import Experience
from endorl.maths.distributions import Categorical
from endorl.tabular import ExoMdp, Mdp, solve

sizes, seeds = st.integers(2, 4), st.integers(0, 2**32 - 1)
systems = st.builds(ExoMdp.random, sizes, sizes, sizes, seeds)
objectives = st.sampled_from([{"horizon": 5}, {"gamma": 0.9}, {"gamma": 0.7, "horizon": 3}])


def sample_policy(mdp, seed):
    states, actions = mdp.rewards.shape
    return np.random.default_rng(seed).dirichlet(np.ones(actions), states)


def compute_exogenous_range(table, system):
    """Return the largest range, over exogenous states, of an array over joint states."""
    return np.ptp(table.reshape(-1, len(system.exogenous.start), table.shape[-1]), axis=1).max()


def remove_exogenous_reward(system):
    exogenous = replace(system.exogenous, rewards=0 * system.exogenous.rewards)
    return replace(system, exogenous=exogenous)


@given(systems, objectives, seeds)
def test_lemma_1_advantage_is_independent_of_the_exogenous_reward(system, objective, seed):
    policy = sample_policy(system.joint(), seed)
    joint = solve(system.joint(), policy, **objective)
    reduced = solve(remove_exogenous_reward(system).joint(), policy, **objective)
    np.testing.assert_allclose(joint.advantage, reduced.advantage, atol=1e-9)
    assert not np.allclose(joint.q, reduced.q)


@given(systems, objectives, seeds)
def test_theorem_1_an_endogenous_policy_has_the_endogenous_advantage(system, objective, seed):
    policy = sample_policy(system.endogenous, seed)
    joint = solve(system.joint(), system.lift(policy), **objective)
    reduced = solve(system.endogenous, policy, **objective)
    np.testing.assert_allclose(joint.advantage, system.lift(reduced.advantage), atol=1e-9)


@given(systems, seeds)
def test_theorem_1_holds_with_a_constant_exogenous_termination_probability(system, seed):
    system = replace(system, exogenous=replace(system.exogenous, ends=0.2))
    policy = sample_policy(system.endogenous, seed)
    reduced = solve(system.endogenous, policy, gamma=0.8).advantage
    joint = solve(system.joint(), system.lift(policy)).advantage
    np.testing.assert_allclose(joint, system.lift(reduced), atol=1e-9)


@given(systems, objectives)
def test_the_optimal_endogenous_policy_is_optimal_for_the_joint_mdp(system, objective):
    policy = system.lift(solve(system.endogenous, **objective).policy)
    lifted, optimal = solve(system.joint(), policy, **objective), solve(system.joint(), **objective)
    np.testing.assert_allclose(lifted.v, optimal.v, atol=1e-9)


@given(systems, objectives, seeds)
def test_q_and_v_depend_on_the_exogenous_state(system, objective, seed):
    policy = system.lift(sample_policy(system.endogenous, seed))
    values = solve(system.joint(), policy, **objective)
    assert compute_exogenous_range(values.q, system) > 1e-4
    assert compute_exogenous_range(values.v[..., None], system) > 1e-4


def enumerate_episodes(mdp, policy, horizon):
    """Return states and actions with axes (episode, time), and each episode's probability."""
    states, actions = mdp.rewards.shape
    paths = np.array(list(product(range(states * actions), repeat=horizon)))
    s, a = np.divmod(paths, actions)
    transition_probs = mdp.transitions[s[:, :-1], a[:, :-1], s[:, 1:]].prod(axis=1)
    return s, a, mdp.start[s[:, 0]] * policy[s, a].prod(axis=1) * transition_probs


def minimise_equation_1(mdp, policy, horizon, *, constrained):
    """Solve least squares over every episode, for V(s_0) and a score per time, state and action."""
    s, a, weight = enumerate_episodes(mdp, policy, horizon)
    states, actions = policy.shape
    action_features = np.eye(actions)[a] - constrained * policy[s]
    scores = np.einsum("nts,nta->ntsa", np.eye(states)[s], action_features).reshape(len(s), -1)
    design = np.column_stack([np.eye(states)[s[:, 0]], scores]) * np.sqrt(weight)[:, None]
    solution = np.linalg.lstsq(design, mdp.rewards[s, a].sum(axis=1) * np.sqrt(weight))[0]
    fitted_scores = solution[states:].reshape(horizon, states, actions)
    return solution[:states], fitted_scores - constrained * np.sum(
        policy * fitted_scores, axis=-1, keepdims=True
    )


@given(seeds)
def test_the_minimiser_of_equations_1_and_2_is_the_true_value_and_advantage(seed):
    mdp = ExoMdp.random(2, 2, 2, seed).joint()
    policy = 0.1 + 0.8 * sample_policy(mdp, seed)
    truth = solve(mdp, policy, horizon=3)
    v, advantage = minimise_equation_1(mdp, policy, 3, constrained=True)
    np.testing.assert_allclose(v, truth.v[0], atol=1e-6)
    np.testing.assert_allclose(advantage, truth.advantage, atol=1e-6)
    _, unconstrained = minimise_equation_1(mdp, policy, 3, constrained=False)
    assert not np.allclose(unconstrained, truth.advantage, atol=0.01)


@pytest.mark.parametrize("length", [1, 3])
def test_dae_loss_gradient_vanishes_at_the_true_values_only(length):
    mdp = ExoMdp.random(2, 2, 2, seed=1).joint()
    policy = 0.1 + 0.8 * sample_policy(mdp, 1)
    truth = solve(mdp, policy, gamma=0.9, horizon=3)
    s, a, weight = enumerate_episodes(mdp, policy, 3)
    dae = Dae(distribution=Categorical((2,)), gamma=0.9, lam=0.8, segment_steps=length)

    def episode_loss(table, s, a):
        time, add_batch_axis = np.arange(3), lambda x: x[:, None]
        reward, behaviour = jnp.asarray(mdp.rewards)[s, a], jnp.log(policy)[s]
        steps = Experience(
            *map(
                add_batch_axis,
                (table[time, s], a[:, None], reward, time == 2, time >= 0, behaviour),
            )
        )
        target_features = jax.lax.stop_gradient(
            jnp.concatenate([steps.features, steps.features[:1]])
        )
        segments = jax.tree.map(
            lambda x: x.reshape(-1, length, *x.shape[2:]).swapaxes(0, 1),
            (steps, dae.compute_targets(target_features, steps)),
        )
        return dae.compute_advantages_and_loss(segments[0].features, *segments)[1]

    compute_gradient = jax.jit(
        jax.grad(lambda x: weight @ jax.vmap(episode_loss, (None, 0, 0))(x, s, a))
    )
    table = jnp.concatenate([truth.v[..., None], truth.advantage], axis=-1)
    assert abs(compute_gradient(table)).max() < 1e-6
    assert abs(compute_gradient(table.at[1, :, 1].add(0.5))).max() > 1e-3


SYSTEM = ExoMdp.random(3, 3, 2, seed=4)
POLICY = SYSTEM.lift(sample_policy(SYSTEM.endogenous, 4))


def assert_theorem_fails(mdp):
    """Assert that A depends on the exogenous state, and that no endogenous policy is optimal."""
    assert compute_exogenous_range(solve(mdp, POLICY, gamma=0.9).advantage, SYSTEM) > 0.1
    endogenous_policies = (
        SYSTEM.lift(np.eye(2)[list(actions)]) for actions in product(range(2), repeat=3)
    )
    best_endogenous_return = max(
        mdp.start @ solve(mdp, policy, gamma=0.9).v for policy in endogenous_policies
    )
    assert mdp.start @ solve(mdp, gamma=0.9).v > best_endogenous_return + 0.01


def test_advantage_depends_on_the_exogenous_state_if_the_policy_does():
    values = solve(SYSTEM.joint(), sample_policy(SYSTEM.joint(), 4), gamma=0.9)
    assert compute_exogenous_range(values.advantage, SYSTEM) > 0.1


def test_theorem_1_fails_with_coupled_transitions():
    # In exogenous state 0, the two actions swap their transitions.
    joint_mdp = SYSTEM.joint()
    is_swapped = (np.arange(9) % 3 == 0)[:, None, None]
    transitions = np.where(is_swapped, joint_mdp.transitions[:, ::-1], joint_mdp.transitions)
    # The reward depends on the state only, so actions matter only through transitions.
    rewards = SYSTEM.lift(np.array([[3.0, 3.0], [0.0, 0.0], [0.0, 0.0]]))
    assert_theorem_fails(replace(joint_mdp, transitions=transitions, rewards=rewards))


def test_theorem_1_fails_with_a_multiplicative_reward():
    factor = np.tile([[2.0], [-1.0], [0.5]], (3, 1))
    assert_theorem_fails(
        replace(SYSTEM.joint(), rewards=SYSTEM.lift(SYSTEM.endogenous.rewards) * factor)
    )


def test_theorem_1_and_lemma_1_fail_if_actions_terminate_episodes():
    # Action 1 terminates, which is optimal when the exogenous reward is persistently negative.
    exogenous = Mdp(np.eye(3)[:, None], [[5.0], [-5.0], [0.0]], np.ones(3) / 3)
    system = ExoMdp(replace(SYSTEM.endogenous, ends=np.tile([0.0, 1.0], (3, 1))), exogenous)
    assert_theorem_fails(system.joint())
    reduced = solve(remove_exogenous_reward(system).joint(), POLICY, gamma=0.9).advantage
    assert abs(solve(system.joint(), POLICY, gamma=0.9).advantage - reduced).max() > 1
