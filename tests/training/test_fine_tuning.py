import shutil
from functools import partial

import equinox as eqx
import jax
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from probe_envs import (
    SMALL_PPO_SETTINGS,
    SignMatchingEnv,
    assert_same_run,
    create_crash_callback,
    read_run_metrics,
    train_small_agent,
)

from endorl.cli import parse_arguments
from endorl.core.errors import UsageError
from endorl.training.run_metadata import resolve_config
from endorl.training.trainer import open_trainer

ENV_ID = "SignMatching-v0"
OBSERVATIONS = np.random.default_rng(0).standard_normal((64, 3), np.float32)


class SwappedSignalsEnv(SignMatchingEnv):
    """obs[2], which was noise, decides the best action, and no reward is exogenous."""

    def compute_reward(self, action):
        return float((2 * action - 1) * np.sign(self.obs[2]))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    directory = tmp_path_factory.mktemp("source")
    agent = train_small_agent(ENV_ID, steps=4096, out=directory, eval_every=4096, eval_episodes=4)
    assert agent.signals == ["obs[0]"] and not agent.relevance.exogenous_reward.is_zero
    return directory


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_a_short_run_acts_well_at_once_and_retains_the_verdicts(source, tmp_path):
    files = read_files(source)
    agent = train_small_agent(ENV_ID, steps=512, out=tmp_path, init_from=source / "best")
    metrics = read_run_metrics(tmp_path)
    # Random actions have a net reward of 0, and the best ones of 1.
    assert metrics[0]["net_reward"] > 0.5 and all(x["signals"] == 1 for x in metrics)
    assert agent.relevance.steps < 512 and not agent.relevance.exogenous_reward.is_zero
    assert read_files(source) == files


def test_verdicts_follow_a_changed_environment_and_resuming_needs_no_source(source, tmp_path):
    copy = shutil.copytree(source, tmp_path / "source")
    train = partial(train_small_agent, SwappedSignalsEnv, steps=4096, init_from=copy)
    agent = train(out=tmp_path / "expected")
    assert "obs[2]" in agent.signals and agent.relevance.exogenous_reward.is_zero
    with pytest.raises(RuntimeError):
        train(out=tmp_path / "actual", callback=create_crash_callback(1000))
    shutil.rmtree(copy)
    train(out=tmp_path / "actual", resume=True)
    assert_same_run(tmp_path / "expected", tmp_path / "actual")


@pytest.mark.parametrize(
    "settings",
    [
        {"algo": "ppo", "state": "endogenous", "encoder": {"updates": 10, "hidden": (8,)}},
        {"algo": "dqn", "state": "all", "dqn": {"warm_up": 0, "updates": 4, "hidden": (8,)}},
        {"algo": "ddpg", "state": "all", "ddpg": {"warm_up": 0, "updates": 2, "hidden": (8,)}},
        {"algo": "cmaes", "state": "all", "cmaes": {"population": 4, "episodes": 1}},
    ],
    ids=lambda settings: settings["algo"],
)
def test_each_algorithm_starts_from_a_checkpoint_or_a_model(settings, tmp_path):
    algo, directory = settings["algo"], tmp_path / "run"
    env = partial(SignMatchingEnv, actions=Box(-1, 1, (1,)) if algo == "ddpg" else None)
    expected = train_small_agent(env, steps=512, out=directory, **settings)
    expected.save(tmp_path / "model")
    for name in ("run", "model"):
        overrides = {"init_from": tmp_path / name, "num_envs": 4, "steps": 1024}
        overrides[algo] = settings.get(algo, SMALL_PPO_SETTINGS)
        config = resolve_config("train", None, env, overrides, resume=False)
        with open_trainer(env, config) as trainer:
            state = trainer.init()
            agent, algorithm_state = trainer.get_result(state), state.agent_state.algorithm_state
            np.testing.assert_array_equal(*(x.predict(OBSERVATIONS)[0] for x in (agent, expected)))
            if algo != "cmaes":
                np.testing.assert_array_equal(*(x.value(OBSERVATIONS) for x in (agent, expected)))
                leaves = jax.tree.leaves_with_path(eqx.filter(algorithm_state, eqx.is_array))
                counts = [x for path, x in leaves if jax.tree_util.keystr(path).endswith(".count")]
                assert counts and all(bool(x) == (name == "run") for x in counts)
            if trainer.algorithm.has_replay_buffer:
                assert algorithm_state.replay.inserted_count == 0
            state, _ = trainer.run_iteration(state)
            assert not state.explored
            if algo == "dqn":
                epsilon = trainer.get_result(state).networks.policy.network.epsilon
                assert epsilon == pytest.approx(config.dqn.epsilon)


def test_a_world_model_is_inherited_and_refitted(tmp_path):
    settings = {"explore_steps": 512, "model": {"updates": 1, "latent": 2, "structured": False}}
    settings |= {"steps": 1280}
    train_small_agent(ENV_ID, out=tmp_path / "source", state="asr", **settings).save(tmp_path / "m")
    train_small_agent(ENV_ID, out=tmp_path / "run", init_from=tmp_path / "source", **settings)
    metrics = read_run_metrics(tmp_path / "run")
    assert {"features", "actor_loss"} <= metrics[0].keys()
    assert sum("reward_loss" in x for x in metrics) == 1
    with pytest.raises(UsageError, match="world model but no checkpoint"):
        train_small_agent(ENV_ID, init_from=tmp_path / "m", **settings)


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ("CartPole-v1", {}, "other observations"),
        (partial(SignMatchingEnv, actions=Discrete(3)), {}, "action space"),
        (ENV_ID, {"algo": "dqn"}, "algo = 'ppo', not 'dqn'"),
        (ENV_ID, {"state": "all"}, "state = 'auto', not 'all'"),
        (ENV_ID, {"ppo": {"hidden": (8,)}}, r"ppo.hidden = \(16,\), not \(8,\)"),
        (ENV_ID, {"init_from": "missing"}, "holds no agent"),
        (ENV_ID, {"signals": "other"}, "both supply the verdicts"),
    ],
)
def test_a_mismatch_is_rejected_before_anything_is_written(
    env, settings, message, source, tmp_path
):
    with pytest.raises(UsageError, match=message):
        train_small_agent(env, out=tmp_path / "run", **{"init_from": source} | settings)
    assert not (tmp_path / "run").exists()


def test_the_command_line_inherits_only_the_structural_settings(source):
    command = parse_arguments(["train", ENV_ID, "--out", "run", "--init-from", str(source)])
    assert command.settings.ppo.hidden == (16,) and command.settings.ppo.epochs == 10
    assert command.settings.eval_every is None
