"""Open delimited text and JSON Lines."""

import csv
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from io import BytesIO
from itertools import islice
from pathlib import Path
from typing import Any

import polars as pl

from endorl.core.errors import UsageError
from endorl.datasets.table.config import TableConfig
from endorl.datasets.table.decoding import read_utf8_text
from endorl.datasets.table.table_reader import (
    HEAD_ROWS,
    TableReader,
    find_header,
    has_number,
    merge_header_rows,
    wrap_frame,
)

SEPARATORS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars", " ": "spaces"}


def open_json_lines(path: Path, config: TableConfig) -> TableReader:
    """Return the file at `path`, which holds one JSON object for each row."""
    content, _ = read_utf8_text(path, config.encoding)
    return wrap_frame(pl.read_ndjson(content, infer_schema_length=None).lazy(), "JSON Lines")


def open_delimited_text(path: Path, config: TableConfig) -> TableReader:
    """Return the rows below the header of the file at `path`, with every cell as text."""
    content, encoding = read_utf8_text(path, config.encoding)
    head = list(islice(BytesIO(content), 2 * HEAD_ROWS))
    separator = max(SEPARATORS, key=lambda x: _rank_separator(head, x, config.action))
    rows, line_counts = _parse_head(head, separator)
    header_index, has_action = find_header(rows, config.action)
    if not (header := merge_header_rows(rows, header_index)):
        raise UsageError(f"{path} is empty.")
    description = f"text in {encoding} with {SEPARATORS[separator]}"
    if not has_action and 2 * sum(has_number([cell]) for cell in header) > len(header):
        header, description = [""] * len(header), f"{description} and no header"
    else:
        content = content[sum(map(len, head[: line_counts[header_index]])) :]
    if separator == " " or f'{separator} "'.encode() in content:
        content = _strip_initial_spaces(content, separator)
    # One more column than the header has detects a row whose cells have shifted.
    frame = _scan_csv(content, separator, len(header) + 1, '"')
    if b'"' in content and not _has_valid_quoting(frame, separator, len(header)):
        frame = _scan_csv(content, separator, len(header) + 1, None)
    is_too_long = pl.col(str(len(header))).str.strip_chars() != ""
    if frame.select(is_too_long.any()).collect().item():
        cells = frame.filter(is_too_long).first().collect().row(0)[:-1]
        start = separator.join(cell or "" for cell in cells)[:60]
        raise UsageError(
            f"The row that starts '{start}' has more cells than the header's {len(header)}. "
            f'Correct it, and quote every cell that holds {SEPARATORS[separator]} or a ".'
        )
    return wrap_frame(frame, description, header, separator)


def _parse_head(lines: list[bytes], separator: str) -> tuple[list[list[str]], list[int]]:
    """Return the rows among `lines`, whose widths may differ, and the line number of each's end."""
    reader = csv.reader(map(bytes.decode, lines), delimiter=separator, skipinitialspace=True)
    rows, line_counts = [], []
    # An unclosed quote below the header can exceed the module's limit on a cell's size.
    with suppress(csv.Error):
        for row in reader:
            rows.append(row)
            line_counts.append(reader.line_num)
    return rows or [[]], line_counts


def _rank_separator(lines: list[bytes], separator: str, action: Sequence[str]) -> tuple[Any, ...]:
    """Prefer a separator that isolates the action's name, then one that gives equal widths."""
    rows, _ = _parse_head(lines, separator)
    index, has_action = find_header(rows, action)
    width, widths = len(rows[index]), Counter(map(len, rows[index:]))
    if separator == " " and not (has_action and 2 * widths[width] > widths.total()):
        return (False,)
    return width > 1, has_action, widths[width], width


def _strip_initial_spaces(content: bytes, separator: str) -> bytes:
    """Remove the spaces at the start of each cell, for which Polars' reader has no option."""
    stripped, output = pl.all().str.replace_all(f'("[^"]*")|(^|[{separator}]) +', "$1$2"), BytesIO()
    lines = pl.scan_lines(content).select(stripped)
    lines.sink_csv(output, include_header=False, quote_style="never")
    return output.getvalue()


def _scan_csv(content: bytes, separator: str, width: int, quote_char: str | None) -> pl.LazyFrame:
    return pl.scan_csv(
        content,
        has_header=False,
        separator=separator,
        quote_char=quote_char,
        schema=dict.fromkeys(map(str, range(width)), pl.String),
        missing_columns="insert",
        extra_columns="ignore",
        truncate_ragged_lines=True,
        raise_if_empty=False,
    )


def _has_valid_quoting(frame: pl.LazyFrame, separator: str, column_count: int) -> bool:
    """Return whether quotes delimit cells. Some loggers write them as text, as in 5" pipe."""
    # Two literal quotes in different rows would merge the rows between them into one cell.
    has_row_width = pl.all().str.count_matches(separator, literal=True) >= column_count - 1
    is_merged = pl.any_horizontal(pl.all().str.contains("\n", literal=True) & has_row_width)
    try:
        return not frame.select(is_merged.any()).collect(engine="streaming").item()
    except pl.exceptions.ComputeError:
        return False
