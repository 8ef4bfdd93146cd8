"""Open files and data frames as a `TableReader`."""

from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from endorl.core.errors import UsageError
from endorl.datasets.load import (
    HDF5_SUFFIXES,
    JSON_LINES_SUFFIXES,
    WORKBOOK_SUFFIXES,
    get_suffix,
    list_files,
)
from endorl.datasets.table.array_files import open_hdf5, open_npz
from endorl.datasets.table.config import TableConfig, describe_columns, match_columns
from endorl.datasets.table.long_format import pivot_long_table
from endorl.datasets.table.table_reader import TableReader, check_size, normalize_names, wrap_frame
from endorl.datasets.table.text_files import open_delimited_text, open_json_lines
from endorl.datasets.table.workbooks import open_workbook


def open_table(source: Any, config: TableConfig) -> TableReader:
    """Return a reader of a table, with one column for each variable.

    Args:
        source: A pandas or Polars frame, a file, a directory, a glob or a list of files.
        config: The settings, which locate the header.
    """
    if isinstance(source, str | PathLike | list | tuple):
        reader = _open_files(source, config)
    else:
        reader = wrap_frame(_convert_frame(source, config).lazy(), "a data frame")
    return pivot_long_table(reader, config)


def _open_file(path: Path, config: TableConfig) -> TableReader:
    suffix = get_suffix(path)
    if suffix == ".parquet":
        return wrap_frame(pl.scan_parquet(path.resolve(strict=True), glob=False), "Parquet")
    if suffix == ".npz":
        return open_npz(path)
    if suffix in HDF5_SUFFIXES:
        return open_hdf5(path)
    if suffix in WORKBOOK_SUFFIXES:
        return open_workbook(path, config)
    if suffix in JSON_LINES_SUFFIXES:
        return open_json_lines(path, config)
    return open_delimited_text(path, config)


def _open_files(source: Any, config: TableConfig) -> TableReader:
    if not (paths := list_files(source)):
        raise UsageError(f"{source} contains no table.")
    readers = [_open_file(path, config) for path in paths]
    if len(paths) > 1 and config.action:
        readers = _stack_tag_files(readers, paths, config.action[0])
    first = readers[0]
    for reader, path in zip(readers, paths, strict=True):
        if unshared_names := set(reader.names) ^ set(first.names):
            raise UsageError(
                f"Only one of {paths[0]} and {path} has the column '{min(unshared_names)}'. All "
                f"files must have the same columns as the first. {describe_columns(first.names)}"
            )
    row_count = sum(reader.row_count for reader in readers)
    check_size(row_count, len(first.names))
    prefix = f"{len(paths):,} files of " if len(paths) > 1 else ""
    frames = [frame for reader in readers for frame in reader.frames]
    return TableReader(first.names, row_count, frames, prefix + first.description, first.separator)


def _stack_tag_files(
    readers: list[TableReader], paths: list[Path], action: str
) -> list[TableReader]:
    """Convert files that each hold other tags to long format, and return any others unchanged."""
    stems = [x.name[: x.name.lower().rfind(get_suffix(x))] for x in paths]
    shared = set.intersection(*(set(reader.names) for reader in readers))
    if match_columns(action, list(shared)):
        return readers
    if match_columns(action, stems) and all(shared == set(x.names) for x in readers):
        return [
            x._replace(
                names=[*x.names, "file"], frames=[x.frames[0].with_columns(file=pl.lit(stem))]
            )
            for x, stem in zip(readers, stems, strict=True)
        ]
    if len(shared) != 1:
        return readers
    frames = (x.frames[0].cast(pl.String).unpivot(index=list(shared)) for x in readers)
    return [
        wrap_frame(frame, x.description, separator=x.separator)
        for x, frame in zip(readers, frames, strict=True)
    ]


def _convert_frame(frame: Any, config: TableConfig) -> pl.DataFrame | pl.LazyFrame:
    if isinstance(frame, pl.DataFrame | pl.LazyFrame):
        return frame
    named_levels = ({config.episode, config.time} - {None}) & {*frame.index.names}
    if frame.index.dtype.kind == "M" or named_levels:
        frame = frame.reset_index(allow_duplicates=True)
    named_columns = zip(normalize_names(frame.columns), frame.items(), strict=True)
    # Column by column, since Polars' own conversion needs PyArrow and rejects mixed types.
    return pl.DataFrame({name: _convert_column(column) for name, (_, column) in named_columns})


def _convert_column(column: Any) -> pl.Series:
    values = column.to_numpy()
    if values.dtype.kind in "mM" and np.datetime_data(values.dtype)[0] == "s":
        # Polars has no resolution of seconds.
        values = values.astype(f"{values.dtype.kind}8[ms]")
    if values.dtype != object:
        return pl.Series(values)
    cells = column.astype("string").to_numpy(object, na_value=None)
    return pl.Series(cells.tolist(), dtype=pl.String)
