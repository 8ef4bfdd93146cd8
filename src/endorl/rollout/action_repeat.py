"""Action repeat at inference, for an environment that requests an action at every step."""

from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp

from endorl.core.protocols import PyTree, Representation
from endorl.core.trajectory import Array


class ActionRepeatState(NamedTuple):
    """The wrapped representation's memory, and the position within the repeat."""

    memory: PyTree
    age: Array
    """Steps since the last decision."""


class ActionRepeatRepresentation(eqx.Module):
    """A `Representation` that reads every `repeat`-th observation, at which the agent decides."""

    representation: Representation
    repeat: int = eqx.field(static=True)
    is_recurrent: ClassVar[bool] = True

    @property
    def size(self) -> int:
        """The number of features."""
        return self.representation.size

    def init_memory(self, obs: Array) -> ActionRepeatState:
        """Return the state after an episode's first observation."""
        return ActionRepeatState(self.representation.init_memory(obs), jnp.zeros(()))

    def update_memory(
        self, state: ActionRepeatState, action: Array, obs: Array
    ) -> ActionRepeatState:
        """Return the next state, whose memory changes only if a decision is due."""
        is_due = state.age + 1 >= self.repeat
        updated = ActionRepeatState(
            self.representation.update_memory(state.memory, action, obs), jnp.zeros(())
        )
        unchanged = state._replace(age=state.age + 1)
        return jax.tree.map(lambda new, old: jnp.where(is_due, new, old), updated, unchanged)

    def features(self, state: ActionRepeatState) -> Array:
        """Return the features of the last decision."""
        return self.representation.features(state.memory)
