"""What a critic's outputs stand for: a mean return, or a categorical distribution of returns."""

from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from endorl.advantages.normalization import MAX_VALUE

Outputs = Float[Array, "batch bins"]
PerRow = Float[Array, " batch"]


class ValueHead(Protocol):
    """Interprets the outputs of a critic."""

    def compute_means(self, outputs: Outputs) -> PerRow:
        """Return the expected return of each row."""

    def compute_targets(self, next_outputs: Outputs, reward: PerRow, discount: PerRow) -> Outputs:
        """Return the TD target for reward + discount * the return that `next_outputs` predict."""

    def compute_losses(self, outputs: Outputs, targets: Outputs) -> PerRow:
        """Return the loss of each row against a result of `compute_targets`."""


class ScalarHead(ValueHead):
    """One output, which is the mean return, with a squared error."""

    def compute_means(self, outputs: Outputs) -> PerRow:
        """Return the output itself."""
        return outputs[:, 0]

    def compute_targets(self, next_outputs: Outputs, reward: PerRow, discount: PerRow) -> Outputs:
        """Return reward + discount * `next_outputs`."""
        return reward[:, None] + discount[:, None] * next_outputs

    def compute_losses(self, outputs: Outputs, targets: Outputs) -> PerRow:
        """Return the squared errors."""
        return (outputs[:, 0] - targets[:, 0]) ** 2


class CategoricalHead(ValueHead):
    """Logits of atoms over ±`MAX_VALUE`, with a cross-entropy (Bellemare et al., 2017)."""

    def compute_means(self, outputs: Outputs) -> PerRow:
        """Return the mean of each distribution."""
        return jnp.sum(jax.nn.softmax(outputs) * create_support(outputs.shape[-1]), axis=-1)

    def compute_targets(self, next_outputs: Outputs, reward: PerRow, discount: PerRow) -> Outputs:
        """Return the shifted and scaled distribution, clipped to the support and projected."""
        probabilities, (row_count, bin_count) = jax.nn.softmax(next_outputs), next_outputs.shape
        atoms = reward[:, None] + discount[:, None] * create_support(bin_count)
        positions = (bin_count - 1) * (atoms / (2 * MAX_VALUE) + 0.5).clip(0, 1)
        lower = jnp.minimum(positions.astype(jnp.int32), bin_count - 2)
        upper_mass = probabilities * (positions - lower)
        indices = lower + bin_count * jnp.arange(row_count)[:, None]
        projected = jnp.zeros(probabilities.size).at[indices].add(probabilities - upper_mass)
        return projected.at[indices + 1].add(upper_mass).reshape(row_count, bin_count)

    def compute_losses(self, outputs: Outputs, targets: Outputs) -> PerRow:
        """Return the cross-entropies."""
        return optax.softmax_cross_entropy(outputs, targets)


def create_support(bin_count: int) -> Float[np.ndarray, " bins"]:
    """Return the value of each of `bin_count` atoms, evenly spaced over ±`MAX_VALUE`."""
    return np.linspace(-MAX_VALUE, MAX_VALUE, bin_count, dtype=np.float32)


def select_value_head(outputs: Outputs) -> ValueHead:
    """Return the head for the width of a critic's `outputs`."""
    return ScalarHead() if outputs.shape[-1] == 1 else CategoricalHead()
