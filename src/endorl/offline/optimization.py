"""Adam on minibatches of rows, for every network that is fitted to a log."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Scalar

from endorl.algorithms.off_policy import TargetTrainState
from endorl.core.protocols import PyTree
from endorl.core.trajectory import Array

BATCH_SIZE = 128
MAX_NORM_RATIO = 2.0
OPTIMIZER = optax.flatten(optax.chain(optax.clip_by_global_norm(1.0), optax.scale_by_adam(b2=0.99)))

type Loss = Callable[[Any, Any, Any], Scalar]
"""A function of the parameters, the constants and one minibatch."""


def sample_batches(
    rows: np.ndarray, update_count: int, rng: np.random.Generator, size: int = BATCH_SIZE
) -> np.ndarray:
    """Return `update_count` minibatches of `rows`, drawn with replacement."""
    return rng.choice(rows, (update_count, size)).astype(np.int32)


def create_learning_rates(peak: float, update_count: int) -> np.ndarray:
    """Return learning rates that fall linearly from `peak` to zero."""
    return np.linspace(peak, 0, update_count, endpoint=False, dtype=np.float32)


def minimize_loss[Parameters](
    loss: Loss,
    parameters: Parameters,
    constants: PyTree,
    batches: PyTree,
    learning_rate: float,
    *,
    clip_samples: bool = False,
) -> Parameters:
    """Return `parameters` after one Adam step on each of `batches`.

    Args:
        loss: A module-level function, so that equal shapes reuse one compilation.
        parameters: The initial values.
        constants: The second argument of `loss`.
        batches: With the step as their first axis.
        learning_rate: The initial one.
        clip_samples: Apply `loss` to each sample of a minibatch, and clip the largest gradients.
    """
    rates = create_learning_rates(learning_rate, len(jax.tree.leaves(batches)[0]))
    return _scan_updates(loss, parameters, constants, batches, rates, clip_samples)


def _average_clipped(gradients: PyTree) -> PyTree:
    """Return the mean over the first axis, without the excess of a sample over the median norm."""
    norms = jax.vmap(optax.tree.norm)(gradients)
    weights = jnp.minimum(MAX_NORM_RATIO * jnp.median(norms) / (norms + 1e-20), 1) / len(norms)
    return jax.tree.map(lambda x: jnp.tensordot(weights, x, 1), gradients)


@eqx.filter_jit
def _scan_updates(
    loss: Loss,
    parameters: PyTree,
    constants: PyTree,
    batches: PyTree,
    rates: Array,
    clip_samples: bool,
) -> PyTree:
    def compute_gradients(parameters: PyTree, batch: PyTree) -> PyTree:
        gradients = jax.grad(loss)(parameters, constants, batch)
        # A simulation of an unstable model can overflow, which must not end the optimisation.
        return jax.tree.map(lambda x: jnp.nan_to_num(x, posinf=0, neginf=0), gradients)

    def run_update(state: TargetTrainState, inputs: tuple[PyTree, Array]) -> tuple[Any, None]:
        batch, rate = inputs
        if clip_samples:
            gradients = _average_clipped(
                jax.vmap(compute_gradients, (None, 0))(state.network, batch)
            )
        else:
            gradients = compute_gradients(state.network, batch)
        return state.apply_gradients(gradients, rate, OPTIMIZER), None

    state = TargetTrainState(parameters, None, OPTIMIZER.init(parameters))
    return jax.lax.scan(run_update, state, (batches, rates))[0].network
