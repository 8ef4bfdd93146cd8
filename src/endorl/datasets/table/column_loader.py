"""Load a table's columns into arrays in batches, so that only one batch of text is in memory."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import chain

import numpy as np
import polars as pl

from endorl.core.errors import UsageError
from endorl.core.memory import check_memory_limit
from endorl.datasets.table import type_inference
from endorl.datasets.table.config import fold_label
from endorl.datasets.table.table_reader import TableReader, has_number
from endorl.datasets.table.type_inference import ColumnFormat, select_text

BATCH_CELLS = 4_000_000
SAMPLE_ROW_COUNT = 4_000
# A logger has fewer status strings than this, so more of them indicate an unknown number format.
MAX_UNPARSED_VALUES = 30
TOTAL_LABEL = r"(?i)^\s*(grand )?(totals?|sum|summe|gesamt|average)\W*$"
# Rows of descriptions or units between the header and the data.
MAX_DESCRIPTION_ROWS = 5


def iterate_data_batches(frame: pl.LazyFrame, names: list[str]) -> Iterator[pl.DataFrame]:
    """Yield the columns `names`, without blank rows, remarks, repeated headers, units or totals."""
    frame = frame.with_columns(pl.col(pl.Categorical, pl.Enum, pl.Null).cast(pl.String))
    schema = frame.collect_schema()
    first, *others = schema
    is_skipped = pl.all_horizontal(pl.col(others).is_null())
    if schema[first] == pl.String:
        is_last_row = pl.int_range(pl.len()) == pl.len() - 1
        is_skipped &= pl.col(first).cast(float, strict=False).is_null()
        is_skipped |= (pl.col(first).str.contains(TOTAL_LABEL) & is_last_row).fill_null(False)
    else:
        is_skipped &= pl.col(first).is_null()
    text_names = [name for name in names if schema[name] == pl.String]
    if len(text_names) > 1:
        is_header = [pl.col(name).str.strip_chars().eq_missing(name) for name in text_names[:2]]
        is_skipped |= pl.all_horizontal(is_header)
    for index, batch in enumerate(frame.collect_batches(chunk_size=BATCH_CELLS // len(schema))):
        batch = batch.filter(~is_skipped).select(names)
        head = [] if index else batch.head(MAX_DESCRIPTION_ROWS + 1).rows()
        yield batch[next((start for start, row in enumerate(head) if has_number(row)), 0) :]


def count_and_sample_rows(reader: TableReader, names: list[str]) -> tuple[list[int], pl.DataFrame]:
    """Scan the table once, before its columns are loaded.

    Returns:
        The number of data rows in each file, and evenly spaced rows of the columns `names`,
        starting with the first.

    Raises:
        UsageError: If the table has no data rows.
    """
    row_counts, samples = [], []
    for frame in reader.frames:
        row_counts.append(0)
        for batch in iterate_data_batches(frame, names):
            row_counts[-1] += batch.height
            sample = batch.gather_every(1 + reader.row_count // SAMPLE_ROW_COUNT)
            # Copy the strings, since a view of them keeps the whole batch in memory.
            samples.append(sample.with_columns(pl.col(pl.String) + ""))
    if not sum(row_counts):
        raise UsageError("The table has no rows below its header.")
    return row_counts, pl.concat(samples, how="vertical_relaxed")


class ColumnArrays:
    """The parsed values of a table's columns. A column may be in both `signals` and `exact`.

    Attributes:
        signals: By continuous signal, its values minus its origin. float32 saves memory.
        origins: By continuous signal, its first finite value, if it has one.
        exact: Numbers and times at full precision, and labels.
        unparsed: By numeric column, the distinct cells that could not be parsed.
        sentinel_masks: By signal, the rows that held a sentinel value such as -9999, if any did.
        sentinel_counts: By signal, the number of occurrences of each sentinel value.

    Args:
        reader: The table.
        row_count: Its exact number of data rows.
        formats: The format of each column to parse.
        signal_names: The keys of `signals`.
        exact_names: The keys of `exact`.

    Raises:
        UsageError: If they exceed the memory, or a numeric column has too many non-numeric values.
    """

    def __init__(
        self,
        reader: TableReader,
        row_count: int,
        formats: dict[str, ColumnFormat],
        signal_names: list[str],
        exact_names: Collection[str],
    ) -> None:
        byte_count = 2 * row_count * (4 * len(signal_names) + 16 * len(exact_names))
        remedy = "Export less, or --ignore some columns."
        check_memory_limit(byte_count, f"A table of {row_count:,} rows", remedy)
        self.signals = {name: np.empty(row_count, np.float32) for name in signal_names}
        self.origins: dict[str, float] = {}
        self.unparsed: dict[str, set[str]] = defaultdict(set)
        self.sentinel_masks: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(row_count, bool))
        self.sentinel_counts: dict[str, Counter[float]] = defaultdict(Counter)
        numeric = {name: x.decimal_comma for name, x in formats.items() if x.kind == "continuous"}
        chunks: dict[str, list[pl.Series]] = {name: [] for name in exact_names}
        rows = slice(0, 0)
        batches = (iterate_data_batches(frame, list(formats)) for frame in reader.frames)
        for batch in chain.from_iterable(batches):
            rows = slice(rows.stop, rows.stop + batch.height)
            values = type_inference.parse_numbers(batch, numeric).to_dict()
            # Only signals have sentinels, since a reward of -999 may be intended.
            for name in signal_names:
                values[name] = self._store_signal(values[name], rows, formats[name].sentinels)
            for name in numeric:
                if values[name].null_count() > batch[name].null_count():
                    self._record_unparsed(name, batch.select(name).filter(values[name].is_null()))
            for name in chunks:
                chunks[name].append(values[name] if name in numeric else _intern_text(batch[name]))
        self.exact = {name: _join_chunks(chunks[name], formats[name]) for name in chunks}

    def _store_signal(self, values: pl.Series, rows: slice, sentinels: Sequence) -> pl.Series:
        """Write `values` to the `rows` of their signal, and return them without `sentinels`."""
        name, is_sentinel = values.name, values.is_in(sentinels).fill_null(False)
        if is_sentinel.any():
            self.sentinel_masks[name][rows] = is_sentinel.to_numpy()
            self.sentinel_counts[name].update(values.filter(is_sentinel).to_list())
            values = values.set(is_sentinel, None)
        if name not in self.origins and values.count():
            self.origins[name] = values.drop_nulls()[0]
        self.signals[name][rows] = values.to_numpy() - self.origins.get(name, 0)
        return values

    def _record_unparsed(self, name: str, cells: pl.DataFrame) -> None:
        unparsed = self.unparsed[name]
        distinct = cells.select(select_text(name))[name].drop_nulls().unique().sort()
        unparsed.update(distinct[: MAX_UNPARSED_VALUES + 1])
        if len(unparsed) > MAX_UNPARSED_VALUES:
            raise UsageError(
                f"The column '{name}' has over {MAX_UNPARSED_VALUES} distinct non-numeric values, "
                f"such as '{min(unparsed)[:40]}'. Correct them, set --decimal, or --ignore it."
            )

    def take_rows(self, name: str, source_rows: np.ndarray) -> None:
        """Give row i of the column `name` its value in `source_rows[i]`, or none if that is -1."""
        is_present = source_rows >= 0
        if name in self.signals:
            self.signals[name] = np.where(is_present, self.signals[name][source_rows], np.nan)
        if name in self.exact:
            indices = pl.Series(source_rows).set(pl.Series(~is_present), None)
            self.exact[name] = self.exact[name].gather(indices)
        if name in self.sentinel_masks:
            self.sentinel_masks[name] = self.sentinel_masks[name][source_rows] & is_present

    def merge_spellings(self, names: Sequence[str], preferred: Collection[str]) -> None:
        """Give each label in the columns `names` one spelling: a `preferred` or the commonest."""
        counts = pl.concat(self.exact[name].alias("label") for name in names).value_counts()
        ranked = sorted(counts.drop_nulls().rows(), key=lambda x: (x[0] in preferred, x[1], x[0]))
        spellings = {fold_label(label): label for label, _ in ranked}
        if len(spellings) < len(ranked):
            replacements = {label: spellings[fold_label(label)] for label, _ in ranked}
            for name in names:
                self.exact[name] = self.exact[name].replace(replacements)


def _intern_text(column: pl.Series) -> pl.Series:
    """Convert a column of text to a categorical with normalized whitespace."""
    if column.dtype != pl.String:
        return column
    label = select_text(column.name).str.replace_all(r"\s+", " ")
    return column.to_frame().select(label.cast(pl.Categorical)).to_series()


def _join_chunks(chunks: list[pl.Series], column_format: ColumnFormat) -> pl.Series:
    # Files may store the same column in different types.
    frame = pl.concat((chunk.to_frame() for chunk in chunks), how="vertical_relaxed")
    column = frame.with_columns(pl.col(pl.Categorical).cast(pl.String)).to_series()
    if column_format.kind == "time":
        return type_inference.parse_seconds(column, column_format.date_format)
    return column
