"""A common interface to every table source: a header, and lazy frames of unparsed cells."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import polars as pl

from endorl.core.errors import UsageError
from endorl.datasets.table.config import fold_name, normalize_whitespace

MAX_ROWS, MAX_COLUMNS, MAX_CELLS = 20_000_000, 2_000, 1_000_000_000
HEAD_ROWS = 100
NUMERAL = re.compile(r"\W*\d[\d\WeE]*")
VALUE_NAME = re.compile(r"(value|val|reading|measurement|wert)")
POLARS_PATTERN = re.compile(r"\*|\^.*\$")


class TableReader(NamedTuple):
    """A table whose cells have not been interpreted yet."""

    names: list[str]
    row_count: int
    """Includes the rows that hold no data, such as blank ones."""
    frames: list[pl.LazyFrame]
    """One for each file. Each has the columns `names`, in any order."""
    description: str
    """The source format, for the dataset's summary."""
    separator: str = ""
    """The delimiter, if the source is a text file."""


def check_size(row_count: int, column_count: int) -> None:
    """Raise `UsageError` if a table of this shape exceeds the limits."""
    if row_count > MAX_ROWS or column_count > MAX_COLUMNS or row_count * column_count > MAX_CELLS:
        raise UsageError(
            f"The table has about {row_count:,} rows and {column_count:,} columns. The limits are "
            f"{MAX_ROWS:,} rows, {MAX_COLUMNS:,} columns and {MAX_CELLS:,} cells. Export less."
        )


def normalize_names(header: Sequence[Any]) -> list[str]:
    """Return a unique name for each cell of `header`.

    A name that Polars would expand as a pattern gets a trailing space, which the dataset omits.
    """
    names = [
        normalize_whitespace(str(name)) or f"column {index}" for index, name in enumerate(header, 1)
    ]
    for name, count in Counter(names).items():
        if count > 1:
            raise UsageError(f"Two columns are both named '{name}'. Rename one of them.")
    return [f"{name} " if POLARS_PATTERN.fullmatch(name) else name for name in names]


def has_number(row: Sequence[Any]) -> bool:
    """Return whether any cell of `row` is a number or a numeric timestamp."""
    return any(cell is not None and NUMERAL.fullmatch(str(cell)) for cell in row)


def find_header(rows: Sequence[Sequence[Any]], action: Sequence[str]) -> tuple[int, bool]:
    """Return the index of the header among `rows`, and whether it names an action.

    The header is the row with the most words, among those that name an action.
    """
    action_names = set(map(fold_name, action))

    def count_words(row: Sequence[Any]) -> int:
        return sum(fold_name(cell)[:1].isalpha() for cell in row if cell)

    ranks, header_widths = [], set()
    for row in rows[:HEAD_ROWS]:
        has_action = any(fold_name(cell) in action_names for cell in row if cell)
        # In a long table, the action's name is a cell of data rows.
        is_data = has_number(row) and len(row) in header_widths
        ranks.append((has_action and not is_data, count_words(row)))
        # An index has no name, and a trailing separator adds a blank.
        if all(row[1:-1]) and not has_number(row):
            header_widths.add(len(row))
    best = max(ranks, default=(False, 0))
    return ranks.index(best) if ranks else 0, best[0]


def merge_header_rows(rows: Sequence[Sequence[Any]], index: int) -> Sequence[Any]:
    """Return the header `rows[index]`, joined with a second level if it needs one to be unique."""
    header = rows[index]
    if len(set(header)) == len(header):
        return header
    for start in (index, index - 1):
        levels = rows[start : start + 2] if start >= 0 else ()
        if len(levels) == 2 and all(len(x) == len(header) and not has_number(x) for x in levels):
            # A merged cell has its text in its first column only.
            upper_level: list[str] = list(accumulate(levels[0], lambda x, y: y or x))
            pairs = list(zip(upper_level, levels[1], strict=True))
            counts = Counter(pair[index - start] for pair in pairs)
            names = []
            for upper, lower in pairs:
                own = lower if start < index else upper
                name = f"{upper} {lower}" if counts[own] > 1 else own
                names.append(upper if VALUE_NAME.fullmatch(fold_name(lower)) else name)
            return names
    return header


def wrap_frame(
    frame: pl.LazyFrame, description: str, header: Sequence[Any] = (), separator: str = ""
) -> TableReader:
    """Return a reader of `frame`, with its own column names or those in `header`."""
    names = normalize_names(header or frame.collect_schema().names())
    row_count = frame.select(pl.len()).collect().item()
    check_size(row_count, len(names))
    frame = frame.select(pl.nth(index).alias(name) for index, name in enumerate(names))
    return TableReader(names, row_count, [frame], description, separator)
