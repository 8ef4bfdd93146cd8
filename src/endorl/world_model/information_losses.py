"""Sufficiency and minimality: the information that the ASRs, and the rest, have on the return R.

With c the last two actions and the previous ASRs, I(x; R | c) is estimated as the gain in
log-likelihood of a predictor that reads x and c over one that reads c alone.
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from endorl.core.trajectory import Array
from endorl.maths.moments import compute_masked_mean
from endorl.networks.mlp import Mlp, create_uniform_mlp
from endorl.world_model.losses import Losses
from endorl.world_model.sequences import SequenceBatch
from endorl.world_model.vae import compute_gaussian_nll

HIDDEN_SIZE = 16
TARGET_COUNT = 2


class ReturnPredictor(eqx.Module):
    """A Gaussian model of the discounted sums of rewards and of terminations."""

    network: Mlp
    log_std: Float[Array, " targets"]
    """The log standard deviation of each target."""

    def compute_loss(self, state: Array, context: Array, returns: Array, mask: Array) -> Array:
        """Return the mean negative log-likelihood of `returns` over the steps in `mask`."""
        error = self.network(jnp.concatenate([state, context], axis=-1)) - returns
        return compute_masked_mean(compute_gaussian_nll(error, self.log_std).sum(-1), mask)


class ReturnPredictors(NamedTuple):
    """Three predictors, which read c alone, c and the ASRs, and c and the other coordinates."""

    context: ReturnPredictor
    asr: ReturnPredictor
    non_asr: ReturnPredictor

    @staticmethod
    def create(latent_size: int, action_size: int, rng: np.random.Generator) -> ReturnPredictors:
        """Initialize the predictors with random weights."""
        sizes = [2 * (latent_size + action_size), HIDDEN_SIZE, TARGET_COUNT]
        networks = [create_uniform_mlp(sizes, rng) for _ in ReturnPredictors._fields]
        return ReturnPredictors(
            *(ReturnPredictor(network, np.zeros(TARGET_COUNT, np.float32)) for network in networks)
        )


def compute_information_losses(
    predictors: ReturnPredictors,
    window: SequenceBatch,
    states: Float[Array, "time batch latent"],
    asr_mask: Float[Array, " latent"],
) -> Losses:
    """Return the losses "sufficiency", "minimality" and "predictors".

    The first two have gradients only in `states`, and the last only in `predictors`.
    """
    stop_gradient, step_mask = jax.lax.stop_gradient, (window.valid & ~window.first)[1:]
    # With a gradient through c, the encoder would gain by degrading the predictor that reads it.
    context = stop_gradient(
        jnp.concatenate([states[:-1] * asr_mask, window.action[:-1], window.action[1:]], -1)
    )

    def compute_nlls(predictors: ReturnPredictors, state: Array) -> list[Array]:
        masks: list[Array] = [0.0, asr_mask, 1 - asr_mask]
        return [
            predictor.compute_loss(state * mask, context, window.returns[1:], step_mask)
            for predictor, mask in zip(predictors, masks, strict=True)
        ]

    context_nll, asr_nll, non_asr_nll = compute_nlls(stop_gradient(predictors), states[1:])
    return {
        "sufficiency": asr_nll - context_nll,
        # Mutual information is non-negative, so the encoder gains nothing by misleading.
        "minimality": jnp.maximum(context_nll - non_asr_nll, 0.0),
        "predictors": sum(compute_nlls(predictors, stop_gradient(states[1:])), jnp.zeros(())),
    }
