"""The sensitivity of a function's outputs to its inputs, as the mean absolute Jacobian."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from numpy.typing import ArrayLike

from endorl.core.errors import UsageError

MAX_CHUNK_ELEMENTS = 2**22


@eqx.filter_jit
def compute_mean_absolute_jacobian(
    function: Callable,
    samples: Float[Array, "samples *inputs"],
    differentiate: Callable = jax.jacrev,
) -> Float[Array, "outputs *inputs"]:
    """Return the mean over samples of |d output / d input|, elementwise.

    Args:
        function: Maps one sample to a pytree of arrays, which are flattened into one output axis.
        samples: The inputs, stacked along the first axis.
        differentiate: `jax.jacrev` or `jax.jacfwd`. Any model that was trained by
            backpropagation supports reverse mode.
    """

    def compute_flat_output(sample: Array) -> Array:
        return jnp.concatenate([jnp.ravel(leaf) for leaf in jax.tree.leaves(function(sample))])

    return jnp.abs(jax.vmap(differentiate(compute_flat_output))(samples)).mean(axis=0)


def compute_input_sensitivity(function: Callable, inputs: ArrayLike) -> np.ndarray:
    """Validate the arguments and compute the mean absolute Jacobian in chunks of bounded memory.

    Raises:
        UsageError: `inputs` is not a non-empty array of finite numbers, or `function` cannot be
            traced or has no floating-point output.
    """
    try:
        samples = np.asarray(inputs, float)
    except (TypeError, ValueError) as error:
        raise UsageError(f"inputs must be one array of numbers: {error}") from error
    if not (samples.ndim and samples.size and np.isfinite(samples).all()):
        raise UsageError(
            "inputs must hold at least one sample, and only finite numbers; got an array of "
            f"shape {samples.shape} with {np.sum(~np.isfinite(samples))} non-finite values."
        )
    try:
        output_leaves = jax.tree.leaves(jax.eval_shape(lambda sample: function(sample), samples[0]))
    except (TypeError, ValueError, IndexError) as error:
        raise UsageError(
            f"The model cannot be traced on one sample of shape {samples.shape[1:]}: {error} "
            "Pass a JAX function of one sample, and the samples stacked along the first axis."
        ) from error
    if not any(jnp.issubdtype(leaf.dtype, jnp.floating) for leaf in output_leaves):
        raise UsageError("The model's outputs have no derivative: none has a floating-point dtype.")
    output_size = sum(leaf.size for leaf in output_leaves)
    chunk_size = max(1, MAX_CHUNK_ELEMENTS // (output_size * max(output_size, samples[0].size)))
    total = np.zeros((output_size, *samples.shape[1:]))
    for start in range(0, len(samples), chunk_size):
        chunk = jnp.asarray(samples[start : start + chunk_size])
        total += len(chunk) * np.asarray(compute_mean_absolute_jacobian(function, chunk))
    return total / len(samples)
