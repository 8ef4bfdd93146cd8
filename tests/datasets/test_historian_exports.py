"""Tags with clocks of their own, values logged on change, and tables without one plain header."""

from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest

import endorl
from endorl.datasets.table.builder import read_table
from endorl.datasets.table.config import TableConfig

ROW_COUNT = 600
RNG, ROWS = np.random.default_rng(0), np.arange(ROW_COUNT)
TABLE = pl.DataFrame(
    {
        "time": [datetime(2024, 3, 1) + timedelta(minutes=int(row)) for row in ROWS],
        "level": RNG.normal(size=ROW_COUNT).cumsum().round(3),
        "target": np.repeat([1.0, 4, 2, 5, 3, 6], [7, 200, 43, 150, 11, 189]),
        "flow": RNG.normal(size=ROW_COUNT).cumsum().round(3),
        "valve": RNG.normal(size=ROW_COUNT).cumsum().round(3),
    }
)
SIGNALS = ["level", "target", "flow"]


def read_frame(source, **settings):
    """Return the signals and the first action in the log's units, and the dataset."""
    dataset = read_table(source, TableConfig(**{"action": ("valve",)} | settings))
    frame = pl.DataFrame(dataset.obs + dataset.observations.origin, dataset.observations.names)
    valve = dataset.actions.to_logged_values(dataset.action)[:, 0]
    return frame.with_columns(valve=valve), dataset


def assert_equal_columns(frame, expected=TABLE):
    names = [*SIGNALS, "valve"]
    np.testing.assert_allclose(frame.select(names), expected.select(names), atol=1e-4)


def blank_unchanged(name):
    return pl.when(pl.col(name).diff().ne_missing(0)).then(name)


def test_blanks_of_a_column_that_is_written_on_change_hold_its_value():
    frame, dataset = read_frame(
        TABLE.with_columns(blank_unchanged("target")), reward="level - target"
    )
    assert_equal_columns(frame)
    np.testing.assert_allclose(dataset.reward, TABLE["level"] - TABLE["target"])
    assert "'target'" in dataset.notes.warnings[0]
    assert dataset.notes.row_seconds == 60


def test_a_slow_tag_holds_until_its_next_sample_is_overdue():
    is_sampled = (ROWS % 4 == 0) & ((ROWS < 400) | (ROWS > 500))
    frame, _ = read_frame(TABLE.with_columns(pl.when(pl.Series(is_sampled)).then("flow")))
    np.testing.assert_allclose(
        frame["flow"][:400], TABLE["flow"][:400:4].to_numpy().repeat(4), atol=1e-4
    )
    assert frame["flow"][410:500].is_nan().all()


def test_cells_that_are_missing_at_random_stay_missing():
    is_present = RNG.random(ROW_COUNT) < 0.3
    frame, _ = read_frame(TABLE.with_columns(pl.when(pl.Series(is_present)).then("flow")))
    np.testing.assert_array_equal(frame["flow"].is_not_nan(), is_present)


@pytest.mark.parametrize("is_persistent", [True, False])
def test_rows_by_exception_are_resampled_only_under_a_slow_action(is_persistent):
    is_written = (np.random.default_rng(1).random(ROW_COUNT) < 0.6) | (ROWS % 599 == 0)
    table = TABLE if is_persistent else TABLE.with_columns(pl.col("valve").shuffle(0))
    frame, dataset = read_frame(table.filter(is_written))
    if is_persistent:
        assert_equal_columns(frame, TABLE[np.maximum.accumulate(ROWS * is_written)])
        np.testing.assert_array_equal(dataset.is_filled, ~is_written)
    assert (dataset.first.sum() == 1) == is_persistent


def test_an_event_between_two_rows_does_not_split_the_sequence():
    events = pl.DataFrame({"time": [datetime(2024, 3, 1, 2, 0, 15)], "target": [4.0]})
    frame, dataset = read_frame(pl.concat([TABLE, events], how="diagonal").sort("time"))
    assert_equal_columns(frame)
    assert dataset.first.sum() == 1


def create_records():
    """Return `TABLE` in long format, with jitter in every time and the target only on change."""
    records = TABLE.with_columns(blank_unchanged("target")).unpivot(index="time").drop_nulls()
    jitter = pl.Series(np.random.default_rng(2).integers(-4_000, 4_000, records.height))
    return records.with_columns(pl.col("time") + pl.duration(milliseconds=jitter))


def test_tags_with_times_of_their_own_are_put_on_one_grid(tmp_path):
    is_renamed = (pl.col("variable") == "flow") & (pl.col("time").dt.hour() == 3)
    tag = pl.when(is_renamed).then(pl.lit("FLOW")).otherwise("variable")
    records = create_records().with_columns(
        variable=tag, remark=pl.when(is_renamed).then(pl.lit("new"))
    )
    records.sort("time").write_csv(tmp_path / "log.csv")
    frame, dataset = read_frame(tmp_path / "log.csv")
    assert_equal_columns(frame)
    assert "resampled every 60" in dataset.notes.summary


def test_a_bad_record_and_an_outage_are_not_held_over():
    minute = (pl.col("time") - datetime(2024, 3, 1)).dt.total_seconds() / 60
    is_bad = (pl.col("variable") == "target") & minute.is_between(240, 260)
    records = create_records().with_columns(quality=pl.when(is_bad).then(0).otherwise(192))
    frame, dataset = read_frame(records.filter(~minute.is_between(449.5, 549.5)))
    assert np.flatnonzero(frame["target"].is_nan()).tolist() == list(range(250, 400))
    assert np.flatnonzero(dataset.first).tolist() == [0, 450]


@pytest.mark.parametrize("names_column", [True, False])
def test_each_tag_may_have_a_file_of_its_own(names_column, tmp_path):
    for (tag,), records in create_records().group_by("variable"):
        columns = records.select("time", pl.col("value").alias(tag if names_column else "value"))
        columns.write_csv(tmp_path / f"{tag}.csv")
    assert_equal_columns(read_frame(tmp_path)[0])


def test_a_long_table_of_several_units_is_rejected():
    records = TABLE.unpivot(index="time")
    with pytest.raises(endorl.EndorlError, match="do not identify one row"):
        read_frame(pl.concat([records, records.with_columns(pl.col("value") + 1)]))


def test_a_header_of_two_levels_names_values_and_their_quality(tmp_path):
    table = TABLE.select(
        pl.exclude("valve"), pl.Series("quality", np.where(ROWS == 9, "Bad", "Good")), "valve"
    )
    header = "time,level,target,flow,flow,valve\n,Value,Value,Value,Quality,Value\n"
    (tmp_path / "log.csv").write_text(header + table.write_csv(include_header=False))
    expected = TABLE.with_columns(pl.when(pl.Series(ROWS != 9)).then("flow"))
    assert_equal_columns(read_frame(tmp_path / "log.csv")[0], expected)


def test_columns_without_a_header_are_named_by_position(tmp_path):
    TABLE.write_csv(tmp_path / "log.csv", include_header=False)
    with pytest.raises(endorl.EndorlError, match=r"no header.*--action 'column 5'"):
        read_frame(tmp_path / "log.csv")
    frame, _ = read_frame(tmp_path / "log.csv", action=("column 5",))
    np.testing.assert_allclose(frame, TABLE.drop("time"), atol=1e-4)


@pytest.mark.parametrize("suffix", ["npz", "hdf5"])
def test_named_arrays_become_columns(suffix, tmp_path):
    arrays = {"observations": TABLE[SIGNALS].to_numpy(), "actions": TABLE[["valve"]].to_numpy()}
    arrays |= {"rewards": -np.abs(TABLE["level"].to_numpy()), "timeouts": ROWS % 200 == 199}
    path = tmp_path / f"log.{suffix}"
    if suffix == "npz":
        np.savez(path, **arrays)
    else:
        with pytest.importorskip("h5py").File(path, "w") as file:
            file.update(arrays | {"infos/qpos": ROWS})
    frame, dataset = read_frame(path, action=("actions",), reward="rewards", truncated="timeouts")
    np.testing.assert_allclose(frame, TABLE.drop("time"), atol=1e-4)
    assert np.flatnonzero(dataset.first).tolist() == [0, 200, 400]


def test_an_archive_of_objects_is_not_unpickled(tmp_path):
    np.savez(tmp_path / "log.npz", valve=np.array([{}, {}]))
    with pytest.raises(endorl.EndorlError, match="plain arrays"):
        read_frame(tmp_path / "log.npz")
