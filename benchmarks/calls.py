"""Latency of `predict` and `encode`: the first call after `load`, and later calls."""

import tempfile
import timeit
from functools import partial

import jax
import numpy as np
from harness import print_header, print_row

import endorl

ENV_ID, SIGNAL_COUNT, ACTION_COUNT = "endorl/Structured-v0", 32, 2


def make_predict_call(agent, observations):
    """Return a function that calls `predict`, and carries the recurrent state between calls."""
    state = None

    def call_predict():
        nonlocal state
        _, state = agent.predict(observations, state)

    return call_predict


def make_encode_call(agent, observations):
    """Return a function that encodes `observations` as one episode with zero actions."""
    return partial(agent.model.encode, observations, np.zeros((len(observations), ACTION_COUNT)))


# name: (the agent's `state` setting, the factory of the timed call, the batch shape)
CASES = {
    "predict, one observation": ("all", make_predict_call, ()),
    "predict, 1,000": ("all", make_predict_call, (1_000,)),
    "predict with a memory, one observation": ("asr", make_predict_call, ()),
    "predict with a memory, 1,000": ("asr", make_predict_call, (1_000,)),
    "encode, 10,000 rows": ("asr", make_encode_call, (10_000,)),
    "encode, 100,000 rows": ("asr", make_encode_call, (100_000,)),
}

if __name__ == "__main__":
    print_header("milliseconds", "first call", "later")
    with tempfile.TemporaryDirectory() as directory:
        for state in ("all", "asr"):
            out = f"{directory}/{state}"
            endorl.train(ENV_ID, algo="ppo", state=state, steps=8_192, out=out, progress=False)
        for name, (state, make_call, batch_shape) in CASES.items():
            jax.clear_caches()
            rng = np.random.default_rng(0)
            observations = rng.standard_normal((*batch_shape, SIGNAL_COUNT), np.float32)
            call = make_call(endorl.load(f"{directory}/{state}"), observations)
            seconds = timeit.repeat(call, number=1, repeat=21)
            print_row(name, f"{1e3 * seconds[0]:.0f}", f"{1e3 * np.median(seconds[1:]):.3g}")
