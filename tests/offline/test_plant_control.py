"""`train` on the log of a plant, scored in the simulator that produced the log."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pytest
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation
from oven import (
    DRAFT_GAIN,
    GAIN,
    NAMES,
    ROLES,
    OvenEnv,
    control_proportionally,
    control_sluggishly,
    record_log,
    switch_late,
)

import endorl
from endorl.cli import main

pytestmark = pytest.mark.filterwarnings("ignore::endorl.OutOfRangeWarning")
ROW = {"temp": 179.0, "draft": 0.2, "target": 180.0}


def score_controller(predict, **options):
    return record_log(predict, 3_000, seed=1, **options)["reward"].mean()


def check_trained_oven(directory, log):
    agent = endorl.load(directory)
    stored = json.loads((directory / "offline_evaluation.json").read_text())
    rows = record_log(agent.predict, 3_000, seed=1)
    logged_reward = score_controller(control_sluggishly)
    improvement = rows["reward"].mean() - logged_reward
    assert (stored["verdict"], stored["method"], len(stored["estimators"])) == (
        "better",
        "model",
        2,
    )
    assert improvement > -0.5 * logged_reward
    assert stored["low"] < improvement < stored["high"] < 2 * stored["low"]
    assert agent.signals == ["temp", "draft", "target"]
    assert log["power"].min() <= rows["power"].min() and rows["power"].max() <= log["power"].max()
    assert rows["power"].diff().abs().max() <= log["power"].diff().abs().max() + 2e-3


def check_pid_settings(evaluation):
    (pid,) = evaluation.pid

    def run_documented_pid(row, state):
        filtered = state["filtered"] if state else np.array([row["temp"], row["draft"]])
        slope, draft_change = pid.filter_rate * ([row["temp"], row["draft"]] - filtered)
        error, (limits,) = row["target"] - row["temp"], evaluation.limits
        state = state or {"power": 50, "error": error, "slope": 0}
        change = error - state["error"] + error / pid.integral_time
        change = pid.gain * (change - pid.derivative_time * (slope - state["slope"]))
        change += pid.feed_forward["draft"] * draft_change
        power = state["power"] + np.clip(change, -limits.max_rate, limits.max_rate)
        power = np.clip(power, limits.low, limits.high)
        filtered = filtered + np.array([slope, draft_change])
        return [power], {"power": power, "error": error, "slope": slope, "filtered": filtered}

    improvement = score_controller(run_documented_pid) - score_controller(control_sluggishly)
    assert 0 < evaluation.pid_estimate.low < improvement < evaluation.pid_estimate.high
    assert pid.feed_forward["draft"] == pytest.approx(-DRAFT_GAIN / GAIN, rel=0.7)


def check_observation_forms(agent):
    expected, state = agent.predict(ROW)
    frame = pl.DataFrame([ROW, ROW | {"temp": 181.0}])
    for form in (np.array([179, 0.2, np.nan, 180]), pd.Series(ROW), ROW | {"unknown": "x"}):
        np.testing.assert_allclose(agent.predict(form)[0], expected)
    actions = agent.predict(frame)[0]
    assert actions.shape == (2, 1) and actions[0] == pytest.approx(expected)
    max_rate = agent.offline_evaluation.limits[0].max_rate
    for previous in (None, state):
        assert abs(agent.predict(ROW, previous, last_action=[54])[0] - 54) <= max_rate + 1e-4
    with pytest.raises(endorl.EndorlError, match="no column 'draft'"):
        agent.predict({"temp": 179, "target": 180})
    with pytest.raises(endorl.EndorlError, match="draft must be a number"):
        agent.predict(ROW | {"draft": "Bad"})
    with pytest.warns(endorl.OutOfRangeWarning, match="temp is outside"):
        agent.predict(ROW | {"temp": 250})
    assert agent.find_out_of_range(ROW | {"draft": 99, "humidity": 99}) == ["draft"]


def check_use_of_a_simulator(directory):
    def make_reversed_oven():
        space = spaces.Box(-np.inf, np.inf, (4,), float)
        return TransformObservation(OvenEnv(400), lambda obs: obs[::-1], space)

    offline = endorl.evaluate(directory, lambda: OvenEnv(400), episodes=4).returns
    named = endorl.evaluate(directory, make_reversed_oven, episodes=4, names=NAMES[::-1]).returns
    np.testing.assert_allclose(named, offline)
    assert offline.mean() / 400 > 0.5 * score_controller(control_sluggishly)
    with pytest.raises(endorl.EndorlError, match="no signal 'temp'"):
        endorl.evaluate(directory, "Pendulum-v1")
    settings = {"out": directory.with_name("tuned"), "progress": False}
    endorl.train(
        make_reversed_oven, init_from=directory, names=NAMES[::-1], steps=2_048, **settings
    )
    tuned = endorl.train(make_reversed_oven, resume=True, steps=3_072, **settings)
    returns = endorl.evaluate(settings["out"], make_reversed_oven, episodes=4).returns
    assert tuned.offline_evaluation is None and tuned.predict(ROW)[0].shape == (1,)
    assert returns.mean() != offline.mean() and returns.mean() > 1.15 * offline.mean()


def test_a_sluggish_loop_gets_a_better_controller_that_can_be_deployed(tmp_path, capsys):
    # One test, since workers would otherwise each repeat the training.
    log, directory = record_log(control_sluggishly, 6_000).drop("reward"), tmp_path / "run"
    log.write_csv(tmp_path / "oven.csv")
    flags = [x for name, value in ROLES.items() for x in (f"--{name}", value)]
    main(
        ["train", str(tmp_path / "oven.csv"), *flags, "--offline.updates=150", f"--out={directory}"]
    )
    output, report = capsys.readouterr().out, (directory / "report.html").read_text("utf-8")
    assert "better than the logged controller" in output and "no hidden confounder" in output
    assert "Held-out rows under both controllers" in report and 'id="pid"' in report
    check_trained_oven(directory, log)
    agent = endorl.load(directory)
    check_pid_settings(agent.offline_evaluation)
    check_observation_forms(agent)
    check_use_of_a_simulator(directory)


def test_an_unexcited_loop_keeps_its_controller_and_says_what_is_missing():
    log = record_log(control_proportionally, 3_000, has_steps=False).drop("reward")
    agent = endorl.train(log, progress=False, offline={"method": "model"}, **ROLES)
    evaluation = agent.offline_evaluation
    assert (evaluation.verdict, evaluation.policy) == ("unknown", "cloned")
    assert evaluation.low < 0 < evaluation.high and "set-point changes" in evaluation.remedy
    cloned, logged = (
        score_controller(x, has_steps=False) for x in (agent.predict, control_proportionally)
    )
    assert cloned == pytest.approx(logged, rel=0.02)


@pytest.mark.slow
def test_a_labelled_action_is_improved_and_returned_as_its_label():
    log = record_log(switch_late, 6_000).drop("reward")
    log = log.with_columns(pl.col("power").replace_strict({40: "low", 60: "high"}))
    agent = endorl.train(log, progress=False, offline={"method": "model", "updates": 150}, **ROLES)

    def predict_power(row, state):
        (label,), state = agent.predict(row, state)
        return [{"low": 40, "high": 60}[label]], state

    assert agent.offline_evaluation.verdict == "better"
    assert score_controller(predict_power) > 0.8 * score_controller(switch_late)


@pytest.mark.parametrize(
    ("change_log", "settings", "message"),
    [
        (None, {"reward": None}, "requires --reward"),
        (lambda x: x.with_columns(fan=1.0), {"action": ("power", "fan")}, "fan never varies"),
        (lambda x: x.with_columns(power=50), {}, "never vary"),
        (lambda x: x[:300], {}, "at least 1,000 rows"),
        (None, {"eval_every": 100}, "--eval-every requires an environment"),
        (None, {"offline": {"low": (1, 2)}}, "one value for each continuous action"),
        (None, {"offline": {"low": 99}}, "must not exceed offline.high"),
    ],
)
def test_bad_input_is_rejected_before_anything_is_written(change_log, settings, message, tmp_path):
    log = record_log(control_sluggishly, 1_200).drop("reward")
    with pytest.raises(endorl.EndorlError, match=message):
        endorl.train(
            change_log(log) if change_log else log, out=tmp_path / "run", **ROLES | settings
        )
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"action": "power"}, "describes a table"), ({"state": "log"}, "requires --init-from")],
)
def test_settings_of_a_log_are_rejected_for_an_environment(settings, message):
    with pytest.raises(endorl.EndorlError, match=message):
        endorl.train(OvenEnv, **settings)
