"""Action distributions, as functions of a flat vector of parameters.

Sampling is deterministic given the noise, and zero noise gives the mode.
"""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from endorl.core.actions import ActionLayout

Parameters = Float[Array, "*batch parameters"]
PerSample = Float[Array, "*batch"]

# The largest float32 below 1, whose inverse tanh is finite.
MAX_SQUASHED_ACTION = 1 - 2**-24
MAX_STANDARDISED_NOISE = 5.0


@dataclass(frozen=True)
class Categorical:
    """Independent categoricals. The parameters are logits, padded to the most categories."""

    levels: tuple[int, ...]
    """The number of categories of each dimension."""
    is_masked: bool = False
    """Whether feature vectors end with a flat action mask, with each entry one-hot encoded."""

    @property
    def size(self) -> int:
        """The number of parameters."""
        return len(self.levels) * max(self.levels)

    @property
    def noise_size(self) -> int:
        """The length of the noise vector of one sample."""
        return self.size

    @property
    def _category_mask(self) -> np.ndarray:
        return np.arange(max(self.levels)) < np.array(self.levels)[:, None]

    def _get_logits(self, parameters: Parameters) -> Float[Array, "*batch dimensions categories"]:
        mask = self._category_mask
        return jnp.where(mask, parameters.reshape(*parameters.shape[:-1], *mask.shape), -1e9)

    def apply_mask(self, parameters: Parameters, features: Array) -> Parameters:
        """Return `parameters` with probability zero for the categories that `features` masks."""
        if not self.is_masked:
            return parameters
        entries = np.cumsum(self._category_mask) - 1
        is_allowed = features[..., features.shape[-1] + 2 * (entries - sum(self.levels)) + 1] > 0
        return jnp.where(is_allowed, parameters, -1e9)

    def sample_noise(self, rng: np.random.Generator, batch: tuple[int, ...]) -> np.ndarray:
        """Sample standard Gumbel noise with the leading shape `batch`."""
        return rng.gumbel(size=(*batch, self.size)).astype(np.float32)

    def sample(self, parameters: Parameters, noise: Parameters) -> Int[Array, "*batch dimensions"]:
        """Return the category indices that `noise` selects, by the Gumbel-max trick."""
        return jnp.argmax(self._get_logits(parameters + noise), axis=-1)

    def log_prob(self, parameters: Parameters, action: Array) -> PerSample:
        """Return the log-probability of `action`, summed over its dimensions."""
        log_probs = jax.nn.log_softmax(self._get_logits(parameters))
        return jnp.sum(log_probs * jax.nn.one_hot(action, max(self.levels)), axis=(-2, -1))

    def entropy(self, parameters: Parameters) -> PerSample:
        """Return the entropy, summed over the dimensions."""
        log_probs = jax.nn.log_softmax(self._get_logits(parameters))
        return -jnp.sum(jnp.exp(log_probs) * log_probs, axis=(-2, -1))

    def compute_centred_features(self, parameters: Parameters, action: Array) -> Parameters:
        """Return one-hot(action) - probabilities, which has mean zero under the distribution."""
        probs = jax.nn.softmax(self._get_logits(parameters))
        return (jax.nn.one_hot(action, max(self.levels)) - probs).reshape(parameters.shape)

    @property
    def linear_feature_dimensions(self) -> np.ndarray:
        """The action dimension that each centred feature is linear in; -1 for padding."""
        return np.where(self._category_mask, np.arange(len(self.levels))[:, None], -1).ravel()


@dataclass(frozen=True)
class Gaussian:
    """Independent normals. The parameters are the means, then the log standard deviations."""

    dimensions: int

    @property
    def size(self) -> int:
        """The number of parameters."""
        return 2 * self.dimensions

    @property
    def noise_size(self) -> int:
        """The length of the noise vector of one sample."""
        return self.dimensions

    def _recover_noise(self, parameters: Parameters, action: Array) -> Array:
        mean, log_std = jnp.split(parameters, 2, axis=-1)
        return (action - mean) * jnp.exp(-log_std)

    def sample_noise(self, rng: np.random.Generator, batch: tuple[int, ...]) -> np.ndarray:
        """Sample standard normal noise with the leading shape `batch`."""
        return rng.standard_normal((*batch, self.dimensions), np.float32)

    def sample(self, parameters: Parameters, noise: Array) -> Float[Array, "*batch dimensions"]:
        """Return mean + std * noise."""
        mean, log_std = jnp.split(parameters, 2, axis=-1)
        return mean + jnp.exp(log_std) * noise

    def log_prob(self, parameters: Parameters, action: Array) -> PerSample:
        """Return the log-density of `action`, summed over its dimensions."""
        squared_norm = jnp.sum(self._recover_noise(parameters, action) ** 2, axis=-1)
        return (self.dimensions - squared_norm) / 2 - self.entropy(parameters)

    def entropy(self, parameters: Parameters) -> PerSample:
        """Return the differential entropy, summed over the dimensions."""
        log_std = parameters[..., self.dimensions :]
        return jnp.sum(log_std + math.log(2 * math.pi * math.e) / 2, axis=-1)

    def compute_centred_features(self, parameters: Parameters, action: Array) -> Parameters:
        """Return the zero-mean features u and (u^2 - 1) / 2, for u = (action - mean) / std."""
        u = self._recover_noise(parameters, action)
        return jnp.concatenate([u, (u**2 - 1) / 2], axis=-1)

    @property
    def linear_feature_dimensions(self) -> np.ndarray:
        """The action dimension that each centred feature is linear in; -1 for a quadratic one."""
        return np.concatenate([np.arange(self.dimensions), np.full(self.dimensions, -1)])


@dataclass(frozen=True)
class TanhGaussian(Gaussian):
    """A `Gaussian` whose samples tanh squashes into [-1, 1] (Haarnoja et al., 2018).

    `log_prob`, `entropy` and the centred features are those of the sample before squashing.
    """

    def _recover_noise(self, parameters: Parameters, action: Array) -> Array:
        unsquashed = jnp.arctanh(action.clip(-MAX_SQUASHED_ACTION, MAX_SQUASHED_ACTION))
        # Rounding has erased the noise of a saturated action.
        noise = super()._recover_noise(parameters, unsquashed)
        return noise.clip(-MAX_STANDARDISED_NOISE, MAX_STANDARDISED_NOISE)

    def sample(self, parameters: Parameters, noise: Array) -> Float[Array, "*batch dimensions"]:
        """Return tanh(mean + std * noise), for standard normal `noise`."""
        return jnp.tanh(super().sample(parameters, noise))

    def compute_sample_log_prob(self, parameters: Parameters, noise: Array) -> PerSample:
        """Return the log-density of the action that `noise` selects, summed over its dimensions."""
        normal = -(noise**2 + math.log(2 * math.pi)) / 2 - parameters[..., self.dimensions :]
        # This form of log(1 - tanh(u)^2) stays finite where tanh(u) rounds to 1.
        u = super().sample(parameters, noise)
        log_jacobian = 2 * (math.log(2) - u - jax.nn.softplus(-2 * u))
        return jnp.sum(normal - log_jacobian, axis=-1)


Distribution = Categorical | Gaussian


def create_distribution(actions: ActionLayout, *, is_masked: bool = False) -> Distribution:
    """Return a `Categorical` for discrete actions and a `Gaussian` for continuous ones."""
    return Categorical(actions.levels, is_masked) if actions.discrete else Gaussian(actions.size)
