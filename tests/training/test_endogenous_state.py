import numpy as np
import pytest
from gymnasium import spaces
from probe_envs import ProbeEnv, SignMatchingEnv, train_small_agent

import endorl
from endorl.envs.toy import BLOCK_SIZE, STATE_SIZE, ToyEnv

TOY_ENV_ID = "endorl/LinearToyExoMDP-v0"
FAST_SETTINGS = {"state": "endogenous", "encoder": {"hidden": (16,), "updates": 200}}


def test_encoder_ignores_the_exogenous_block_and_the_agent_learns(tmp_path):
    ppo = {"gamma": 0.6, "learning_rate": 1e-3}
    agent = train_small_agent(
        TOY_ENV_ID, steps=8_192, state="endogenous", backend="gymnax", ppo=ppo, out=tmp_path
    )
    system = ToyEnv(mixing="linear").system
    states = np.random.default_rng(0).normal(size=(64, STATE_SIZE))
    sensitivities = endorl.sensitivity(
        lambda s: agent.representation.features(system.compute_observation(s)), states
    )
    assert sensitivities[BLOCK_SIZE:].mean() < 0.15 * sensitivities[:BLOCK_SIZE].mean()
    # The mean return is 0 for random actions, and about 16 for the one-step greedy policy.
    assert endorl.evaluate(tmp_path, episodes=64).clean_returns.mean() > 12
    obs = system.compute_observation(states)
    np.testing.assert_array_equal(endorl.load(tmp_path).predict(obs)[0], agent.predict(obs)[0])


@pytest.mark.parametrize("objective", ["q", "dae", "effects"])
def test_learns_continuous_actions_with_each_objective(objective):
    def make_env():
        return SignMatchingEnv(actions=spaces.Box(-1, 1, (2,), np.float32))

    encoder = FAST_SETTINGS["encoder"] | {"objective": objective}
    agent = train_small_agent(
        make_env, steps=5_000, state="endogenous", encoder=encoder, ppo={"gamma": 0.3}
    )
    actions = agent.predict([[-1.0, 0, 0], [1.0, 0, 0]])[0][:, 0]
    assert actions[0] < -0.3 < 0.3 < actions[1]


@pytest.mark.parametrize("stop_step", [200, 700])
def test_resumes_exactly_before_and_after_the_encoder_fit(tmp_path, stop_step):
    uninterrupted = train_small_agent(SignMatchingEnv, **FAST_SETTINGS)
    train_small_agent(
        SignMatchingEnv,
        out=tmp_path,
        callback=lambda metrics, _: metrics["step"] < stop_step,
        **FAST_SETTINGS,
    )
    resumed = endorl.train(SignMatchingEnv, out=tmp_path, resume=True, progress=False)
    np.testing.assert_array_equal(resumed.value(np.eye(3)), uninterrupted.value(np.eye(3)))


@pytest.mark.parametrize("settings", [{"advantage": "dae"}, {"state": "endogenous"}])
def test_rejects_actions_that_cannot_be_centred_before_any_step(settings, tmp_path):
    env = ProbeEnv(actions=spaces.Dict(valve=spaces.Discrete(2), note=spaces.Text(3)))
    with pytest.raises(endorl.EndorlError, match=r"action\.note is a Text space"):
        train_small_agent(env, out=tmp_path / "run", **settings)
    assert env.total_steps == 0
    assert not (tmp_path / "run").exists()


def test_rejects_too_many_inputs():
    with pytest.raises(endorl.EndorlError, match="up to 2,048 inputs"):
        train_small_agent(ProbeEnv(observations=spaces.Discrete(5_000)), state="endogenous")
