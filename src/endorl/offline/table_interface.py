"""Conversion between a table's columns and the observations and actions of its agent."""

from typing import Any, NamedTuple

import numpy as np

from endorl.core.actions import ActionLayout
from endorl.core.errors import UsageError
from endorl.core.observations import ObservationLayout
from endorl.datasets.category_encoding import (
    encode_named_columns,
    has_numeric_labels,
    is_named_table,
)
from endorl.datasets.metadata import ColumnSchema
from endorl.discovery.result import Relevance


class TableInterface(NamedTuple):
    """The columns of a table. In the layouts, a category is the index of its label."""

    observations: ObservationLayout
    actions: ActionLayout
    read_columns: tuple[ColumnSchema, ...]
    """The signals that the agent reads."""
    action_columns: tuple[ColumnSchema, ...]

    @staticmethod
    def from_relevance(
        relevance: Relevance, read_signals: tuple[str, ...], actions: ActionLayout
    ) -> TableInterface:
        """Return the interface of an agent whose verdicts come from a table."""
        schemas = {column.name: column for column in relevance.notes.columns}
        return TableInterface(
            relevance.observations,
            actions,
            tuple(schemas[name] for name in read_signals),
            tuple(schemas[x.action] for x in relevance.excitation),
        )

    def encode_observation(self, observation: Any) -> Any:
        """Return a mapping or a frame as an array of all signals. An array has them already."""
        names = self.observations.names
        if not is_named_table(observation):
            if np.shape(observation)[-1:] != (len(names),):
                return observation
            cells = np.moveaxis(np.asarray(observation, object), -1, 0)
            observation = dict(zip(names, cells, strict=True))
        values = encode_named_columns(observation, self.read_columns)
        encoded = np.zeros((*values.shape[:-1], len(names)))
        encoded[..., [names.index(x.name) for x in self.read_columns]] = values
        return encoded

    def label_observation(self, values: np.ndarray) -> dict[str, np.ndarray]:
        """Return the columns that the agent reads, with each code as its nearest label."""
        labelled = {}
        for column in self.read_columns:
            cells = values[..., self.observations.names.index(column.name)]
            labelled[column.name] = _select_labels(column, cells) if column.labels else cells
        return labelled

    def encode_action(self, action: Any) -> np.ndarray:
        """Invert `label_action`. The action may also be a mapping or a frame.

        Raises:
            UsageError: `action` does not have a value for each action column.
        """
        names = [column.name for column in self.action_columns]
        if not is_named_table(action):
            cells = np.asarray(action, object)
            if cells.size % len(names):
                raise UsageError(f"last_action must hold {', '.join(names)}; got {action!r}.")
            action = dict(zip(names, cells.reshape(-1, len(names)).T, strict=True))
        return encode_named_columns(action, self.action_columns)

    def decode_action(self, action: Any, xp: Any = np) -> Any:
        """Replace the index of each numeric label in `action` by its value."""
        if not any(map(has_numeric_labels, self.action_columns)):
            return action
        codes = xp.round(action)
        columns = [
            xp.sum((codes[..., index, None] == np.arange(len(x.labels))) * np.array(x.labels), -1)
            if has_numeric_labels(x)
            else action[..., index]
            for index, x in enumerate(self.action_columns)
        ]
        return xp.stack(columns, axis=-1)

    def label_action(self, action: np.ndarray) -> np.ndarray:
        """Return `action` in the table's values. With text among them, its dtype is object."""
        decoded = self.decode_action(action)
        for index, column in enumerate(self.action_columns):
            if column.labels and not has_numeric_labels(column):
                decoded = decoded.astype(object)
                decoded[..., index] = _select_labels(column, action[..., index])
        return decoded


def _select_labels(column: ColumnSchema, codes: np.ndarray) -> np.ndarray:
    return np.array(column.labels, object).take(codes.round().astype(int), mode="clip")
