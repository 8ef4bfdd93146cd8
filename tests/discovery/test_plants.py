"""Identification under feedback, against the known transfer functions of a heater."""

import json

import numpy as np
import plant_logs
import polars as pl
import pytest
from plant_logs import ROLES, simulate_heater
from scipy.signal import lfilter

import endorl
from endorl.discovery.identification.dead_time import estimate_dead_times

VERDICTS = dict.fromkeys(["target", "temp", "element", "draft"], "keep")
VERDICTS |= dict.fromkeys(["wall", "humidity"], "drop")


def discover_heater(table, **settings):
    return endorl.discover(table, progress=False, **ROLES | settings)


def get_verdicts(relevance):
    return {signal.name: signal.verdict for signal in relevance.signals}


def get_response(relevance, source, target="temp"):
    (response,) = (x for x in relevance.responses if (x.source, x.target) == (source, target))
    return response


@pytest.fixture(scope="module")
def heater_relevance():
    return discover_heater(simulate_heater(), setpoint="target")


def test_set_point_changes_identify_the_plant(heater_relevance):
    assert get_verdicts(heater_relevance) == VERDICTS
    assert [x.controllable for x in heater_relevance.signals] == [
        False,
        True,
        True,
        False,
        True,
        False,
    ]
    (excitation,) = heater_relevance.excitation
    assert (set(excitation.reads), excitation.sources) == ({"target", "temp"}, ("set point",))
    assert all(x.holds_in_halves for x in heater_relevance.signals)
    assert not heater_relevance.test_plan


@pytest.mark.parametrize(
    ("source", "gain", "dead_time"),
    [
        ("power", plant_logs.POWER_GAIN, plant_logs.POWER_DEAD_TIME),
        ("draft", plant_logs.DRAFT_GAIN, plant_logs.DRAFT_DEAD_TIME),
    ],
)
def test_responses_match_the_transfer_functions(heater_relevance, source, gain, dead_time):
    response = get_response(heater_relevance, source)
    assert response.gain_low < gain < response.gain_high
    assert response.gain_high - response.gain_low < 0.25 * abs(gain)
    assert response.dead_time == dead_time
    drive = lfilter([0.5], [1, -0.5], np.ones(500)) if source == "power" else np.ones(500)
    expected = lfilter(np.append(np.zeros(dead_time + 1), gain / 12), [1, -11 / 12], drive)
    np.testing.assert_allclose(response.step, expected[list(response.rows)], atol=0.08 * abs(gain))


def test_held_out_simulations_beat_the_naive_forecast(heater_relevance):
    validation = next(x for x in heater_relevance.validations if x.signal == "temp")
    assert 0.1 < validation.error < 0.5 * validation.naive_error
    logged = simulate_heater()["temp"].gather(validation.rows)
    np.testing.assert_allclose(validation.logged, logged, atol=2e-3)


def test_responses_are_in_the_units_of_the_log(heater_relevance, tmp_path):
    table = simulate_heater().with_columns(
        pl.col("power") / 100, pl.col("temp", "target") * 1.8 + 32
    )
    discover_heater(table, setpoint="target", out=tmp_path)
    responses = json.loads((tmp_path / "signals.json").read_text())["responses"]
    (gain,) = (x["gain"] for x in responses if (x["source"], x["target"]) == ("power", "temp"))
    assert gain == pytest.approx(180 * get_response(heater_relevance, "power").gain, rel=0.01)
    assert get_response(endorl.load(tmp_path), "power").gain == gain


def test_an_undeclared_set_point_is_named_and_not_used():
    relevance = discover_heater(simulate_heater(row_count=2_000))
    assert "add --setpoint 'target'" in relevance.notes.warnings[-1]
    assert {x.controllable for x in relevance.signals} == {None}
    assert "drop" not in get_verdicts(relevance).values()
    assert not relevance.responses


@pytest.mark.parametrize("logger_noise", [0, 0.3])
def test_a_proportional_law_gives_no_claim(logger_noise):
    relevance = discover_heater(simulate_heater(has_steps=False, logger_noise=logger_noise))
    assert relevance.excitation[0].deficiency
    assert {x.controllable for x in relevance.signals} == {None}
    assert not relevance.responses


def test_the_planned_test_settles_every_signal(tmp_path):
    discover_heater(simulate_heater(has_steps=False), setpoint="target", out=tmp_path)
    offsets = pl.read_csv(tmp_path / "test_plan.csv")["add to power"].to_numpy()
    table = simulate_heater(1, len(offsets), has_steps=False, offsets=offsets)
    assert get_verdicts(discover_heater(table, setpoint="target")) == VERDICTS


def test_a_closed_loop_hides_only_its_own_signals():
    other = simulate_heater(2, has_steps=False).select(
        pl.col("power", "temp", "element").name.suffix("2")
    )
    table = simulate_heater().hstack(other)
    relevance = discover_heater(table, action=["power", "power2"], setpoint="target")
    assert get_verdicts(relevance) == VERDICTS | {"temp2": "unsure", "element2": "unsure"}
    assert [test.action for test in relevance.test_plan] == ["power2"]
    assert get_response(relevance, "power").gain == pytest.approx(plant_logs.POWER_GAIN, rel=0.1)


def test_a_set_point_may_be_the_action():
    relevance = discover_heater(simulate_heater(), action="target")
    assert {"power", "element", "temp", "draft"} <= set(relevance.keep)
    assert get_verdicts(relevance)["humidity"] == "drop"
    assert get_response(relevance, "target").gain == pytest.approx(1, rel=0.02)


@pytest.mark.parametrize("has_steps", [True, False])
def test_an_upstream_loop_that_is_not_an_action_is_retained(has_steps):
    upstream = simulate_heater(4, has_steps=has_steps).select(pl.all().name.suffix("2"))
    rng = np.random.default_rng(5)
    power = np.repeat(rng.standard_normal(upstream.height // 10), 10)
    temp = lfilter([0, 0.2], [1, -0.8], power + upstream["temp2"] - 20)
    table = upstream.with_columns(power=power, temp=temp + 0.1 * rng.standard_normal(len(temp)))
    retained = set(discover_heater(table, reward="-abs(temp)").keep)
    assert {"temp2", "power2", "element2", "draft2"} <= retained
    assert "humidity2" not in retained


def test_a_multisine_is_not_feedback():
    rng, rows = np.random.default_rng(0), np.arange(3_000)
    power = sum(np.sin(2 * np.pi * (rng.random() + rows * x / 3_000)) for x in range(3, 120, 4))
    temp = lfilter([0, 0.1], [1, -0.9], power) + 0.05 * rng.standard_normal(len(rows))
    relevance = discover_heater(pl.DataFrame({"power": power, "temp": temp}), reward="-abs(temp)")
    assert relevance.excitation[0].sources == ("open loop",)
    assert get_response(relevance, "power").gain == pytest.approx(1, rel=0.05)


def test_a_tag_that_shares_a_cause_with_a_disturbance_leaves_its_gain_unchanged():
    table = simulate_heater()
    own_part = plant_logs.sample_drift(np.random.default_rng(6), 40, table.height)
    relevance = discover_heater(
        table.with_columns(wind=pl.col("draft") + own_part), setpoint="target"
    )
    assert get_verdicts(relevance) == VERDICTS | {"wind": "drop"}
    assert get_response(relevance, "draft").gain == pytest.approx(plant_logs.DRAFT_GAIN, rel=0.1)


def test_the_gain_of_a_saturating_valve_is_its_slope_at_the_operating_point():
    rng = np.random.default_rng(7)
    power = np.repeat(rng.uniform(-1.3, 1.3, 400), 15)
    temp = lfilter([0, 0.1], [1, -0.9], np.tanh(power)) + 0.03 * rng.standard_normal(len(power))
    relevance = discover_heater(pl.DataFrame({"power": power, "temp": temp}), reward="-abs(temp)")
    response, mean_slope = get_response(relevance, "power"), np.polyfit(power, np.tanh(power), 1)[0]
    assert response.gain == pytest.approx(1, abs=0.07)
    assert response.gain_low < mean_slope < 0.8


def test_an_integrator_has_a_dead_time_and_no_gain():
    response = get_response(discover_heater(simulate_heater(leak=0), setpoint="target"), "power")
    assert (response.gain, response.dead_time) == (None, plant_logs.POWER_DEAD_TIME)


def test_a_cause_in_one_half_of_the_log_is_flagged():
    rng, table = np.random.default_rng(3), simulate_heater()
    leak = plant_logs.sample_drift(rng, 5, table.height)
    effect = lfilter(
        [0, 0.2], [1, -0.8], leak * (np.arange(table.height) < table.height // 2 - 200)
    )
    relevance = discover_heater(
        table.with_columns(pl.col("temp") + effect, leak=leak), setpoint="target"
    )
    assert (relevance.signals[-1].verdict, relevance.signals[-1].holds_in_halves) == ("keep", False)


@pytest.mark.parametrize("dead_time", [0, 5, 40])
@pytest.mark.parametrize("poles", [(0.9, 0), (0.95, 0.8), (0.3, 0)])
def test_dead_times_of_exact_responses(dead_time, poles):
    response = lfilter(np.append(np.zeros(dead_time + 1), -1), np.poly(poles), np.ones(200))
    assert estimate_dead_times(response[None], np.full(200, 1e-3)).tolist() == [dead_time]


def test_an_action_cannot_be_its_own_set_point():
    with pytest.raises(endorl.EndorlError, match="as action and as set point"):
        discover_heater(simulate_heater(row_count=300), setpoint="power")
