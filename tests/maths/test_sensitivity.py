import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from probe_envs import ProbeEnv, train_small_agent

import endorl
from endorl.maths import sensitivity

SAMPLES = np.random.default_rng(0).standard_normal((11, 3))


def test_averages_absolute_values_and_weights_chunks_by_size(monkeypatch):
    monkeypatch.setattr(sensitivity, "MAX_CHUNK_ELEMENTS", 24)
    actual = endorl.sensitivity(
        lambda x: {"a": x[0] ** 2, "b": -3 * x[1]}, SAMPLES, per_output=True
    )
    np.testing.assert_allclose(
        actual, [[2 * abs(SAMPLES[:, 0]).mean(), 0, 0], [0, 3, 0]], rtol=1e-5
    )


def test_matches_linear_layer_weights_and_preserves_input_shape():
    layer = eqx.nn.Linear(3, 5, key=jax.random.key(0))
    np.testing.assert_allclose(endorl.sensitivity(layer, SAMPLES), abs(layer.weight).mean(0), 1e-5)
    actual = endorl.sensitivity(jnp.trace, np.ones((4, 2, 2), np.uint8))
    np.testing.assert_array_equal(actual, np.eye(2))


def test_agent_sensitivity_is_per_signal_in_observation_units():
    space = spaces.Dict(a=spaces.Box(0, 100, (2,)), mode=spaces.Discrete(2))
    agent = train_small_agent(lambda: ProbeEnv(space), state="all", drop=["a[1]"])
    actual = endorl.sensitivity(agent, {"a": np.array([[50, np.nan]]), "mode": np.array([1])})
    # One feature of three is a[0] over its standard deviation.
    np.testing.assert_allclose(actual, [12**0.5 / 100 / 3, 0, np.nan], rtol=0.05)


@pytest.mark.parametrize(
    ("model", "inputs", "message"),
    [
        (jnp.tanh, [], "at least one sample"),
        (jnp.tanh, [[np.inf]], "finite"),
        (jnp.tanh, [[1, 2], [3]], "one array"),
        (np.tanh, SAMPLES, "JAX function"),
        (lambda x: x @ jnp.eye(4), SAMPLES, r"shape \(3,\)"),
        (jnp.argmax, SAMPLES, "no derivative"),
    ],
)
def test_rejects_invalid_model_or_inputs(model, inputs, message):
    with pytest.raises(endorl.EndorlError, match=message):
        endorl.sensitivity(model, inputs)
