"""Convert a table's columns to arrays of observations, actions and rewards."""

import numpy as np

from endorl.core.actions import ActionLayout
from endorl.core.errors import UsageError
from endorl.core.observations import ObservationLayout, ObservationPart
from endorl.datasets.table.parsed_table import ParsedTable

# Integer actions whose range is smaller than this are discrete.
MAX_DISCRETE_RANGE = 16


def build_observations(
    table: ParsedTable, order: np.ndarray
) -> tuple[ObservationLayout, np.ndarray]:
    """Return the layout of the signals, and their values in the rows `order`.

    Raises:
        UsageError: If no signal remains, or one has too many categories.
    """
    columns = {}
    for name in table.list_signals():
        if name in table.arrays.signals:
            values = table.record_values(name, table.arrays.signals[name])
        else:
            values = table.encode_categories(name)
        if name.startswith("column ") and np.isnan(values).all():
            del table.schemas[name]
        else:
            columns[name] = values
    if not columns:
        raise UsageError("The table needs a column of observations beside times and counters.")
    names = tuple(columns)
    category_counts = tuple(len(table.schemas[name].labels) for name in names)
    origin = tuple(table.arrays.origins.get(name, 0.0) for name in names)
    parts = (ObservationPart((), (len(names),)),)
    obs = np.empty((len(names), table.row_count), np.float32)
    for row, values in zip(obs, columns.values(), strict=True):
        row[:] = values[order]
    return ObservationLayout(parts, names, category_counts, origin, dtypes=("float64",)), obs.T


def build_next_observations(
    table: ParsedTable, layout: ObservationLayout, order: np.ndarray
) -> np.ndarray:
    """Return the next observations in the rows `order`.

    They are encoded exactly as the observations in `layout` are, so equal cells give equal values.
    """
    next_names = {signal: name for name, signal in table.next_columns.items()}
    next_obs = np.empty((table.row_count, len(layout.names)), np.float32)
    for index, (name, origin) in enumerate(zip(layout.names, layout.origin, strict=True)):
        if labels := table.schemas[name].labels:
            column = table.arrays.exact[next_names[name]]
            codes = column.replace_strict(labels, range(len(labels)), default=None)
            next_obs[:, index] = codes.cast(float).to_numpy()
        else:
            next_obs[:, index] = table.get_numbers(next_names[name]) - origin
    return next_obs[order]


def build_sentinel_mask(
    table: ParsedTable, names: tuple[str, ...], order: np.ndarray
) -> np.ndarray | None:
    """Return where the signals `names` held a sentinel value in the rows `order`, and warn of it.

    The result is None if no cell did.
    """
    masks = table.arrays.sentinel_masks
    if masks.keys().isdisjoint(names):
        return None
    is_sentinel = np.zeros((table.row_count, len(names)), bool)
    for name in (name for name in names if name in masks):
        is_sentinel[:, names.index(name)] = masks[name][order]
        counts = table.arrays.sentinel_counts[name]
        table.update_schema(name, code=counts.most_common(1)[0][0])
        sentinels = " or ".join(f"{value:g}" for value, _ in counts.most_common())
        table.warnings.append(
            f"'{name}' holds {sentinels} in {counts.total():,} rows. That is far from its other "
            "values, so it is read as a logger's code and not as a quantity."
        )
    return is_sentinel


def build_actions(table: ParsedTable) -> tuple[ActionLayout, np.ndarray]:
    """Return the layout of the actions, and each row's action in the units of a policy's output.

    Raises:
        UsageError: If an action is missing in every row, or all actions are constant.
    """
    roles, names = table.roles, table.roles.actions
    text_names = {name for name in names if table.formats[name].kind == "levels"}
    columns = [
        table.encode_categories(x) if x in text_names else table.record_numbers(x) for x in names
    ]
    unique_values = [np.unique(column[np.isfinite(column)]) for column in columns]
    for name, values in zip(names, unique_values, strict=True):
        if not len(values):
            raise UsageError(f"No row of the table has a value of the action '{name}'.")
    if all(len(values) == 1 for values in unique_values):
        raise UsageError(
            f"The actions never vary ({', '.join(names)}), so their effects are unknown."
        )
    discrete_names = text_names | roles.categorical
    if all((x == x.round()).all() and np.ptp(x) < MAX_DISCRETE_RANGE for x in unique_values):
        discrete_names |= set(names) - roles.continuous
    for name in discrete_names.intersection(names):
        table.encode_categories(name)  # Records the labels in the schema.
    layout = ActionLayout.from_logged_values(unique_values, [x in discrete_names for x in names])
    return layout, layout.from_env_batch(np.column_stack(columns))


def build_rewards(table: ParsedTable) -> np.ndarray:
    """Return each row's reward from a column or an expression, or zeros if there is neither.

    Raises:
        UsageError: If the reward is missing in every row.
    """
    if (expression := table.roles.reward_expression) is not None:
        reward, name = expression.compute_rewards(table.arrays.exact), expression.source
    elif (column := table.roles.get_column("reward")) is not None:
        reward, name = table.record_numbers(column), column
    else:
        return np.zeros(table.row_count)
    if np.isnan(reward).all():
        raise UsageError(
            f"--reward '{name}' is missing or non-numeric in all {len(reward):,} rows."
        )
    return reward
