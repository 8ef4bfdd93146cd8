"""Assign a role to each column of a table, from the user's settings and the columns' names."""

import re

import polars as pl

from endorl.core.errors import UsageError
from endorl.datasets.table.config import (
    TableConfig,
    describe_columns,
    expand_array_names,
    find_column,
    find_companions,
    fold_name,
    match_columns,
)
from endorl.datasets.table.reward_expression import RewardExpression

SINGLE_COLUMN_ROLES = ("reward", "episode", "terminated", "truncated", "time")
NEXT_MARKER = re.compile(r"next[.:/-]?|[.:/-]next|'$")
TRUNCATION_NAME = r"(is|.*[./])?(timeouts?|timedout|truncated|truncations?|trunc|timelimit)|islast"
TERMINATION_NAME = r"(is)?(dones?|terminals?|terminated|terminations?|episodeend)"
QUALITY_SUFFIXES = ("quality", "qual", "status", "flag")
# 192 is Good in OPC DA.
GOOD_LABEL = r"(?i)^(good.*|ok|192(\.0)?)$"
QUALITY_LABEL = r"(?i)^(good|bad|uncertain|questionable|substituted|192(\.0)?$)"


class ColumnRoles:
    """The settings of a `TableConfig`, resolved to the table's exact `column_names`.

    Attributes:
        by_column: The role of every column, in the table's order.
        actions: The action columns, in the order of the setting.
        setpoints: The signals that are declared as set points.
        reward_expression: The reward, unless it is a column or absent.
        reward_inputs: The columns that `reward_expression` reads.
        categorical: The columns that are declared categorical.
        continuous: The columns that are declared continuous.
        required_columns: The columns to load: all but the ignored ones that the reward omits.

    Raises:
        UsageError: If no action is set, or a name is unknown, ambiguous or set twice.
    """

    def __init__(self, config: TableConfig, column_names: list[str]) -> None:
        if not config.action:
            raise UsageError(f"A table requires --action. {describe_columns(column_names)}")
        settings = {role: getattr(config, role) for role in SINGLE_COLUMN_ROLES}
        self.reward_expression: RewardExpression | None = None
        self.reward_inputs: set[str] = set()
        if config.reward is not None and not match_columns(config.reward, column_names):
            self.reward_expression = RewardExpression(settings.pop("reward"), column_names)
            self.reward_inputs = set(self.reward_expression.inputs.values())
        actions, ignored = (
            expand_array_names(x, column_names) for x in (config.action, config.ignore)
        )
        declared = [("action", name) for name in actions]
        declared += [(role, name) for role, name in settings.items() if name is not None]
        declared += [("ignored", name) for name in ignored]
        self.by_column = roles = dict.fromkeys(column_names, "signal")
        for role, declared_name in declared:
            name = find_column(declared_name, column_names)
            if roles[name] != "signal":
                raise UsageError(f"'{name}' is named twice, as {roles[name]} and as {role}.")
            roles[name] = role
        self.actions = [find_column(name, column_names) for name in actions]
        self.setpoints = [find_column(name, column_names) for name in config.setpoint]
        for name in self.setpoints:
            if roles[name] != "signal":
                raise UsageError(f"'{name}' is named twice, as {roles[name]} and as set point.")
        self.categorical = {find_column(name, column_names) for name in config.categorical}
        self.continuous = {find_column(name, column_names) for name in config.continuous}
        if conflicts := self.categorical & self.continuous:
            raise UsageError(f"'{min(conflicts)}' is under both --categorical and --continuous.")
        unused_names = set(self.get_columns("ignored")) - self.reward_inputs
        self.required_columns = [name for name in column_names if name not in unused_names]

    def get_columns(self, *roles: str) -> list[str]:
        """Return the columns that have one of `roles`, in the table's order."""
        return [name for name, role in self.by_column.items() if role in roles]

    def get_column(self, role: str) -> str | None:
        """Return the first column that has `role`, or None."""
        return next(iter(self.get_columns(role)), None)

    @property
    def undeclared_signals(self) -> list[str]:
        """The signals that no setting names as such, whose role may therefore be inferred."""
        declared = self.categorical | self.continuous
        return [name for name in self.get_columns("signal") if name not in declared]

    def find_quality_columns(self, sample: pl.DataFrame) -> dict[str, str]:
        """Map each signal that holds quality flags in the rows `sample` to the column it rates."""
        variables = self.get_columns("signal", "action", "reward")
        candidates = find_companions(self.undeclared_signals, variables, QUALITY_SUFFIXES)
        return {name: x for name, x in candidates.items() if _is_quality_flag(sample[name])}

    def find_next_columns(self) -> dict[str, str]:
        """Map each signal that is named like next_x to the signal x."""
        keys = {name: fold_name(name) for name in self.get_columns("signal")}
        by_key = {key: name for name, key in keys.items()}
        stems = {name: NEXT_MARKER.sub("", key, count=1) for name, key in keys.items()}
        return {name: by_key[x] for name, x in stems.items() if x != keys[name] and x in by_key}


def _is_quality_flag(column: pl.Series) -> bool:
    labels = column.cast(pl.String).str.strip_chars().drop_nulls()
    return 2 * labels.str.contains(QUALITY_LABEL).sum() > len(labels)


def is_end_flag_name(name: str) -> bool:
    """Return whether RL datasets use `name` for a flag that ends an episode."""
    return bool(re.fullmatch(f"{TRUNCATION_NAME}|{TERMINATION_NAME}", fold_name(name)))
