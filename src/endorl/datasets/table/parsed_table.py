"""A table's parsed columns, with the schema and the warnings that accumulate as they are used."""

from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from endorl.core.errors import UsageError
from endorl.datasets.metadata import ColumnSchema, DatasetMetadata
from endorl.datasets.table.column_loader import ColumnArrays, count_and_sample_rows
from endorl.datasets.table.config import TableConfig, normalize_whitespace
from endorl.datasets.table.roles import GOOD_LABEL, ColumnRoles, is_end_flag_name
from endorl.datasets.table.segmentation import CLOCK_NAME
from endorl.datasets.table.table_reader import TableReader
from endorl.datasets.table.type_inference import ColumnFormat, infer_formats

MAX_LABELS = 64
MAX_UNPARSED_EXAMPLES = 3


class ParsedTable:
    """The columns of a table in memory, with rows in the order of the source.

    Attributes:
        config: The user's settings.
        roles: The declared roles, and those of quality flags. `schemas` has the inferred ones too.
        file_row_counts: The number of data rows in each file.
        row_count: Their sum.
        formats: The format of each loaded column.
        next_columns: For each column such as next_x, the signal whose next value it holds.
        arrays: The values of the loaded columns.
        schemas: What is known so far of each column.
        warnings: Messages for the user.
        is_filled: After resampling, marks the rows that repeat the previous one.
        row_seconds: The usual interval between rows, once their timestamps have been found.
    """

    def __init__(self, reader: TableReader, config: TableConfig) -> None:
        roles = ColumnRoles(config, reader.names)
        if not roles.get_columns("signal"):
            raise UsageError(
                "The table needs a column of observations, but the settings give all "
                f"{len(reader.names)} of its columns another role."
            )
        self.file_row_counts, sample = count_and_sample_rows(reader, roles.required_columns)
        self.row_count = sum(self.file_row_counts)
        self._quality_columns = roles.find_quality_columns(sample)
        roles.by_column |= dict.fromkeys(self._quality_columns, "quality")
        self._description, self.roles, self.config = reader.description, roles, config
        numeric = roles.continuous | {*roles.get_columns("reward", "terminated", "truncated")}
        self.formats = infer_formats(sample, config.decimal, reader.separator, numeric)
        # Episode ids are labels even if they look numeric: 1.1 must differ from 1.10.
        self.formats |= {x: ColumnFormat("levels") for x in roles.get_columns("episode", "quality")}
        self.next_columns = roles.find_next_columns() if config.pair_next else {}
        signals = [name for name in roles.get_columns("signal") if name not in roles.categorical]
        continuous = [name for name in signals if self.formats[name].kind == "continuous"]
        exact = {*roles.required_columns} - {*continuous}
        exact |= roles.reward_inputs | {*self.next_columns}
        exact |= {x for x in continuous if CLOCK_NAME.fullmatch(x) or is_end_flag_name(x)}
        self.arrays = ColumnArrays(reader, self.row_count, self.formats, continuous, exact)
        self.schemas = {name: ColumnSchema(name, role) for name, role in roles.by_column.items()}
        self.warnings: list[str] = []
        self.row_seconds: float | None = None
        self.is_filled: np.ndarray | None = None
        self._bad_rows: dict[str, np.ndarray] = {}

    def list_signals(self) -> list[str]:
        """Return the columns for which no role other than signal has been inferred so far."""
        return [name for name, schema in self.schemas.items() if schema.role == "signal"]

    def update_schema(self, name: str, **changes: Any) -> None:
        """Set the fields `changes` in the schema of the column `name`."""
        self.schemas[name] = replace(self.schemas[name], **changes)

    def mask_bad_quality(self) -> None:
        """Treat each value whose quality flag is not Good as missing."""
        for name, target in self._quality_columns.items():
            is_good = self.arrays.exact[name].cast(pl.String).str.contains(GOOD_LABEL)
            is_bad = ~is_good.fill_null(True).to_numpy()
            self._bad_rows[target] = is_bad
            self.arrays.take_rows(target, np.where(is_bad, -1, np.arange(self.row_count)))
            if is_bad.any():
                finding = f"'{name}' marks {is_bad.sum():,} values of '{target}' as not good"
                self.warnings.append(f"{finding}, so they count as missing.")

    def mark_recorded(self, name: str) -> np.ndarray:
        """Mark the rows in which the column `name` has a value, or one that was found to be bad."""
        if name in self.arrays.signals:
            is_present = np.isfinite(self.arrays.signals[name])
        else:
            is_present = self.arrays.exact[name].is_not_null().to_numpy()
        is_coded = self.arrays.sentinel_masks.get(name, False)
        return is_present | is_coded | self._bad_rows.get(name, False)

    def replace_rows(self, sources: dict[str, np.ndarray], clock: str, times: np.ndarray) -> None:
        """Make one row for each of `times`, from the rows `sources` of each loaded column."""
        for name, source_rows in sources.items():
            self.arrays.take_rows(name, source_rows)
        self.arrays.exact[clock] = pl.Series(clock, times)
        self.is_filled = np.all([np.diff(x, prepend=-2) == 0 for x in sources.values()], axis=0)
        self.row_count, self.file_row_counts, self._bad_rows = len(times), [len(times)], {}

    def merge_spellings(self) -> None:
        """Give each label of a signal or an action one spelling, preferably the reward's."""
        expression = self.roles.reward_expression
        text_names = {name for name, x in self.arrays.exact.items() if x.dtype == pl.String}
        for name in self.roles.get_columns("signal", "action"):
            if name in text_names and name not in self.next_columns:
                names = [name, *text_names.intersection(self._list_next_columns(name))]
                self.arrays.merge_spellings(names, expression.labels if expression else ())

    def _list_next_columns(self, signal: str) -> list[str]:
        return [name for name, target in self.next_columns.items() if target == signal]

    def get_numbers(self, name: str) -> np.ndarray:
        """Return the column `name` in float64 if it was loaded so, or else relative to its origin.

        Raises:
            UsageError: If it holds text.
        """
        if name not in self.arrays.exact:
            return self.arrays.signals[name]
        column = self.arrays.exact[name]
        if not column.dtype.is_numeric():
            raise UsageError(f"'{name}' holds text such as '{column.max()!s}', not numbers.")
        return column.to_numpy().astype(float)

    def record_values(self, name: str, values: np.ndarray, kind: str = "continuous") -> np.ndarray:
        """Record `kind` and the missing `values` in the schema of `name`, and return `values`."""
        unparsed = sorted(self.arrays.unparsed.get(name, ()))[:MAX_UNPARSED_EXAMPLES]
        examples = tuple(cell[:40] for cell in unparsed)
        self.update_schema(name, kind=kind, missing=int(np.isnan(values).sum()), unread=examples)
        return values

    def record_numbers(self, name: str, kind: str = "continuous") -> np.ndarray:
        """Return `get_numbers(name)`, after recording its missing values and `kind`."""
        return self.record_values(name, self.get_numbers(name), kind)

    def encode_categories(self, name: str) -> np.ndarray:
        """Record the sorted labels of the column `name`, and return each row's index among them.

        Raises:
            UsageError: If it has more than `MAX_LABELS` labels.
        """
        column = self.arrays.exact[name]
        # A category may occur only in a next observation.
        next_values = [self.arrays.exact[x] for x in self._list_next_columns(name)]
        column = pl.concat([column, *(x.cast(column.dtype, strict=False) for x in next_values)])
        labels = column.drop_nulls().unique().sort().to_list()
        if len(labels) > MAX_LABELS:
            raise UsageError(
                f"'{name}' holds {len(labels):,} labels, such as '{labels[0]!s:.40}', and "
                f"the limit is {MAX_LABELS}. Exclude it with --ignore, or convert it to numbers."
            )
        self.update_schema(name, labels=tuple(labels))
        codes = column.rank("dense").cast(float).to_numpy()[: self.row_count] - 1
        return self.record_values(name, codes, "levels")

    def build_metadata(self, sequence_count: int) -> DatasetMetadata:
        """Return the summary, the schemas and the warnings, for `sequence_count` sequences."""
        source = self._description
        if any(column_format.decimal_comma for column_format in self.formats.values()):
            source += " and decimal commas"
        noun = "sequences" if sequence_count > 1 else "sequence"
        summary = f"{self.row_count:,} rows in {sequence_count:,} {noun}, from {source}."
        schemas, warnings = self.schemas.values(), list(self.warnings)
        if missing_count := sum(schema.missing for schema in schemas):
            worst = max(schemas, key=lambda schema: schema.missing)
            worst_share = f"{worst.missing:,} of them in '{worst.name}'"
            warnings.append(f"{missing_count:,} cells are missing, {worst_share}.")
        columns = tuple(replace(x, name=normalize_whitespace(x.name)) for x in schemas)
        return DatasetMetadata(summary, columns, tuple(warnings), self.row_seconds)
