"""The model of the exogenous reward, which does not depend on the actions."""

from typing import NamedTuple

import numpy as np

from endorl.core.trajectory import Array

MAX_HIDDEN_UNITS = 24


class ExogenousReward(NamedTuple):
    """A linear map plus one tanh layer, of the signals before and after a step.

    Unused signals and units have zero weights. The shapes therefore never change during a run,
    and a refit causes no recompilation.
    """

    mean: Array
    linear: Array
    weights: Array
    biases: Array
    outputs: Array
    offset: Array

    @staticmethod
    def zero(signal_count: int) -> ExogenousReward:
        """Return the model that predicts zero, for observations of `signal_count` signals."""
        input_size = 2 * signal_count
        shapes = [
            input_size,
            input_size,
            (input_size, MAX_HIDDEN_UNITS),
            MAX_HIDDEN_UNITS,
            MAX_HIDDEN_UNITS,
            (),
        ]
        return ExogenousReward(*(np.zeros(shape, np.float32) for shape in shapes))

    @property
    def input_mask(self) -> Array:
        """A mask of the inputs with a non-zero weight: the signals of `obs`, then `next_obs`."""
        return (self.linear != 0) | self.weights.any(axis=1)

    @property
    def is_zero(self) -> bool:
        """True if the model uses no input."""
        return not self.input_mask.any()

    def __call__(self, obs: Array, next_obs: Array) -> Array:
        """Predict the exogenous reward of each transition, from NumPy or JAX arrays."""
        xp = obs.__array_namespace__()
        inputs = xp.concat([obs, next_obs], axis=-1) - self.mean
        hidden = xp.tanh(inputs @ self.weights + self.biases)
        return inputs @ self.linear + hidden @ self.outputs + self.offset
