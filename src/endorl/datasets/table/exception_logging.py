"""Restore a wide table whose cells or rows were written only on change, or at different rates."""

import numpy as np

from endorl.datasets.table.parsed_table import ParsedTable
from endorl.datasets.table.resampling import create_grid, format_interval, is_regular, match_samples

MAX_SPARSE_FRACTION = 0.05
"""Nobody keeps a sensor that fails more often, so a sparser column is written on change."""
MIN_DEADBAND_RATIO = 0.7
"""Of the lower quartile to the median of a column's changes. Without a deadband, it is near 0.5."""
MIN_AUTOCORRELATION = 0.5
MAX_LISTED_NAMES = 3


def hold_sparse_columns(table: ParsedTable, order: np.ndarray) -> None:
    """Fill the blanks of each column that is written on change or at a lower rate.

    Args:
        table: The table, which has no episodes.
        order: Its rows in time order.
    """
    held, positions = [], np.arange(table.row_count, dtype=float)
    for name in _list_variables(table):
        recorded = np.flatnonzero(table.mark_recorded(name)[order])
        if len(recorded) and _is_held(table, name, order[recorded], recorded):
            matches, source_rows = (
                match_samples(positions[recorded], positions),
                np.empty_like(order),
            )
            source_rows[order] = np.where(matches >= 0, order[recorded][matches], -1)
            table.arrays.take_rows(name, source_rows)
            held.append(f"'{name}'")
    if held:
        others = f" and {len(held) - MAX_LISTED_NAMES} more" if held[MAX_LISTED_NAMES:] else ""
        table.warnings.append(
            f"In {', '.join(held[:MAX_LISTED_NAMES])}{others}, most values are followed by blanks. "
            "Each value holds until the next."
        )


def _list_variables(table: ParsedTable) -> list[str]:
    roles = "signal", "action", "reward"
    return [name for name, schema in table.schemas.items() if schema.role in roles]


def _is_held(table: ParsedTable, name: str, rows: np.ndarray, positions: np.ndarray) -> bool:
    """Tell a blank that means "unchanged" from one that means "unknown"."""
    is_isolated = np.diff(positions, append=table.row_count) > 1
    # An occasional reward is an event, and does not last.
    if 2 * is_isolated.sum() <= len(rows) or table.schemas[name].role == "reward":
        return False
    if table.formats[name].kind != "continuous" or name in table.roles.setpoints:
        return True
    values = table.get_numbers(name)[rows]
    if is_regular(positions):
        return _is_persistent(values)
    if table.schemas[name].role == "action" or len(rows) <= MAX_SPARSE_FRACTION * table.row_count:
        return True
    quartile, median = np.nanquantile(np.abs(np.diff(values)), [0.25, 0.5])
    return bool(quartile >= MIN_DEADBAND_RATIO * median > 0)


def _is_persistent(values: np.ndarray) -> bool:
    return bool(
        np.nanmean(np.diff(values) ** 2) <= 2 * (1 - MIN_AUTOCORRELATION) * np.nanvar(values)
    )


def resample_irregular_rows(table: ParsedTable, clock: str) -> bool:
    """Put `table` on an even grid if it is a historian's, and return whether it was.

    That is so if rows are written by exception while the action changes slowly, or if rows between
    the action's samples hold other columns. Otherwise each row is one step, whenever it was taken.
    """
    times, action = table.get_numbers(clock), table.roles.actions[0]
    is_timestamp = table.formats[clock].kind == "time"
    if not is_timestamp and (np.diff(times) < 0).any():
        return False
    order = np.argsort(times, kind="stable")[: np.isfinite(times).sum()]
    action_rows = order[table.mark_recorded(action)[order]]
    action_times = times[action_rows]
    if len(action_rows) < 2 or np.mean(np.diff(action_times) == 0) > MAX_SPARSE_FRACTION:
        return False
    if is_regular(times[order]):
        intervals = np.diff(times[order])
        is_between = np.minimum(intervals[1:], intervals[:-1]) < np.median(intervals) / 2
        if not (is_between & ~table.mark_recorded(action)[order[1:-1]]).any():
            return False
    elif 2 * len(action_rows) > len(order) and not (
        table.formats[action].kind == "continuous"
        and _is_persistent(table.get_numbers(action)[action_rows])
    ):
        return False
    recorded = {x: order[table.mark_recorded(x)[order]] for x in _list_variables(table)}
    grid, interval = create_grid([times[x] for x in recorded.values() if len(x)], action_times)
    sources = {}
    for name in {*table.arrays.signals, *table.arrays.exact}:
        rows = recorded.get(name, order)
        sources[name] = np.append(rows, -1)[match_samples(times[rows], grid, interval / 2)]
    table.warnings.append(
        f"The {table.row_count:,} rows are unevenly spaced in '{clock}', and were resampled to "
        f"{len(grid):,}, {format_interval(interval, is_seconds=is_timestamp)}. Each value holds "
        "until the next."
    )
    table.replace_rows(sources, clock, grid)
    return True
