"""Rewards given as an SQL expression of a row's columns. Polars parses it, and no code is run."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from endorl.core.errors import UsageError, suggest_closest_name
from endorl.datasets.table.config import find_column

SYNTAX_HINT = (
    'Examples: -abs(T1 - 50), or -pow("Flow (l/s)" - 2, 2) for a name that needs double quotes.'
)
TOKEN = re.compile(
    r"""(?P<label>'(?:[^']|'')*')
    |(?P<quoted>"(?:[^"]|"")*"|`[^`]*`)
    |(?P<number>(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?(?!\w))
    |(?P<word>\w+)
    |(?P<operator><=>|<=|>=|<>|!=|==|::|\|\||//|[-+*/%<>=(),])
    |(?P<other>\S)""",
    re.VERBOSE,
)
# These take a count as a later argument, which must remain an integer.
COUNT_FUNCTIONS = {"round", "trunc", "truncate", "left", "right", "substr", "substring"}
NULL_FILLING_FUNCTIONS = {"coalesce", "ifnull"}
NULL_SKIPPING_FUNCTIONS = {"greatest", "least"}
ROW_FUNCTIONS = {
    *("abs", "cbrt", "ceil", "ceiling", "div", "exp", "floor", "mod", "pi", "pow", "power"),
    *("ln", "log", "log2", "log10", "log1p", "sign", "sqrt", "degrees", "radians"),
    *("sin", "cos", "tan", "cot", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh"),
    *("sind", "cosd", "tand", "cotd", "asind", "acosd", "atand", "atan2d"),
    *("if", "nullif", "cast", "try_cast", "lower", "upper", "length", "starts_with", "ends_with"),
    *COUNT_FUNCTIONS,
    *NULL_FILLING_FUNCTIONS,
    *NULL_SKIPPING_FUNCTIONS,
}
OPERATOR_KEYWORDS = {"and", "or", "xor", "not", "in", "between", "case", "when", "then", "else"}
QUERY_KEYWORDS = {"select", "from"}
# Keeps Polars from expanding a quoted name such as ^x$ as a pattern.
NAME_PREFIX = "#"


class _Token(NamedTuple):
    kind: str
    text: str
    previous: str
    """The token before it, in lower case."""
    following: str
    """The three tokens after it, in lower case."""
    calls: tuple[str, ...]
    """The word before each enclosing parenthesis, outermost first."""


class RewardExpression:
    """A row-wise SQL expression over `column_names`, in floating-point arithmetic.

    Attributes:
        source: The expression as the user wrote it.
        inputs: The column that each of its identifiers refers to.
        labels: Its string literals.

    Raises:
        UsageError: If `source` is not such an expression.
    """

    def __init__(self, source: str, column_names: Sequence[str]) -> None:
        tokens = _split_tokens(source)
        # Polars runs a subquery while it parses, so this check must come first.
        if cause := next(filter(None, map(_describe_unsupported, tokens)), None):
            raise _create_error(source, cause, column_names)
        try:
            # The spaces keep a--b from starting a comment.
            expression = pl.sql_expr(" ".join(map(_rewrite_token, tokens)))
        except pl.exceptions.PolarsError as error:
            raise _create_error(source, str(error), column_names) from error
        names = expression.meta.root_names()
        # SQL parses a second word as an alias of the first.
        if not names or not expression.meta.eq(expression.meta.undo_aliases()):
            raise _create_error(source, "it is not a function of columns", column_names)
        self.source, self._expression = source, expression
        self.inputs = {x: find_column(x.removeprefix(NAME_PREFIX), column_names) for x in names}
        self.labels = {_strip_quotes(token.text) for token in tokens if token.kind == "label"}
        self._required_inputs = _find_required_inputs(tokens, self.inputs)

    def compute_rewards(self, columns: dict[str, pl.Series]) -> np.ndarray:
        """Return each row's reward from `columns`, with NaN where a required input is missing."""
        frame = pl.DataFrame({name: columns[column] for name, column in self.inputs.items()})
        try:
            reward = frame.with_columns(self._expression.cast(float).alias(""))[""].to_numpy()
        except pl.exceptions.PolarsError as error:
            raise _create_error(self.source, str(error), ()) from error
        is_valid = np.isfinite(reward)
        # GREATEST, LEAST and CASE would otherwise turn a missing input into a number.
        for column in self._required_inputs:
            is_valid &= columns[column].is_not_null().to_numpy()
        return np.where(is_valid, reward, np.nan)


def _strip_quotes(text: str) -> str:
    return text[1:-1].replace(2 * text[0], text[0])


def _split_tokens(source: str) -> list[_Token]:
    matches, tokens = list(TOKEN.finditer(source)), []
    words = ["", *(match[0].lower() for match in matches)]
    calls: tuple[str, ...] = ()
    for index, match in enumerate(matches):
        previous, word, *following = words[index : index + 5]
        if word in ("(", ")"):
            calls = (*calls, previous) if word == "(" else calls[:-1]
        tokens.append(_Token(str(match.lastgroup), match[0], previous, " ".join(following), calls))
    return tokens


def _describe_unsupported(token: _Token) -> str | None:
    """Return why `token` is rejected, or None if it is supported."""
    word = token.text.lower()
    if token.kind == "other":
        return f"{token.text} is not an arithmetic operator"
    if word in QUERY_KEYWORDS and (token.previous, word) != ("distinct", "from"):
        return "a subquery is not row-wise arithmetic"
    is_call = token.following.startswith("(") and token.kind in ("word", "quoted")
    if is_call and word not in ROW_FUNCTIONS | OPERATOR_KEYWORDS:
        alternative = {"max": "; use greatest()", "min": "; use least()"}.get(word, "")
        return f"{token.text}() is not a row-wise arithmetic function{alternative}"
    return None


def _rewrite_token(token: _Token) -> str:
    kind, text, previous, _, calls = token
    is_count = calls and calls[-1] in COUNT_FUNCTIONS and previous == ","
    if kind == "number" and "e" not in text.lower() and not is_count:
        # Without an exponent, 0.1 is a DECIMAL, whose quotients are rounded.
        return f"{text.rstrip('.')}e0"
    return text[0] + NAME_PREFIX + text[1:] if kind == "quoted" else text


def _find_required_inputs(tokens: list[_Token], inputs: dict[str, str]) -> set[str]:
    """Return the columns whose missing values neither COALESCE nor IS NULL handles."""
    null_tested, unguarded = set(), set()
    for kind, text, _, following, calls in tokens:
        if column := inputs.get(NAME_PREFIX + _strip_quotes(text) if kind == "quoted" else text):
            if following.startswith(("is null", "is not null")):
                null_tested.add(column)
            handlers = [x for x in calls if x in NULL_FILLING_FUNCTIONS | NULL_SKIPPING_FUNCTIONS]
            if not handlers or handlers[-1] not in NULL_FILLING_FUNCTIONS:
                unguarded.add(column)
    return unguarded - null_tested


def _create_error(source: str, cause: str, column_names: Sequence[str]) -> UsageError:
    return UsageError(
        f"The reward '{source}' is neither a column nor a usable expression "
        f"({cause.splitlines()[0]}).{suggest_closest_name(source, column_names)} {SYNTAX_HINT}"
    )
