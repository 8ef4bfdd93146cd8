"""The scripts in examples/ run and print the expected results."""

import re
import runpy
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from probe_envs import read_run_metrics

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run_example(tmp_path, monkeypatch, capsys):
    def run(name):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_own_environment_example_prints_its_verdicts(run_example):
    output = run_example("own_environment.py")
    for text in ("room: keep", "outside: keep", "rent: drop", "radio: drop", "at 21 degrees"):
        assert text in output


def test_own_log_example_prints_its_verdicts(run_example):
    output = run_example("own_log.py")
    for text in ("Tank °C: keep", "Inflow: keep", "Casing °C: drop", "Tariff: drop"):
        assert text in output


def test_stable_baselines_example_learns_on_the_kept_signals(run_example):
    pytest.importorskip("stable_baselines3")
    output = run_example("stable_baselines.py")
    assert "4 of 28 signals" in output
    # A random policy's episodes last about 22 steps.
    assert int(re.search(r"for (\d+) steps", output)[1]) > 100


def test_mlflow_example_stores_the_logged_evaluations(run_example, tmp_path):
    # Not imported here, since the example must disable telemetry first.
    if find_spec("mlflow") is None:
        pytest.skip("needs mlflow")
    output = run_example("mlflow_tracking.py")
    metrics = read_run_metrics(tmp_path / "runs/tracked")
    evaluated = [x for x in metrics if "eval_return" in x]
    assert len(evaluated) == 2 and all("upright_value" in x for x in metrics)
    for record in evaluated:
        assert f"Step {record['step']}: eval_return {record['eval_return']:.1f}" in output
    assert list(tmp_path.glob("mlruns/**/best/model.safetensors"))


def test_better_controller_example_halves_the_error_through_onnx(run_example):
    pytest.importorskip("onnxruntime")
    output = run_example("better_controller.py")
    before, after = map(float, re.findall(r"Mean error with .*: (.*)", output))
    assert "Verdict: better" in output and after < before / 2
