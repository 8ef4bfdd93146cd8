from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

pytest.importorskip("onnxruntime")

import onnx
import onnxruntime
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from probe_envs import ProbeEnv, train_small_agent

import endorl
from endorl.cli import main
from endorl.onnx_export import jaxpr_converter

RELEASED_RUNS = Path(__file__).parents[1] / "store"
VECTOR, BOX = spaces.Box(-5, 5, (3,)), spaces.Box(np.float32([0, -1]), np.float32([100, -0.99]))
# Too few steps for any update, since the weights do not matter here.
UNTRAINED = {"steps": 8, "state": "all", "algo": "cmaes"}


def create_untrained_agent(observations, actions, **settings):
    agent = train_small_agent(lambda: ProbeEnv(observations, actions), **UNTRAINED | settings)
    rng = np.random.default_rng(0)

    def perturb(x):
        return x + 0.3 * rng.standard_normal(x.shape, "f") if eqx.is_inexact_array(x) else x

    object.__setattr__(agent, "networks", jax.tree.map(perturb, agent.networks))
    return agent


def open_session(result, directory):
    endorl.export(result, directory / "policy.onnx")
    onnx.checker.check_model(directory / "policy.onnx", full_check=True)
    return onnxruntime.InferenceSession(directory / "policy.onnx")


def create_network_factory(activation):
    def network(inputs, outputs, key):
        layers = eqx.nn.MLP(inputs, 8, 8, 1, activation, key=key), eqx.nn.LayerNorm(8)
        return eqx.nn.Sequential(
            [eqx.nn.Lambda(x) for x in (*layers, eqx.nn.Linear(8, outputs, key=key))]
        )

    return network


CASES = {
    "ddpg": (VECTOR, BOX, {"algo": "ddpg"}),
    "dqn": (spaces.Discrete(5, start=2), spaces.Discrete(3, start=-1), {"algo": "dqn"}),
    "offset": (spaces.Box(1e9, 1e9 + 0.01, (2,), np.float64), spaces.Box(-1, 1, (1,), float), {}),
    "shaped": (spaces.Box(0, 255, (4,), np.uint8), spaces.MultiDiscrete([[2], [4]]), {}),
    "flags": (spaces.MultiBinary(3), spaces.MultiBinary(2), {}),
    "grid": (spaces.Box(0, 1, (5, 5, 2)), BOX, {"algo": "ppo", "ppo": {"channels": (3,)}}),
    "custom network": (
        VECTOR,
        BOX,
        {"algo": "ddpg", "network": create_network_factory(jax.nn.gelu)},
    ),
    "encoder": (VECTOR, BOX, {"state": "endogenous", "encoder": {"updates": 1, "hidden": (8,)}}),
}


@pytest.mark.parametrize("case", CASES)
def test_onnx_policy_matches_predict(case, tmp_path):
    observations, actions, settings = CASES[case]
    agent = create_untrained_agent(observations, actions, **settings)
    session = open_session(agent, tmp_path)
    for batch_size in (1, 50):
        obs = batch_space(observations, batch_size).sample()
        (actual,), (expected, _) = session.run(None, {"obs": obs}), agent.predict(obs)
        assert (actual.dtype, actual.shape) == (actions.dtype, (batch_size, *actions.shape))
        np.testing.assert_allclose(actual, expected, atol=1e-4)
    assert len(np.unique(actual, axis=0)) > 1


def test_dict_keys_are_inputs_and_dropped_signals_are_not_read(tmp_path):
    space = spaces.Dict([("speed", VECTOR), ("unused", VECTOR), ("gear", spaces.Discrete(3))])
    agent, obs = create_untrained_agent(space, BOX, drop=["unused"]), batch_space(space, 4).sample()
    obs["unused"] *= np.nan
    (actual,) = open_session(agent, tmp_path).run(None, {f"obs.{k}": x for k, x in obs.items()})
    np.testing.assert_allclose(actual, agent.predict(obs)[0], atol=1e-4)


def test_recurrent_state_is_an_input_and_output_that_zeros_reset(tmp_path):
    main(["export", str(RELEASED_RUNS / "format_1_asr"), "--out", str(tmp_path / "policy.onnx")])
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    agent, rng, state = endorl.load(RELEASED_RUNS / "format_1_asr"), np.random.default_rng(0), None
    onnx_state = np.zeros((5, session.get_inputs()[1].shape[1]), np.float32)
    for obs in np.float32(rng.normal(0, 0.3, (30, 5, 1)).cumsum(axis=0)):
        starts = rng.random(5) < 0.2
        onnx_state[starts] = 0
        actual, onnx_state = session.run(None, {"obs": obs, "state": onnx_state})
        expected, state = agent.predict(obs, state, starts)
        assert actual.tolist() == expected.tolist()


def test_onnx_encoder_matches_encode(tmp_path):
    model, rng = endorl.load(RELEASED_RUNS / "format_1_asr").model, np.random.default_rng(0)
    obs, actions = np.float32(rng.normal(0, 0.3, (20, 1)).cumsum(axis=0)), rng.integers(2, size=20)
    session = open_session(model, tmp_path)
    onnx_state = np.zeros((1, session.get_inputs()[2].shape[1]), np.float32)
    for step, expected in enumerate(model.encode(obs, actions)):
        inputs = {"obs": obs[[step]], "last_action": actions[[step - 1]], "state": onnx_state}
        actual, onnx_state = session.run(None, inputs)
        np.testing.assert_allclose(actual[0], expected, atol=1e-4)


def test_writes_no_file_if_conversion_or_verification_fails(tmp_path, monkeypatch):
    with pytest.raises(endorl.EndorlError, match="uses atan"):
        open_session(
            create_untrained_agent(
                VECTOR, BOX, algo="ddpg", network=create_network_factory(jnp.arctan)
            ),
            tmp_path,
        )
    monkeypatch.setitem(jaxpr_converter.ELEMENTWISE, "tanh", "Sigmoid")
    with pytest.raises(endorl.EndorlError, match="differs from the original"):
        open_session(RELEASED_RUNS / "format_1_dae", tmp_path)
    assert not list(tmp_path.iterdir())
