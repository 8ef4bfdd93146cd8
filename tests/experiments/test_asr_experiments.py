import json

import pytest

import endorl
from endorl.cli import main, parse_arguments
from endorl.experiments import asr_control
from endorl.experiments.config import ControlConfig
from endorl.experiments.plots import plot_control, plot_recovery
from endorl.experiments.trials import compute_medians
from endorl.storage.files import write_json


@pytest.mark.slow
def test_recovery_finds_the_states_in_mixed_sensors(tmp_path, capsys):
    command = "reproduce asr-recovery --runs 1 --tasks mixed --variants full --updates 2500 --out"
    main([*command.split(), str(tmp_path)])
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["r2"]["mixed"]["full"] > 0.9
    assert results["excess_leak"]["mixed"]["full"] < 0.1
    assert results["edge_f1"]["mixed"]["full"] is None
    assert f"{results['r2']['mixed']['full']:.2f}" in capsys.readouterr().out
    expected_figure = plot_recovery(results["first_run"], results["per_run"])
    assert (tmp_path / "figure.png").read_bytes() == expected_figure
    resumed = parse_arguments(["reproduce", "asr-recovery", "--out", str(tmp_path), "--resume"])
    assert resumed.settings.runs == 1
    with pytest.raises(endorl.EndorlError, match="started with experiment = 'asr-recovery'"):
        endorl.reproduce("asr-control", out=tmp_path)


@pytest.mark.slow
def test_imagination_improves_sample_efficiency(tmp_path, monkeypatch):
    small_task = "endorl/Structured-v0", {"states": 3, "relevant": 2, "sensors": 0}
    monkeypatch.setitem(asr_control.TASKS, "regulate", small_task)
    settings = {"runs": 1, "steps": 5_000, "explore_steps": 2_048, "updates": 1_000}
    variants = ["raw", "joint", "asr-imagined"]
    results = endorl.reproduce(
        "asr-control", out=tmp_path, tasks="regulate", variants=variants, **settings
    )
    final, (joint,) = results["final_return"]["regulate"], results["curves"]["regulate"]["joint"]
    assert final["asr-imagined"] > max(final["raw"], final["joint"]) > joint[0][1]
    assert results["steps_to_target"]["regulate"]["asr-imagined"] <= 5_000
    assert (tmp_path / "figure.png").read_bytes() == plot_control(results["curves"], 5_000)


def test_median_counts_a_missing_value_as_infinity():
    grid = {"task": {"a": [{"steps": 1}, {"steps": 5}, {}], "b": [{"steps": 1}, {}, {}]}}
    assert compute_medians(grid, ["steps"])["steps"] == {"task": {"a": 5, "b": None}}


def test_control_metrics_use_the_first_evaluation_that_reaches_each_target(tmp_path):
    curves = {
        "unstructured": [(0, 0, 0), (10, 4, 1), (20, 5, 2)],
        "asr": [(0, 0, 0), (10, 6, 3), (20, 9.5, 4), (30, 2, 5), (40, 10, 6)],
    }
    for variant, curve in curves.items():
        trial = {"curve": curve, "final_return": curve[-1][1]}
        write_json(tmp_path / f"trials/survive-{variant}-0.json", trial)
    config = ControlConfig(runs=1, tasks=("survive",), variants=tuple(curves))
    results, _ = asr_control.run_experiment(config, tmp_path, print)
    assert results["steps_to_target"]["survive"] == {"unstructured": None, "asr": 20}
    assert results["failures_to_target"]["survive"] == {"unstructured": None, "asr": 4}
    assert results["steps_to_match"]["survive"] == {"unstructured": 20, "asr": 10}
