import json

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from probe_envs import SignMatchingEnv, read_run_metrics, train_small_agent
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import endorl
from endorl.cli import main
from endorl.core.errors import UsageError
from endorl.training.early_termination import EarlyTerminationDetector


class InfoEnv(SignMatchingEnv):
    """Reports the step's number, 1 to 10. An episode succeeds if its last reward is positive."""

    def step(self, action):
        obs, reward, terminated, truncated, _ = super().step(action)
        info = {"time": self.t, "label": "text"}
        if truncated and reward > 0:
            info["is_success"] = np.True_
        return obs, float(reward > 0 and truncated), terminated, truncated, info


class ShorteningEnv(SignMatchingEnv):
    """Each step costs 1, and episodes terminate sooner after the first 100 steps."""

    def compute_reward(self, action):
        return -1.0

    def is_terminal(self):
        return self.total_steps > 100 and self.t >= 2


gym.register("Info-v0", InfoEnv)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    settings = {"state": "all", "info_keys": ["time"], "eval_every": 512, "eval_episodes": 4}

    def callback(metrics, agent):
        return metrics | {"double_step": 2 * metrics["step"], "undefined": np.nan}

    train_small_agent("Info-v0", out=directory, callback=callback, **settings)
    return directory


def test_info_and_callback_metrics_reach_the_log_and_tensorboard(run):
    metrics = read_run_metrics(run)
    assert metrics[0]["info/time/last"] == metrics[-1]["eval_info/time/last"] == 10
    # 64 rows hold five episodes with their resets, and nine more steps.
    assert metrics[0]["info/time/mean"] == pytest.approx((5 * 55 + 45) / 59)
    assert all(x["double_step"] == 2 * x["step"] and "undefined" not in x for x in metrics)
    assert metrics[-1]["eval_success_rate"] == metrics[-1]["eval_return"]
    tags = EventAccumulator(str(run / "tensorboard")).Reload().Tags()["scalars"]
    assert {"info/time/last", "double_step", "eval_return"} <= set(tags)


@pytest.mark.parametrize("returned", [{"name": "text"}, {"reward": 1e9}, {"update": 1}])
def test_an_invalid_callback_metric_is_rejected(returned):
    with pytest.raises(UsageError, match=f"callback.*'{min(returned)}'"):
        train_small_agent("Info-v0", state="all", callback=lambda *_: returned)


def test_a_missing_info_key_warns_in_training():
    with pytest.warns(UserWarning, match="info_keys names 'tiem'"):
        train_small_agent("Info-v0", steps=256, state="all", info_keys=["tiem"])


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_evaluate_reports_the_success_rate_and_info(mode, run):
    env = mode and SyncVectorEnv([InfoEnv] * 4, autoreset_mode=mode)
    result = endorl.evaluate(run, env, episodes=16, info_keys=["time"])
    assert 0 < result.success_rate < 1
    np.testing.assert_array_equal(result.successes, result.returns)
    np.testing.assert_equal(result.info, {"time": {"last": [10] * 16, "mean": [5.5] * 16}})


def test_the_command_line_prints_info(run, capsys):
    arguments = ["evaluate", str(run), "--episodes", "16", "--info-keys", "time", "is_success"]
    main(arguments)
    text = capsys.readouterr().out
    main([*arguments, "--json", "--no-deterministic"])
    summary = json.loads(capsys.readouterr().out)
    assert "success rate" in text and "time, mean over the episode" in text
    assert summary["info"]["time"]["last"]["mean"] == 10
    assert None in summary["info"]["is_success"]["last"]["values"]
    assert summary["success_rate"] == summary["mean_return"]


@pytest.mark.parametrize(("key", "message"), [("label", "is 'text'"), ("tiem", "no step's info")])
def test_evaluate_rejects_an_info_key_without_numbers(key, message, run):
    with pytest.raises(UsageError, match=message):
        endorl.evaluate(run, episodes=16, info_keys=[key])


def test_sampled_actions_are_seeded_and_differ_from_deterministic_ones(run):
    deterministic, sampled, repeated = (
        endorl.evaluate(run, SignMatchingEnv, episodes=16, deterministic=x).returns.tolist()
        for x in (True, False, False)
    )
    assert sampled == repeated != deterministic


def test_early_termination_is_reported_once_and_in_the_report(tmp_path, capsys):
    train_small_agent(ShorteningEnv, out=tmp_path, state="all", progress=True)
    assert capsys.readouterr().err.count("episodes terminate sooner") == 1
    assert "episodes terminate sooner" in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("changes", "is_expected"),
    [
        ({}, True),
        ({"return": -5}, False),
        ({"return": -150}, False),
        ({"return": -80, "episode_length": 80}, False),
        ({"terminations": 0}, False),
        ({"eval_success_rate": 0.9}, False),
    ],
)
def test_early_termination_requires_every_condition(changes, is_expected):
    first = {"return": -100, "episode_length": 100, "terminations": 0}
    last = {"return": -20, "episode_length": 20, "terminations": 3} | changes
    assert (EarlyTerminationDetector([first, last]).warning is not None) == is_expected
