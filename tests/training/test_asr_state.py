import json
import signal
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from probe_envs import (
    HiddenVelocityEnv,
    assert_same_run,
    create_crash_callback,
    read_run_metrics,
    train_small_agent,
)

import endorl
from endorl.config import TrainConfig
from endorl.core.validation import apply_overrides
from endorl.training.representation_learners import world_model
from endorl.training.schedule import StepCounters
from endorl.training.trainer import open_trainer
from endorl.world_model.fitting import WorldModelFitter
from endorl.world_model.representation import LatentProjection

OFF_POLICY_SETTINGS = {
    "hidden": (16,),
    "gamma": 0.5,
    "updates": 32,
    "minibatch": 64,
    "learning_rate": 3e-3,
}
SETTINGS = {
    "state": "asr",
    "steps": 6_000,
    "explore_steps": 2_048,
    "model": {"latent": 2, "hidden": 16, "memory": 4, "updates": 1_500},
    "dqn": OFF_POLICY_SETTINGS,
    "sac": OFF_POLICY_SETTINGS | {"round_steps": 256},
    "cmaes": {"population": 8, "episodes": 1},
}


def compute_accuracy(agent, actions):
    """Return the fraction of correct actions from `predict`, which is 0.5 without a memory."""
    envs = gym.vector.SyncVectorEnv([lambda: HiddenVelocityEnv(actions=actions)] * 8)
    obs, _ = envs.reset(seed=0)
    state, episode_start, ended, rewards = None, None, np.zeros(8, bool), []
    for _ in range(100):
        action, state = agent.predict(obs, state, episode_start)
        obs, reward, _, truncated, _ = envs.step(action)
        rewards += list(reward[~ended])
        episode_start, ended = ended, truncated
    return np.mean(np.array(rewards) > 0)


def assert_learns_drift(algo, imagined):
    actions = spaces.Box(-1, 1, (1,)) if algo == "sac" else spaces.Discrete(2)
    metric_names = []
    agent = train_small_agent(
        lambda: HiddenVelocityEnv(actions=actions),
        algo=algo,
        asr={"imagined": imagined},
        callback=lambda metrics, _: metric_names.extend(metrics),
        **SETTINGS,
    )
    assert compute_accuracy(agent, actions) > 0.8, (algo, imagined)
    real_step_metrics = {"critic_loss", "mean_fitness"} & set(metric_names)
    assert bool(real_step_metrics) == (algo == "sac")
    assert any(name.startswith("imagined_") for name in metric_names)


# Few tests, so that parallel workers do not each compile the model again.
def test_each_kind_of_algorithm_learns_from_the_latent_state_with_imagined_steps():
    for algo, imagined in [("ppo", 2), ("cmaes", 2), ("sac", 2)]:
        assert_learns_drift(algo, imagined)


def test_defers_the_gradient_fit_for_linear_dynamics():
    metric_names = []

    def callback(metrics, agent):
        metric_names.extend(metrics)
        return metrics["step"] < 12_000

    agent = endorl.train("endorl/HiddenCartPole-v0", state="asr", callback=callback, progress=False)
    assert "reward_loss" not in metric_names
    # With no velocities, the best is about 40.
    assert endorl.evaluate(agent, "endorl/HiddenCartPole-v0", episodes=8).returns.mean() > 200


def test_run_with_a_refit_resumes_loads_and_decomposes_returns(tmp_path):
    settings = SETTINGS | {"algo": "dqn", "asr": {"imagined": 1, "refit_growth": 2}}
    agent = train_small_agent(HiddenVelocityEnv, out=tmp_path / "uninterrupted", **settings)
    for step in (1_000, 3_000):
        with pytest.raises(RuntimeError, match="power cut"):
            train_small_agent(
                HiddenVelocityEnv,
                out=tmp_path / "resumed",
                resume=True,
                callback=create_crash_callback(step),
                **settings,
            )
    endorl.train(HiddenVelocityEnv, out=tmp_path / "resumed", resume=True, progress=False)
    assert_same_run(tmp_path / "uninterrupted", tmp_path / "resumed")
    assert (tmp_path / "uninterrupted/metrics.jsonl").read_text().count("reward_loss") == 2

    loaded = endorl.load(tmp_path / "uninterrupted")
    assert compute_accuracy(loaded, None) == compute_accuracy(agent, None) > 0.8
    assert loaded.model.encode(np.zeros((5, 1)), np.zeros(5)).shape == (5, agent.model.size)
    assert (
        json.loads((tmp_path / "uninterrupted/structure.json").read_text())["held_out"]["reward"]
        > 0.5
    )
    with pytest.raises(endorl.EndorlError, match="none of the model's choices, 0, 1"):
        loaded.model.encode(np.zeros((2, 1)), [2, 0])
    _, state = loaded.predict([0.0])
    with pytest.raises(endorl.EndorlError, match="not what predict returned for 2"):
        loaded.predict(np.zeros((2, 1)), state)
    # The same observation, after a decrease and after an increase.
    assert [loaded.predict([0.0], loaded.predict([x])[1])[0] for x in (0.3, -0.3)] == [0, 1]
    result = endorl.evaluate(
        loaded, HiddenVelocityEnv, episodes=8, explain=True, explain_steps=2_000
    )
    assert result.returns.mean() > 12
    assert np.mean([x.start_value for x in result.explanations]) > 10


def test_sigint_during_a_fit_or_refit_stops_after_one_increment(monkeypatch, tmp_path):
    model = SETTINGS["model"] | {"updates": 400}
    settings = SETTINGS | {"model": model, "asr": {"refit_growth": 2}, "resume": True}
    train_small_agent(HiddenVelocityEnv, out=tmp_path / "uninterrupted", **settings)
    run_iteration, start_updates = WorldModelFitter.run_iteration, []

    def run_iteration_with_sigint(fitter, fit_state):
        start_updates.append(fit_state.updates)
        # In the dense stage of the first fit, and in the masked stage of the refit.
        if len(start_updates) in (1, 7):
            signal.raise_signal(signal.SIGINT)
        return run_iteration(fitter, fit_state)

    monkeypatch.setattr(WorldModelFitter, "run_iteration", run_iteration_with_sigint)
    settings["out"] = tmp_path / "resumed"
    for expected_count in (1, 7):
        with pytest.raises(KeyboardInterrupt):
            train_small_agent(HiddenVelocityEnv, **settings)
        assert len(start_updates) == expected_count
    # A crash after the refit's line is logged, while the last checkpoint is still the one above.
    metrics = read_run_metrics(tmp_path / "uninterrupted")
    _, refit_step = (line["step"] for line in metrics if "reward_loss" in line)
    with pytest.raises(RuntimeError, match="power cut"):
        crash = create_crash_callback(refit_step + 1)
        train_small_agent(HiddenVelocityEnv, callback=crash, **settings)
    assert read_run_metrics(tmp_path / "resumed")[-1]["step"] == refit_step
    train_small_agent(HiddenVelocityEnv, **settings)
    assert start_updates == [0, 100, 200, 300] * 2 + [300]
    assert_same_run(tmp_path / "uninterrupted", tmp_path / "resumed")
    assert (np.diff([line["step"] for line in metrics]) > 0).all()
    assert all("reward" in line for line in metrics)


def test_a_run_without_steps_left_is_unfinished_while_its_fit_is_pending():
    settings = {"state": "asr", "steps": 1_024, "num_envs": 4, "ppo": {"round_steps": 2_048}}
    with open_trainer(HiddenVelocityEnv, apply_overrides(TrainConfig(), settings)) as trainer:
        state, result = trainer.run_iteration(trainer.init())
        assert state.counters.finished
        assert not result.finished
        assert not trainer.restore(*trainer.snapshot(state))[1].finished


@pytest.mark.parametrize(("refit_until", "expected"), [(8_500, False), (9_100, True)])
def test_defers_a_fit_only_if_a_rollout_with_action_repeat_ends_before_refit_until(
    refit_until, expected
):
    settings = {
        "state": "asr",
        "control": {"repeat": 4},
        "ppo": {"round_steps": 256},
        "asr": {"refit_until": refit_until},
    }
    with open_trainer(HiddenVelocityEnv, apply_overrides(TrainConfig(), settings)) as trainer:
        # The refit is due at step 8,000, and a rollout takes 1,024 steps.
        state = replace(trainer.init(), counters=StepCounters(step=2_000))
        assert trainer.learner._can_defer_fit(state) == expected


def test_rolls_back_a_refit_that_lowers_the_return(monkeypatch, tmp_path):
    fit_projection = LatentProjection.fit

    def negate_after_refit(latents, coordinates, old_features):
        projection = fit_projection(latents, coordinates, old_features)
        if old_features.size:
            return LatentProjection(-projection.weights, -projection.offset)
        return projection

    monkeypatch.setattr(LatentProjection, "fit", negate_after_refit)
    monkeypatch.setattr(world_model, "MAX_SCORE_DECREASE", np.inf)
    settings = SETTINGS | {"asr": {"refit_growth": 2}}

    def stop_at_refit(metrics, agent):
        return metrics["step"] < 3_500 or "reward_loss" not in metrics

    # The earlier agent and its model must also survive a checkpoint.
    train_small_agent(HiddenVelocityEnv, out=tmp_path, callback=stop_at_refit, **settings)
    refit_index = len(read_run_metrics(tmp_path))
    agent = train_small_agent(HiddenVelocityEnv, out=tmp_path, resume=True, **settings)
    rewards = [line["reward"] for line in read_run_metrics(tmp_path)[refit_index:]]
    assert rewards[0] < 0 < min(rewards[2:])
    assert compute_accuracy(agent, None) > 0.8
