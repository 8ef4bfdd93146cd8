"""`--algo auto`: its choice, and that a run records and keeps it."""

import json
from contextlib import closing
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from probe_envs import ProbeEnv

import endorl
from endorl.cli.parsing import parse_arguments
from endorl.config import TrainConfig


@pytest.mark.parametrize(
    ("action_space", "settings", "expected"),
    [
        (spaces.Discrete(2), {"steps": 1_000}, "ppo"),
        (spaces.Box(-1, 1, (1,)), {"steps": 20_000}, "sac"),
        (spaces.Box(-1, 1, (1,)), {"steps": 100_000}, "ppo"),
        (spaces.Box(-1, 1, (6,)), {"steps": 100_000}, "sac"),
        (spaces.Box(-np.inf, np.inf, (6,)), {}, "ppo"),
        (spaces.Box(-1, 1, (6,)), {"ppo": {"gamma": 0.9}}, "ppo"),
        (spaces.Box(-1, 1, (6,)), {"advantage": "dae"}, "ppo"),
        (spaces.Box(-1, 1, (6,)), {"dqn": {"gamma": 0.9}, "ddpg": {"gamma": 0.9}}, "ddpg"),
        (spaces.Box(-1, 1, (6,)), {"algo": "cmaes", "ppo": {"gamma": 0.9}}, "cmaes"),
    ],
)
def test_choice_follows_the_spaces_the_budget_and_the_settings(action_space, settings, expected):
    config = TrainConfig(**settings)
    with closing(config.open_env(partial(ProbeEnv, actions=action_space))) as env:
        assert config.resolve_algorithm(env).algo == expected


def test_flag_with_the_default_value_selects_its_algorithm():
    command = parse_arguments(["train", "Pendulum-v1", "--out", "x", "--ppo.gamma", "0.999"])
    assert command.settings.algo == "ppo"


def test_run_records_the_choice_and_resumes_with_it(tmp_path):
    settings = {"algo": "auto", "state": "all", "out": tmp_path, "progress": False}
    endorl.train("Pendulum-v1", steps=128, **settings)
    assert json.loads((tmp_path / "config.json").read_text())["settings"]["algo"] == "sac"
    # A new run with this budget would use PPO.
    agent = endorl.train(
        "Pendulum-v1", steps=100_000, resume=True, callback=lambda *_: False, **settings
    )
    assert agent.config.algo == "sac"
