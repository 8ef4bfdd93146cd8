"""The prior p(s_t+1 | s_t, a_t): a Gaussian mixture per coordinate, each from its own network.

Coordinates share no parameters, since a shared layer would bypass the masks.
"""

import math
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from endorl.core.trajectory import Array
from endorl.world_model.encoder import LOG_STD_RANGE, GaussianPosterior

HIDDEN_SIZE = 16
HALF_LOG_2PI = math.log(2 * math.pi) / 2


class GaussianMixture(NamedTuple):
    """An independent Gaussian mixture for each latent coordinate."""

    log_weight: Float[Array, "components rows latent"]
    mean: Float[Array, "components rows latent"]
    log_std: Float[Array, "components rows latent"]

    @property
    def expectation(self) -> Float[Array, "rows latent"]:
        """The mean of the mixture."""
        return jnp.sum(jnp.exp(self.log_weight) * self.mean, axis=0)

    def compute_kl(self, posterior: GaussianPosterior) -> Float[Array, "rows latent"]:
        """Return the upper bound of Hershey and Olsen (2007) on KL(posterior || mixture)."""
        moment = jnp.exp(2 * posterior.log_std) + (posterior.mean - self.mean) ** 2
        kls = self.log_std - posterior.log_std + (moment * jnp.exp(-2 * self.log_std) - 1) / 2
        return -jax.nn.logsumexp(self.log_weight - kls, axis=0)

    def sample_states(self, uniform: Array, normal: Array) -> Float[Array, "rows latent"]:
        """Sample with `uniform` noise for the component and `normal` noise within it."""
        is_below = jnp.cumsum(jnp.exp(self.log_weight), axis=0)[:-1] < uniform
        component = jax.nn.one_hot(is_below.sum(axis=0), len(self.mean), axis=0)
        return jnp.sum(component * (self.mean + jnp.exp(self.log_std) * normal), axis=0)


class Transition(eqx.Module):
    """A masked linear map, plus a masked network of one hidden layer for each coordinate."""

    linear: Float[Array, "inputs latent"]
    hidden_weights: Float[Array, "inputs latent units"]
    hidden_bias: Float[Array, "latent units"]
    output_weights: Float[Array, "latent units outputs"]
    bias: Float[Array, "latent outputs"]
    """The outputs are the components' logits, then their means, then their log stds."""

    @staticmethod
    def create(
        linear: np.ndarray,
        offset: np.ndarray,
        std: np.ndarray,
        component_count: int,
        rng: np.random.Generator,
    ) -> Transition:
        """Initialize to the affine map of `linear` and `offset`, with noise of about `std`."""
        input_size, latent_size = linear.shape
        log_std_offsets = np.linspace(-0.3, 0.3, component_count) if component_count > 1 else 0.0
        bias = np.zeros((latent_size, 3, component_count))
        bias[:, 1], bias[:, 2] = offset[:, None], np.log(std)[:, None] + log_std_offsets
        arrays = (
            linear,
            rng.normal(0, 0.7 / input_size**0.5, (input_size, latent_size, HIDDEN_SIZE)),
            rng.normal(0, 0.5, (latent_size, HIDDEN_SIZE)),
            np.zeros((latent_size, HIDDEN_SIZE, 3 * component_count)),
            bias.reshape(latent_size, -1),
        )
        return Transition(*(array.astype(np.float32) for array in arrays))

    def __call__(
        self, inputs: Float[Array, "rows inputs"], mask: Float[Array, "inputs latent"]
    ) -> GaussianMixture:
        """Return the prior, in which coordinate j depends on input i only if `mask[i, j]` is 1."""
        hidden_shape = len(inputs), len(self.bias), HIDDEN_SIZE
        weights = (self.hidden_weights * mask[..., None]).reshape(len(mask), -1)
        hidden = jnp.tanh(inputs @ weights + self.hidden_bias.ravel()).reshape(hidden_shape)
        outputs = jnp.einsum("rlu,luo->orl", hidden, self.output_weights) + self.bias.T[:, None]
        logits, mean, log_std = jnp.split(outputs, 3)
        return GaussianMixture(
            jax.nn.log_softmax(logits, axis=0),
            mean + inputs @ (self.linear * mask),
            log_std.clip(*LOG_STD_RANGE),
        )
