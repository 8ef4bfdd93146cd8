"""The representation that selects and normalises signals."""

from collections.abc import Sequence
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from endorl.core.trajectory import Trajectory
from endorl.maths.moments import Moments

FEATURE_CLIP = 10.0
# The `level` of a feature whose signal is continuous.
CONTINUOUS = -1

SignalVector = Float[Array, " signals"]


class MemorylessRepresentation(eqx.Module):
    """Base class of a `Representation` whose features depend only on the current observation."""

    is_recurrent: ClassVar[bool] = False

    def init_memory(self, obs: SignalVector) -> SignalVector:
        """Return `obs`: the memory is the current observation."""
        return obs

    def update_memory(self, memory: SignalVector, action: Array, obs: SignalVector) -> SignalVector:
        """Return `obs`: the memory is the current observation."""
        return obs


class IdentityRepresentation(MemorylessRepresentation):
    """A `Representation` whose features are the observation itself."""

    size: int = eqx.field(static=True)

    def features(self, memory: SignalVector) -> SignalVector:
        """Return the observation unchanged."""
        return memory


class SelectedSignals(MemorylessRepresentation):
    """A `Representation` of standardised continuous signals and one-hot categorical ones.

    Signals that are not selected are never read.
    """

    signal: Int[Array, " features"]
    """The index of each feature's signal."""
    level: Int[Array, " features"]
    """The category that each feature indicates, or `CONTINUOUS`."""
    gain: Float[Array, " features"]
    """The factor that scales each feature."""
    moments: Moments
    """The moments of all signals, so that a dropped one can be selected again."""
    pooled: bool = eqx.field(static=True, default=False)
    """All signals share one mean and scale, because a convolution shares weights across cells."""

    @staticmethod
    def from_gains(
        category_counts: Sequence[int],
        gains: np.ndarray,
        moments: Moments | None = None,
        *,
        pooled: bool = False,
        fixed_width: bool = False,
    ) -> SelectedSignals:
        """Select the signals whose gain is not zero.

        Args:
            category_counts: The number of categories of each signal; 0 for a continuous one.
            gains: The factor that scales each signal.
            moments: The running moments of all signals. By default, those of zero rows.
            pooled: Standardise all signals with one mean and scale.
            fixed_width: Give a signal whose gain is zero a feature too, which is always zero.
                Shapes then do not depend on `gains`, so that several seeds fit in one program.
        """
        features = [
            (signal, level)
            for signal in np.flatnonzero((gains != 0) | fixed_width).tolist()
            for level in range(category_counts[signal]) or [CONTINUOUS]
        ]
        signal, level = np.array(features, np.int32).T
        return SelectedSignals(
            jax.device_put(signal),
            jax.device_put(level),
            jax.device_put(gains[signal].astype(np.float32)),
            Moments.empty(len(category_counts)) if moments is None else moments,
            pooled,
        )

    @property
    def size(self) -> int:
        """The number of features."""
        return len(self.signal)

    def features(self, memory: SignalVector) -> Float[Array, " features"]:
        """Return the features of an observation, with any leading axes."""
        value = memory[..., self.signal]
        moments = self.moments.pool_columns() if self.pooled else self.moments
        standardised = (value - moments.mean[self.signal]) / moments.scale[self.signal]
        clipped = standardised.clip(-FEATURE_CLIP, FEATURE_CLIP)
        encoded = jnp.where(self.level == CONTINUOUS, clipped, value == self.level)
        # A product alone would pass on a NaN of a dropped signal.
        return self.gain * jnp.where(self.gain == 0, 0, encoded)

    def update_moments(self, trajectory: Trajectory) -> SelectedSignals:
        """Return a copy whose moments include the valid steps of `trajectory`."""
        return self.with_moments(self.moments.update(trajectory.obs[:-1], trajectory.valid))

    def with_moments(self, moments: Moments) -> SelectedSignals:
        """Return a copy with `moments` replaced."""
        return SelectedSignals(self.signal, self.level, self.gain, moments, self.pooled)

    def get_source_indices(self, other: SelectedSignals) -> np.ndarray:
        """Return each feature's index in `other`, or -1 if it is new or its gain has increased."""
        index_by_key = {key: index for index, key in enumerate(other._get_feature_keys())}
        indices = np.array([index_by_key.get(key, -1) for key in self._get_feature_keys()])
        return np.where(np.asarray(self.gain) > np.asarray(other.gain)[indices], -1, indices)

    def get_signal_gains(self) -> np.ndarray:
        """Return the gain of every signal, which is 0 for one that is not selected."""
        gains = np.zeros(len(self.moments.mean), np.float32)
        gains[np.asarray(self.signal)] = self.gain
        return gains

    def _get_feature_keys(self) -> list[tuple[int, int]]:
        return list(zip(self.signal.tolist(), self.level.tolist(), strict=True))
