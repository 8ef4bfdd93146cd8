"""The multilayer perceptron, and the transfer of any network's weights to new inputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, PRNGKeyArray

from endorl.core.protocols import PyTree
from endorl.core.trajectory import Array

# (input_size, output_size, key) -> an Equinox module that maps one vector to one vector.
NetworkFactory = Callable[[int, int, PRNGKeyArray], Any]


class Mlp(eqx.Module):
    """A multilayer perceptron with tanh or ReLU hidden layers and a linear output layer."""

    weights: list[Float[Array, "inputs outputs"]]
    biases: list[Float[Array, " outputs"]]
    relu: bool = eqx.field(static=True, default=False)

    def hidden(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch units"]:
        """Return the activations of the last hidden layer."""
        for weight, bias in zip(self.weights[:-1], self.biases, strict=False):
            x = (jax.nn.relu if self.relu else jnp.tanh)(x @ weight + bias)
        return x

    def head(self, hidden: Float[Array, "*batch units"]) -> Float[Array, "*batch outputs"]:
        """Apply the output layer to the activations of the last hidden layer."""
        return hidden @ self.weights[-1] + self.biases[-1]

    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        return self.head(self.hidden(x))


@dataclass(frozen=True)
class MlpFactory:
    """A `NetworkFactory` of `Mlp`s with orthogonal weights, whose outputs start near zero."""

    hidden_sizes: tuple[int, ...]
    relu: bool = False

    def __call__(self, input_size: int, output_size: int, key: PRNGKeyArray) -> Mlp:
        rng = create_numpy_rng(key)
        shapes = list(pairwise([input_size, *self.hidden_sizes, output_size]))
        gains = [2**0.5] * len(self.hidden_sizes) + [0.01]
        weights = [
            gain * sample_orthogonal(rng, shape) for gain, shape in zip(gains, shapes, strict=True)
        ]
        biases = [np.zeros(fan_out, np.float32) for _, fan_out in shapes]
        return Mlp(jax.device_put(weights), jax.device_put(biases), self.relu)


def create_uniform_mlp(sizes: Sequence[int], rng: np.random.Generator) -> Mlp:
    """Create a tanh `Mlp` with parameters uniform in ±1 / √fan_in, so that it starts nearly linear.

    Args:
        sizes: The input size, the hidden layer sizes and the output size.
        rng: Draws the weights and the biases.
    """

    def sample_uniform(fan_in: int, shape: tuple[int, ...]) -> Array:
        return jax.device_put((rng.uniform(-1, 1, shape) / fan_in**0.5).astype(np.float32))

    return Mlp(
        [sample_uniform(fan_in, (fan_in, fan_out)) for fan_in, fan_out in pairwise(sizes)],
        [sample_uniform(fan_in, (fan_out,)) for fan_in, fan_out in pairwise(sizes)],
    )


def sample_key(rng: np.random.Generator) -> PRNGKeyArray:
    """Draw a JAX PRNG key from a NumPy generator."""
    return jax.device_put(rng.integers(2**32, size=2, dtype=np.uint32))


def create_numpy_rng(key: PRNGKeyArray) -> np.random.Generator:
    """Seed a NumPy generator with `key`. Sampling with JAX would compile once per shape."""
    return np.random.default_rng(np.asarray(jax.random.key_data(key)))


def sample_orthogonal(rng: np.random.Generator, shape: tuple[int, int]) -> np.ndarray:
    """Sample a float32 matrix with orthonormal rows or columns."""
    left, _, right = np.linalg.svd(rng.standard_normal(shape), full_matrices=False)
    return (left @ right).astype(np.float32)


def transfer_weights(
    old: PyTree,
    create_network: Callable[[int, np.random.Generator], PyTree],
    source_indices: np.ndarray,
    rng: np.random.Generator,
) -> PyTree:
    """Return the weights of the trained network `old`, in a network with other inputs.

    Args:
        old: The trained network.
        create_network: Returns a new network of the same kind, given its number of inputs.
        source_indices: For each new input, the index of the old one, or -1 for zero weights.
        rng: Initialises any weights that cannot be transferred.
    """
    # The shapes of a network with one more input identify the input axes of any architecture.
    new, wider = (create_network(len(source_indices) + extra, rng) for extra in range(2))

    def transfer_leaf(old_leaf: Any, new_leaf: Any, wider_leaf: Any) -> Any:
        if not eqx.is_array(new_leaf):
            return new_leaf
        weights = np.asarray(old_leaf)
        for axis in np.flatnonzero(np.array(new_leaf.shape) != wider_leaf.shape):
            if new_leaf.shape[axis] != len(source_indices):
                return new_leaf
            padded = np.insert(weights, weights.shape[axis], 0, axis=axis)
            weights = np.take(padded, source_indices, axis=axis)
        return jax.device_put(weights)

    new_leaves, structure = jax.tree.flatten(new)
    leaves = map(
        transfer_leaf, jax.tree.leaves(old), new_leaves, jax.tree.leaves(wider), strict=True
    )
    return jax.tree.unflatten(structure, leaves)
