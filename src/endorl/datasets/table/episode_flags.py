"""Flags that end an episode: terminations and truncations."""

import re

import numpy as np

from endorl.core.errors import UsageError
from endorl.datasets.table.config import fold_name
from endorl.datasets.table.parsed_table import ParsedTable
from endorl.datasets.table.roles import TRUNCATION_NAME, is_end_flag_name


def build_flags(table: ParsedTable, role: str) -> np.ndarray:
    """Return the column with `role` (terminated or truncated) as a mask, all False if it is absent.

    Raises:
        UsageError: If it has a value other than 0 and 1.
    """
    if (name := table.roles.get_column(role)) is None:
        return np.zeros(table.row_count, bool)
    flags = np.nan_to_num(table.get_numbers(name))
    if table.arrays.unparsed.get(name) or not np.isin(flags, (0, 1)).all():
        raise UsageError(f"--{role} '{name}' must hold only 0 and 1, or true and false.")
    return flags == 1


def check_undeclared_flags(table: ParsedTable, order: np.ndarray, is_last_step: np.ndarray) -> None:
    """Exclude each binary signal that only repeats the truncations that `table` already shows.

    Args:
        table: The table, whose schemas are updated.
        order: The order of its rows.
        is_last_step: Where an ordered row is known to end its sequence.

    Raises:
        UsageError: If a signal named like a flag marks endings that would otherwise be missed.
    """
    for name in table.roles.undeclared_signals:
        if not is_end_flag_name(name) or name not in table.arrays.signals:
            continue
        values = np.nan_to_num(table.get_numbers(name))[order]
        if not np.isin(values, (0, 1)).all():
            continue
        flags, is_truncation = values == 1, re.fullmatch(TRUNCATION_NAME, fold_name(name))
        missed_count = np.count_nonzero(flags & ~is_last_step)
        # A flag that is mostly set, or that stays set, describes a state and not an ending.
        if missed_count and 2 * np.count_nonzero(flags[1:] & flags[:-1]) < flags.sum():
            remedy = f"If it marks time limits, add --truncated '{name}'."
            if not is_truncation:
                remedy = f"If it marks terminal states, add --terminated '{name}'. {remedy}"
            raise UsageError(
                f"'{name}' seems to end an episode in {missed_count:,} rows. {remedy} If it is a "
                f"signal, add --categorical '{name}'."
            )
        if is_truncation and not missed_count:
            table.update_schema(name, role="truncated")


def split_at_episode_ends(
    first: np.ndarray, done: np.ndarray, lacks_action: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return masks of the rows that start an episode after `done`, and of final observations.

    Args:
        first: The rows already known to start a sequence.
        done: The rows flagged as terminated or truncated.
        lacks_action: The rows without an action. One may follow `done`, with the final observation.
    """
    is_start = np.zeros_like(first)
    is_start[1:] = done[:-1] & (lacks_action[:-1] | ~lacks_action[1:])
    is_start[2:] |= done[:-2] & lacks_action[1:-1]
    return is_start, lacks_action & np.append((first | is_start)[1:], True)
