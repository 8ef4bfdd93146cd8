"""Using an agent: copies, saved directories and `jax_enable_x64`."""

import copy
import pickle
from dataclasses import replace
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import pytest
from probe_envs import HiddenVelocityEnv, SignMatchingEnv, train_small_agent

import endorl

STORED_RUNS = Path(__file__).parents[1] / "store"
COPY_FUNCTIONS = [copy.copy, copy.deepcopy, lambda result: pickle.loads(pickle.dumps(result))]


@pytest.mark.parametrize("run_name", ["format_1_dae", "format_1_asr"])
def test_a_copy_made_before_or_after_use_predicts_the_same(run_name):
    agent = endorl.load(STORED_RUNS / run_name)
    obs = np.random.default_rng(0).normal(size=(4, len(agent.relevance.observations.names)))
    copies = [make_copy(agent) for make_copy in COPY_FUNCTIONS]
    state = agent.predict(obs)[1]
    expected = agent.predict(obs, state)
    for copied_agent in copies + [make_copy(agent) for make_copy in COPY_FUNCTIONS]:
        np.testing.assert_equal(copied_agent.predict(obs, state), expected)


def test_an_agent_with_a_custom_network_can_be_pickled():
    def network(inputs, outputs, key):
        return eqx.nn.MLP(inputs, outputs, 4, 1, jax.nn.relu, key=key)

    agent = train_small_agent(SignMatchingEnv, network=network, steps=8, state="all", algo="cmaes")
    obs = np.random.default_rng(0).normal(size=(20, 3))
    expected = agent.predict(obs)
    np.testing.assert_equal(pickle.loads(pickle.dumps(agent)).predict(obs), expected)


def test_a_copy_continues_the_same_sampled_actions():
    agent, obs = endorl.load(STORED_RUNS / "format_1_dae"), np.zeros((50, 3))
    agent.predict(obs, deterministic=False)
    copied_agent = pickle.loads(pickle.dumps(agent))
    np.testing.assert_equal(*(x.predict(obs, deterministic=False) for x in (agent, copied_agent)))


@pytest.mark.parametrize(
    ("run_name", "attribute", "make_env"),
    [("format_1_dae", "relevance", SignMatchingEnv), ("format_1_asr", "model", HiddenVelocityEnv)],
)
def test_a_used_result_and_its_wrapper_can_be_pickled(run_name, attribute, make_env):
    result = getattr(endorl.load(STORED_RUNS / run_name), attribute)
    env = result.wrap(make_env())
    expected = env.reset(seed=1)[0]
    copied_result, copied_env = pickle.loads(pickle.dumps((result, env)))
    np.testing.assert_array_equal(copied_result.wrap(make_env()).reset(seed=1)[0], expected)
    np.testing.assert_array_equal(copied_env.step(0)[0], env.step(0)[0])


def test_a_saved_agent_is_evaluated_on_its_training_environment(tmp_path):
    train_small_agent("SignMatching-v0", out=tmp_path / "run", steps=8, state="all", algo="cmaes")
    agent = endorl.load(tmp_path / "run")
    agent.save(tmp_path / "best")
    expected = endorl.evaluate(tmp_path / "run", episodes=2).returns
    for source in (agent, tmp_path / "best"):
        returns = endorl.evaluate(source, episodes=2, progress=False).returns
        np.testing.assert_array_equal(returns, expected)


def test_a_module_named_by_a_model_file_is_not_imported(tmp_path):
    replace(endorl.load(STORED_RUNS / "format_1"), env_id="untrusted:Task-v0").save(tmp_path)
    for source in (tmp_path, endorl.load(tmp_path)):
        with pytest.raises(endorl.EndorlError, match="would import the module 'untrusted'"):
            endorl.evaluate(source)


@pytest.mark.filterwarnings("error:Explicitly requested dtype")
def test_trains_and_exports_with_x64(tmp_path):
    with jax.enable_x64(True):
        agent = train_small_agent(
            "endorl/ToyExoMDP-v0", backend="gymnax", steps=8, state="all", algo="cmaes"
        )
        assert endorl.export(agent, tmp_path / "policy.onnx") < 1e-4
