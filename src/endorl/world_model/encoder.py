"""The posterior q(s_t | history): a recurrent encoder of observations and actions, not rewards."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from endorl.core.trajectory import Array
from endorl.networks.mlp import Mlp, create_uniform_mlp

LOG_STD_RANGE = (-6.0, 1.0)


class GaussianPosterior(NamedTuple):
    """A diagonal Gaussian over the latent state."""

    mean: Float[Array, "*batch latent"]
    log_std: Float[Array, "*batch latent"]


def build_encoder_inputs(
    previous_features: Array,
    previous_action: Array,
    features: Array,
    first: Bool[Array, "*batch"],
    delta_std: Array,
) -> Array:
    """Concatenate the features, their last difference, the action that caused it, and `first`.

    The difference is divided by `delta_std`. It and the action are zero where an episode starts.
    """
    is_first = first[..., None]
    past = jnp.concatenate([(features - previous_features) / delta_std, previous_action], axis=-1)
    return jnp.concatenate([features, jnp.where(is_first, 0.0, past), is_first], axis=-1)


class RecurrentEncoder(eqx.Module):
    """A tanh layer followed by a GRU. The output heads are linear in both and in the inputs."""

    input_network: Mlp
    """The tanh layer, and its projection to the GRU's candidate, reset and update terms."""
    recurrent_weights: Float[Array, "memory 3*memory"]
    """The GRU's hidden-to-hidden weights."""
    mean: Mlp
    log_std: Mlp

    @staticmethod
    def create(
        input_size: int,
        hidden_size: int,
        memory_size: int,
        latent_size: int,
        rng: np.random.Generator,
    ) -> RecurrentEncoder:
        """Initialize an encoder whose output heads are zero."""

        def create_head() -> Mlp:
            shape = input_size + hidden_size + memory_size, latent_size
            return Mlp([np.zeros(shape, np.float32)], [np.zeros(latent_size, np.float32)])

        recurrent_weights = create_uniform_mlp([memory_size, 3 * memory_size], rng).weights[0]
        input_network = create_uniform_mlp([input_size, hidden_size, 3 * memory_size], rng)
        return RecurrentEncoder(input_network, recurrent_weights, create_head(), create_head())

    def _apply_gru(self, memory: Array, input_terms: Array, first: Array) -> Array:
        memory = jnp.where(first[..., None], 0.0, memory)
        size, memory_terms = len(self.recurrent_weights), memory @ self.recurrent_weights
        gates = jax.nn.sigmoid((input_terms + memory_terms)[..., size:])
        reset, update = jnp.split(gates, 2, axis=-1)
        candidate = jnp.tanh(input_terms[..., :size] + reset * memory_terms[..., :size])
        return memory + update * (candidate - memory)

    def __call__(
        self,
        memory: Float[Array, "*batch memory"],
        inputs: Float[Array, "time *batch inputs"],
        first: Bool[Array, "time *batch"],
    ) -> tuple[Float[Array, "time *batch memory"], GaussianPosterior]:
        """Return the GRU state and the posterior at each step. `first` resets the GRU state."""
        hidden = self.input_network.hidden(inputs)

        def step_gru(memory: Array, step_inputs: tuple[Array, Array]) -> tuple[Array, Array]:
            memory = self._apply_gru(memory, *step_inputs)
            return memory, memory

        input_terms = self.input_network.head(hidden)
        if len(first) == 1:
            # Without a scan, a policy's single step can be exported to ONNX.
            memories = self._apply_gru(memory, input_terms[0], first[0])[None]
        else:
            _, memories = jax.lax.scan(step_gru, memory, (input_terms, first))
        head_inputs = jnp.concatenate([inputs, hidden, memories], axis=-1)
        log_std = self.log_std(head_inputs).clip(*LOG_STD_RANGE)
        return memories, GaussianPosterior(self.mean(head_inputs), log_std)
