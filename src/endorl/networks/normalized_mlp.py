"""A multilayer perceptron with normalised activations and weights."""

from dataclasses import dataclass
from itertools import pairwise

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from endorl.core.protocols import PyTree
from endorl.networks.mlp import create_numpy_rng

EPSILON = 1e-6
INITIAL_OUTPUT_STD = 1e-3
SHIFT_STD = 0.5


class NormalizedMlp(eqx.Module):
    """A ReLU network whose pre-activations are divided by their root mean square in each layer."""

    weights: list[Float[Array, "inputs outputs"]]
    shifts: list[Float[Array, " units"]]
    """Added before the normalisation, which would otherwise erase the input's magnitude."""
    gains: list[Float[Array, " units"]]
    biases: list[Float[Array, " outputs"]]

    def __call__(self, x: Float[Array, " inputs"]) -> Float[Array, " outputs"]:
        layers = zip(self.weights, self.shifts, self.gains, self.biases, strict=False)
        for weight, shift, gain, bias in layers:
            x = x @ weight + shift
            x = jax.nn.relu(x * jax.lax.rsqrt(jnp.mean(x * x) + EPSILON) * gain + bias)
        return x @ self.weights[-1] + self.biases[-1]


@dataclass(frozen=True)
class NormalizedMlpFactory:
    """A `NetworkFactory` of `NormalizedMlp`s, whose outputs start near zero."""

    hidden_sizes: tuple[int, ...]

    def __call__(self, input_size: int, output_size: int, key: PRNGKeyArray) -> NormalizedMlp:
        rng, sizes = create_numpy_rng(key), [input_size, *self.hidden_sizes, output_size]
        *hidden, head = (rng.standard_normal(shape, np.float32) for shape in pairwise(sizes))
        weights = [x / np.linalg.norm(x, axis=0) for x in hidden] + [INITIAL_OUTPUT_STD * head]
        shifts = [SHIFT_STD * rng.standard_normal(x, np.float32) for x in self.hidden_sizes]
        gains = [np.ones(size, np.float32) for size in self.hidden_sizes]
        biases = [np.zeros(size, np.float32) for size in sizes[1:]]
        return NormalizedMlp(*jax.device_put((weights, shifts, gains, biases)))


def normalize_weights(networks: PyTree) -> PyTree:
    """Return `networks` with unit-norm weights in each hidden unit of every `NormalizedMlp`.

    Otherwise the weights grow, and the effective learning rate decays (Palenicek et al., 2025).
    """

    def is_normalized_mlp(node: PyTree) -> bool:
        return isinstance(node, NormalizedMlp)

    def normalize_network(node: PyTree) -> PyTree:
        if not is_normalized_mlp(node):
            return node
        hidden = [x * jax.lax.rsqrt(jnp.sum(x * x, axis=0) + EPSILON**2) for x in node.weights[:-1]]
        return NormalizedMlp([*hidden, node.weights[-1]], node.shifts, node.gains, node.biases)

    return jax.tree.map(normalize_network, networks, is_leaf=is_normalized_mlp)
