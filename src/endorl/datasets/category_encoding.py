"""Convert between the labels of a table and the category codes that it was loaded with."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from endorl.core.errors import UsageError, suggest_closest_name
from endorl.datasets.dataset import OfflineDataset
from endorl.datasets.metadata import ColumnSchema, DatasetMetadata
from endorl.datasets.table.config import fold_label, match_columns, normalize_whitespace


def encode_signal_labels(rows: Any, metadata: DatasetMetadata) -> Any:
    """Replace the labels of categorical signals in `rows` by their codes.

    Args:
        rows: A data frame or an array. Any time and counter columns in it are removed.
        metadata: The schema of the table that was loaded.

    Raises:
        UsageError: If a label did not occur in that table.
    """
    signals = [column for column in metadata.columns if column.role == "signal"]
    if not signals:
        return rows
    cells = _select_columns(rows, signals)
    roles = [x.role for x in metadata.columns if x.role in ("signal", "time", "counter")]
    if cells.shape[-1:] == (len(roles),):
        cells = cells[..., np.equal(roles, "signal")]
    return _encode_labels(cells, signals)


def encode_action_labels(rows: Any, names: tuple[str, ...], metadata: DatasetMetadata) -> Any:
    """Replace the text labels of the actions `names` in `rows` by their codes, and keep numbers.

    Raises:
        UsageError: If a label did not occur in the table that `metadata` describes.
    """
    schemas = {column.name: column for column in metadata.columns}
    if not schemas:
        return rows
    actions = [
        x if any(isinstance(label, str) for label in x.labels) else ColumnSchema(x.name, x.role)
        for x in map(schemas.__getitem__, names)
    ]
    cells = _select_columns(rows, actions)
    cells = cells[:, None] if cells.ndim == 1 else cells
    # No observation follows the last action, so it may be missing.
    return np.concatenate([_encode_labels(cells[:-1], actions), np.zeros(cells[-1:].shape)])


def has_numeric_labels(column: ColumnSchema) -> bool:
    """Return whether `column` is categorical, and each of its labels is a number."""
    return bool(column.labels) and not any(isinstance(x, str) for x in column.labels)


def convert_numeric_categories(dataset: OfflineDataset, declared: Sequence[str]) -> OfflineDataset:
    """Return `dataset` with its numeric categories as numbers, unless they are `declared`.

    A controller must also accept a value between them, such as a new set point.
    """
    layout, obs, columns = dataset.observations, dataset.obs.copy(), list(dataset.notes.columns)
    levels = list(layout.levels)
    kept = {name for x in declared for name in match_columns(x, layout.names)}
    for position, column in enumerate(columns):
        if column.role == "signal" and has_numeric_labels(column) and column.name not in kept:
            index = layout.names.index(column.name)
            values = np.subtract(column.labels, layout.origin[index], dtype=float)
            obs[:, index] = np.interp(obs[:, index], np.arange(len(values)), values)
            levels[index], columns[position] = 0, replace(column, kind="continuous", labels=())
    return replace(
        dataset,
        obs=obs,
        observations=replace(layout, levels=tuple(levels)),
        notes=replace(dataset.notes, columns=tuple(columns)),
    )


def encode_named_columns(table: Any, columns: Sequence[ColumnSchema]) -> np.ndarray:
    """Return the values or codes of `columns`, with the column as the last axis.

    Args:
        table: A mapping from column name to a value or an array, a frame, or a pandas row.
        columns: The columns to read. Others in `table` are ignored.

    Raises:
        UsageError: A column is missing, or holds an unknown label or text in place of a number.
    """
    keys = table.keys() if hasattr(table, "keys") else table.columns
    key_by_name, encoded = {normalize_whitespace(str(key)): key for key in keys}, []
    for column in columns:
        matches = (
            [column.name]
            if column.name in key_by_name
            else match_columns(column.name, list(key_by_name))
        )
        if len(matches) != 1:
            raise UsageError(
                f"The observation has no column '{column.name}', which the agent reads."
                f"{suggest_closest_name(column.name, key_by_name)}"
            )
        cells = np.asarray(table[key_by_name[matches[0]]], object)[..., None]
        try:
            encoded.append(
                (_encode_labels(cells, [column]) if column.labels else cells).astype(float)
            )
        except (TypeError, ValueError) as error:
            raise UsageError(f"{column.name} must be a number: {error}.") from error
    if len({x.shape for x in encoded}) > 1 and all(x.size > 1 for x in encoded):
        raise UsageError("The columns of the observation have different lengths.")
    return np.concatenate(np.broadcast_arrays(*encoded), axis=-1)


def is_named_table(observation: Any) -> bool:
    """Return whether `encode_named_columns` accepts `observation`."""
    return isinstance(observation, Mapping) or any(
        hasattr(observation, x) for x in ("keys", "columns")
    )


def _select_columns(rows: Any, columns: list[ColumnSchema]) -> np.ndarray:
    """Convert `rows` to an array, selecting `columns` by name if it is a frame with all of them."""
    frame_names = {normalize_whitespace(str(name)): name for name in getattr(rows, "columns", ())}
    matches = [match_columns(column.name, list(frame_names)) for column in columns]
    if all(len(names) == 1 for names in matches):
        rows = rows[[frame_names[name] for (name,) in matches]]
    return np.atleast_1d(np.asarray(rows, object if any(x.labels for x in columns) else None))


def _encode_labels(cells: np.ndarray, columns: list[ColumnSchema]) -> np.ndarray:
    if cells.shape[-1] != len(columns):
        return cells
    cells = cells.copy()
    for column_index, column in enumerate(columns):
        if not column.labels:
            continue
        codes = {fold_label(x): code for code, x in enumerate(column.labels) if isinstance(x, str)}
        codes |= {label: code for code, label in enumerate(column.labels)}
        for row_index, cell in np.ndenumerate(cells[..., column_index]):
            label = normalize_whitespace(cell) if isinstance(cell, str) else cell
            label = fold_label(label) if isinstance(label, str) and label not in codes else label
            if label not in codes:
                known = ", ".join(map(str, column.labels))
                raise UsageError(
                    f"{column.name} is {cell!r}, which is none of its levels: {known}."
                )
            cells[(*row_index, column_index)] = codes[label]
    return cells
