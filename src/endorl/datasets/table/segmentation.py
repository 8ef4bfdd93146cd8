"""Sort a table's rows, and split them into sequences at episode boundaries and time gaps."""

import re
from typing import NamedTuple

import numpy as np

from endorl.core.errors import UsageError

# A unit may follow the name, as in "Time (sec)" or "time_ms".
CLOCK_NAME = re.compile(
    r"(t|(?i:time|time.?stamp|time.?step|date.?time|date|step|tick|index|row|sample|frame|seconds"
    r"|elapsed|epoch.?time|unix.?time|column 1|unnamed: 0))([ _](?i:s|sec|ms|min|h)|\s*[(\[].*)?"
)
# An index may have been written after rows were removed or shuffled, so it reveals neither.
INDEX_NAME = re.compile(r"(?i)(.*[ _])?(index|idx|id|row|sample)|n|column \d+|unnamed: 0")
# The fraction of a clock's increments that must have the expected sign or size.
MIN_REGULAR_FRACTION = 0.9
# An increment above this multiple of the median has skipped a row.
GAP_RATIO = 1.5


class Segmentation(NamedTuple):
    """An order of a table's rows, and its division into sequences."""

    order: np.ndarray
    """The index in the table of each ordered row."""
    first: np.ndarray
    """True at the ordered rows that start a sequence."""

    @staticmethod
    def from_episode_ids(episode_ids: np.ndarray, newest_first: bool = False) -> Segmentation:
        """Group the rows by episode, in the order in which the episodes began.

        Args:
            episode_ids: The episode of each row.
            newest_first: Whether the table is in reverse chronological order.
        """
        if newest_first:
            order, first = Segmentation.from_episode_ids(episode_ids[::-1])
            return Segmentation(len(episode_ids) - 1 - order, first)
        _, start_rows, inverse = np.unique(episode_ids, return_index=True, return_inverse=True)
        order = np.argsort(start_rows[inverse], kind="stable")
        return Segmentation(order, np.diff(inverse[order], prepend=-1) != 0)

    def compute_increments(self, values: np.ndarray) -> np.ndarray:
        """Return the finite differences of `values` between consecutive rows of a sequence."""
        increments = np.diff(values[self.order])[~self.first[1:]]
        return increments[np.isfinite(increments)]

    def is_counter(self, name: str, values: np.ndarray) -> bool:
        """Return whether the column `name` only measures time, unlike a periodic hour of day."""
        increments = self.compute_increments(values)
        if len(increments) < 3:
            return False
        if CLOCK_NAME.fullmatch(name):
            monotonic_fraction = max(np.mean(increments > 0), np.mean(increments < 0))
            return bool(monotonic_fraction >= MIN_REGULAR_FRACTION) or self._is_shuffled(values)
        median = np.median(increments)
        is_regular = np.abs(increments - median) < 1e-4 * median
        return bool(increments.min() > 0 and np.mean(is_regular) >= MIN_REGULAR_FRACTION)

    def _sort_rows(self, times: np.ndarray) -> Segmentation:
        return self._replace(order=self.order[np.lexsort((times[self.order], self.first.cumsum()))])

    def _is_shuffled(self, values: np.ndarray) -> bool:
        # Times are evenly spaced once sorted, and a temperature named t is not.
        increments = self._sort_rows(values).compute_increments(values)
        median = np.median(increments) if len(increments) else 0
        is_regular = np.abs(increments - median) < median * (GAP_RATIO - 1)
        return bool(median and np.mean(is_regular) >= MIN_REGULAR_FRACTION)

    def is_time_axis(self, times: np.ndarray) -> bool:
        """Return whether `times` may order the rows, which deadlines and durations must not."""
        increments = self.compute_increments(times)
        is_sorted = np.sum(increments < 0) <= (1 - MIN_REGULAR_FRACTION) * len(increments)
        return bool(is_sorted) or self.is_counter("time", times)

    def split_at_gaps(self, name: str, times: np.ndarray) -> Segmentation:
        """Start a sequence wherever `times` skips a step or fails to increase.

        Each sequence is first sorted by `times`, unless it is mostly sorted already.

        Raises:
            UsageError: If the time column `name` gives many rows the same time.
        """
        increments = self.compute_increments(times)
        if not len(increments):
            return self
        ordered = self
        if np.mean(increments < 0) > 1 - MIN_REGULAR_FRACTION:
            by_time = self._sort_rows(times)
            # A counter that restarts in each short episode must not be sorted.
            if np.mean(by_time.compute_increments(times) > 0) >= MIN_REGULAR_FRACTION:
                ordered = by_time
        increments = ordered.compute_increments(times)
        if np.mean(increments == 0) > 1 / 3 or not (increments > 0).any():
            raise UsageError(
                f"'{name}' gives many rows the same time. If they are of several units, set "
                f"--episode to the column of their ids. If it is coarse, --ignore '{name}'."
            )
        max_interval = GAP_RATIO * np.median(increments[increments > 0])
        intervals = np.diff(times[ordered.order], prepend=np.nan)
        is_consecutive = (intervals > 0) & (intervals <= max_interval)
        return ordered._replace(first=ordered.first | ~is_consecutive)
