"""Whether the seeds of a JAX environment would run faster in one program than in turn."""

import timeit

import equinox as eqx
import jax
import numpy as np
from harness import print_header, print_row

from endorl.config import TrainConfig
from endorl.training.jax_setup import configure_jax
from endorl.training.train_step import StepInput, StepState, scan_train_steps
from endorl.training.trainer import OnlineTrainer

SEED_COUNT = 5
ENV_IDS = ("CartPole-v1", "endorl/Structured-v0")


def measure_milliseconds(function, inputs):
    compiled = eqx.filter_jit(function)
    times = timeit.repeat(lambda: jax.block_until_ready(compiled(*inputs)), number=1, repeat=21)
    return 1e3 * np.median(times)


def compare_times(name):
    config = TrainConfig(state="all", backend="gymnax")
    trainer = OnlineTrainer(config.open_env(name), config)
    state = trainer.init()
    limits, progress, keys = trainer.schedule.plan_rollouts(state.counters)

    def run_iteration(step_state, keys):
        return scan_train_steps(
            trainer.train_step, step_state, StepInput(limits, progress), None, keys
        )[0]

    inputs = StepState(state.agent_state, state.rollout_state), keys
    batched_inputs = jax.device_put(jax.tree.map(lambda x: np.stack([x] * SEED_COUNT), inputs))
    sequential = SEED_COUNT * measure_milliseconds(run_iteration, inputs)
    return sequential, measure_milliseconds(jax.vmap(run_iteration), batched_inputs)


if __name__ == "__main__":
    configure_jax()
    print_header(f"milliseconds for an iteration of {SEED_COUNT} seeds", "in turn", "batched")
    for name in ENV_IDS:
        print_row(name, *(f"{x:.0f}" for x in compare_times(name)))
