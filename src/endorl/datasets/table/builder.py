"""Build an offline dataset from a table: the entry point, and the order of its stages."""

from dataclasses import replace
from typing import Any

import fastexcel
import numpy as np
import polars as pl

from endorl.core.errors import UsageError
from endorl.datasets.dataset import OfflineDataset
from endorl.datasets.metadata import DatasetMetadata
from endorl.datasets.table import episode_flags, transitions, variables
from endorl.datasets.table.clock_detection import segment_rows
from endorl.datasets.table.config import TableConfig, normalize_whitespace
from endorl.datasets.table.decoding import DECOMPRESSION_ERRORS
from endorl.datasets.table.parsed_table import ParsedTable
from endorl.datasets.table.readers import open_table
from endorl.datasets.table.time_columns import reconcile_time_columns

READ_ERRORS = (OSError, fastexcel.FastExcelError, pl.exceptions.PolarsError, *DECOMPRESSION_ERRORS)


def read_table(source: Any, config: TableConfig) -> OfflineDataset:
    """Read a table as an offline dataset.

    Args:
        source: A pandas or Polars frame, a file, a directory, a glob or a list of files.
        config: The roles of its columns, and the layout of its rows.

    Raises:
        UsageError: If the table cannot be read, or does not match `config`.
    """
    try:
        table = ParsedTable(open_table(source, config), config)
    except READ_ERRORS as error:
        raise UsageError(f"Cannot read the table: {str(error).splitlines()[0]}") from error
    table.mask_bad_quality()
    table.merge_spellings()
    reconcile_time_columns(table)
    dataset = _build_dataset(table)
    dataset = replace(dataset, notes=table.build_metadata(int(dataset.first.sum())))
    return dataset.shift_rewards(1) if config.late_reward else dataset


def _build_dataset(table: ParsedTable) -> OfflineDataset:
    roles = table.roles
    (order, first), after_gap = segment_rows(table)
    action_layout, action = variables.build_actions(table)
    action = action[order].astype(np.float32)
    terminated = episode_flags.build_flags(table, "terminated")[order]
    done = terminated | episode_flags.build_flags(table, "truncated")[order]
    # With --post-step, a row without an action holds the initial observation, not the final one.
    lacks_action = np.isnan(action).all(axis=1) & (not table.config.post_step)
    is_episode_start, is_final_obs = episode_flags.split_at_episode_ends(first, done, lacks_action)
    first = first | is_episode_start
    is_last_step = np.append((first | is_final_obs)[1:], True)
    episode_flags.check_undeclared_flags(table, order, is_last_step)
    transitions.resolve_next_columns(table)
    obs_layout, obs = variables.build_observations(table, order)
    reward = variables.build_rewards(table)[order]
    for name in roles.get_columns("action", "reward"):
        missing_count = table.schemas[name].missing - int(is_final_obs.sum())
        table.update_schema(name, missing=max(0, missing_count))
    # A flag in the row of a final observation belongs to the preceding step.
    terminated = ~is_final_obs & (terminated | np.roll(is_final_obs & ~first & terminated, -1))
    reward_inputs = {table.next_columns.get(name, name) for name in roles.reward_inputs}
    input_names = (*obs_layout.names, *roles.actions)
    dataset = OfflineDataset(
        observations=replace(obs_layout, names=tuple(map(normalize_whitespace, obs_layout.names))),
        actions=action_layout,
        action_names=tuple(map(normalize_whitespace, roles.actions)),
        has_reward=bool(roles.reward_expression or roles.get_column("reward")),
        notes=DatasetMetadata(),
        obs=obs,
        first=first,
        action=action,
        reward=reward,
        terminated=terminated,
        reward_inputs=tuple(normalize_whitespace(x) for x in input_names if x in reward_inputs),
        has_known_reward=bool(reward_inputs) and reward_inputs <= {*input_names},
        is_coded=variables.build_sentinel_mask(table, obs_layout.names, order),
        after_gap=after_gap & ~is_episode_start,
        is_filled=table.is_filled,
        setpoints=tuple(map(normalize_whitespace, roles.setpoints)),
    )
    if table.next_columns:
        next_obs = variables.build_next_observations(table, obs_layout, order)
        return transitions.chain_transitions(dataset, next_obs, done)
    return transitions.align_post_step(dataset) if table.config.post_step else dataset
