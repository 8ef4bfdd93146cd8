import json

import numpy as np
import pytest
from safetensors.numpy import load_file
from scipy import stats

import endorl
from endorl.cli import main
from endorl.experiments.endogenous_representation import experiment
from endorl.experiments.endogenous_representation.metrics import compute_probe_r2
from endorl.experiments.plots import plot_sensitivity

NAME = "endogenous-representation"
TINY = {"steps": 3, "mixings": ["identity"], "objectives": ["q"], "progress": False}


def test_command_ranks_the_objectives_and_writes_the_figure(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(experiment, "CURVE_POINTS", 3)
    main([*f"reproduce {NAME} --runs 1 --steps 900 --mixings linear --out".split(), str(tmp_path)])
    results = json.loads((tmp_path / "results.json").read_text())
    ratio, error = results["exo_endo_ratio"]["linear"], results["advantage_error"]["linear"]
    assert ratio["effects"] < 0.03 < ratio["dae"] < 0.7 * ratio["q"]
    assert error["effects"] < error["dae"] < 0.2
    assert results["endogenous_probe"]["linear"]["effects"] > 0.95
    noisy = results["exogenous_noisy_probe"]["linear"]
    assert noisy["effects"] < 0.05 < 0.7 < noisy["dae"]
    assert f"{ratio['dae']:.4f}" in capsys.readouterr().out
    jacobians = {
        name: load_file(tmp_path / f"trials/linear-{name}-0.safetensors")["jacobian"]
        for name in ratio
    }
    expected_figure = plot_sensitivity(results, {"linear": jacobians})
    assert (tmp_path / "figure.png").read_bytes() == expected_figure


def test_resumed_experiment_reuses_trials_and_matches_an_uninterrupted_one(tmp_path):
    reference = endorl.reproduce(NAME, out=tmp_path / "reference", runs=3, **TINY)
    ratios = reference["per_run"]["exo_endo_ratio"]["identity"]["q"]
    interval = stats.t.interval(0.95, 2, np.mean(ratios), stats.sem(ratios))
    np.testing.assert_allclose(reference["intervals"]["exo_endo_ratio"]["identity"]["q"], interval)

    out = tmp_path / "interrupted"
    endorl.reproduce(NAME, out=out, runs=2, **TINY)
    kept_path, deleted_path = sorted((out / "trials").iterdir())
    deleted_path.unlink()
    mtime = kept_path.stat().st_mtime_ns
    main(["reproduce", NAME, "--out", str(out), "--resume", "--runs", "3"])
    assert json.loads((out / "results.json").read_text()) == {"format_version": 5} | reference
    assert kept_path.stat().st_mtime_ns == mtime
    with pytest.raises(endorl.EndorlError, match="started with steps = 3, not 4"):
        endorl.reproduce(NAME, out=out, runs=3, **TINY | {"steps": 4})
    with pytest.raises(endorl.EndorlError, match="holds an experiment"):
        endorl.train("CartPole-v1", out=out, resume=True)


def test_batched_runs_match_sequential_runs(tmp_path, monkeypatch):
    sequential = endorl.reproduce(NAME, out=tmp_path / "sequential", runs=2, **TINY)
    monkeypatch.setattr(experiment.jax, "default_backend", lambda: "gpu")
    batched = endorl.reproduce(NAME, out=tmp_path / "batched", runs=2, **TINY)
    actual, expected = (
        x["per_run"]["advantage_error"]["identity"]["q"] for x in (batched, sequential)
    )
    assert actual == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["endogenous-representaton"], f"Did you mean '{NAME}'?"),
        ([NAME, "--runs", "0"], "runs must be between 1 and"),
        ([NAME, "--mixings", "linear", "linear"], "without duplicates"),
    ],
)
def test_rejects_invalid_arguments_before_writing_output(arguments, message, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["reproduce", *arguments, "--out", str(tmp_path / "out")])
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_report_shows_only_non_default_settings_and_is_rebuilt_identically(tmp_path):
    endorl.reproduce(NAME, out=(out := tmp_path / "out"), runs=1, **TINY)
    page = (out / "report.html").read_text("utf-8")
    flags = "--runs 1 --steps 3 --mixings identity --objectives q --out out"
    assert f"<pre>endorl reproduce {NAME} {flags}</pre>" in page
    assert endorl.write_report(out, out=tmp_path / "page.html").read_text("utf-8") == page


def test_does_not_overwrite_unrelated_results(tmp_path):
    (tmp_path / "results.json").write_text("mine")
    with pytest.raises(endorl.EndorlError, match="already holds"):
        endorl.reproduce(NAME, out=tmp_path, **TINY)
    assert (tmp_path / "results.json").read_text() == "mine"


def test_linear_probe_scores_held_out_rows():
    targets, noise = np.split(np.random.default_rng(0).standard_normal((4_000, 203)), [3], axis=1)
    features = np.column_stack([targets[:, 0] + 7, targets[:, 1] + noise[:, 0], noise[:, 1:]])
    exact, half, absent = compute_probe_r2(features, targets)
    assert (exact, half) == pytest.approx((1, 0.45), abs=0.05)
    assert absent < 0
