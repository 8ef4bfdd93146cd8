"""Masked means and running moments."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Scalar


def compute_masked_mean(values: Float[Array, "*rows"], valid: Bool[Array, "*rows"]) -> Scalar:
    """Return the mean of `values` where `valid` is True, or 0 if it is True nowhere."""
    return jnp.sum(jnp.where(valid, values, 0.0)) / jnp.maximum(jnp.sum(valid), 1)


class Moments(NamedTuple):
    """Running mean and variance of each column."""

    samples: Scalar
    """The number of rows so far."""
    mean: Float[Array, "*columns"]
    variance: Float[Array, "*columns"]

    @staticmethod
    def empty(*shape: int) -> Moments:
        """Return the moments of zero rows, each of the given shape."""
        return Moments(*jax.device_put([np.zeros(()), np.zeros(shape), np.zeros(shape)]))

    @property
    def scale(self) -> Float[Array, "*columns"]:
        """The standard deviation, or 1 where it is 0. An epsilon would depend on the units."""
        return jnp.where(self.variance > 0, jnp.sqrt(self.variance), 1.0)

    def pool_columns(self) -> Moments:
        """Return moments in which every column has the mean and variance of all columns."""
        mean, variance = self.mean.mean(), self.variance.mean() + self.mean.var()
        return Moments(self.samples, *(jnp.full_like(self.mean, x) for x in (mean, variance)))

    def update(
        self, values: Float[Array, "time batch *columns"], valid: Bool[Array, "time batch"]
    ) -> Moments:
        """Merge the valid rows of a batch, by Chan, Golub and LeVeque's pairwise formula."""
        mask = valid.reshape(-1, *(1,) * self.mean.ndim)
        rows = values.reshape(-1, *self.mean.shape)
        batch_count = jnp.sum(valid)
        # Shifting by a valid row gives a constant column a variance of exactly zero.
        shift = jnp.where(self.samples > 0, self.mean, rows[jnp.argmax(valid.ravel())])
        shifted_sum = jnp.sum(jnp.where(mask, rows - shift, 0.0), axis=0)
        mean_offset = shifted_sum / jnp.maximum(batch_count, 1)
        squared_deviations = jnp.sum(jnp.where(mask, rows - shift - mean_offset, 0.0) ** 2, axis=0)
        count = self.samples + batch_count
        batch_fraction = batch_count / jnp.maximum(count, 1)
        variance = (1 - batch_fraction) * (self.variance + batch_fraction * mean_offset**2)
        mean = shift + batch_fraction * mean_offset
        return Moments(count, mean, variance + squared_deviations / jnp.maximum(count, 1))
