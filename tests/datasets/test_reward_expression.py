import numpy as np
import polars as pl
import pytest

import endorl
from endorl.datasets.table.builder import read_table
from endorl.datasets.table.config import TableConfig

FRAME = pl.DataFrame(
    {"energy": [7.2e6, 3.6e6, 0.0], "heat": [70.0, None, 40.0], "a": [0.5, 0.1, 0.25]}
)


def compute_reward(expression):
    return read_table(FRAME, TableConfig(action=("a",), reward=expression)).reward


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("0.3/3600000 * energy", [0.6, 0.3, 0]),
        ("1/4 * a", [0.125, 0.025, 0.0625]),
        (".5 * 2. * a--1", [1.5, 1.1, 1.25]),
        ("round(a / 3, 2)", [0.17, 0.03, 0.08]),
        ("CAST(a IN (0.5, 1) AS INT) / 2", [0.5, 0, 0]),
        ("0.0000001 * 0.0000001 * energy", [7.2e-8, 3.6e-8, 0]),
    ],
)
def test_arithmetic_is_floating_point(expression, expected):
    np.testing.assert_allclose(compute_reward(expression), expected)


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("-greatest(heat - 60, 0)", [-10, np.nan, 0]),
        ("CASE WHEN heat > 60 THEN -1 ELSE 0 END", [-1, np.nan, 0]),
        ("coalesce(least(heat, 60), 5)", [60, np.nan, 40]),
        ('coalesce(-abs("heat" - 60), -99)', [-10, -99, -20]),
        ("CASE WHEN heat IS NULL THEN -5 ELSE heat END", [70, -5, 40]),
    ],
)
def test_a_missing_input_gives_a_missing_reward_unless_handled(expression, expected):
    np.testing.assert_allclose(compute_reward(expression), expected)


@pytest.mark.parametrize(
    "expression",
    [
        "a IN (SELECT y FROM read_csv('other.csv'))",
        "a IN (FROM 'other.csv')",
        "-max(heat - 50)",
        'a - "avg" (a)',
        "a - lag(a) OVER (ORDER BY heat)",
        "a; a",
    ],
)
def test_rejects_unsupported_sql_before_polars_parses_it(expression, monkeypatch):
    monkeypatch.delattr(pl, "sql_expr")
    with pytest.raises(endorl.EndorlError, match="nor a usable expression"):
        compute_reward(expression)
