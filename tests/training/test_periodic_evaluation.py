import json

import gymnasium as gym
import numpy as np
import pytest
from probe_envs import (
    SignMatchingEnv,
    assert_same_run,
    create_crash_callback,
    read_run_metrics,
    train_small_agent,
)

import endorl
from endorl.core.errors import UsageError
from endorl.training.periodic_evaluation import SEED_OFFSET

ENV_ID = "SignMatching-v0"
SETTINGS = {"state": "all", "eval_every": 400, "eval_episodes": 4}


def read_evaluations(directory):
    return [x for x in read_run_metrics(directory) if "eval_return" in x]


def create_reversed_env():
    """Training lowers this environment's return, so that the best agent is an early one."""
    return gym.wrappers.TransformReward(SignMatchingEnv(), np.negative)


def test_evaluation_leaves_the_training_unchanged(tmp_path):
    train_small_agent(ENV_ID, out=tmp_path / "plain", state="all")
    train_small_agent(ENV_ID, out=tmp_path / "run", **SETTINGS)
    expected, actual = (read_run_metrics(tmp_path / name) for name in ("plain", "run"))
    assert [{k: v for k, v in x.items() if "eval_" not in k} for x in actual] == expected
    steps = [x["step"] for x in expected]
    due_steps = [min(x for x in steps if x >= multiple) for multiple in (400, 800)]
    evaluations = read_evaluations(tmp_path / "run")
    assert [x["step"] for x in evaluations] == [*due_steps, steps[-1]]
    result = endorl.evaluate(tmp_path / "run/best", episodes=4, seed=SEED_OFFSET)
    assert result.returns.mean() == max(x["eval_return"] for x in evaluations)


def test_an_early_best_agent_survives_resuming(tmp_path):
    settings = SETTINGS | {"eval_every": 200, "eval_env": create_reversed_env}
    expected, actual = tmp_path / "expected", tmp_path / "actual"
    train_small_agent(ENV_ID, out=expected, **settings)
    with pytest.raises(RuntimeError):
        train_small_agent(ENV_ID, out=actual, callback=create_crash_callback(900), **settings)
    # As after a kill between the best agent's checkpoint and its model.
    (actual / "best/model.safetensors").unlink()
    train_small_agent(ENV_ID, out=actual, resume=True, **settings)
    assert_same_run(expected, actual)
    best = json.loads((actual / "best/evaluation.json").read_text())
    evaluations = read_evaluations(actual)
    assert best["step"] < 900 and evaluations[-1]["eval_return"] < best["mean_return"]
    result = endorl.evaluate(actual / "best", create_reversed_env, episodes=4, seed=SEED_OFFSET)
    assert result.returns.mean() == best["mean_return"] == evaluations[-1]["eval_best_return"]


@pytest.mark.parametrize("is_vector", [False, True])
def test_every_evaluation_has_the_same_seeds(is_vector, tmp_path):
    eval_env = gym.make_vec(ENV_ID, 4, "sync") if is_vector else SignMatchingEnv()
    # The action does not affect this reward, which depends on the seeds alone.
    for env in eval_env.envs if is_vector else [eval_env]:
        env.unwrapped.compute_reward = lambda action, env=env.unwrapped: float(env.obs[1])
    train_small_agent(ENV_ID, out=tmp_path, eval_env=eval_env, **SETTINGS)
    first, *others = (x["eval_return"] for x in read_evaluations(tmp_path))
    assert others == [first, first]


def test_a_run_that_its_callback_stops_ends_with_an_evaluation(tmp_path):
    train_small_agent(ENV_ID, out=tmp_path, callback=lambda *_: False, **SETTINGS)
    assert len(read_evaluations(tmp_path)) == 1 and endorl.load(tmp_path / "best").signals


@pytest.mark.parametrize("passes_same_env", [False, True])
def test_an_env_object_requires_another_instance(passes_same_env, tmp_path):
    env = SignMatchingEnv()
    eval_env = env if passes_same_env else None
    with pytest.raises(UsageError, match="Pass another instance as eval_env"):
        train_small_agent(env, out=tmp_path / "run", eval_env=eval_env, **SETTINGS)
    assert not (tmp_path / "run").exists()
