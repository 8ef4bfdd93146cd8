"""V and A of the undiscounted return, fitted by DAE to complete episodes of a policy."""

from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from endorl.advantages.critic import CriticFitter
from endorl.advantages.estimators import Dae, compute_action_advantages
from endorl.advantages.optimization import StagedAdamW
from endorl.core.protocols import Experience
from endorl.maths.moments import Moments
from endorl.maths.returns import compute_lambda_returns

OPTIMIZER = StagedAdamW(stage_count=60, update_count=6_000, learning_rate=1e-2, weight_decay=0.01)


class ValueEstimates(NamedTuple):
    """V(s_t) and A(s_t, a_t) at each step."""

    value: Float[np.ndarray, " steps"]
    advantage: Float[np.ndarray, " steps"]


def estimate_values(
    dae: Dae, train_data: Experience, test_data: Experience, rng: np.random.Generator
) -> ValueEstimates:
    """Fit a critic to `train_data`, and return its estimates on `test_data`.

    Args:
        dae: The estimator that defines the loss.
        train_data: Complete episodes concatenated along the time axis, with a batch size of 1.
        test_data: Other episodes in the same layout.
        rng: Source of the initial weights and of the minibatch indices.
    """
    fitter = CriticFitter(dae, OPTIMIZER, train_data.features, rng)
    estimates = _fit_and_predict(fitter, train_data, test_data)
    return ValueEstimates(*(np.asarray(x, float)[:, 0] for x in estimates))


@eqx.filter_jit
def _fit_and_predict(
    fitter: CriticFitter, train_data: Experience, test_data: Experience
) -> tuple[Array, Array]:
    reward, terminated, valid = train_data.reward, train_data.terminated, train_data.valid
    next_value = jnp.zeros_like(reward)
    returns = compute_lambda_returns(reward, next_value, terminated, valid, gamma=1.0, lam=1.0)
    moments = Moments.empty().update(returns, valid)
    # An advantage's variance is assumed to be the return's, divided by the mean episode length.
    output_scaling = moments.mean / moments.scale, jnp.sqrt(terminated.sum() / valid.sum())
    train_data = train_data._replace(reward=reward / moments.scale)
    # The last step terminates an episode, so the features that follow it have no effect.
    critic = fitter.fit_critic(train_data, train_data.features[0], *output_scaling)
    outputs = moments.scale * critic(*output_scaling, test_data.features)
    centred_action = fitter.dae.compute_action_features(test_data.behavior_params, test_data.action)
    return outputs[..., 0], compute_action_advantages(outputs[..., 1:], centred_action)
