"""The schema of a loaded dataset, and warnings about its data."""

from dataclasses import dataclass, replace
from typing import Any, Self


@dataclass(frozen=True)
class ColumnSchema:
    """How one column of a table was interpreted."""

    name: str
    role: str
    """signal, next, action, reward, episode, terminated, truncated, time, counter, quality or
    ignored."""
    kind: str = ""
    """continuous, levels (categorical) or time. Empty if its values were not converted."""
    labels: tuple[Any, ...] = ()
    """The categories, in the order of their codes."""
    missing: int = 0
    """The number of missing cells."""
    unread: tuple[str, ...] = ()
    """Examples of cells that could not be parsed, and so counted as missing."""
    code: float | None = None
    """The most frequent sentinel value, such as 65535, whose cells counted as missing."""


@dataclass(frozen=True)
class DatasetMetadata:
    """A dataset's summary, columns and warnings. All are empty for steps from an environment."""

    summary: str = ""
    columns: tuple[ColumnSchema, ...] = ()
    warnings: tuple[str, ...] = ()
    row_seconds: float | None = None
    """The usual interval between rows, if the dataset has timestamps."""

    def add_warnings(self, *warnings: str) -> Self:
        """Return a copy with `warnings` appended."""
        return replace(self, warnings=(*self.warnings, *warnings))
