"""One-sided SOAP (Vyas et al., 2024): Adam, in the eigenbasis of each layer's input gradients.

Signals and hidden units are strongly correlated, and Adam converges slowly along their differences.
All weights are in one flat vector, because an update per array would take far longer to compile.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from endorl.core.trajectory import Array

BETA_1 = 0.9
BETA_2 = 0.98
# Layers with more inputs are not rotated, because the cost is cubic in the number of inputs.
MAX_ROTATED_INPUTS = 512

FlatWeights = Float[Array, " weights"]
Shapes = Sequence[tuple[int, ...]]


def _split_arrays(flat: Any, shapes: Shapes) -> list[Any]:
    """Split the last axis into one flattened array per shape."""
    boundaries = np.cumsum([math.prod(shape) for shape in shapes])[:-1]
    return flat.__array_namespace__().split(flat, boundaries, axis=-1)


def _rotate_arrays(flat: Any, shapes: Shapes, matrices: dict[int, Any]) -> Any:
    """Left-multiply the array at each index in `matrices` by its matrix."""
    arrays = _split_arrays(flat, shapes)
    for index, matrix in matrices.items():
        arrays[index] = (matrix @ arrays[index].reshape(len(matrix), -1)).ravel()
    return flat.__array_namespace__().concatenate(arrays)


class SoapState(NamedTuple):
    """The optimiser state. Both moment estimates are in the rotated basis."""

    update_count: Array
    first_moment: FlatWeights
    second_moment: FlatWeights
    bases: dict[int, Float[Array, "inputs inputs"]]
    """The eigenbasis of each rotated array, by the array's index. Rows are eigenvectors."""

    @staticmethod
    def create(shapes: Shapes) -> SoapState:
        """Return the initial state, with identity bases, for parameter arrays of `shapes`."""
        zeros = np.zeros(sum(map(math.prod, shapes)), np.float32)
        bases = {
            index: np.eye(shape[0], dtype=np.float32)
            for index, shape in enumerate(shapes)
            if len(shape) == 2 and 1 < shape[0] <= MAX_ROTATED_INPUTS
        }
        return SoapState(*jax.device_put((np.float32(0), zeros, zeros, bases)))

    def compute_update(
        self, gradient: FlatWeights, shapes: Shapes
    ) -> tuple[SoapState, FlatWeights]:
        """Return the next state and the update to subtract, whose elements are of order 1."""
        gradient = _rotate_arrays(gradient, shapes, self.bases)
        count = self.update_count + 1
        first_moment = BETA_1 * self.first_moment + (1 - BETA_1) * gradient
        second_moment = BETA_2 * self.second_moment + (1 - BETA_2) * gradient**2
        bias_correction = jnp.sqrt(1 - BETA_2**count) / (1 - BETA_1**count)
        rotated_update = bias_correction * first_moment / (jnp.sqrt(second_moment) + 1e-8)
        inverse_bases = {index: basis.T for index, basis in self.bases.items()}
        update = _rotate_arrays(rotated_update, shapes, inverse_bases)
        return SoapState(count, first_moment, second_moment, self.bases), update

    def update_bases(
        self, gradients: Float[np.ndarray, "steps weights"], shapes: Shapes
    ) -> SoapState:
        """Recompute the eigenbases from recent `gradients`, and rotate the moments into them.

        The eigenbases drift slowly, so this is needed only occasionally.
        """
        old, gradient_arrays, bases = jax.device_get(self), _split_arrays(gradients, shapes), {}
        for index, basis in old.bases.items():
            columns = np.hstack(gradient_arrays[index].reshape(len(gradients), len(basis), -1))
            bases[index] = np.linalg.eigh(columns @ columns.T)[1].T
        rotations = {index: bases[index] @ basis.T for index, basis in old.bases.items()}
        squared_rotations = {index: rotation**2 for index, rotation in rotations.items()}
        first_moment = _rotate_arrays(old.first_moment, shapes, rotations)
        second_moment = _rotate_arrays(old.second_moment, shapes, squared_rotations)
        return SoapState(*jax.device_put((old.update_count, first_moment, second_moment, bases)))
