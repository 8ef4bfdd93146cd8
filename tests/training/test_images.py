import json
import signal
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from filelock import FileLock
from gymnasium import spaces
from image_envs import LANE_COUNT, TRIAL_COUNT, DotLaneEnv
from PIL import Image
from probe_envs import ProbeEnv, assert_same_run, create_crash_callback, train_small_agent

import endorl
from endorl.config import TrainConfig
from endorl.core.validation import apply_overrides
from endorl.experiments.config import get_default_config
from endorl.experiments.endogenous_representation.metrics import compute_probe_r2
from endorl.experiments.image_benchmarks import build_sweep_plan
from endorl.storage.run_directory import IMAGE_FILES
from endorl.sweeps.plan import Plan
from endorl.training.trainer import open_trainer
from endorl.world_model.vision.training import AutoencoderTrainer

STORED_RUN = Path(__file__).parents[1] / "store/format_1_images"
ACTION_REPEAT = 2
SETTINGS = {
    "steps": 14_000,
    "explore_steps": 2_048,
    "control": {"repeat": ACTION_REPEAT},
    "image": {"shrink": 2, "code": 8, "updates": 400},
    "model": {"latent": 8, "hidden": 16, "memory": 4, "updates": 200, "structured": False},
    "ppo": {"gamma": 0.0, "hidden": (64,)},
}


def run_episode(agent):
    """Return the actions and the return of one episode, through `predict`."""
    env, state, actions, episode_return, truncated = DotLaneEnv(ACTION_REPEAT), None, [], 0, False
    obs, _ = env.reset(seed=1)
    while not truncated:
        action, state = agent.predict(obs, state)
        obs, reward, _, truncated, _ = env.step(action)
        actions, episode_return = [*actions, action], episode_return + reward
    return actions, episode_return


def make_env():
    return DotLaneEnv(ACTION_REPEAT)


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory, worker_id):
    # Parallel workers share the parent directory, so that only one of them trains.
    base = tmp_path_factory.getbasetemp()
    directory, envs = (base if worker_id == "master" else base.parent) / "image_run", []
    summary_path = directory / "summary.json"

    def make_recorded_env():
        envs.append(make_env())
        return envs[-1]

    with FileLock(directory.with_suffix(".lock")):
        if not summary_path.exists():
            agent = train_small_agent(make_recorded_env, out=directory, **SETTINGS)
            summary = {
                "step_count": sum(x.total_steps for x in envs),
                "episode": run_episode(agent),
            }
            summary_path.write_text(json.dumps(summary, default=int))
    summary = json.loads(summary_path.read_text())
    return SimpleNamespace(directory=directory, loaded=endorl.load(directory), **summary)


def test_learns_from_a_dict_observation_with_an_image(finished_run):
    assert 13_900 < finished_run.step_count <= 14_000
    # Without the flag the best mean reward is 1/2, and without the image 1/3.
    assert endorl.evaluate(finished_run.loaded, make_env).returns.mean() > 0.65 * TRIAL_COUNT


def test_resumes_after_crashes_and_a_sigint_in_autoencoder_training(
    finished_run, tmp_path, monkeypatch
):
    run_iteration, start_updates = AutoencoderTrainer.run_iteration, []

    def run_iteration_with_sigint(trainer, state):
        start_updates.append(int(state.optimizer_state.count))
        if len(start_updates) == 2:
            signal.raise_signal(signal.SIGINT)
        return run_iteration(trainer, state)

    monkeypatch.setattr(AutoencoderTrainer, "run_iteration", run_iteration_with_sigint)
    settings = SETTINGS | {"out": tmp_path, "resume": True}
    with pytest.raises(RuntimeError, match="power cut"):
        train_small_agent(make_env, callback=create_crash_callback(1_000), **settings)
    with pytest.raises(KeyboardInterrupt):
        train_small_agent(make_env, **settings)
    assert start_updates == [0, 50]
    with pytest.raises(RuntimeError, match="power cut"):
        train_small_agent(make_env, callback=create_crash_callback(7_000), **settings)
    assert start_updates[2] == 100
    endorl.train(make_env, out=tmp_path, resume=True, progress=False)
    assert_same_run(finished_run.directory, tmp_path)


def test_loaded_agent_acts_the_same_and_repeats_its_actions(finished_run):
    actions, episode_return = run_episode(finished_run.loaded)
    assert [actions, episode_return] == finished_run.episode
    assert actions[::ACTION_REPEAT] == actions[1::ACTION_REPEAT]


def test_report_names_the_signals_and_embeds_the_figures(finished_run):
    directory = finished_run.directory
    signals = json.loads((directory / "signals.json").read_text())["signals"]
    assert [x["name"] for x in signals] == finished_run.loaded.signals == ["flag", "screen"]
    assert (directory / "report.html").read_text().count("data:image/") == 1 + len(IMAGE_FILES)
    for name in IMAGE_FILES:
        red, _, blue = np.array(Image.open(directory / name).convert("RGB"), int).T
        # The axes and the labels are grey, so only a frame's patch can be blue.
        assert np.mean(blue - red > 20) > 0.02, name


def test_wrapper_returns_the_latent_features(finished_run):
    loaded = finished_run.loaded
    assert loaded.wrap(make_env()).reset()[0].shape == (loaded.representation.size,)


def test_exported_agent_acts_the_same(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    agent = endorl.load(STORED_RUN)
    endorl.export(agent, tmp_path / "agent.onnx")
    session, env = onnxruntime.InferenceSession(tmp_path / "agent.onnx"), make_env()
    obs, state = env.reset(seed=1)[0], np.zeros((1, session.get_inputs()[-1].shape[1]), "f")
    for expected in run_episode(agent)[0]:
        inputs = {f"obs.{name}": np.array([value]) for name, value in obs.items()}
        action, state = session.run(None, inputs | {"state": state})
        assert action[0] == expected
        obs = env.step(expected)[0]


def test_world_model_encodes_frames_and_exports(tmp_path):
    pytest.importorskip("onnxruntime")
    model, screen = endorl.load(STORED_RUN).model, make_env().reset(seed=1)[0]["screen"]
    frames = {"flag": np.zeros(3, int), "screen": np.stack([screen] * 3)}
    assert model.encode(frames, [0, 1, 2]).shape == (3, model.size)
    assert endorl.export(model, tmp_path / "model.onnx") < 1e-4


def test_image_loss_is_the_mean_over_the_images(monkeypatch):
    losses, image = iter([1.0, 4.0]), spaces.Box(0, 255, (48, 48, 3), np.uint8)
    monkeypatch.setattr(AutoencoderTrainer, "run_iteration", lambda _, x: (x, next(losses)))
    observations = spaces.Dict({"left": image, "right": image})
    settings = {"explore_steps": 512, "image": {"shrink": 4}, "ppo": {"round_steps": 1_024}}
    config = apply_overrides(TrainConfig(), settings)
    with open_trainer(lambda: ProbeEnv(observations), config) as trainer:
        state, _ = trainer.run_iteration(trainer.init())
        state, _ = trainer.run_iteration(state)
    assert state.learner_state.pending_fit.metrics["image_loss"] == 2.5


def test_fit_encodes_the_lane(tmp_path):
    fit_settings = {name: SETTINGS[name] for name in ("image", "model")}
    endorl.fit(DotLaneEnv, steps=2_048, out=tmp_path, progress=False, **fit_settings)
    model = endorl.load(tmp_path)
    env, states, lanes = DotLaneEnv(), [], []
    for seed in range(150):
        obs = {name: np.array([value]) for name, value in env.reset(seed=seed)[0].items()}
        states.append(model.encode(obs, [0])[0])
        lanes.append(np.arange(LANE_COUNT) == env.lane)
    assert compute_probe_r2(np.array(states), np.array(lanes, float)).min() > 0.5


def test_ppo_learns_from_raw_pixels():
    settings = {"state": "all", "drop": "flag", "image": {"shrink": 2}, "ppo": {"gamma": 0.0}}
    agent = train_small_agent(lambda: DotLaneEnv(flag_count=1), steps=3_000, **settings)
    assert (
        endorl.evaluate(agent, lambda: DotLaneEnv(flag_count=1)).returns.mean() > 0.85 * TRIAL_COUNT
    )


@pytest.mark.parametrize("name", ["carracing", "take-cover"])
def test_each_experiment_variant_initialises_its_algorithm(name, tmp_path):
    plan = apply_overrides(
        Plan(), build_sweep_plan(apply_overrides(get_default_config(name), {"runs": 1}))
    )
    for job in plan.create_jobs(tmp_path):
        config = apply_overrides(TrainConfig(), job.settings, {"num_envs": 1})
        assert job.variant.startswith(config.algo) != (config.algo in ("dqn", "ddpg"))
        with open_trainer(job.env, config) as trainer:
            trainer.init()
