import jax
import jax.numpy as jnp
import numpy as np
import pytest

pytest.importorskip("onnxruntime")

import onnxruntime

from endorl.core.errors import UsageError
from endorl.onnx_export.jaxpr_converter import GraphBuilder

INPUTS = np.random.default_rng(0).normal(0, 2, (5, 6)).astype(np.float32)
WEIGHTS = np.arange(6, dtype=np.float32).reshape(3, 2)
FUNCTIONS = {
    "exact gelu": lambda x: jax.nn.gelu(x, approximate=False),
    "boolean where": lambda x: x * jnp.where(x > 0, x > 1, x < -2),
    "boolean maximum": lambda x: x * jnp.maximum(x > 1, x < -1),
    "any and all": lambda x: x * ((x > 2).any() ^ (x > -2).all()),
    "checkpoint": jax.checkpoint(jnp.tanh),
    "logsumexp": lambda x: x - jax.nn.logsumexp(x),
    "batched einsum": lambda x: jnp.einsum("bi,ib->b", x.reshape(2, 3), WEIGHTS),
    "bfloat16 weights": lambda x: x.reshape(2, 3) @ WEIGHTS.astype(jnp.bfloat16),
    "clamp": lambda x: jax.lax.clamp(-1.0, x, 1.0),
}


def run_as_onnx(function):
    graph = GraphBuilder()
    (output,) = graph.add_function(function, graph.add_input("x", (6,), np.float32))
    model = graph.build_model({"y": output}, {}).SerializeToString()
    return onnxruntime.InferenceSession(model).run(None, {"x": INPUTS})[0]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_matches_jax(name):
    expected = jax.jit(jax.vmap(FUNCTIONS[name]))(INPUTS)
    np.testing.assert_allclose(run_as_onnx(FUNCTIONS[name]), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: 2 * x.astype(jnp.bfloat16), "in bfloat16"),
        (lambda x: x.astype(int) & 1, "bitwise and on int32"),
    ],
)
def test_error_names_the_unsupported_operation(function, message):
    with pytest.raises(UsageError, match=message):
        run_as_onnx(function)
