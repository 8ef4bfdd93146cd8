"""The pure training step: under `lax.scan`, and under `vmap` with a seed axis."""

from functools import cache

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import endorl
from endorl.config import TrainConfig
from endorl.core.validation import apply_overrides
from endorl.maths.jax_generator import JaxGenerator
from endorl.representations.signal_selection import SelectedSignals
from endorl.training.train_step import StepInput, StepState, scan_train_steps
from endorl.training.trainer import OnlineTrainer

ENV_ID, STEP_COUNT = "endorl/ToyExoMDP-v0", 3
SETTINGS = {
    "state": "all",
    "backend": "gymnax",
    "num_envs": 4,
    "ppo": {"round_steps": 64, "minibatch": 32, "epochs": 2, "hidden": [8]},
    # The buffer wraps around in the third step, and the first step precedes the warm-up's end.
    "dqn": {"round_steps": 64, "updates": 4, "capacity": 150, "warm_up": 100, "hidden": [8]},
}
STEP_INPUTS = StepInput(np.int32([16] * STEP_COUNT), np.float32([0, 0.1, 0.2]))


@cache
def create_trainer(algo):
    config = apply_overrides(TrainConfig(), SETTINGS, {"algo": algo})
    return OnlineTrainer(config.open_env(ENV_ID), config)


def create_step_state(trainer, gains):
    """Return a state with a fixed-width selection, and a replay buffer on the device."""
    state = trainer.init()
    selection = SelectedSignals.from_gains([0] * len(gains), gains, fixed_width=True)
    algorithm_state = trainer.algorithm.to_device(state.agent_state.algorithm_state, len(gains))
    agent_state = state.agent_state._replace(selection=selection, algorithm_state=algorithm_state)
    return StepState(agent_state, state.rollout_state)


def create_keys(seed):
    return jax.random.split(jax.random.PRNGKey(seed), STEP_COUNT)


def assert_trees_close(actual, expected):
    leaves = (jax.tree.leaves(eqx.filter(x, eqx.is_array)) for x in (actual, expected))
    for actual_leaf, expected_leaf in zip(*leaves, strict=True):
        np.testing.assert_allclose(actual_leaf, expected_leaf, rtol=1e-3, atol=1e-4)


def test_scan_equals_a_python_loop_over_the_step():
    trainer, keys = create_trainer("ppo"), create_keys(0)
    state = expected = create_step_state(trainer, np.ones(len(trainer.env.observations.names)))

    @jax.jit
    def run_step(state, step_input, key):
        rng = JaxGenerator(key)
        return trainer.train_step(state, step_input, None, rng, rng)[0]

    for limit, progress, key in zip(*STEP_INPUTS, keys, strict=True):
        expected = run_step(expected, StepInput(limit, progress), key)
    actual, _ = scan_train_steps(trainer.train_step, state, STEP_INPUTS, None, keys)
    assert_trees_close(actual, expected)


def test_seeds_with_different_verdicts_run_in_one_program():
    trainer = create_trainer("dqn")
    signal_indices = np.arange(len(trainer.env.observations.names))
    states = [create_step_state(trainer, np.float32(signal_indices > seed)) for seed in range(2)]
    keys = jnp.stack([create_keys(seed) for seed in range(2)])

    def train(state, keys):
        return scan_train_steps(trainer.train_step, state, STEP_INPUTS, None, keys)[0]

    batched = jax.vmap(train)(jax.tree.map(lambda *x: jnp.stack(x), *states), keys)
    assert_trees_close(jax.tree.map(lambda x: x[1], batched), train(states[1], keys[1]))


def test_device_replay_buffer_holds_the_same_rows_as_the_host_one():
    trainer = create_trainer("dqn")
    state = create_step_state(trainer, np.ones(len(trainer.env.observations.names)))
    (agent_state, _), outputs = scan_train_steps(
        trainer.train_step, state, STEP_INPUTS, None, create_keys(0)
    )
    rollouts = [jax.tree.map(lambda x, i=i: x[i], outputs.trajectory) for i in range(STEP_COUNT)]
    on_host = trainer.algorithm.refill_replay_buffer(agent_state.algorithm_state, rollouts)
    assert on_host.replay.is_on_host
    assert_trees_close(agent_state.algorithm_state.replay, on_host.replay)


def test_fixed_width_selection_never_reads_a_dropped_nan():
    selection = SelectedSignals.from_gains([0, 0, 2], np.float32([0.5, 0, 1]), fixed_width=True)
    assert selection.features(np.float32([4, np.nan, 1])).tolist() == [2, 0, 0, 1]


@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_run_with_several_rollouts_in_each_call_resumes_exactly(algo, tmp_path):
    settings = SETTINGS | {"algo": algo, "steps": 20_001, "progress": False}
    steps = []
    expected = endorl.train(ENV_ID, callback=lambda x, _: steps.append(x["step"]), **settings)
    assert 128 < steps[0] <= 192
    assert 20_001 - 64 < steps[-1] <= 20_001
    endorl.train(ENV_ID, out=tmp_path, callback=lambda x, _: x["step"] < 5_000, **settings)
    resumed = endorl.train(ENV_ID, out=tmp_path, resume=True, progress=False)
    assert eqx.tree_equal(resumed.networks, expected.networks)
