import json
from contextlib import redirect_stdout
from io import StringIO

import numpy as np
import polars as pl
import pytest
from matplotlib.colors import to_rgb
from matplotlib.image import imread
from probe_envs import ProbeEnv

import endorl
from endorl.cli import main
from endorl.envs.structured import StructuredEnv
from endorl.experiments.asr_recovery import score_recovery
from endorl.report.structure_plots import NODE_COLOURS
from endorl.storage.files import read_arrays
from endorl.training.world_model_trainer import WorldModelTrainer
from endorl.world_model.config import LossWeights
from endorl.world_model.subspace.rotation import ADDITIVE, DECISION, IRRELEVANT

SYSTEM = {"states": 6, "relevant": 2, "exogenous": 1, "actions": 1, "sensors": 0, "system_seed": 3}
ROLES = {"action": "force", "reward": "profit", "episode": "batch"}
SENSORS = [f"<b>$x_{index}" for index in range(6)]


@pytest.fixture(scope="module")
def frame():
    env, rng, rows = StructuredEnv(**SYSTEM), np.random.default_rng(0), []
    for episode in range(80):
        obs, _ = env.reset(seed=episode)
        for force in rng.uniform(-1, 1, 100):
            next_obs, reward, *_ = env.step(np.array([force]))
            rows.append((episode, force, *obs.tolist(), reward))
            obs = next_obs
    return pl.DataFrame(rows, ["batch", "force", *SENSORS, "profit"], orient="row")


@pytest.fixture(scope="module")
def finished_run(frame, tmp_path_factory):
    directory = tmp_path_factory.mktemp("fit")
    frame.write_csv(directory / "log.csv")
    flags = [argument for name, column in ROLES.items() for argument in (f"--{name}", column)]
    with redirect_stdout(StringIO()) as stdout:
        main(["fit", str(directory / "log.csv"), *flags, "--out", str(directory / "run")])
    return directory / "run", stdout.getvalue()


# One test, so that parallel workers do not each repeat the fit.
def test_fits_a_table(finished_run, frame, tmp_path, monkeypatch):
    directory, stdout = finished_run
    model = endorl.load(directory)
    check_recovery(model)
    check_reports(model, directory, stdout)
    check_encoding(model, frame.head(100))
    check_resuming(directory, frame, tmp_path, monkeypatch)


def check_recovery(model):
    scores = score_recovery(model, StructuredEnv(**SYSTEM), np.random.default_rng(1))
    assert min(scores["r2"], scores["decision_r2"]) > 0.95
    assert max(scores["leak"], scores["decision_leak"]) < 0.05
    assert scores["extra_size"] == 0
    assert scores["edge_f1"] > 0.8


def check_reports(model, directory, stdout):
    assert model.summary_line in stdout
    assert model.scores["reward"] > 0.95
    assert model.scores["next_observation"] > model.scores["next_observation_if_unchanged"]
    structure = json.loads((directory / "structure.json").read_text())
    assert structure["asr"] == [0, 1, 2]
    assert structure["decision"] == [0, 1]
    assert len(structure["matrices"]) == 5
    pixels = imread(directory / "structure.png")[..., :3]
    for label in (DECISION, ADDITIVE, IRRELEVANT):
        is_node_colour = np.isclose(pixels, to_rgb(NODE_COLOURS[label]), atol=1e-3).all(axis=-1)
        # The right half has the graph. The bottom rows, which are excluded, have the legend.
        graph_panel = is_node_colour[: len(pixels) * 9 // 10, pixels.shape[1] // 2 :]
        assert graph_panel.sum() > 200, label
    last_metrics = json.loads((directory / "metrics.jsonl").read_text().splitlines()[-1])
    assert last_metrics["step"] == 8_000
    assert {f"{name}_loss" for name in vars(LossWeights())} < set(last_metrics)
    with pytest.raises(endorl.EndorlError, match="a world model, not an agent"):
        endorl.evaluate(directory)


def check_encoding(model, episode):
    obs, actions = episode[SENSORS].to_numpy(), episode["force"].to_numpy()
    states = model.encode(obs, actions, episode["profit"])
    assert states.shape == (100, 3)
    np.testing.assert_array_equal(model.encode(obs[:40], actions[:40]), states[:40])
    assert not np.array_equal(model.encode(obs, -actions), states)
    with pytest.raises(endorl.EndorlError, match="a row of 1 actions for each step"):
        model.encode(obs, actions[:7])
    with pytest.raises(endorl.EndorlError, match="x_0 is not finite in row 0"):
        model.encode(obs * np.nan, actions)


def check_resuming(reference_directory, frame, directory, monkeypatch):
    advance = WorldModelTrainer.run_iteration
    settings = ROLES | {"out": directory, "resume": True, "progress": False}
    for crash_update in (500, 1_600):

        def advance_or_crash(trainer, fit, crash_update=crash_update):
            if fit.updates == crash_update:
                raise RuntimeError("simulated crash")
            return advance(trainer, fit)

        monkeypatch.setattr(WorldModelTrainer, "run_iteration", advance_or_crash)
        with pytest.raises(RuntimeError, match="simulated crash"):
            endorl.fit(frame, **settings)
    monkeypatch.undo()
    with pytest.raises(endorl.EndorlError, match="started on other rows"):
        endorl.fit(frame.head(5_000), **settings)
    endorl.fit(reference_directory.parent / "log.csv", out=directory, resume=True, progress=False)
    np.testing.assert_equal(
        *(read_arrays(x / "model.safetensors")[0] for x in (reference_directory, directory))
    )
    expected_metrics = (reference_directory / "metrics.jsonl").read_text()
    assert (directory / "metrics.jsonl").read_text() == expected_metrics


def test_rejects_a_constant_reward_without_terminations(tmp_path):
    with pytest.raises(endorl.EndorlError, match="nothing to learn from"):
        endorl.fit(ProbeEnv, steps=500, out=tmp_path, progress=False)
    assert not (tmp_path / "config.json").exists()


@pytest.mark.parametrize(
    ("source", "settings", "message"),
    [
        ("CartPole-v1", {"steps": 100}, "needs 256 steps or more"),
        ("CartPole-v1", {"steps": 10**13}, "would need about"),
        ("CartPole-v1", {"reward": "r"}, "--reward describes a table"),
        ("CartPole-v1", {"model": {"losses": {"sparsty": 0}}}, "Did you mean 'sparsity'"),
        ("missing.csv", {}, "Cannot read the table"),
    ],
)
def test_rejects_invalid_arguments(source, settings, message):
    with pytest.raises(endorl.EndorlError, match=message):
        endorl.fit(source, progress=False, **settings)
