"""Run directories written by past releases must keep loading. Never regenerate them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from image_envs import DotLaneEnv
from probe_envs import HiddenVelocityEnv, SignMatchingEnv, read_run_metrics

import endorl

STORED_RUN = Path(__file__).parent / "format_1"


def test_a_ppo_agent_reproduces_its_stored_outputs():
    expected = json.loads((STORED_RUN / "expected.json").read_text())
    agent = endorl.load(STORED_RUN)
    assert agent.signals == ["obs[0]"]
    assert [signal.verdict for signal in agent.relevance.signals] == ["keep", "drop", "drop"]
    assert agent.predict(expected["obs"])[0].tolist() == expected["actions"]
    np.testing.assert_allclose(agent.value(expected["obs"]), expected["values"], rtol=1e-4)
    exogenous_rewards = agent.relevance.exogenous_reward(np.eye(3), np.zeros((3, 3)))
    assert exogenous_rewards[1] - exogenous_rewards[2] == pytest.approx(3, abs=0.05)


def test_a_dae_run_without_cross_terms_loads_and_resumes(tmp_path):
    directory = shutil.copytree(STORED_RUN.with_name("format_1_dae"), tmp_path / "run")
    expected, agent = json.loads((directory / "expected.json").read_text()), endorl.load(directory)
    np.testing.assert_allclose(agent.predict(expected["obs"])[0], expected["actions"], atol=1e-5)
    np.testing.assert_allclose(agent.value(expected["obs"]), expected["values"], rtol=1e-4)
    endorl.train(
        lambda: SignMatchingEnv(actions=spaces.Box(-1, 1, (2,))), out=directory, resume=True
    )
    assert endorl.load(directory).predict([1.0, 0, 0])[0][0] > 0.1


def test_a_ppo_run_resumes(tmp_path):
    shutil.copytree(STORED_RUN, tmp_path / "run")
    steps = []
    endorl.train(
        SignMatchingEnv,
        out=tmp_path / "run",
        resume=True,
        callback=lambda metrics, _: steps.append(metrics["step"]),
    )
    assert 1_500 < steps[0] < 2_000 < steps[-1]


def test_a_dqn_run_on_a_world_model_loads_and_resumes(tmp_path):
    directory = shutil.copytree(STORED_RUN.with_name("format_1_asr"), tmp_path / "run")
    expected = json.loads((directory / "expected.json").read_text())
    agent, state = endorl.load(directory), None
    for obs, expected_action in zip(expected["obs"], expected["actions"], strict=True):
        action, state = agent.predict(obs, state)
        assert action == expected_action
    latent = agent.model.encode(expected["obs"], expected["actions"], view="latent")
    np.testing.assert_allclose(latent, expected["latent"], atol=1e-4)
    resumed = endorl.train(HiddenVelocityEnv, out=directory, resume=True, progress=False)
    assert endorl.evaluate(resumed, HiddenVelocityEnv).returns.mean() > 15


def test_an_image_agent_reproduces_its_stored_outputs():
    directory, env = STORED_RUN.with_name("format_1_images"), DotLaneEnv(trial_length=2)
    expected, agent = json.loads((directory / "expected.json").read_text()), endorl.load(directory)
    obs, state = env.reset(seed=1)[0], None
    for expected_action, expected_value in zip(
        expected["actions"], expected["values"], strict=True
    ):
        action, state = agent.predict(obs, state)
        assert (action, agent.value(obs)) == (
            expected_action,
            pytest.approx(expected_value, abs=1e-3),
        )
        obs = env.step(action)[0]


@pytest.mark.parametrize(
    ("run_name", "env_class", "budget"),
    [
        ("format_2_asr", HiddenVelocityEnv, 3_000),
        ("format_2_cmaes", SignMatchingEnv, 4_000),
        ("format_3_sac", SignMatchingEnv, 3_000),
        ("format_4_sac", SignMatchingEnv, 3_000),
    ],
)
def test_a_later_run_reproduces_its_actions_and_resumes(run_name, env_class, budget, tmp_path):
    directory = shutil.copytree(STORED_RUN.with_name(run_name), tmp_path / "run")
    expected = json.loads((directory / "expected.json").read_text())
    agent, state = endorl.load(directory), None
    for obs, expected_action in zip(expected["obs"], expected["actions"], strict=True):
        action, state = agent.predict(obs, state)
        np.testing.assert_allclose(action, expected_action, atol=1e-4)
    if "latent" in expected:
        latent = agent.model.encode(expected["obs"], expected["actions"], view="latent")
        np.testing.assert_allclose(latent, expected["latent"], atol=1e-4)
    stored_metrics, actions = read_run_metrics(directory), spaces.Box(-1, 1, (1,))
    endorl.train(lambda: env_class(actions=actions), out=directory, resume=True, progress=False)
    metrics = read_run_metrics(directory)
    assert metrics[: len(stored_metrics)] == stored_metrics
    assert stored_metrics[-1]["step"] < 0.95 * budget < metrics[-1]["step"] <= budget
