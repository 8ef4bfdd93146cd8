import numpy as np
import polars as pl
import pytest

import endorl
from endorl.config import DiscoverConfig, FitConfig
from endorl.training.log_discovery import load_offline_dataset

SIGNALS = ("speed", "slope")


def simulate_vehicle(*, kp=0.0, kd=0.0, dither=1.0, gain=0.5, dead_time=0, persistence=0.9, seed=0):
    """A vehicle on a slope, whose throttle is a PD controller's output plus noise."""
    rng, row_count = np.random.default_rng(seed), 2_500
    speed, slope, throttle = np.zeros((3, row_count + 1))
    for t, noise in enumerate(rng.normal(size=(row_count, 3))):
        throttle[t] = -kp * speed[t] - kd * (speed[t] - speed[t - 1]) + dither * noise[0]
        force = gain * throttle[t - dead_time] - 0.1 * slope[t]
        speed[t + 1] = persistence * speed[t] + force + 0.3 * noise[1]
        slope[t + 1] = persistence * slope[t] + 0.3 * noise[2]
    return pl.DataFrame({"speed": speed, "slope": slope, "throttle": throttle})[:-1]


def load_dataset(table, config_class=DiscoverConfig, **settings):
    return load_offline_dataset(table, config_class(action=("throttle",), **settings))


def shuffle_rows(table):
    return table.sample(fraction=1, shuffle=True, seed=0)


def to_post_step_rows(table):
    return table.with_columns(pl.col(SIGNALS).shift(-1))[:-1]


@pytest.mark.parametrize(
    "parameters",
    [
        {},
        {"kp": 0.5, "dither": 0},
        {"kp": 0.5, "dither": 0.2},
        {"kp": 0.3, "kd": 0.5, "dither": 0},
        {"kp": 0.3, "kd": 1, "dither": 0.3, "gain": 0.01},
        {"kp": 0.1, "kd": 0.3, "dither": 0.1, "gain": 0.1, "dead_time": 10},
        {"kp": 0.5, "gain": 0},
        {"dead_time": 25, "persistence": 0},
    ],
    ids=str,
)
def test_valid_logs_are_accepted(parameters):
    assert load_dataset(simulate_vehicle(**parameters)).observations.names == SIGNALS


@pytest.mark.parametrize("config_class", [DiscoverConfig, FitConfig])
def test_shuffled_rows_are_rejected(config_class):
    with pytest.raises(endorl.EndorlError, match="random order"):
        load_dataset(shuffle_rows(simulate_vehicle()), config_class)


def test_neither_an_index_nor_episode_means_hide_a_shuffle():
    episode = pl.int_range(pl.len()) // 10
    table = simulate_vehicle().with_columns(episode=episode, goal=episode.cast(float).sin())
    with pytest.raises(endorl.EndorlError, match="random order"):
        load_dataset(shuffle_rows(table).with_row_index(), episode="episode")


def test_independent_trials_need_times_or_the_override():
    table = simulate_vehicle(gain=0, persistence=0).drop("slope")
    with pytest.raises(endorl.EndorlError, match="bandit, add --no-check-order"):
        load_dataset(table)
    assert not load_dataset(table, check_order=False).notes.warnings
    assert not load_dataset(table.with_row_index("time")).notes.warnings


@pytest.mark.parametrize("kp", [0, 0.5])
def test_post_step_rows_are_rejected_unless_declared(kp):
    table = simulate_vehicle(kp=kp)
    with pytest.raises(endorl.EndorlError, match="add --post-step"):
        load_dataset(to_post_step_rows(table))
    dataset = load_dataset(to_post_step_rows(table), post_step=True)
    observations = dataset.obs + dataset.observations.origin
    np.testing.assert_allclose(observations, table[SIGNALS][1:], atol=1e-5)
    assert np.corrcoef(dataset.action[:-1, 0], table["throttle"][1:-1])[0, 1] == pytest.approx(1)


def test_newest_first_rows_are_rejected_unless_declared():
    table = simulate_vehicle()
    with pytest.raises(endorl.EndorlError, match="Add --newest-first"):
        load_dataset(table.reverse())
    np.testing.assert_array_equal(
        load_dataset(table.reverse(), newest_first=True).action, load_dataset(table).action
    )


def test_a_wide_table_with_missing_cells_is_still_checked():
    rng, table = np.random.default_rng(1), to_post_step_rows(simulate_vehicle())
    noise = rng.normal(size=(len(table), 100))
    noise[:, :20][rng.random((len(table), 20)) < 0.1] = np.nan
    with pytest.raises(endorl.EndorlError, match="add --post-step"):
        load_dataset(pl.DataFrame(noise).hstack(table))


def test_shuffled_pairs_of_observations_give_the_original_rows():
    table = simulate_vehicle()
    pairs = table.with_columns(pl.col(SIGNALS).shift(-1).name.prefix("next_"))[:-1]
    dataset = load_dataset(shuffle_rows(pairs))
    np.testing.assert_allclose(dataset.obs + dataset.observations.origin, table[SIGNALS], atol=1e-5)
    assert dataset.first.sum() == 1
