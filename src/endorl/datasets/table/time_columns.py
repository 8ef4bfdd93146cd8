"""Reconcile several time columns: a date beside a time of day, or one for each tag."""

import numpy as np
import polars as pl

from endorl.datasets.table.config import find_companions
from endorl.datasets.table.parsed_table import ParsedTable
from endorl.datasets.table.resampling import match_samples

SECONDS_PER_DAY = 86_400
TIME_SUFFIXES = ("time", "timestamp", "datetime", "date", "ts")


def reconcile_time_columns(table: ParsedTable) -> None:
    """Add a date to a time of day, and resample each tag that has its own times, in `table`."""
    roles = table.roles
    time_names = [x for x in roles.get_columns("signal", "time") if table.formats[x].kind == "time"]
    clocks = {name: table.get_numbers(name) for name in time_names}
    if (combined := _combine_date_and_time(clocks)) is not None:
        name, clocks[name] = combined
        table.arrays.exact[name] = pl.Series(name, clocks[name], nan_to_null=True)
    clocks = {name: times for name, times in clocks.items() if _is_sampling_clock(times)}
    variables = [x for x in roles.get_columns("signal", "action", "reward") if x not in time_names]
    tags = find_companions(list(clocks), variables, TIME_SUFFIXES)
    shared_clocks = [name for name in clocks if name not in tags]
    action_clocks = [name for name, tag in tags.items() if tag in roles.actions]
    reference = roles.get_column("time") or next(iter([*shared_clocks, *action_clocks]), None)
    if reference not in clocks:
        return
    for name, tag in tags.items():
        if not np.array_equal(clocks[name], clocks[reference], equal_nan=True):
            table.arrays.take_rows(tag, _match_rows(clocks[name], clocks[reference]))
            table.update_schema(name, role="counter")
            table.warnings.append(f"'{tag}' was resampled from '{name}' to '{reference}'.")


def _combine_date_and_time(clocks: dict[str, np.ndarray]) -> tuple[str, np.ndarray] | None:
    """Return the name of a time of day in `clocks`, and its seconds with the date's added."""
    finite = {name: x[np.isfinite(x)] for name, x in clocks.items() if np.isfinite(x).any()}
    dates = [name for name, x in finite.items() if not (x % SECONDS_PER_DAY).any()]
    times = [name for name, x in finite.items() if 0 < np.ptp(x) < SECONDS_PER_DAY]
    if len(dates) != 1 or len(times) != 1:
        return None
    return times[0], clocks[dates[0]] + clocks[times[0]] % SECONDS_PER_DAY


def _is_sampling_clock(times: np.ndarray) -> bool:
    """Return whether `times` is strictly monotonic, as the times of one tag's samples are."""
    increments = np.diff(times[np.isfinite(times)])
    return len(increments) > 1 and bool((increments > 0).all() or (increments < 0).all())


def _match_rows(tag_times: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Return, for each of `times`, the row of the tag's latest sample, or -1 if it is stale."""
    tag_rows, rows = (np.argsort(x)[: np.isfinite(x).sum()] for x in (tag_times, times))
    matches = np.full(len(times), -1)
    matches[rows] = np.append(tag_rows, -1)[match_samples(tag_times[tag_rows], times[rows])]
    return matches
