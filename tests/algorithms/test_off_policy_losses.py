"""The TD targets and losses of DQN and TD3, against values computed by hand."""

import jax.numpy as jnp
import pytest

from endorl.algorithms import ddpg, dqn
from endorl.algorithms.replay_buffer import Transitions
from endorl.maths.distributions import Categorical

OBS = jnp.zeros((1, 1))
TRANSITIONS = Transitions(
    obs=OBS,
    next_obs=OBS,
    action=jnp.zeros((1, 1)),
    reward=jnp.array([1.0]),
    discounted_steps=jnp.array([1.0]),
    discount=jnp.array([0.5]),
)


def make_constant_network(*outputs):
    return lambda features: jnp.array(outputs)


def make_critic(offset):
    """Return the critic Q(s, a) = a + `offset`."""
    return lambda action_and_features: action_and_features[:1] + offset


def test_dqn_target_selects_with_online_network_and_evaluates_with_target_network():
    online, target = make_constant_network(0.0, 1.0), make_constant_network(10.0, 4.0)
    td_targets = dqn.compute_td_targets(online, target, Categorical((2,)), TRANSITIONS)
    assert td_targets.item() == pytest.approx(1 + 0.5 * 4)


@pytest.mark.parametrize(("td_target", "expected"), [(2.5, 0.125), (5.0, 2.5)])
def test_dqn_loss_is_huber_loss_of_the_action_taken(td_target, expected):
    network, action = make_constant_network(9.0, 2.0), jnp.ones((1, 1))
    loss = dqn.compute_td_loss(network, Categorical((2,)), OBS, action, jnp.array([td_target]))
    assert loss.item() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("action", "noise", "smoothed_action"), [(0.0, 0.2, 0.2), (0.0, 3.0, 0.5), (0.9, 0.4, 1.0)]
)
def test_td3_target_uses_minimum_critic_at_clipped_action(action, noise, smoothed_action):
    actor, critics = make_constant_network(action), [make_critic(5.0), make_critic(2.0)]
    td_targets = ddpg.compute_td_targets(actor, critics, TRANSITIONS, jnp.full((1, 1), noise))
    assert td_targets.item() == pytest.approx(1 + 0.5 * (smoothed_action + 2))


def test_td3_critic_loss_averages_over_critics_and_clips_the_action():
    critics, action = [make_critic(0.0), make_critic(2.0)], jnp.full((1, 1), 7.0)
    loss = ddpg.compute_critic_loss(critics, OBS, action, jnp.zeros(1))
    assert loss.item() == pytest.approx((1**2 + 3**2) / 2)


@pytest.mark.parametrize(("pre_activation", "penalty"), [(1.0, 0.0), (-4.5, 4.0)])
def test_td3_actor_loss_is_negative_q_plus_saturation_penalty(pre_activation, penalty):
    actor = ddpg.TanhActor(make_constant_network(pre_activation))
    loss = ddpg.compute_actor_loss(actor, make_critic(0.0), OBS)
    assert loss.item() == pytest.approx(penalty - jnp.tanh(pre_activation).item())
