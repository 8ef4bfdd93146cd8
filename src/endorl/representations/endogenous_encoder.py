"""The learned endogenous representation, φ."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from endorl.maths.whitening import compute_whitening
from endorl.networks.mlp import Mlp
from endorl.representations.signal_selection import (
    MemorylessRepresentation,
    SelectedSignals,
    SignalVector,
)


class EndogenousEncoder(eqx.Module):
    """φ is the last hidden layer of a network on whitened inputs."""

    whitening: Float[Array, "inputs inputs"]
    network: Mlp

    @property
    def size(self) -> int:
        """The number of features."""
        return len(self.network.weights[-1])

    def __call__(self, inputs: Float[Array, "*batch inputs"]) -> Float[Array, "*batch units"]:
        return self.network.hidden(inputs @ self.whitening)

    def build_representation(self, selection: SelectedSignals) -> EncodedSignals:
        """Return the representation that encodes the features of `selection`."""
        return EncodedSignals(selection, self)


class EncodedSignals(MemorylessRepresentation):
    """A `Representation`: selected signals, passed through an encoder."""

    selection: SelectedSignals
    encoder: EndogenousEncoder

    @property
    def size(self) -> int:
        """The number of features."""
        return self.encoder.size

    def features(self, memory: SignalVector) -> Float[Array, " features"]:
        """Select, normalise and encode the signals of an observation."""
        return self.encoder(self.selection.features(memory))


def compute_whitening_matrix(
    inputs: Float[Array, "time batch inputs"], valid: Bool[Array, "time batch"]
) -> Float[Array, "inputs inputs"]:
    """Return the symmetric (ZCA) matrix that whitens the valid rows of `inputs`."""
    rows, weights = inputs.reshape(valid.size, -1), valid.ravel().astype(float)
    covariance = jnp.atleast_2d(jnp.cov(rows, rowvar=False, aweights=weights, ddof=0))
    return compute_whitening(covariance)
