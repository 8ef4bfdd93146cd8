"""Find a table's clocks (timestamps and counters), and segment its rows by episode and clock."""

import numpy as np

from endorl.core.errors import UsageError
from endorl.datasets.table.exception_logging import hold_sparse_columns, resample_irregular_rows
from endorl.datasets.table.parsed_table import ParsedTable
from endorl.datasets.table.segmentation import CLOCK_NAME, INDEX_NAME, Segmentation

# Enough rows to rule out most signals as counters without reading the whole column.
SCREENING_ROW_COUNT = 1_000


def segment_rows(table: ParsedTable) -> tuple[Segmentation, np.ndarray]:
    """Order the rows of `table`, split them into sequences, and record the roles of its clocks.

    Returns:
        The sequences, and a mask of the ordered rows that follow a time gap.

    Raises:
        UsageError: If an episode id is missing, or many rows have the same time.
    """
    episodes = Segmentation.from_episode_ids(_read_episode_ids(table), table.config.newest_first)
    clock = table.roles.get_column("time")
    unsorted = Segmentation(np.arange(table.row_count), np.zeros(table.row_count, bool))
    detected = [name for name in table.list_signals() if _is_clock(table, name, episodes, unsorted)]
    for name in detected:
        table.update_schema(name, role="counter")
    candidates = [name for name in detected if _can_reveal_gaps(table, name, episodes)]
    is_plant = not (
        table.roles.get_columns("episode", "terminated", "truncated") or table.next_columns
    )
    if clock is None and not candidates:
        if is_plant:
            hold_sparse_columns(table, episodes.order)
        # Without a clock, nothing shows that one file continues another.
        file_ids = np.repeat(np.arange(len(table.file_row_counts)), table.file_row_counts)
        is_new_file = np.diff(file_ids[episodes.order], prepend=-1) != 0
        return episodes._replace(first=episodes.first | is_new_file), np.zeros_like(is_new_file)

    clock = clock or max(candidates, key=lambda name: _rank_clock(table, name, episodes))
    table.update_schema(clock, role="time")
    is_resampled = is_plant and resample_irregular_rows(table, clock)
    if is_resampled:
        episodes = Segmentation.from_episode_ids(np.zeros(table.row_count))
    times = table.record_numbers(clock, "time")
    sequences = episodes.split_at_gaps(clock, times)
    if is_plant and not is_resampled:
        hold_sparse_columns(table, sequences.order)
    if table.formats[clock].kind == "time" and len(
        intervals := sequences.compute_increments(times)
    ):
        table.row_seconds = float(f"{np.median(intervals):.4g}")
    if gap_count := sequences.first.sum() - episodes.first.sum():
        table.warnings.append(f"'{clock}' jumps {gap_count:,} times. Each jump ends a sequence.")
    times = times[sequences.order]
    # A counter that returns to its initial value marks a new episode.
    is_restart = times == np.nanmin(times, initial=np.inf)
    return sequences, sequences.first & ~episodes.first & ~is_restart


def _read_episode_ids(table: ParsedTable) -> np.ndarray:
    if (name := table.roles.get_column("episode")) is None:
        return np.zeros(table.row_count)
    column = table.arrays.exact[name]
    column = column.fill_nan(None) if column.dtype.is_float() else column
    if column.has_nulls():
        row_number = column.is_null().arg_true()[0] + 1
        raise UsageError(
            f"'{name}' is empty in data row {row_number}. --episode requires an id in every row."
        )
    return column.rank("dense").to_numpy()


def _is_clock(
    table: ParsedTable, name: str, episodes: Segmentation, unsorted: Segmentation
) -> bool:
    if name not in table.arrays.signals or name in table.roles.continuous:
        return table.formats[name].kind == "time"
    values, has_clock_name = table.get_numbers(name), bool(CLOCK_NAME.fullmatch(name))

    def is_counter(sequences: Segmentation) -> bool:
        head = Segmentation(*(x[:SCREENING_ROW_COUNT] for x in sequences))
        is_candidate = has_clock_name or head.is_counter(name, values)
        return is_candidate and sequences.is_counter(name, values)

    if is_counter(unsorted):
        return True
    # A counter that restarts in each episode may be the time left, which predicts termination.
    may_predict_termination = table.roles.get_column("terminated") and episodes.first.sum() > 1
    return is_counter(episodes) and (has_clock_name or not may_predict_termination)


def _has_fine_resolution(times: np.ndarray, episodes: Segmentation) -> bool:
    """Return whether `times` changes in most steps."""
    increments = episodes.compute_increments(times)
    return bool(2 * np.count_nonzero(increments) > len(increments))


def _can_reveal_gaps(table: ParsedTable, name: str, episodes: Segmentation) -> bool:
    times = table.get_numbers(name)
    # If episodes are interleaved, the row number jumps within each although no step is missing.
    is_row_number = (np.diff(times) == 1).all() and (np.diff(episodes.order) != 1).any()
    # Without episodes, repeated times may be of several units, which `split_at_gaps` must reject.
    is_coarse = episodes.first.sum() > 1 and not _has_fine_resolution(times, episodes)
    return episodes.is_time_axis(times) and not (is_row_number or is_coarse)


def _rank_clock(table: ParsedTable, name: str, episodes: Segmentation) -> tuple[bool, ...]:
    is_fine = _has_fine_resolution(table.get_numbers(name), episodes)
    is_timestamp = table.formats[name].kind == "time"
    return is_fine, is_timestamp, not INDEX_NAME.fullmatch(name), bool(CLOCK_NAME.fullmatch(name))
