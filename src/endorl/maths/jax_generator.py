"""NumPy's random generator interface on a JAX key, so that sampling code is written once."""

from typing import Any

import jax
from jaxtyping import Array, PRNGKeyArray

type Shape = tuple[int, ...]


class JaxGenerator:
    """The methods of `np.random.Generator` that a training step calls, for use under `jax.jit`.

    Create it inside the traced function. The function is then pure in `key`.
    """

    def __init__(self, key: PRNGKeyArray) -> None:
        self._key = key

    def _split_key(self) -> PRNGKeyArray:
        self._key, key = jax.random.split(self._key)
        return key

    def standard_normal(self, size: Shape, dtype: Any) -> Array:
        """Return standard normal samples of shape `size`."""
        return jax.random.normal(self._split_key(), size, dtype)

    def gumbel(self, size: Shape) -> Array:
        """Return standard Gumbel samples of shape `size`."""
        return jax.random.gumbel(self._split_key(), size)

    def integers(self, high: Array, size: Shape) -> Array:
        """Return uniform integers in [0, `high`) of shape `size`."""
        return jax.random.randint(self._split_key(), size, 0, high)

    def permuted(self, x: Any, axis: int) -> Array:
        """Return `x` with each slice along `axis` shuffled independently."""
        return jax.random.permutation(self._split_key(), x, axis, independent=True)
