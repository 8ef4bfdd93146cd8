"""Pivot a long table, which has one row for each time and tag, to one column for each tag."""

import re
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np
import polars as pl

from endorl.core.errors import UsageError
from endorl.datasets.table.column_loader import iterate_data_batches
from endorl.datasets.table.config import (
    TableConfig,
    describe_columns,
    fold_label,
    fold_name,
    match_columns,
)
from endorl.datasets.table.resampling import create_grid, format_interval, match_samples
from endorl.datasets.table.roles import GOOD_LABEL, QUALITY_SUFFIXES
from endorl.datasets.table.table_reader import VALUE_NAME, TableReader, check_size, wrap_frame
from endorl.datasets.table.type_inference import (
    ColumnFormat,
    infer_formats,
    parse_numbers,
    parse_seconds,
    select_text,
)

DESCRIPTION_NAME = re.compile(r"(units?|uom|description|column1|unnamed:0)")
# A time, a tag and a value, with perhaps an episode, an index, a quality, a unit and a description.
MIN_COLUMNS, MAX_COLUMNS = 3, 8
SAMPLE_STRIDE, SAMPLE_ROW_COUNT = 97, 4_000
# With fewer of their (time, tag) pairs recorded, the tags have times of their own.
MIN_SHARED_FRACTION = 0.75


class _Layout(NamedTuple):
    """The roles of a long table's columns."""

    keys: list[str]
    tag: str
    value: str
    qualities: list[str]


def pivot_long_table(reader: TableReader, config: TableConfig) -> TableReader:
    """Return `reader` pivoted if the action is a label in a column, or else unchanged.

    Tags with times of their own are resampled to one grid.

    Raises:
        UsageError: If it is long, but its columns do not identify one value for each time and tag.
    """
    if not config.action or not MIN_COLUMNS <= len(reader.names) <= MAX_COLUMNS:
        return reader
    if any(match_columns(name, reader.names) for name in config.action):
        return reader
    labels, sample = _scan_labels(reader)
    tags = (name for name, x in labels.items() if match_columns(config.action[0], x))
    if (tag_column := next(tags, None)) is None:
        return reader
    layout = _assign_roles(reader.names, tag_column, config)
    check_size(1, len(labels[tag_column]))
    for name in layout.qualities:
        if not any(re.match(GOOD_LABEL, x) for x in labels.get(name, ())):
            raise UsageError(f"The long table's '{name}' is never Good or 192. Remove the column.")
    formats = infer_formats(
        sample.select(*layout.keys, layout.value), config.decimal, reader.separator, [layout.value]
    )
    description = f"{reader.description} in long format"
    timestamps = [name for name in layout.keys if formats[name].kind == "time"]
    if len(timestamps) == 1 and config.episode is None:
        # Any other column holds remarks, or else `_load_tags` finds repeated times.
        layout = layout._replace(keys=timestamps)
        formats = {name: formats[name] for name in (*timestamps, layout.value)}
    if len(layout.keys) == 1 and formats[layout.keys[0]].kind != "levels":
        frame, note = _pivot_by_time(reader, layout, formats, config)
        return wrap_frame(frame.lazy(), description + note)
    frame = pl.concat(_iterate_records(reader, layout), how="vertical_relaxed")
    wide = _pivot_by_keys(frame.unique(maintain_order=True), layout)
    return wrap_frame(wide.lazy(), description, separator=reader.separator)


def _iterate_batches(reader: TableReader) -> Iterator[pl.DataFrame]:
    return chain.from_iterable(iterate_data_batches(x, reader.names) for x in reader.frames)


def _scan_labels(reader: TableReader) -> tuple[dict[str, list[str]], pl.DataFrame]:
    """Return the labels of each column that repeats its values, and a sample of the rows."""
    labels: dict[str, set[str]] = {name: set() for name in reader.names}
    samples, stride = (
        [],
        SAMPLE_STRIDE * (reader.row_count // SAMPLE_ROW_COUNT // SAMPLE_STRIDE) + 1,
    )
    for batch in _iterate_batches(reader):
        # Copy the strings, since a view of them keeps the whole batch in memory.
        samples.append(batch.gather_every(stride).with_columns(pl.col(pl.String) + ""))
        for name in list(labels):
            distinct = batch[name].unique()
            if len(distinct) > SAMPLE_ROW_COUNT:
                del labels[name]
            else:
                labels[name].update(
                    distinct.to_frame().select(select_text(name))[name].drop_nulls()
                )
    repeated = {name: sorted(x) for name, x in labels.items() if 2 * len(x) <= reader.row_count}
    return repeated, pl.concat(samples or [pl.DataFrame()], how="vertical_relaxed")


def _assign_roles(names: list[str], tag_column: str, config: TableConfig) -> _Layout:
    others = [name for name in names if name != tag_column]
    value_column = next((name for name in others if VALUE_NAME.fullmatch(fold_name(name))), None)
    if value_column is None and len(others) > 2:
        raise UsageError(
            f"The table is in long format, with tags in '{tag_column}'. Name its column of "
            f"values 'value'. {describe_columns(names)}"
        )
    value_column = value_column or others[-1]
    qualities = [name for name in others if fold_name(name) in QUALITY_SUFFIXES]
    descriptions = [name for name in others if DESCRIPTION_NAME.fullmatch(fold_name(name))]
    excluded_names = {value_column, *qualities, *descriptions, *config.ignore}
    return _Layout(
        [x for x in others if x not in excluded_names], tag_column, value_column, qualities
    )


def _iterate_records(reader: TableReader, layout: _Layout) -> Iterator[pl.DataFrame]:
    """Yield batches of the keys, the tag and the value, which is null if its quality is bad."""
    is_good = pl.all_horizontal(
        True, *(select_text(x).str.contains(GOOD_LABEL).fill_null(True) for x in layout.qualities)
    )
    tag, value = select_text(layout.tag), pl.when(is_good).then(layout.value).alias(layout.value)
    for batch in _iterate_batches(reader):
        yield batch.select(*layout.keys, tag, value).drop_nulls(layout.tag)


def _create_duplicate_error(layout: _Layout) -> UsageError:
    return UsageError(
        f"The table is in long format, but its other columns ({', '.join(layout.keys)}) do not "
        f"identify one row for each '{layout.tag}'. Add a time or episode column."
    )


def _pivot_by_keys(frame: pl.DataFrame, layout: _Layout) -> pl.DataFrame:
    keys = layout.keys
    if not keys or frame.select(*keys, layout.tag).is_duplicated().any():
        raise _create_duplicate_error(layout)
    row_count, tag_count = frame.select(keys).n_unique(), frame[layout.tag].n_unique()
    check_size(row_count, tag_count)
    if 2 * row_count > frame.height:
        raise UsageError(
            f"The table is in long format, but its tags share few values of {', '.join(keys)}. "
            "--ignore the columns other than the time, the tag and the value."
        )
    return frame.pivot(layout.tag, index=keys, values=layout.value, maintain_order=True)


def _load_tags(
    reader: TableReader, layout: _Layout, formats: dict[str, ColumnFormat]
) -> dict[str, pl.DataFrame]:
    """Return each tag's time, number and unparsed text, in time order. No batch's text is kept."""
    (clock,), chunks = layout.keys, dict[str, list[pl.DataFrame]]()
    numeric = {name: x.decimal_comma for name, x in formats.items() if x.kind == "continuous"}
    for batch in _iterate_records(reader, layout):
        numbers = parse_numbers(batch, numeric)
        is_time = formats[clock].kind == "time"
        times = (
            parse_seconds(batch[clock], formats[clock].date_format) if is_time else numbers[clock]
        )
        unparsed = pl.when(numbers[layout.value].is_null()).then(layout.value).cast(pl.String)
        records = batch.select(
            tag=layout.tag,
            time=times,
            number=numbers[layout.value],
            text=unparsed.cast(pl.Categorical),
        ).drop_nulls("time")
        for (tag,), part in records.partition_by("tag", include_key=False, as_dict=True).items():
            chunks.setdefault(tag, []).append(part)
    _merge_spellings(chunks)
    tags = {}
    for tag in list(chunks):
        records = (
            pl.concat(chunks.pop(tag)).unique(maintain_order=True).sort("time", maintain_order=True)
        )
        # A few repeats are corrections, or the hour at which daylight saving ends.
        tags[tag] = records.unique("time", keep="last", maintain_order=True)
        if tags[tag].height < MIN_SHARED_FRACTION * records.height:
            raise _create_duplicate_error(layout)
    return tags


def _merge_spellings(chunks: dict[str, list[pl.DataFrame]]) -> None:
    """Move each tag's records to its commonest spelling, unless both have a record at one time."""
    spellings: dict[str, str] = {}
    for tag in sorted(chunks, key=lambda x: -sum(map(len, chunks[x]))):
        if (common := spellings.setdefault(fold_label(tag), tag)) != tag:
            own, others = (pl.concat(chunks[x]) for x in (tag, common))
            if own.join(others, "time", "semi").is_empty():
                chunks[common] += chunks.pop(tag)


def _pivot_by_time(
    reader: TableReader, layout: _Layout, formats: dict[str, ColumnFormat], config: TableConfig
) -> tuple[pl.DataFrame, str]:
    """Return the wide table, and a phrase for the summary if it was resampled."""
    (clock,), tags = layout.keys, _load_tags(reader, layout, formats)
    times = {tag: records["time"].to_numpy() for tag, records in tags.items()}
    if not (actions := match_columns(config.action[0], list(tags))):
        raise UsageError(f"No row of the tag '{config.action[0]}' has a readable '{clock}'.")
    grid = pl.concat(x["time"] for x in tags.values()).unique().sort().to_numpy()
    is_time, interval, note = formats[clock].kind == "time", None, ""
    if sum(map(len, times.values())) < MIN_SHARED_FRACTION * len(grid) * len(tags):
        grid, interval = create_grid(list(times.values()), times[actions[0]])
        note = (
            f", resampled {format_interval(interval, is_seconds=is_time)} with each tag's value "
            "held until its next"
        )
    check_size(len(grid), len(tags))
    columns = [pl.Series(clock, grid)]
    if is_time:
        columns = [(columns[0] * 1e6).round().cast(pl.Int64).cast(pl.Datetime("us"))]
    for tag, records in tags.items():
        if interval is None:
            matches = np.full(len(grid), -1)
            matches[grid.searchsorted(times[tag])] = np.arange(records.height)
        else:
            matches = match_samples(times[tag], grid, interval / 2)
        # A tag of mostly text has categories. In another, text is a status such as "Bad".
        is_text = records["text"].count() > records["number"].count()
        values = records["text"].cast(pl.String) if is_text else records["number"]
        columns.append(values.extend_constant(None, 1).gather(matches).alias(tag))
    return pl.DataFrame(columns), note
