from datetime import datetime, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xlsxwriter

import endorl
from endorl.datasets.table import column_loader
from endorl.datasets.table.builder import read_table
from endorl.datasets.table.config import TableConfig

ROLES = {"action": ("a",), "reward": "r", "episode": "e", "terminated": "over"}
FRAME = pl.DataFrame(
    {
        "e": ["z", "b", "z", "c", "b", "z"],
        "x": 1e9 + np.arange(6) ** 2 / 1_000,
        "a": [2, 3, 5, 2, 2, 3],
        "r": [0.0, 1, 2, 3, 4, 5],
        "over": [False, False, False, False, True, False],
    }
)


def read_source(source, **roles):
    return read_table(source, TableConfig(**ROLES | roles))


def test_interleaved_episodes_are_separated():
    dataset = read_source(FRAME)
    obs, first, action, reward, terminated, truncated = (x[:, 0] for x in dataset.to_trajectory())
    valid = ~first[1:]
    np.testing.assert_allclose(
        1_000 * obs[:, 0], [0, 4, 25, np.nan, 1, 16, np.nan, 9, np.nan], atol=1e-3
    )
    assert np.flatnonzero(first).tolist() == [0, 4, 7]
    assert reward[valid].tolist() == [0, 2, 5, 1, 4, 3]
    assert action[valid].ravel().tolist() == [0, 2, 1, 1, 0, 0]
    assert (reward[terminated].tolist(), reward[truncated].tolist()) == ([4], [5, 3])
    assert dataset.observations.names == ("x",)


def test_a_last_row_with_no_action_is_the_final_observation():
    dataset = read_source(FRAME.with_columns(a=pl.Series([2, 3, 5, None, None, None])))
    trajectory = dataset.to_trajectory()
    np.testing.assert_allclose(1_000 * trajectory.obs.ravel(), [0, 4, 25, 1, 16], atol=1e-3)
    assert trajectory.reward[trajectory.valid].tolist() == [0, 2, 1]
    assert trajectory.reward[trajectory.terminated].tolist() == [1]
    assert not dataset.notes.warnings


def test_missing_values_are_counted_and_imputed_within_their_episode():
    dataset = read_source(
        FRAME.with_columns(x=pl.Series(["1", "Bad", "Timeout", "9.9e37", "7.5", "3"]))
    )
    assert (1 + dataset.to_trajectory().obs.ravel())[[0, 1, 2, 4, 5]].tolist() == [
        1,
        1,
        3,
        7.5,
        7.5,
    ]
    assert dataset.notes.columns[1].missing == 3
    assert dataset.notes.columns[1].unread == ("9.9e37", "Bad", "Timeout")


@pytest.mark.parametrize(("size", "missing"), [(1, 2), (5_000, 0)])
def test_a_sentinel_is_missing_only_in_a_signal_of_much_smaller_scale(size, missing):
    values = size * np.random.default_rng(0).normal(size=40)
    values[[0, 7]] = -9999
    frame = pl.DataFrame({"x": values, "a": [0, 1] * 20, "r": values})
    columns = read_source(frame, episode=None, terminated=None).notes.columns
    assert [column.missing for column in columns] == [missing, 0, 0]


@pytest.mark.parametrize(
    ("values", "roles", "choices"),
    [
        ([0, 2, 3], {}, (0, 2, 3)),
        ([0, 2, 3], {"continuous": ("A",)}, ()),
        ([20.0, 30.0, 40.0], {}, ()),
        ([20.0, 30.0, 40.0], {"categorical": ("a",)}, (20, 30, 40)),
        (["off", "high", "low"], {}, ("high", "low", "off")),
    ],
)
def test_action_type_is_inferred_and_can_be_overridden(values, roles, choices):
    dataset = read_source(FRAME.with_columns(a=pl.Series(values * 2)), **roles)
    assert (dataset.notes.columns[2].labels, dataset.actions.levels) == (choices, (len(choices),))


RNG = np.random.default_rng(0)
PROCESS_TABLE = pl.DataFrame(
    {
        "Zeit": [
            datetime(2024, 2, 1, 22) + timedelta(minutes=5 * t + 60 * (t > 30)) for t in range(60)
        ],
        "Kühler °C": RNG.normal(20, 5, 60).round(3),
        "flow": RNG.uniform(500, 5_000, 60).round(2),
        "mode": RNG.choice(["auto", "hand, local"], 60),
        "a": RNG.uniform(-1, 1, 60).round(3),
        "r": RNG.normal(size=60).round(4),
    }
)
PROCESS_ROLES = {"episode": None, "terminated": None}


def format_european_csv(table):
    text = table.write_csv(
        separator=";", decimal_comma=True, line_terminator="\r\n", datetime_format="%d.%m.%Y %H:%M"
    )
    header, rows = text.split("\r\n", 1)
    return (
        f"Anlage 3, März;;;;;\r\n;;;;;\r\n {header.upper().replace(';', ' ; ')}\r\n{rows};;;;;\r\n"
    )


def add_thousands_separators(table, separators):
    formatted = [f"{x:,.2f}".translate(str.maketrans(",.", separators)) for x in table["flow"]]
    return table.with_columns(flow=pl.Series(formatted))


def write_workbook(table, path):
    with xlsxwriter.Workbook(path) as workbook:
        workbook.add_worksheet("About").write(0, 0, "An export")
        workbook.add_worksheet("Data").write(1, 1, "Plant 3")
        table.write_excel(workbook, "Data", position=(3, 1))


CSV_VARIANTS = {
    "plain": lambda: PROCESS_TABLE.write_csv().encode(),
    "marked": lambda: PROCESS_TABLE.write_csv(include_bom=True, line_terminator="\r").encode(),
    "european": lambda: format_european_csv(PROCESS_TABLE).encode("cp1252"),
    "european thousands": lambda: format_european_csv(
        add_thousands_separators(PROCESS_TABLE, ".,")
    ).encode(),
    "thousands": lambda: add_thousands_separators(PROCESS_TABLE, ",.").write_csv().encode(),
    "unicode text": lambda: PROCESS_TABLE.write_csv(separator="\t").encode("utf-16"),
    "month first": lambda: PROCESS_TABLE.write_csv(datetime_format="%m/%d/%Y %I:%M %p").encode(),
    "newest first": lambda: PROCESS_TABLE.reverse().write_csv().encode(),
    "units and a total": lambda: (
        PROCESS_TABLE.write_csv().replace("r\n", "r\n,°C,m3/h,,1/min,\n", 1) + "Total,1,2,,3,4\n"
    ).encode(),
    "blank rows": lambda: PROCESS_TABLE.write_csv(line_terminator="\n\n").encode(),
    "two exports": lambda: (
        PROCESS_TABLE[:20].write_csv() + PROCESS_TABLE[20:].write_csv() + "End\n"
    ).encode(),
    "index": lambda: pd.DataFrame(PROCESS_TABLE.to_dict(as_series=False)).to_csv().encode(),
}


@pytest.mark.parametrize("variant", [*CSV_VARIANTS, "parquet", "xlsx", "pandas", "pandas index"])
def test_every_format_gives_the_same_rows(variant, tmp_path, monkeypatch):
    monkeypatch.setattr(column_loader, "BATCH_CELLS", 100)
    source = tmp_path / f"log[1].{'csv' if variant in CSV_VARIANTS else variant}"
    if variant in CSV_VARIANTS:
        source.write_bytes(CSV_VARIANTS[variant]())
    elif "pandas" in variant:
        source = pd.DataFrame(PROCESS_TABLE.to_dict(as_series=False))
        source = source.set_index("Zeit") if "index" in variant else source.convert_dtypes()
    else:
        PROCESS_TABLE.write_parquet(source) if variant == "parquet" else write_workbook(
            PROCESS_TABLE, source
        )
    dataset = read_source(source, **PROCESS_ROLES)
    assert [name.lower() for name in dataset.observations.names] == ["kühler °c", "flow", "mode"]
    expected = PROCESS_TABLE.select("Kühler °C", "flow", pl.col("mode") != "auto").to_numpy()
    np.testing.assert_allclose(dataset.obs + dataset.observations.origin, expected, atol=1e-3)
    np.testing.assert_allclose(dataset.reward, PROCESS_TABLE["r"])
    assert np.flatnonzero(dataset.first).tolist() == [0, 31]


def test_excludes_counters_but_keeps_an_hour_of_day():
    rows = pl.int_range(60)
    table = PROCESS_TABLE.drop("Zeit").with_columns(step=rows % 20, n=7 + 2 * rows, hour=rows % 24)
    dataset = read_source(table, **PROCESS_ROLES)
    assert dataset.observations.names[3:] == ("hour",)
    assert np.flatnonzero(dataset.first).tolist() == [0, 20, 40]
    assert "n" in read_source(table, **PROCESS_ROLES, continuous=("n",)).observations.names


def test_a_reward_expression_reads_the_row_and_leaves_its_columns_as_signals():
    dataset = read_source(
        PROCESS_TABLE, **PROCESS_ROLES, reward='-abs("kühler °c" - 20) - pow(a, 2)'
    )
    np.testing.assert_allclose(
        dataset.reward, -abs(PROCESS_TABLE["Kühler °C"] - 20) - PROCESS_TABLE["a"] ** 2
    )
    assert "Kühler °C" in dataset.observations.names


@pytest.mark.parametrize(
    ("change", "roles", "message"),
    [
        ({}, {"action": ()}, "--action. Its columns are e, x"),
        ({}, {"terminated": "ovre"}, "Did you mean 'over'"),
        ({}, {"ignore": ("r",)}, "'r' is named twice"),
        ({}, {"ignore": ("x",)}, "a column of observations"),
        ({}, {"reward": "__import__('os').getcwd()"}, "nor a usable expression"),
        ({}, {"reward": "x r"}, "nor a usable expression"),
        ({}, {"reward": "abs(xx)"}, "no column 'xx'"),
        ({"over": [0, 2, 0, 0, 0, 0]}, {}, "only 0 and 1"),
        ({"a": [1] * 6}, {}, "actions never vary"),
        ({"r": ["n/a"] * 6}, {}, "'r' is missing or non-numeric in all 6 rows"),
        ({"e": [1, 1, None, 2, 2, 2]}, {}, "'e' is empty in data row 3"),
        ({"x": ["1,234"] * 6}, {}, "--decimal comma"),
        ({"t": [1, 1, 2, 2, 3, 3]}, {"time": "t", "episode": None}, "--episode"),
    ],
)
def test_rejects_invalid_settings_and_columns(change, roles, message):
    frame = FRAME.with_columns(**{name: pl.Series(x) for name, x in change.items()})
    with pytest.raises(endorl.EndorlError, match=message):
        read_source(frame, **roles)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"x,a,r\n", "no rows"),
        (b"x,a,r\n1,2,3\n1,5,2,3\n2,2,3\n", "'1,5,2' has more cells"),
        (b"x,a, x\n1,2,3\n", "both named 'x'"),
        (b"x,a,r\n" + b"".join(b"%d kg,%d,0\n" % (n, n) for n in range(99)), "labels, such as"),
        (b"a,r," + b",".join(b"x%d" % n for n in range(3_000)), "2,000 columns"),
        (bytes(range(256)) * 9, "not text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_rejects_malformed_files(content, message, tmp_path):
    (tmp_path / "log.csv").write_bytes(content)
    with pytest.raises(endorl.EndorlError, match=message):
        read_source(tmp_path / "log.csv", **PROCESS_ROLES)


def test_columns_that_only_resemble_clocks_neither_split_nor_sort_episodes():
    table = (
        PROCESS_TABLE.drop("Zeit").rename({"flow": "t"}).with_columns(e=RNG.integers(3, size=60))
    )
    dates = {
        "due": pl.datetime(2024, 1, 1) + pl.duration(seconds=pl.col("t") * 99),
        "day": pl.date(2024, 1, 1),
    }
    dataset = read_source(table.with_row_index().with_columns(**dates), terminated=None)
    assert (dataset.observations.names[1], dataset.first.sum()) == ("t", 3)
    shuffled = table.with_columns(time=pl.int_range(60) / 10).sample(60, shuffle=True, seed=0)
    np.testing.assert_allclose(read_source(shuffled, **PROCESS_ROLES).reward, PROCESS_TABLE["r"])


def test_reward_inputs_are_the_signals_and_actions_of_an_expression():
    dataset = read_source(PROCESS_TABLE, **PROCESS_ROLES, reward="r - FLOW * a", ignore=("r",))
    assert dataset.reward_inputs == ("flow", "a")
    assert read_source(PROCESS_TABLE, **PROCESS_ROLES).reward_inputs == ()


def test_subsampling_preserves_sentinel_and_gap_masks():
    rng, index = np.random.default_rng(0), np.arange(4_096)
    table = pl.DataFrame(
        {
            "time": index + 50 * (index >= 100),
            "e": index // 2_000,
            "x": np.where(index % 9 == 4, 65535, rng.integers(4_000, size=len(index))),
            "a": rng.normal(size=len(index)),
            "r": index,
        }
    )
    dataset = read_source(table, terminated=None)
    assert np.flatnonzero(dataset.after_gap).tolist() == [100]
    assert dataset.notes.columns[2].code == 65535
    assert any("'x' holds 65535 in 455 rows" in warning for warning in dataset.notes.warnings)
    sample = dataset.subsample_rows(1_024)
    np.testing.assert_array_equal(sample.is_coded[:, 0], sample.reward % 9 == 4)
    np.testing.assert_array_equal(sample.is_coded, np.isnan(sample.obs))
    np.testing.assert_array_equal(sample.after_gap, sample.first & (sample.reward % 2_000 != 0))
