import gzip
import lzma
from datetime import datetime, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xlsxwriter

import endorl
from endorl.datasets.load import is_offline_source
from endorl.datasets.table.builder import read_table
from endorl.datasets.table.config import TableConfig

RNG = np.random.default_rng(0)
ROW_COUNT = 48
TABLE = pl.DataFrame(
    {
        "time": [datetime(2024, 3, 1) + timedelta(hours=t + 5 * (t >= 30)) for t in range(48)],
        "level": RNG.normal(size=ROW_COUNT).round(4),
        "flow": RNG.normal(size=ROW_COUNT).round(4),
        "valve": RNG.normal(size=ROW_COUNT).round(4),
    }
)


def read_source(source, **settings):
    return read_table(source, TableConfig(**{"action": ("valve",)} | settings))


def get_signals(dataset):
    return dataset.obs + dataset.observations.origin


def assert_matches_table(dataset):
    assert dataset.observations.names == ("level", "flow")
    np.testing.assert_allclose(get_signals(dataset), TABLE["level", "flow"], atol=1e-5)
    np.testing.assert_allclose(dataset.action, read_source(TABLE).action)
    assert np.flatnonzero(dataset.first).tolist() == [0, 30]


def format_times(pattern):
    return pl.col("time").dt.strftime(pattern)


def write_with_daylight_saving():
    is_summer = pl.int_range(pl.len()) >= 10
    local = pl.col("time") + pl.duration(hours=is_summer.cast(int))
    zone = pl.when(is_summer).then(pl.lit(" EDT")).otherwise(pl.lit(" EST"))
    return TABLE.with_columns(local.dt.strftime("%d-%b-%y %I:%M:%S %p") + zone).write_csv()


def write_with_notes(*notes):
    header, *rows = TABLE.write_csv().splitlines()
    padded = [*notes, *[""] * ROW_COUNT]
    return "\n".join([f"{header},note", *map(",".join, zip(rows, padded, strict=False))])


LONG_TABLE = TABLE.unpivot(index="time", variable_name="tag")
FILES = {
    "log.csv.gz": lambda: gzip.compress(TABLE.write_csv().encode()),
    "log.jsonl.xz": lambda: lzma.compress(TABLE.write_ndjson().encode()),
    "log.jsonl": TABLE.write_ndjson,
    "spaces.txt": lambda: TABLE.write_csv(separator=" ").replace(" ", "   "),
    "zones.csv": write_with_daylight_saving,
    "descriptions.csv": lambda: TABLE.write_csv().replace(
        "\n", "\nTime,Tank 2,Feed,Inlet\n,m,l/s,%\n", 1
    ),
    "date and time.csv": lambda: (
        TABLE.with_columns(format_times("%H:%M"), day=format_times("%d/%m/%Y"))
        .reverse()
        .write_csv()
    ),
    "index and epoch.csv": lambda: (
        TABLE.select(pl.col("time").dt.epoch("s").alias("utc"), pl.exclude("time"))
        .with_row_index()
        .write_csv()
    ),
    "long by tag.csv": LONG_TABLE.write_csv,
    "long with trailing commas.csv": lambda: (
        TABLE.unpivot(["valve", "level", "flow"], index="time").write_csv().replace("\n", ",\n")
    ),
    "long by time.csv": lambda: (
        LONG_TABLE.sort("time", maintain_order=True)
        .with_columns(unit=pl.col("tag") + "s")
        .write_csv()
    ),
    "direction marks.csv": lambda: "\u200e" + TABLE.write_csv().replace(",", ",\u200e"),
}


@pytest.mark.parametrize("name", FILES)
def test_each_file_format_gives_the_same_dataset(name, tmp_path):
    content = FILES[name]()
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    assert is_offline_source(str(tmp_path / name))
    assert_matches_table(read_source(tmp_path / name))


@pytest.mark.parametrize(
    "notes",
    [
        ['5" pipe'],
        ['5" pipe', "", '6" pipe'],
        ['"5"" pipe"', '"quoted, with a comma"', ' "after, a space"', '"two\nlines"'],
        ['"unclosed'],
        ['"', "", '"'],
    ],
)
def test_quotes_lose_no_row(notes, tmp_path):
    (tmp_path / "log.csv").write_text(write_with_notes(*notes))
    assert_matches_table(read_source(tmp_path / "log.csv", ignore=("note",)))


def test_rejects_a_mixture_of_literal_and_delimiting_quotes(tmp_path):
    (tmp_path / "log.csv").write_text(write_with_notes('5" pipe', '"quoted, with a comma"'))
    with pytest.raises(endorl.EndorlError, match="quote every cell"):
        read_source(tmp_path / "log.csv", ignore=("note",))


def test_concatenates_several_files(tmp_path):
    paths = [tmp_path / f"part{number}.csv" for number in (1, 2, 10)]
    for path, rows in zip(paths, TABLE.iter_slices(16), strict=True):
        path.write_text(rows.write_csv().replace("\n", "\n,m,l/s,%\n", 1))
    (tmp_path / "README.txt").write_text("An export")
    for source in (str(tmp_path), str(tmp_path / "part*"), paths):
        assert is_offline_source(source)
        assert_matches_table(read_source(source))
    assert np.flatnonzero(read_source(paths, ignore=("time",)).first).tolist() == [0, 16, 32]
    TABLE.drop("flow").write_csv(paths[1])
    with pytest.raises(endorl.EndorlError, match="has the column 'flow'"):
        read_source(paths)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
@pytest.mark.parametrize("padding", [0, 30_000])
def test_symbols_are_decoded_wherever_they_first_occur(encoding, padding, tmp_path):
    text = "valve,unit,note\n" + f"0,K,{'x' * 40}\n" * padding + "1,°C,\n2,€,\n" * 200
    (tmp_path / "log.csv").write_bytes(text.encode(encoding))
    labels = read_source(tmp_path / "log.csv", ignore=("note",)).notes.columns[1].labels
    assert labels[-2:] == ("°C", "€")


@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        ("valve,x\n1,ü\n".encode() + "2,ü\n".encode("cp1252"), None),
        ("valve,x\n1,2\n".encode("utf-16-le"), None),
        ("valve,x\n1,ü\n".encode("cp1252"), "utf-8"),
        (b"valve,x\n1,2\n", "unknown"),
    ],
)
def test_undecodable_text_names_the_encoding_option(content, encoding, tmp_path):
    (tmp_path / "log.csv").write_bytes(content)
    with pytest.raises(endorl.EndorlError, match="--encoding"):
        read_source(tmp_path / "log.csv", encoding=encoding)


def test_a_workbook_keeps_small_values_beside_text_errors_and_durations(tmp_path):
    pressure = 1e-11 * TABLE["level"].to_numpy()
    with xlsxwriter.Workbook(tmp_path / "log.xlsx") as workbook:
        sheet, duration = workbook.add_worksheet(), workbook.add_format({"num_format": "[h]:mm"})
        sheet.write_column(0, 0, ["pressure", "mbar", "Bad", *pressure[1:]])
        sheet.write_column(0, 1, ["valve", "%", *TABLE["valve"]])
        sheet.write_column(0, 2, ["note", "", "start"])
        sheet.write_formula(3, 2, "=unknown()", None, "#NAME?")
        sheet.write_number(4, 2, 1.5, duration)
    signals = get_signals(read_source(tmp_path / "log.xlsx", ignore=("note",)))
    np.testing.assert_allclose(signals[:, 0], [np.nan, *pressure[1:]], atol=1e-16)


@pytest.mark.parametrize("source_type", ["csv", "parquet", "pandas"])
def test_column_names_are_not_expanded_as_patterns(source_type, tmp_path):
    source = pd.DataFrame(TABLE.to_dict(as_series=False)).set_axis(
        ["time", "^x$", "*", "^a$"], axis=1
    )
    if source_type != "pandas":
        frame, source = source, tmp_path / f"log.{source_type}"
        write = getattr(pl.DataFrame(frame.to_dict("list")), f"write_{source_type}")
        write(source)
    dataset = read_source(source, action=("^a$",), reward='"^x$" - "*"')
    assert (dataset.observations.names, dataset.action_names) == (("^x$", "*"), ("^a$",))
    assert dataset.reward_inputs == ("^x$", "*")
    np.testing.assert_allclose(dataset.reward, TABLE["level"] - TABLE["flow"])


def test_pandas_times_may_have_a_resolution_of_seconds():
    frame = pd.DataFrame(TABLE.to_dict(as_series=False)).astype({"time": "datetime64[s]"})
    assert_matches_table(read_source(frame))
    assert_matches_table(read_source(frame.assign(time=frame.time - frame.time[0])))


@pytest.mark.parametrize(("good", "bad"), [("Good", "Bad"), ("GOOD", "Uncertain"), (192, 0)])
def test_values_of_bad_quality_are_missing(good, bad):
    is_bad = np.arange(ROW_COUNT) % 10 == 3
    table = TABLE.with_columns(pl.Series("Flow.Quality", np.where(is_bad, bad, good)))
    dataset = read_source(table, reward="2 * flow")
    assert dataset.observations.names == ("level", "flow")
    np.testing.assert_array_equal(np.isnan(dataset.obs[:, 1]), is_bad)
    np.testing.assert_array_equal(np.isnan(dataset.reward), is_bad)


def test_a_tag_with_its_own_times_is_resampled():
    table = TABLE.with_columns(pl.col("flow").shift(-4), flow_time=pl.col("time").shift(-4))
    dataset = read_source(table.select("flow_time", pl.exclude("flow_time")))
    expected = np.where(np.arange(ROW_COUNT) < 4, np.nan, TABLE["flow"])
    np.testing.assert_allclose(get_signals(dataset)[:, 1], expected, atol=1e-5)
    assert np.flatnonzero(dataset.first).tolist() == [0, 30]


def test_spellings_of_a_label_are_one_category():
    modes = ["Arrêt", "Arre\u0302t", "ARRÊT ", "Arrêt", "auto", "Auto"] * 8
    dataset = read_source(TABLE.with_columns(mode=pl.Series(modes)), reward="mode = 'Auto'")
    assert dataset.notes.columns[-1].labels == ("Arrêt", "Auto")
    assert dataset.reward[:6].tolist() == dataset.obs[:6, -1].tolist() == [0, 0, 0, 0, 1, 1]


def test_a_run_directory_named_after_its_environment_is_not_a_log(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"step": 1}')
    assert is_offline_source(str(tmp_path))
    (tmp_path / "config.json").write_text("{}")
    assert not is_offline_source(str(tmp_path))
