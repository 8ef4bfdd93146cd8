"""Extends a representation with its first differences and with traces of recent actions.

One frame does not show velocities. An image latent does not encode them well either, because its
coordinates are highly nonlinear in the positions of objects.
"""

from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from endorl.core.protocols import PyTree, Representation
from endorl.core.trajectory import Array

# The smoothing factors of the exponential moving averages of the action.
TRACE_RATES = np.array([[1.0], [0.3], [0.1], [0.03]], np.float32)
DIFFERENCE_GAIN = 2.0
ACTION_CLIP = 2.0


class ActionEncoder(eqx.Module):
    """Encodes discrete action dimensions as centred one-hot vectors, and clips continuous ones."""

    category_counts: tuple[int, ...] = eqx.field(static=True)
    """The number of categories of each action dimension; 0 for a continuous one."""

    @property
    def size(self) -> int:
        """The length of an encoded action."""
        return sum(count or 1 for count in self.category_counts)

    def encode(self, action: Array) -> Float[Array, " encoded"]:
        """Encode one normalised action."""
        dimensions = [
            (action[index] == np.arange(count)) - 1 / count
            if count
            else action[index, None].clip(-ACTION_CLIP, ACTION_CLIP) / 2
            for index, count in enumerate(self.category_counts)
        ]
        return jnp.concatenate(dimensions)


class TemporalState(NamedTuple):
    """The memory of `TemporalFeatures`."""

    memory: PyTree
    """The memory of the base representation."""
    previous_features: Float[Array, " features"]
    """The base features at the previous step."""
    traces: Float[Array, "rates encoded"]
    """Exponential moving averages of the encoded actions."""


class TemporalFeatures(NamedTuple):
    """A `Representation`: action traces, and the features of `base` with their differences."""

    base: Representation
    action_encoder: ActionEncoder

    @property
    def size(self) -> int:
        """The number of features."""
        return len(TRACE_RATES) * self.action_encoder.size + 2 * self.base.size

    @property
    def is_recurrent(self) -> bool:
        """True: the differences and the traces depend on earlier steps."""
        return True

    def init_memory(self, obs: Array) -> TemporalState:
        """Return the state at an episode's first observation, with zero differences and traces."""
        memory = self.base.init_memory(obs)
        trace_shape = len(TRACE_RATES), self.action_encoder.size
        return TemporalState(memory, self.base.features(memory), jnp.zeros(trace_shape))

    def update_memory(self, state: TemporalState, action: Array, obs: Array) -> TemporalState:
        """Return the state after `action` and the observation that it led to."""
        return TemporalState(
            self.base.update_memory(state.memory, action, obs),
            self.base.features(state.memory),
            state.traces + TRACE_RATES * (self.action_encoder.encode(action) - state.traces),
        )

    def features(self, state: TemporalState) -> Float[Array, " size"]:
        """Return the traces, then each base feature followed by its difference.

        With this interleaving, adding base features only appends to the vector.
        """
        current = self.base.features(state.memory)
        pairs = jnp.stack([current, DIFFERENCE_GAIN * (current - state.previous_features)], axis=-1)
        return jnp.concatenate([(state.traces / TRACE_RATES**0.5).ravel(), pairs.ravel()])
