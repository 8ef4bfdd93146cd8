"""Table settings and column name matching. Polars is not imported, so `--help` stays fast."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import fields
from typing import Literal

from endorl.core.errors import UsageError, suggest_closest_name
from endorl.core.validation import BaseConfig

MAX_LISTED_COLUMNS = 12
# Byte order marks, zero-width spaces and direction marks.
INVISIBLE_CHARACTERS = "\ufeff\u200b\u200e\u200f\u202a\u202b\u202c"
INVISIBLE_PATTERN = re.compile(f"[{INVISIBLE_CHARACTERS}]")
POSITIONAL_NAME = re.compile(r"column \d+")


class TableConfig(BaseConfig):
    """Every column that is not named here is a signal, except for times and counters."""

    action: tuple[str, ...] = ()
    """Table columns of the action taken at each row."""
    reward: str | None = None
    """Column of the reward that followed, or an SQL expression such as -abs(T1 - 50)."""
    setpoint: tuple[str, ...] = ()
    """Signals that reach the plant only through the controller that sets the actions."""
    episode: str | None = None
    """Column of episode ids. Without one, the rows are one episode."""
    terminated: str | None = None
    """Column that is 1 where the step terminated the episode. Other endings are truncations."""
    truncated: str | None = None
    """Column that is 1 where a time limit truncated the episode."""
    time: str | None = None
    """Column of times, whose gaps end a sequence. By default, it is detected."""
    ignore: tuple[str, ...] = ()
    """Columns that are not signals."""
    categorical: tuple[str, ...] = ()
    """Signals and actions to read as categorical, although they look continuous."""
    continuous: tuple[str, ...] = ()
    """Signals and actions to read as continuous, although they look like categories or counters."""
    late_reward: bool = False
    """The reward of a row's action is logged in the next row."""
    check_reward: bool = True
    """Stop if the reward fits far better one row earlier or later."""
    post_step: bool = False
    """A row's observation is the one that followed its action, as step() returns it."""
    newest_first: bool = False
    """The rows are in reverse order, and no column of times shows it."""
    pair_next: bool = True
    """Read columns such as next_x as the next observation, if every signal has one."""
    check_order: bool = True
    """Stop if the rows seem shuffled, reversed or logged after the step."""
    decimal: Literal["auto", "point", "comma"] = "auto"
    """The decimal mark, for a file whose numbers do not show it."""
    encoding: str | None = None
    """Encoding of a text file that is not in UTF-8, UTF-16 or Windows-1252."""
    sheet: str | None = None
    """Sheet of a workbook. By default, the first that has the action column."""

    def check_no_table_settings(self, source: str) -> None:
        """Raise `UsageError` if any table setting is set, given that `source` is not a table."""
        for field in fields(TableConfig):
            if getattr(self, field.name) != field.default:
                raise UsageError(
                    f"--{field.name.replace('_', '-')} describes a table, but {source} is not a "
                    "CSV, TSV, Parquet or Excel file or data frame."
                )


def normalize_whitespace(text: str) -> str:
    """Remove invisible characters from `text`, strip it, and collapse its whitespace."""
    return " ".join(INVISIBLE_PATTERN.sub("", text).split())


def fold_label(label: str) -> str:
    """Return a key that is equal for spellings of `label` in any case, spacing or Unicode form."""
    return unicodedata.normalize("NFKC", normalize_whitespace(label)).casefold()


def fold_name(name: str) -> str:
    """Return a key that is equal for names that differ only in case, spacing or underscores."""
    return re.sub(r"[\s_]", "", fold_label(name))


def match_columns(name: str, column_names: Sequence[str]) -> list[str]:
    """Return the `column_names` equal to `name`, or else those with the same `fold_name`."""
    exact = [column for column in column_names if column.rstrip() == normalize_whitespace(name)]
    return exact or [column for column in column_names if fold_name(column) == fold_name(name)]


def find_column(name: str, column_names: Sequence[str]) -> str:
    """Return the one of `column_names` that matches `name`.

    Raises:
        UsageError: If none or several do.
    """
    matches = match_columns(name, column_names)
    if len(matches) > 1:
        raise UsageError(
            f"'{name}' matches both '{matches[0]}' and '{matches[1]}'. Spell it exactly."
        )
    if not matches and all(POSITIONAL_NAME.fullmatch(x) for x in column_names):
        raise UsageError(
            f"The table has no header, so it has no column '{name}'. Add a header, or name each "
            f"column by its position, as in --action 'column {len(column_names)}'."
        )
    if not matches:
        raise UsageError(
            f"The table has no column '{name}'.{suggest_closest_name(name, column_names)} "
            f"{describe_columns(column_names)}"
        )
    return matches[0]


def expand_array_names(names: Sequence[str], column_names: Sequence[str]) -> list[str]:
    """Return `names`, with each name of an array x replaced by its columns x[0], x[1] and so on."""
    expanded = []
    for name in names:
        entries = [x for x in column_names if re.fullmatch(rf"{re.escape(name)}\[\d+]", x)]
        expanded += [name] if match_columns(name, column_names) else entries or [name]
    return expanded


def find_companions(
    candidates: Sequence[str], column_names: Sequence[str], suffixes: Sequence[str]
) -> dict[str, str]:
    """Map each of `candidates` that is one of `column_names` plus a suffix to that column."""

    def get_key(name: str) -> str:
        return re.sub(r"\W", "", fold_name(name))

    # "Flow.Value" is described by "Flow.Quality".
    stems = {get_key(name).removesuffix("value"): name for name in column_names}
    stems |= {get_key(name): name for name in column_names}
    targets = {stem + suffix: name for stem, name in stems.items() if stem for suffix in suffixes}
    return {name: targets[get_key(name)] for name in candidates if get_key(name) in targets}


def describe_columns(column_names: Sequence[str]) -> str:
    """Return a sentence for error messages that lists the first of `column_names`."""
    listed = [name[:60] for name in column_names[:MAX_LISTED_COLUMNS]]
    if len(column_names) > MAX_LISTED_COLUMNS:
        listed.append("…")
    return f"Its columns are {', '.join(listed)}."
