"""The steps that discovery reads, in one form for simulators and logs."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np

from endorl.core.actions import ActionLayout
from endorl.core.trajectory import Trajectory, merge_rollouts
from endorl.datasets.dataset import OfflineDataset, impute_missing_values
from endorl.maths.sampling import select_segments

SEGMENT_ROWS = 1_024


@dataclass(frozen=True, eq=False)
class Transitions:
    """Rows in time order, one sequence after another. A final observation has a row of its own."""

    obs: np.ndarray
    """With axes (row, signal). Missing values are imputed."""
    is_missing: np.ndarray
    is_coded: np.ndarray
    """The cell held a suspected logger code, which may be a reading."""
    action: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    is_step: np.ndarray
    """The row has an action and a reward."""
    first: np.ndarray
    """The row starts a sequence."""
    after_gap: np.ndarray
    """The row starts a sequence whose episode began earlier."""

    @classmethod
    def from_log(cls, log: OfflineDataset) -> Self:
        """Return the rows of `log`."""
        is_coded = np.zeros(log.obs.shape, bool) if log.is_coded is None else log.is_coded
        obs, action = (impute_missing_values(values, log.first) for values in (log.obs, log.action))
        return cls(
            obs,
            np.isnan(log.obs) & ~is_coded,
            is_coded,
            action,
            np.nan_to_num(log.reward),
            log.terminated,
            log.is_complete,
            log.first,
            np.zeros_like(log.first) if log.after_gap is None else log.after_gap,
        )

    @classmethod
    def from_recordings(
        cls, recordings: Sequence[Sequence[Trajectory]], actions: ActionLayout, max_row_count: int
    ) -> Self:
        """Return about `max_row_count` rows of `recordings`, with their rarest events.

        Args:
            recordings: Each is a sequence of consecutive rollouts. The first is the random
                exploration, which gets at least a third of the rows if it has that many.
            actions: The layout of the actions.
            max_row_count: The number of rows to sample down to.
        """
        parts = [cls._from_recording(pieces, actions) for pieces in recordings]
        later_count = sum(len(part.first) for part in parts[1:])
        exploration = parts[0].sample_rows(max(max_row_count // 3, max_row_count - later_count))
        if not later_count:
            return exploration
        later = cls._concatenate(parts[1:]).sample_rows(max_row_count - len(exploration.first))
        return cls._concatenate([exploration, later])

    @classmethod
    def _from_recording(cls, pieces: Sequence[Trajectory], actions: ActionLayout) -> Self:
        column = Trajectory(*(values[:, 0] for values in merge_rollouts(pieces)))
        action, reward, terminated, is_step = (
            np.concatenate([values, np.zeros_like(values[:1])])
            for values in (column.action, column.reward, column.terminated, column.valid)
        )
        # A parallel environment's first recorded step need not start an episode.
        valid = np.concatenate([piece.valid for piece in pieces]).T
        starts_episode = np.concatenate([piece.first[:-1] for piece in pieces]).T[valid]
        after_gap = np.zeros_like(is_step)
        after_gap[is_step] = column.first[is_step] & ~starts_episode
        nowhere = np.zeros(column.obs.shape, bool)
        per_step = actions.clip_to_space(action), reward, terminated, is_step
        return cls(column.obs, nowhere, nowhere, *per_step, column.first, after_gap)

    @classmethod
    def _concatenate(cls, parts: Sequence[Self]) -> Self:
        return cls(*(np.concatenate([getattr(x, f.name) for x in parts]) for f in fields(cls)))

    def sample_rows(self, row_count: int) -> Self:
        """Return about `row_count` rows, in segments that start with an episode if one is near."""
        total = len(self.first)
        if total <= row_count:
            return self
        length = max(1, min(SEGMENT_ROWS, row_count // 16))
        grid, episode_starts = np.arange(0, total, length), np.flatnonzero(self.first)
        previous = episode_starts[np.searchsorted(episode_starts, grid, "right") - 1]
        starts = np.unique(np.where(grid - previous < SEGMENT_ROWS, previous, grid))
        columns = [self.terminated, np.where(self.is_step, self.reward, np.nan), *self.obs.T]
        rows = select_segments(columns, starts, row_count)
        sampled = type(self)(*(getattr(self, field.name)[rows] for field in fields(self)))
        is_cut = (np.diff(rows, prepend=-2) > 1) & ~sampled.first
        return replace(sampled, first=sampled.first | is_cut, after_gap=sampled.after_gap | is_cut)
