"""Open a sheet of an Excel or OpenDocument workbook."""

from pathlib import Path
from typing import Literal

import fastexcel
import polars as pl

from endorl.core.errors import UsageError, suggest_closest_name
from endorl.datasets.table.config import TableConfig
from endorl.datasets.table.table_reader import (
    HEAD_ROWS,
    TableReader,
    find_header,
    merge_header_rows,
    wrap_frame,
)

# A workbook is read whole, and unpacks to many times its size.
MAX_WORKBOOK_BYTES = 200_000_000


def open_workbook(path: Path, config: TableConfig) -> TableReader:
    """Return the sheet of `path` that `config.sheet` names, or the first with the action."""
    if path.stat().st_size > MAX_WORKBOOK_BYTES:
        raise UsageError(f"{path} is over {MAX_WORKBOOK_BYTES // 10**6} MB. Save it as CSV.")
    workbook = fastexcel.read_excel(path)
    sheet_names = workbook.sheet_names
    if config.sheet not in (None, *sheet_names):
        raise UsageError(
            f"{path} has no sheet '{config.sheet}'."
            f"{suggest_closest_name(str(config.sheet), sheet_names)} "
            f"Its sheets are {', '.join(sheet_names)}."
        )
    headers = {}
    for name in [config.sheet] if config.sheet else sheet_names:
        head = workbook.load_sheet(
            name, header_row=None, n_rows=HEAD_ROWS, dtypes="string", skip_rows=0
        )
        rows = head.to_polars().fill_null("").rows() or [()]
        index, has_action = find_header(rows, config.action)
        headers[name] = index, merge_header_rows(rows, index)
        if has_action:
            break
    else:
        name = next(iter(headers))
    index, header = headers[name]
    return wrap_frame(_read_cells(workbook, name, index + 1).lazy(), f"the sheet '{name}'", header)


def _read_cells(workbook: fastexcel.ExcelReader, sheet_name: str, start_row: int) -> pl.DataFrame:
    def load_cells(dtype: Literal["string", "float", "boolean"]) -> pl.DataFrame:
        sheet = workbook.load_sheet(sheet_name, header_row=None, skip_rows=start_row, dtypes=dtype)
        return sheet.to_polars()

    # fastexcel's type inference fails on error cells and on durations among other types, and its
    # text has only nine decimals. The conversion to boolean is null unless a cell is numeric.
    frames = load_cells("string"), load_cells("float"), load_cells("boolean")
    merged = []
    for texts, values, booleans in zip(*frames, strict=True):
        is_numeric = booleans.is_not_null()
        if is_numeric.sum() == texts.count():
            merged.append(values)
        else:
            exact_texts = values.cast(pl.String).str.strip_suffix(".0")
            merged.append(exact_texts.zip_with(is_numeric, texts))
    return pl.DataFrame(merged)
