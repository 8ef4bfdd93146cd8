"""GAE and DAE on a three-step problem whose true values are known."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from endorl.advantages.estimators import Dae, Gae
from endorl.core.protocols import Experience
from endorl.maths.distributions import Categorical

# The probability of action 1.
P = 0.3
GAMMA = 0.9
ACTIONS = np.array([[0, 1], [1, 1], [1, 0]])


def make_experience(reward_offset, *, terminates):
    """Return three steps with reward = action + `reward_offset`, and their true values."""
    values = [0.0 if terminates else (P + reward_offset) / (1 - GAMMA)]
    for _ in ACTIONS:
        values.insert(0, P + reward_offset + GAMMA * values[0])
    experience = Experience(
        features=None,
        action=ACTIONS[..., None],
        reward=jnp.asarray(ACTIONS + reward_offset, float),
        terminated=np.array([[False] * 2, [False] * 2, [terminates] * 2]),
        valid=np.ones((3, 2), bool),
        behavior_params=jnp.tile(jnp.log(jnp.array([1 - P, P])), (3, 2, 1)),
    )
    # The critic's value of a terminal state must be ignored.
    values[-1] += 77 * terminates
    return experience, jnp.tile(jnp.array(values)[:, None], (1, 2))


@pytest.mark.parametrize("terminates", [True, False])
@pytest.mark.parametrize("reward_offset", [0.0, 5.0])
def test_dae_loss_is_zero_only_at_the_true_advantage(reward_offset, terminates):
    dae = Dae(distribution=Categorical((2,)), gamma=GAMMA, lam=1.0, segment_steps=3)
    experience, values = make_experience(reward_offset, terminates=terminates)

    def evaluate_scores(scores):
        outputs = jnp.concatenate([values[..., None], jnp.tile(jnp.array(scores), (4, 2, 1))], -1)
        return dae.compute_advantages_and_loss(
            outputs[:-1], experience, dae.compute_targets(outputs, experience)
        )

    advantages, loss = evaluate_scores([4.0, 5.0])
    assert loss == pytest.approx(0, abs=1e-8)
    np.testing.assert_allclose(advantages, (ACTIONS - P) / ACTIONS.std(), 1e-4)
    assert evaluate_scores([4.0, 5.5])[1] > 0.05


def test_dae_returns_span_segments_and_full_residual_cancels_advantage_errors():
    dae = Dae(
        distribution=Categorical((2,)), gamma=GAMMA, lam=0.7, segment_steps=1, residual_weight=1.0
    )
    experience, _ = make_experience(5.0, terminates=False)
    outputs = jnp.asarray(np.random.default_rng(0).standard_normal((4, 2, 3)))
    targets = dae.compute_targets(outputs, experience)
    rollout = outputs[:-1], experience, targets
    one_step_segments = jax.tree.map(lambda x: x.reshape(1, 6, *x.shape[2:]), rollout)
    advantages, loss = dae.compute_advantages_and_loss(*rollout)
    assert dae.compute_advantages_and_loss(*one_step_segments)[1] == pytest.approx(
        float(loss), rel=1e-5
    )
    td_error = experience.reward[-1] + GAMMA * outputs[-1, :, 0] - outputs[-2, :, 0]
    expected = np.diff(td_error * targets.inverse_std[0])
    assert np.diff(advantages[-1]) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("terminates", [True, False])
def test_gae_with_true_values_sums_discounted_true_advantages(terminates):
    experience, values = make_experience(5.0, terminates=terminates)
    _, returns = Gae(gamma=GAMMA, lam=0.5).compute_targets(values[..., None], experience)
    expected = [
        sum((GAMMA / 2) ** k * (a - P) for k, a in enumerate(ACTIONS[t:])) for t in range(3)
    ]
    np.testing.assert_allclose(returns - values[:-1], expected, atol=1e-4)
