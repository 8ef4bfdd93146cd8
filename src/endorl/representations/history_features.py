"""A linear memory of the signals and the actions, for plants with lags and dead times."""

from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from endorl.core.trajectory import Array

LAG_COUNT = 4
"""The memory holds this many of the latest values, and then one moving average for each rate."""
AVERAGE_RATES = 0.5 ** np.arange(1, 8, dtype=np.float32)
FULL_DEPTH = LAG_COUNT + len(AVERAGE_RATES)

Memory = Float[Array, "*batch depth columns"]


def compute_bands(memory: Memory) -> Memory:
    """Return differences of the rows of `memory`, and its last row. The map is invertible.

    The rows themselves are nearly collinear, and their differences are not.
    """
    if memory.shape[-2] == 1:
        return memory
    lags, averages = memory[..., :LAG_COUNT, :], memory[..., LAG_COUNT:, :]
    minuends = lags[..., :-1, :], lags[..., :1, :], averages
    subtrahends = memory[..., 1:, :], 0 * lags[..., :1, :]
    return jnp.concatenate(minuends, axis=-2) - jnp.concatenate(subtrahends, axis=-2)


class SignalColumns(NamedTuple):
    """Standardises continuous signals, and encodes categorical ones as indicators."""

    signal: Int[Array, " columns"]
    """The index of each column's signal."""
    is_indicator: Bool[Array, " columns"]
    center: Float[Array, " columns"]
    """The mean, or the category that the column indicates."""
    scale: Float[Array, " columns"]

    def encode_row(self, row: Any) -> Any:
        """Return the columns of a NumPy or JAX row, with any leading axes."""
        deviation = row[..., self.signal] - self.center
        xp = deviation.__array_namespace__()
        is_match = (abs(deviation) < 0.5).astype(deviation.dtype)
        return xp.where(self.is_indicator, is_match, deviation / self.scale)


class HistoryEncoder(eqx.Module):
    """An `Encoder` that is its own `Representation`.

    Its columns are the encoded last action, then the encoded signals. Its features are that action,
    then the scaled bands of the memory of all columns.
    """

    actions: SignalColumns
    signals: SignalColumns
    reference: Float[Array, "columns columns"]
    """Mixes the columns, to subtract each set point from the signal that follows it."""
    initial_action: Float[Array, "inputs encoded"]
    """Estimates the action before an episode's first row, from its signals and a constant."""
    band_scale: Float[Array, "depth columns"]
    logged_range: Float[Array, "2 signals"]
    """The lowest and the highest logged value of each signal, whether or not it is read."""
    is_recurrent: ClassVar[bool] = True

    @staticmethod
    def create_template(arrays: dict[str, np.ndarray], prefix: str) -> HistoryEncoder:
        """Return the encoder that is stored under `prefix`, whose shapes no setting determines."""
        actions, signals = (
            SignalColumns(*(arrays[f"{prefix}/{group}/{name}"] for name in SignalColumns._fields))
            for group in ("actions", "signals")
        )
        names = "reference", "initial_action", "band_scale", "logged_range"
        return jax.device_put(
            HistoryEncoder(actions, signals, *(arrays[f"{prefix}/{x}"] for x in names))
        )

    @property
    def action_category_counts(self) -> tuple[int, ...]:
        """The number of categories of each action dimension; 0 for a continuous one."""
        counts = np.bincount(self.actions.signal, np.asarray(self.actions.is_indicator))
        return tuple(map(int, counts))

    @property
    def action_size(self) -> int:
        """The number of columns of an encoded action."""
        return len(self.actions.signal)

    @property
    def size(self) -> int:
        """The number of features."""
        return self.action_size + self.band_scale.size

    def build_representation(self, selection: Any) -> Self:
        """Return this encoder, which selects its signals itself."""
        return self

    def init_memory(self, obs: Array, action: Array | None = None) -> Memory:
        """Return the memory of a plant at rest at `obs`, under `action` or an estimate of it."""
        signals = self.signals.encode_row(obs)
        if action is None:
            encoded = signals @ self.initial_action[:-1] + self.initial_action[-1]
        else:
            encoded = self.actions.encode_row(action)
        columns = jnp.concatenate([encoded, signals]) @ self.reference
        return jnp.broadcast_to(columns, self.band_scale.shape)

    def update_memory(self, memory: Memory, action: Array, obs: Array) -> Memory:
        """Return the memory after the normalised `action` and the observation that followed it."""
        return self.push_columns(
            memory, self.actions.encode_row(action), self.signals.encode_row(obs)
        )

    def push_columns(self, memory: Memory, action: Array, signals: Array) -> Memory:
        """Return the memory after an encoded action and encoded signals. The map is linear."""
        latest = (jnp.concatenate([action, signals], axis=-1) @ self.reference)[..., None, :]
        if len(self.band_scale) == 1:
            return latest
        lags, averages = memory[..., : LAG_COUNT - 1, :], memory[..., LAG_COUNT:, :]
        averages = averages + AVERAGE_RATES[:, None] * (latest - averages)
        return jnp.concatenate([latest, lags, averages], axis=-2)

    def features(self, memory: Memory) -> Float[Array, "*batch features"]:
        """Return the features of `memory`. The map is linear."""
        bands = compute_bands(memory) / self.band_scale
        flat_bands = bands.reshape(*memory.shape[:-2], -1)
        return jnp.concatenate([memory[..., 0, : self.action_size], flat_bands], axis=-1)

    def find_out_of_range(self, rows: np.ndarray) -> np.ndarray:
        """Return the signals that are read, and lie outside their logged range in any of `rows`."""
        is_outside = np.any(rows.clip(*np.asarray(self.logged_range)) != rows, axis=0)
        signals = np.unique(np.asarray(self.signals.signal))
        return signals[is_outside[signals]]

    def convert_weights(
        self, weights: Float[Array, "outputs depth columns"]
    ) -> Float[Array, "features outputs"]:
        """Return the weights on the features that are equivalent to `weights` on the memory."""
        inverse = jnp.linalg.inv(compute_bands(jnp.eye(len(self.band_scale))))
        by_band = (inverse.T @ weights * self.band_scale).reshape(len(weights), -1)
        return jnp.pad(by_band.T, ((self.action_size, 0), (0, 0)))
