"""One mechanism for each test, in a log whose truth is known."""

import numpy as np
import polars as pl
import pytest
from scipy.signal import lfilter

import endorl

ROW_COUNT = 6_000


def sample_ar1(rng, correlation, shape=ROW_COUNT):
    return lfilter([(1 - correlation**2) ** 0.5], [1, -correlation], rng.standard_normal(shape))


def integrate(drive, pole=0.7):
    """Row t + 1 responds to the drive in row t."""
    return lfilter([0, 1], [1, -pole], drive)


def delay(values, lag):
    return np.concatenate([np.zeros(lag), values[:-lag]])


def discover(columns, reward="r", **settings):
    relevance = endorl.discover(
        pl.DataFrame(columns), action="a", reward=reward, progress=False, **settings
    )
    return relevance, {signal.name: signal for signal in relevance.signals}


@pytest.fixture
def rng():
    return np.random.default_rng(1)


@pytest.fixture
def base(rng):
    """A random action, a candidate cause and a distractor with the same distribution."""
    return {
        "a": rng.uniform(-1, 1, ROW_COUNT),
        "cause": sample_ar1(rng, 0.6),
        "other": sample_ar1(rng, 0.6),
    }


def add_plant(base, drive, rng):
    level = integrate(base["a"] + drive + 0.2 * rng.standard_normal(ROW_COUNT))
    return base | {"level": level, "r": -np.abs(level)}


@pytest.mark.parametrize("lag", [45, 700])
def test_a_cause_is_kept_at_any_delay(base, rng, lag):
    relevance, signals = discover(add_plant(base, 0.3 * delay(base["cause"], lag), rng))
    assert relevance.keep == ["cause", "level"]
    assert signals["cause"].verdict == "keep"


def test_a_late_effect_with_no_linear_or_quadratic_part_is_retained(base, rng):
    uniform = rng.uniform(-1, 1, ROW_COUNT)
    drive = lfilter(np.r_[np.zeros(3), np.ones(12)], [1], np.cos(2 * np.pi * uniform) * 0.05)
    assert discover(add_plant(base | {"cause": uniform}, drive, rng))[0].keep == ["cause", "level"]


def test_an_established_edge_is_kept_however_small(base):
    level = integrate(base["a"] + 1e-3 * base["cause"])
    _, signals = discover(base | {"level": level, "r": -np.abs(level)})
    assert signals["cause"].verdict == "keep"
    assert 0 < signals["cause"].evidence["affects_decision"].low < 0.01


def test_a_small_cost_beside_a_large_penalty_is_found(base, rng):
    limit = sample_ar1(rng, 0.8)
    reward = 0.5 * base["a"] * base["cause"] - 500 * (base["a"] > limit)
    relevance, _ = discover(base | {"limit": limit, "r": reward})
    assert relevance.keep == ["cause", "limit"]
    assert relevance.exogenous_reward.is_zero


def test_one_large_loss_retains_the_signal_that_was_extreme_at_it(base, rng):
    columns = add_plant(base, 0, rng)
    columns["r"][base["cause"].argmax()] -= 5_000
    assert discover(columns)[0].keep == ["cause", "level"]


def test_one_large_loss_that_no_signal_accounts_for_prevents_any_drop(base, rng):
    columns = add_plant(base, 0, rng)
    columns["r"][np.abs([base["cause"], base["other"], columns["level"]]).sum(0).argmin()] -= 5_000
    relevance, signals = discover(columns)
    assert not relevance.get_verdict_mask("drop").any()
    assert "large rewards" in signals["other"].reason


def test_a_signal_that_differs_in_two_rows_is_not_dropped(base, rng):
    flag = np.isin(np.arange(ROW_COUNT), [3_000, 3_001]) * 1.5
    relevance, signals = discover(add_plant(base | {"cause": flag}, 0, rng))
    assert relevance.keep == ["cause", "level"]
    assert signals["cause"].controllable is None


def test_an_informative_sentinel_value_is_tested(base, rng):
    is_coded = np.repeat(rng.random(ROW_COUNT // 5) < 0.15, 5)
    columns = add_plant(base, is_coded * base["a"], rng)
    relevance, _ = discover(columns | {"cause": np.where(is_coded, -9999, base["cause"])})
    assert relevance.keep == ["cause", "level"]
    assert any("-9999" in warning for warning in relevance.notes.warnings)


def test_imputed_values_create_no_edge_from_the_action(base, rng):
    columns = add_plant(base, 0.5 * base["cause"], rng)
    # The sensor fails whenever the action is high, and is held at its last value.
    recorded = np.where(delay(base["a"], 1) > -0.3, np.nan, base["cause"])
    signal = discover(columns | {"cause": recorded})[1]["cause"]
    assert signal.verdict != "drop"
    assert signal.controllable is not True


def test_sequences_too_short_for_a_late_effect_prevent_a_drop(base, rng):
    columns = add_plant(base, 0.5 * delay(base["cause"], 9), rng)
    rows = np.arange(ROW_COUNT)
    relevance, signals = discover(columns | {"time": rows + 50 * (rows // 6)})
    assert not relevance.get_verdict_mask("drop").any()
    assert "--max-delay" in signals["cause"].remedy


def test_the_inputs_of_a_reward_expression_are_kept_even_in_a_closed_loop(base, rng):
    columns = add_plant(base, 0, rng)
    columns["a"] = 0.3 * columns["level"]
    _, signals = discover(columns, reward="-abs(level - cause)", ignore="r")
    assert [signals[x].verdict for x in ("level", "cause", "other")] == ["keep", "keep", "unsure"]


def test_controllable_reason_states_its_assumption_unless_randomized(base, rng):
    columns = add_plant(base, 0, rng)
    relevance, signals = discover(columns)
    assert "nothing unrecorded" in signals["level"].reason
    assert "--randomized" in relevance.notes.warnings[0]
    relevance, signals = discover(columns, randomized=True)
    assert "unrecorded" not in signals["level"].reason + "".join(relevance.notes.warnings)


def test_signals_driven_by_a_set_point_are_never_reported_uncontrollable(rng):
    set_point = np.repeat(rng.normal(size=ROW_COUNT // 100), 100)
    level, valve = np.zeros((2, ROW_COUNT))
    for row in range(ROW_COUNT - 1):
        valve[row] = 3 * (set_point[row] - level[row])
        level[row + 1] = 0.95 * level[row] + 0.05 * valve[row] + 0.02 * rng.normal()
    relevance, signals = discover({"a": set_point, "valve": valve, "level": level}, "-abs(level)")
    assert False not in (signals["valve"].controllable, signals["level"].controllable)
    assert relevance.exogenous_reward.is_zero


def build_episodes(rng, length):
    shape = ROW_COUNT // length, length
    episode, age = np.indices(shape)
    return shape, {"e": episode.ravel(), "a": rng.uniform(-1, 1, ROW_COUNT)}, age.ravel()


def test_the_countdown_of_a_finite_horizon_is_kept(rng):
    shape, columns, age = build_episodes(rng, 20)
    stock = integrate(columns["a"].reshape(shape), 1).ravel()
    columns |= {"stock": stock, "left": 20 - age, "other": sample_ar1(rng, 0.6), "over": age == 19}
    relevance, signals = discover(columns | {"r": -np.abs(stock)}, episode="e", terminated="over")
    assert relevance.keep == ["stock", "left"]
    assert (signals["left"].verdict, signals["left"].controllable) == ("keep", False)
    assert relevance.time_limit == 20


def test_replayed_series_are_one_sample_and_not_many(rng):
    shape, columns, _ = build_episodes(rng, 150)
    series = {f"s{index}": np.tile(sample_ar1(rng, 0.9, 150), shape[0]) for index in range(6)}
    relevance, _ = discover(columns | series | {"r": columns["a"] * series["s0"]}, episode="e")
    assert relevance.keep == ["s0"]


def test_a_process_that_restarts_with_each_episode_is_not_controllable(rng):
    shape, columns, age = build_episodes(rng, 30)
    level = integrate(columns["a"].reshape(shape), 1).ravel()
    # Its variance and its mean grow with the episode's age, as the magnitude of the level does.
    neighbour = integrate((age * (0.05 + rng.standard_normal(ROW_COUNT))).reshape(shape), 0.8)
    columns |= {"level": level, "neighbour": neighbour.ravel(), "r": -np.abs(level)}
    signal = discover(columns, episode="e")[1]["neighbour"]
    assert (signal.controllable, signal.verdict) == (False, "drop")


def test_min_effect_and_significance_control_a_drop(base, rng):
    columns = add_plant(base, 0, rng)
    assert discover(columns)[0].keep == ["level"]
    assert not discover(columns, min_effect=0.005)[0].get_verdict_mask("drop").any()
    weak_columns = add_plant(base, 0.015 * base["cause"], rng)
    assert "cause" in discover(weak_columns)[0].keep
    assert "cause" not in discover(weak_columns, significance=1e-12)[0].keep
    with pytest.raises(endorl.EndorlError, match="significance"):
        discover(columns, significance=0)


def test_an_effect_in_a_region_that_few_steps_reached_is_found(base, rng):
    columns = add_plant(base, 0, rng)
    is_inside = np.arange(ROW_COUNT) // 70 == 40
    columns["r"] += 12 * is_inside * np.sign(base["a"] * base["cause"])
    assert discover(columns)[0].keep == ["cause", "level"]


def test_a_late_interaction_is_retained_under_feedback(base, rng):
    action = 0.8 * base["cause"] + 0.25 * rng.standard_normal(ROW_COUNT)
    payout = lfilter(np.r_[np.zeros(25), np.ones(3)], [1], (1 + action) * (1 + base["cause"]))
    reward = payout - action**2 + rng.standard_normal(ROW_COUNT)
    assert discover(base | {"a": action, "r": reward})[0].keep == ["cause"]


def test_a_small_late_term_leaves_an_additive_signal_droppable(base, rng):
    columns = add_plant(base, 0, rng)
    columns["r"] += (
        0.05 * delay(columns["level"], 3) + base["cause"] + 0.1 * delay(base["cause"], 1)
    )
    assert discover(columns, check_reward=False)[0].keep == ["level"]


def test_a_signal_that_only_scales_the_noise_of_the_plant_is_retained(base, rng):
    noise = 0.3 * base["a"] * (1 + np.tanh(base["cause"])) * rng.standard_normal(ROW_COUNT)
    assert discover(add_plant(base, noise, rng))[0].keep == ["cause", "level"]


def test_two_odometers_that_matter_only_by_their_gap_are_kept(base, rng):
    shape, columns, _ = build_episodes(rng, 100)
    leader = np.cumsum(1 + 0.1 * rng.standard_normal(shape), axis=1).ravel()
    gap, level = 0.2 * rng.standard_normal(ROW_COUNT), integrate(columns["a"])
    columns |= {"leader": leader, "follower": leader - gap, "level": level, "other": base["cause"]}
    columns["r"] = -np.abs(level - 3 * np.abs(gap)) + 0.2 * rng.standard_normal(ROW_COUNT)
    assert discover(columns, episode="e")[0].keep == ["leader", "follower", "level"]


@pytest.mark.parametrize(("is_shared", "expected"), [(True, "unsure"), (False, "drop")])
def test_signal_that_shares_unmodelled_impacts_is_not_dropped(base, rng, is_shared, expected):
    contacts = rng.random((2, ROW_COUNT)) < 0.2
    impacts = contacts[[0, 0 if is_shared else 1]] * rng.standard_normal((2, ROW_COUNT))
    columns = add_plant(base, impacts[0], rng) | {"joint": integrate(base["a"] + impacts[1])}
    _, signals = discover(columns)
    assert signals["joint"].verdict == expected
    assert ("unmodelled mechanism" in signals["joint"].reason) == is_shared
