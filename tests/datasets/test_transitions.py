import numpy as np
import polars as pl
import pytest

import endorl
from endorl.datasets.table.builder import read_table
from endorl.datasets.table.config import TableConfig

RNG = np.random.default_rng(0)
# Three episodes of five steps. The second terminates, and the others reach a time limit.
STATES = RNG.normal(size=(3, 6))
INDEX = np.arange(15)
STEPS = pl.DataFrame(
    {
        "x": STATES[:, :-1].ravel(),
        "next_x": STATES[:, 1:].ravel(),
        "a": RNG.normal(size=15),
        "r": RNG.normal(size=15),
        "done": INDEX == 9,
        "timeouts": np.isin(INDEX, (4, 14)),
    }
)
FLAGS = {"terminated": "done", "truncated": "timeouts"}


def read_source(table, **settings):
    return read_table(table, TableConfig(action=("a",), reward="r", **settings))


def list_episodes(dataset):
    rows = np.column_stack(
        [dataset.obs + dataset.observations.origin, dataset.reward, dataset.terminated]
    )
    episodes = np.split(np.nan_to_num(rows, nan=-9), np.flatnonzero(dataset.first)[1:])
    return np.array(sorted(episodes, key=lambda episode: episode[0, 0]))


def get_expected_episodes(start=0):
    rewards, flags = (STEPS[name].to_numpy().reshape(3, 5) for name in ("r", "done"))
    padding = (0, 0), (0, 1)
    columns = STATES, np.pad(rewards, padding, constant_values=-9), np.pad(flags, padding)
    return np.stack(columns, axis=-1)[np.argsort(STATES[:, start]), start:]


def test_a_truncation_ends_an_episode_without_terminating_it():
    dataset = read_source(STEPS.drop("next_x"), **FLAGS)
    assert dataset.observations.names == ("x",)
    assert np.flatnonzero(dataset.first).tolist() == [0, 5, 10]
    assert np.flatnonzero(dataset.terminated).tolist() == [9]
    assert not dataset.after_gap.any()


def test_error_for_an_undeclared_done_flag_names_its_option():
    table = STEPS.drop("next_x")
    with pytest.raises(endorl.EndorlError, match="--truncated 'timeouts'"):
        read_source(table, terminated="done")
    with pytest.raises(endorl.EndorlError, match="--terminated 'done'"):
        read_source(table, truncated="timeouts")
    as_signal = read_source(table, terminated="done", categorical=("timeouts",))
    assert as_signal.observations.names == ("x", "timeouts")
    redundant = read_source(table.with_columns(e=INDEX // 5), terminated="done", episode="e")
    assert redundant.observations.names == ("x",)


@pytest.mark.parametrize("order", [INDEX, INDEX[::-1], RNG.permutation(15)])
@pytest.mark.parametrize("name", ["next_x", "x_next", "X'"])
def test_transitions_in_any_order_are_chained(order, name):
    dataset = read_source(STEPS[order.tolist()].rename({"next_x": name}), **FLAGS)
    np.testing.assert_allclose(list_episodes(dataset), get_expected_episodes(), atol=1e-6)


def test_shuffled_transitions_between_repeated_states_stay_separate():
    states = RNG.choice(["low", "high"], size=(2, 15))
    dataset = read_source(STEPS.with_columns(x=states[0], next_x=states[1]), **FLAGS)
    steps = np.flatnonzero(dataset.is_complete)
    np.testing.assert_array_equal(
        [dataset.obs[steps, 0], dataset.obs[steps + 1, 0]], states == "low"
    )


def test_a_forecast_stays_a_signal():
    table = STEPS.with_columns(y=RNG.normal(size=15))
    assert read_source(table, **FLAGS).observations.names == ("x", "next_x", "y")
    assert read_source(STEPS, **FLAGS, pair_next=False).observations.names == ("x", "next_x")
    with pytest.raises(endorl.EndorlError, match="--no-pair-next"):
        read_source(table.with_columns(next_y=pl.col("y") / 2, z=pl.col("x") ** 2), **FLAGS)


def test_post_step_observations_are_paired_with_the_next_action():
    dataset = read_source(STEPS.drop("x"), **FLAGS, post_step=True)
    np.testing.assert_allclose(list_episodes(dataset), get_expected_episodes(start=1), atol=1e-6)


def test_a_post_step_episode_may_start_with_its_initial_observation():
    steps = STEPS.drop("x").iter_slices(5)
    resets = pl.DataFrame({"next_x": STATES[:, 0]}).iter_slices(1)
    table = pl.concat([x for pair in zip(resets, steps, strict=True) for x in pair], how="diagonal")
    dataset = read_source(table, **FLAGS, post_step=True)
    np.testing.assert_allclose(list_episodes(dataset), get_expected_episodes(), atol=1e-6)


def test_rows_may_be_newest_first():
    table = STEPS.drop("next_x")
    dataset, expected = (
        read_source(table.reverse(), **FLAGS, newest_first=True),
        read_source(table, **FLAGS),
    )
    np.testing.assert_allclose(list_episodes(dataset), list_episodes(expected), atol=1e-6)
