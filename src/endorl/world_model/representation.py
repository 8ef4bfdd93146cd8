"""A world model's latent state, inferred from the episode so far, as a policy's features."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from endorl.core.trajectory import Array
from endorl.maths.least_squares import Matrix
from endorl.maths.whitening import compute_covariance, compute_whitening
from endorl.representations.signal_selection import FEATURE_CLIP, SelectedSignals, SignalVector
from endorl.world_model.encoder import RecurrentEncoder, build_encoder_inputs
from endorl.world_model.initialization import fit_affine
from endorl.world_model.normalization import InputNormalizer
from endorl.world_model.vision.image_encoder import ImageObservationEncoder

# After a refit, a direction is added unless the old features explain this fraction of its variance.
MIN_EXPLAINED_FRACTION = 0.8


class LatentProjection(NamedTuple):
    """An affine map from the latent state to a policy's features."""

    weights: Float[Array, "latent size"]
    offset: Float[Array, " size"]

    @property
    def size(self) -> int:
        """The number of features."""
        return len(self.offset)

    def __call__(self, states: Float[Array, "*batch latent"]) -> Float[Array, "*batch size"]:
        """Return the clipped features of `states`."""
        return (states @ self.weights + self.offset).clip(-FEATURE_CLIP, FEATURE_CLIP)

    @staticmethod
    def create_template(latent_size: int, size: int) -> LatentProjection:
        """Create a zero projection, as a template for stored arrays."""
        weights = np.zeros((latent_size, size), np.float32)
        return LatentProjection(weights, np.zeros(size, np.float32))

    @staticmethod
    def fit(states: Matrix, view_mask: np.ndarray, previous_features: Matrix) -> LatentProjection:
        """Fit a projection that reproduces the previous features, and adds what they lack.

        The previous features come first, so that a policy remains valid after a refit.

        Args:
            states: A sample of latent states.
            view_mask: The coordinates that the features must span.
            previous_features: The old model's features at the same steps. May have no columns.
        """
        previous = fit_affine(states, previous_features)
        whitening = compute_whitening(compute_covariance(states[:, view_mask]))
        requested = np.eye(len(view_mask))[:, view_mask] @ whitening
        explained = fit_affine(states @ previous.weights, states @ requested)
        residual = requested - previous.weights @ explained.weights
        if previous_features.size:
            variances, directions = np.linalg.eigh(compute_covariance(states @ residual))
            is_new = variances > 1 - MIN_EXPLAINED_FRACTION
            residual = residual @ directions[:, is_new] / np.sqrt(variances[is_new])
        offset = np.concatenate([previous.offset, -states.mean(axis=0) @ residual])
        weights = np.column_stack([previous.weights, residual])
        return LatentProjection(np.float32(weights), np.float32(offset))


class LatentSlice(NamedTuple):
    """A subset of the latent coordinates, untransformed."""

    indices: np.ndarray

    @property
    def size(self) -> int:
        """The number of features."""
        return len(self.indices)

    def __call__(self, states: Float[Array, "*batch latent"]) -> Float[Array, "*batch size"]:
        """Return the selected coordinates of `states`."""
        return states[..., self.indices]


class EncoderState(NamedTuple):
    """The recurrent state of a `LatentRepresentation`."""

    features: Array
    """The last observation, normalized."""
    memory: Array
    """The GRU state."""
    state: Array
    """The posterior mean."""


class LatentRepresentation(NamedTuple):
    """A recurrent `Representation` whose features are a view of the posterior mean."""

    normalizer: InputNormalizer
    encoder: RecurrentEncoder
    view: LatentProjection | LatentSlice
    image_encoder: ImageObservationEncoder | None = None

    @property
    def size(self) -> int:
        """The number of features."""
        return self.view.size

    @property
    def is_recurrent(self) -> bool:
        """True: the posterior depends on the whole episode so far."""
        return True

    def build_representation(self, selection: SelectedSignals) -> LatentRepresentation:
        """Return this representation, since the model's normalizer already selects the signals."""
        return self

    def init_memory(self, obs: SignalVector) -> EncoderState:
        """Return the recurrent state after an episode's first observation."""
        features, memory = self._normalize_obs(obs), jnp.zeros(len(self.encoder.recurrent_weights))
        action = jnp.zeros(self.normalizer.actions.size)
        return self._encode_step(features, memory, action, features, first=True)

    def update_memory(self, memory: EncoderState, action: Array, obs: SignalVector) -> EncoderState:
        """Return the recurrent state after `action` has led to `obs`."""
        action, features = self.normalizer.normalize_action(action), self._normalize_obs(obs)
        return self._encode_step(memory.features, memory.memory, action, features, first=False)

    def features(self, memory: EncoderState) -> Float[Array, " features"]:
        """Return the policy's input."""
        return self.view(memory.state)

    def _normalize_obs(self, obs: SignalVector) -> Array:
        signals = obs if self.image_encoder is None else self.image_encoder(obs)
        return self.normalizer.signals.features(signals)

    def _encode_step(
        self, previous: Array, memory: Array, action: Array, features: Array, *, first: bool
    ) -> EncoderState:
        is_first, delta_std = jnp.array(first), self.normalizer.delta_std
        inputs = build_encoder_inputs(previous, action, features, is_first, delta_std)
        memories, posterior = self.encoder(memory, inputs[None], is_first[None])
        return EncoderState(features, memories[0], posterior.mean[0])
