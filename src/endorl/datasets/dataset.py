"""An offline dataset: one row for each logged step, with NaN for missing values."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from endorl.core.actions import ActionLayout
from endorl.core.errors import UsageError
from endorl.core.observations import ObservationLayout
from endorl.core.trajectory import Trajectory, build_trajectory
from endorl.datasets.metadata import DatasetMetadata
from endorl.maths.sampling import select_segments

SEGMENT_LENGTH = 256


@dataclass(frozen=True, eq=False)
class OfflineDataset:
    """Logged steps. Row t holds an observation, the action taken there and the resulting reward.

    A sequence is a run of consecutive steps: an episode, or its part between two time gaps.
    """

    observations: ObservationLayout
    actions: ActionLayout
    action_names: tuple[str, ...]
    has_reward: bool
    notes: DatasetMetadata
    obs: np.ndarray
    first: np.ndarray
    """True at the first row of each sequence."""
    action: np.ndarray
    """In the units of a policy's output. It may be NaN in the last row of a sequence."""
    reward: np.ndarray
    terminated: np.ndarray
    reward_inputs: tuple[str, ...] = ()
    """The signals and actions that a reward expression reads. Empty for a reward column."""
    has_known_reward: bool = False
    """The reward is an expression of `reward_inputs` and of no other column."""
    is_coded: np.ndarray | None = None
    """Shaped like `obs`: True where a cell held a sentinel value. None if no cell did."""
    after_gap: np.ndarray | None = None
    """True where a sequence starts although its episode does not. None means all False."""
    is_filled: np.ndarray | None = None
    """True where resampling repeated the previous row. None means all False."""
    setpoints: tuple[str, ...] = ()
    """The signals that reach the plant only through the actions."""

    @property
    def last(self) -> np.ndarray:
        """True at the last row of each sequence."""
        return np.append(self.first[1:], True)

    @property
    def is_complete(self) -> np.ndarray:
        """True at the rows in which neither the action nor the reward is missing."""
        return np.isfinite(self.action).all(axis=1) & np.isfinite(self.reward)

    @property
    def is_transition(self) -> np.ndarray:
        """True at the complete rows that have a next row, or that terminate."""
        return self.is_complete & np.where(self.last, self.terminated, True)

    def shift_rewards(self, offset: int) -> Self:
        """Return a copy in which row t has the reward of row t + `offset` of its sequence.

        Args:
            offset: 1 or -1. The reward is NaN where the sequence has no such row.
        """
        is_boundary = self.last if offset > 0 else self.first
        shifted = np.where(is_boundary, np.nan, np.roll(self.reward, -offset))
        # A terminal step keeps its reward, since a step without one would be discarded.
        return replace(self, reward=np.where(is_boundary & self.terminated, self.reward, shifted))

    def take_rows(self, indices: np.ndarray) -> Self:
        """Return a copy with only the rows `indices`. Its `first` marks no new boundary."""
        arrays = {name: x for name, x in vars(self).items() if isinstance(x, np.ndarray)}
        changes: dict[str, Any] = {name: values[indices] for name, values in arrays.items()}
        return replace(self, **changes)

    def subsample_rows(self, max_rows: int, segment_length: int = SEGMENT_LENGTH) -> Self:
        """Return a subsample of about `max_rows` rows in contiguous segments.

        Most segments are evenly spaced, and the others are selected for their rare events.
        """
        row_count = len(self.first)
        if row_count <= max_rows:
            return self
        columns = [self.terminated, self.reward, *self.obs.T]
        indices = select_segments(columns, np.arange(0, row_count, segment_length), max_rows)
        sample, is_cut = self.take_rows(indices), np.diff(indices, prepend=-2) > 1
        after_gap = is_cut & ~sample.first
        if sample.after_gap is not None:
            after_gap |= sample.after_gap
        warning = (
            f"Only {len(indices):,} of the {row_count:,} rows were used, in stretches from all "
            "over the log. --max-rows sets that number."
        )
        notes = self.notes.add_warnings(warning)
        return replace(sample, notes=notes, first=sample.first | is_cut, after_gap=after_gap)

    def to_trajectory(self) -> Trajectory:
        """Convert to a trajectory, truncated wherever an action or a reward is missing.

        Missing signals are imputed. A final observation that was not logged is NaN.

        Raises:
            UsageError: If no row has both an action and a reward.
        """
        is_step = self.is_complete
        if not is_step.any():
            raise UsageError(f"None of the {len(is_step):,} rows has both an action and a reward.")
        obs = impute_missing_values(self.obs, self.first)
        next_obs = np.where(self.last[:, None], np.nan, np.roll(obs, -1, axis=0))[is_step]
        first, terminated = (self.first | ~np.roll(is_step, 1))[is_step], self.terminated[is_step]
        truncated = np.append(first[1:], True) & ~terminated
        obs, action, reward = obs[is_step], self.action[is_step], self.reward[is_step]
        return build_trajectory(obs, next_obs, first, action, reward, terminated, truncated)


def impute_missing_values(values: np.ndarray, first: np.ndarray) -> np.ndarray:
    """Impute NaN by forward fill within its sequence, else backward fill, else the column median.

    Args:
        values: Shape (rows, columns). A column without any finite value becomes 0.
        first: True at the first row of each sequence.
    """
    import polars as pl  # Imported here, since only offline data needs it.

    values, column, sequence_ids = values.copy(), pl.col("value"), first.cumsum()
    filled = column.forward_fill().backward_fill().over("sequence")
    imputed = pl.coalesce(filled, column.quantile(0.5, "higher"), 0)
    for index in np.flatnonzero(np.isnan(values).any(axis=0)):
        frame = pl.DataFrame({"value": values[:, index], "sequence": sequence_ids}).fill_nan(None)
        values[:, index] = frame.select(imputed).to_series().to_numpy()
    return values
