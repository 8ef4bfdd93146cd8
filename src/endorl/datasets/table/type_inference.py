"""Infer and parse column formats: numbers with a decimal point or comma, times, and labels."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import polars as pl

from endorl.core.errors import UsageError
from endorl.datasets.table.config import INVISIBLE_CHARACTERS

NULL_STRINGS = ["", "na", "n/a", "#n/a", "nan", "null"]
BOOLEAN_VALUES = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}
DATE_FORMATS = [
    *(f"%d{mark}%m{mark}%Y" for mark in "./-"),
    *("%m/%d/%Y", "%Y/%m/%d", "%d-%b-%Y", "%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y"),
]
TIME_FORMATS = [" %H:%M:%S%.f", " %H:%M", " %I:%M:%S%.f %p", " %I:%M %p", ""]
INFERRED, TIME_OF_DAY = "inferred", "time of day"
SPACES = " \u00a0\u202f"
TIME_SAMPLE_SIZE = 200
ZONE_ABBREVIATION = r"\s+([A-Z]{3,5}|[A-Z]T)$"
DAYLIGHT_ZONE = r"\s([A-Z]{1,2}DT|[CEW]EST|BST|MESZ)$"
# Instruments write a number such as 9.9e37 for an unavailable reading.
OVERLOAD_THRESHOLD = 1e30
# Loggers write these for a missing reading.
SENTINELS = [-99999.0, -32768, -32767, -9999.9, -9999, -999.9, -999.25, -999, 9999, 32767, 65535]
# One of them counts as missing only if it is this many times larger than every other value,
MIN_SENTINEL_RATIO = 5
# and the column has at least this many other distinct values.
MIN_DISTINCT_READINGS = 16


class ColumnFormat(NamedTuple):
    """How to parse the cells of one column."""

    kind: str
    """continuous, levels (categorical) or time."""
    decimal_comma: bool = False
    date_format: str = INFERRED
    """A strftime pattern of the date, INFERRED or TIME_OF_DAY."""
    sentinels: tuple[float, ...] = ()
    """Numbers that stand for a missing reading."""


def _build_number_pattern(decimal_comma: bool) -> str:
    point, group = (",", r"\.") if decimal_comma else (r"\.", ",")
    integer_part = rf"([1-9]\d{{0,2}}([{group}{SPACES}'\u2019]\d{{3}})+|\d+)"
    digits = rf"({integer_part}({point}\d*)?|{point}\d+)([eE][+-]?\d+)?"
    return rf"^'?[(+\u2212-]?\s*[€$£]?\s*[\u2212-]?{digits}\s*[%€$£]?[)-]?$"


def select_text(name: str) -> pl.Expr:
    """Return an expression for the column `name` as stripped text, with null for blank cells."""
    cells = pl.col(name).cast(pl.String).str.strip_chars(f'"\t\r\n{SPACES}{INVISIBLE_CHARACTERS}')
    return pl.when(~cells.str.to_lowercase().is_in(NULL_STRINGS)).then(cells)


def _parse_formatted_number(name: str, decimal_comma: bool) -> pl.Expr:
    """Parse thousands separators, currencies, percentages, accounting signs and booleans."""
    cells = select_text(name)
    digits = cells.str.extract(rf"([\d.,][\d.,{SPACES}'\u2019]*([eE][+-]?\d+)?)")
    separators = dict.fromkeys(f"{SPACES}'\u2019{'.' if decimal_comma else ','}", "")
    replacements = separators | {",": "."} if decimal_comma else separators
    magnitude = digits.str.replace_many(replacements).cast(float, strict=False)
    sign = pl.when(cells.str.contains(r"^\D*[(\u2212-]|-$")).then(-1).otherwise(1)
    divisor = pl.when(cells.str.contains("%", literal=True)).then(100).otherwise(1)
    flag = cells.str.to_lowercase().replace_strict(BOOLEAN_VALUES, default=None)
    is_number = cells.str.contains(_build_number_pattern(decimal_comma))
    return pl.when(is_number).then(sign * magnitude / divisor).otherwise(flag).alias(name)


def parse_numbers(batch: pl.DataFrame, decimal_commas: dict[str, bool]) -> pl.DataFrame:
    """Parse columns of `batch` as floats, with null for every cell that is not a valid number.

    Args:
        batch: Rows of the table.
        decimal_commas: For each column to parse, whether its decimal mark is a comma.
    """

    def cast_column(name: str) -> pl.Expr:
        cells = pl.col(name)
        if batch.schema[name] == pl.String and decimal_commas[name]:
            cells = cells.str.replace_many({".": "?", ",": "."})
        return cells.cast(float, strict=False)

    # Most cells need only a cast, which is many times faster than the patterns.
    parsed = batch.select(map(cast_column, decimal_commas))
    for name in decimal_commas:
        if batch.schema[name] == pl.String and parsed[name].null_count() > batch[name].null_count():
            rows = (parsed[name].is_null() & batch[name].is_not_null()).arg_true()
            number = _parse_formatted_number(name, decimal_commas[name])
            query = batch.select(name)[rows].lazy().select(number)
            parsed = parsed.with_columns(parsed[name].scatter(rows, query.collect().to_series()))
    return parsed.select(pl.when(pl.all().abs() < OVERLOAD_THRESHOLD).then(pl.all()))


def _find_sentinels(values: pl.Series) -> tuple[float, ...]:
    readings = values.filter(~values.is_in(SENTINELS))
    if readings.n_unique() < MIN_DISTINCT_READINGS:
        return ()
    return tuple(x for x in SENTINELS if (MIN_SENTINEL_RATIO * readings.abs() < abs(x)).all())


def parse_seconds(column: pl.Series, date_format: str) -> pl.Series:
    """Convert times or durations to seconds. Dates count from 1970, so columns are comparable.

    Args:
        column: Text or temporal values.
        date_format: As in `ColumnFormat`. It applies only to text.
    """
    cells, timestamp = pl.col(column.name), pl.col(column.name)
    if column.dtype == pl.String:
        cells = select_text(column.name)
        # A zone's abbreviation is ambiguous, but only its daylight saving changes an interval.
        daylight_hours = cells.str.contains(DAYLIGHT_ZONE).cast(pl.Int64)
        cells = cells.str.replace(ZONE_ABBREVIATION, "")
        cells = cells.str.replace_all(f"[{INVISIBLE_CHARACTERS}]", "")
        if date_format == TIME_OF_DAY:
            cells, date_format = "2000/01/01 " + cells, "%Y/%m/%d"
        formats = [None] if date_format == INFERRED else [date_format + x for x in TIME_FORMATS]
        timestamp = pl.coalesce(
            cells.str.to_datetime(x, time_zone="UTC", strict=False) for x in formats
        ) - pl.duration(hours=daylight_hours)
    elif column.dtype == pl.Time:
        timestamp = cells.cast(pl.Duration)
    is_duration = column.dtype in (pl.Time, pl.Duration)
    microseconds = timestamp.dt.total_microseconds() if is_duration else timestamp.dt.epoch("us")
    return column.to_frame().select(microseconds / 1e6).to_series()


def _infer_date_format(column: pl.Series) -> str | None:
    """Return the format that parses the most cells, with ties broken by the shortest time span."""
    if not column.str.contains(r"\d[:/.-]\w+[:/.-]?\d|\w \d{4}").all():
        return None
    ranks = {}
    for date_format in (*DATE_FORMATS, TIME_OF_DAY, INFERRED):
        try:
            times = parse_seconds(column, date_format)
        except pl.exceptions.PolarsError:
            continue
        if times.count() > len(column) / 2:
            ranks[date_format] = times.null_count(), np.ptp(times.drop_nulls().to_numpy())
    return min(ranks, key=ranks.__getitem__, default=None)


def _infer_decimal_commas(sample: pl.DataFrame, decimal: str, separator: str) -> dict[str, bool]:
    """Return whether each column's decimal mark is a comma.

    A column of ambiguous cells, such as 1,234, takes the mark of the rest of the file.
    """
    text_names = [name for name, dtype in sample.schema.items() if dtype == pl.String]
    decimal_commas = dict.fromkeys(sample.columns, decimal == "comma")
    if decimal != "auto" or not text_names:
        return decimal_commas
    cells = sample.select(pl.col(text_names).str.strip_chars(f'"\t{SPACES}'))
    matches_point, matches_comma = (
        cells.select(pl.all().str.contains(_build_number_pattern(x))) for x in (False, True)
    )
    comma_margins = (
        (matches_comma.cast(pl.Int64) - matches_point.cast(pl.Int64)).sum().row(0, named=True)
    )
    file_margin = sum(comma_margins.values()) or int(separator == ";")
    for name in text_names:
        decimal_commas[name] = (comma_margins[name] or file_margin) > 0
        if not (comma_margins[name] or file_margin):
            ambiguous = cells[name].filter(matches_point[name] & cells[name].str.contains(","))
            if len(ambiguous):
                raise UsageError(
                    f"'{name}' holds {ambiguous[0]}, whose comma may be a decimal mark or a "
                    "thousands separator. Add --decimal comma or --decimal point."
                )
    return decimal_commas


def infer_formats(
    sample: pl.DataFrame, decimal: str, separator: str, continuous: Collection[str]
) -> dict[str, ColumnFormat]:
    """Infer the format of each column.

    A column is continuous if it has at least as many numeric cells as text cells, or more distinct
    numbers than distinct texts.

    Args:
        sample: Rows of the table.
        decimal: The decimal mark: auto, point or comma.
        separator: The delimiter of a text file. A semicolon suggests decimal commas.
        continuous: The columns to parse as numbers in any case.

    Raises:
        UsageError: If a column is not scalar, or its decimal mark is ambiguous.
    """
    for name, dtype in sample.schema.items():
        if dtype.is_nested() or dtype in (pl.Object, pl.Binary):
            raise UsageError(
                f"'{name}' holds {dtype} values. Split it into scalar columns, or --ignore it."
            )
    decimal_commas = _infer_decimal_commas(sample, decimal, separator)
    formats = {name: ColumnFormat("time") for name, x in sample.schema.items() if x.is_temporal()}
    values = parse_numbers(sample, {k: x for k, x in decimal_commas.items() if k not in formats})
    for name in values.columns:
        sentinels = _find_sentinels(values[name])
        formats[name] = ColumnFormat("continuous", decimal_commas[name], sentinels=sentinels)
        if sample.schema[name] != pl.String or name in continuous or not values[name].has_nulls():
            continue
        texts = sample.filter(values[name].is_null()).select(select_text(name))[name].drop_nulls()
        parsed = values[name].drop_nulls()
        if len(texts) > len(parsed) and texts.n_unique() >= parsed.n_unique():
            date_format = _infer_date_format(texts.gather_every(1 + len(texts) // TIME_SAMPLE_SIZE))
            kind = "time" if date_format else "levels"
            formats[name] = ColumnFormat(kind, date_format=date_format or INFERRED)
    return formats
