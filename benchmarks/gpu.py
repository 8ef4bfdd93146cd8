"""Wall time and results of the same commands on a GPU and on two CPU cores of its machine."""

import os
import tempfile

import jax
import numpy as np
from commands import ENDORL_COMMAND, measure_process
from harness import print_header, print_row

import endorl

COMMANDS = {
    "CartPole": "train CartPole-v1",
    "MinAtar": "train Asterix-MinAtar --preset minatar --steps 500000",
    "fit": "fit endorl/Structured-v0",
}


def summarize_run(run_directory):
    """Return the size and the score of a world model, or the mean return of an agent."""
    result = endorl.load(run_directory)
    if hasattr(result, "encode"):
        return f"{result.size} ASRs, reward R² {result.scores['reward']:.3f}"
    return f"return {endorl.evaluate(run_directory).returns.mean():.1f}"


def encode_on_device(run_directory, device):
    """Return a saved world model's encoding of one fixed random episode."""
    rng = np.random.default_rng(0)
    observations, actions = rng.normal(0, 0.5, (1_000, 32)), rng.uniform(-1, 1, (1_000, 2))
    with jax.default_device(jax.devices(device)[0]):
        return endorl.load(run_directory).encode(observations, actions)


if __name__ == "__main__":
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))
    prefixes = {"GPU": [], "CPU": ["taskset", "-c", cores, "env", "JAX_PLATFORMS=cpu"]}
    print_header("command", "device", "seconds", "outcome")
    with tempfile.TemporaryDirectory() as directory:
        for name, arguments in COMMANDS.items():
            for device, prefix in prefixes.items():
                out = f"{directory}/{name}-{device}"
                flags = "--seed", "61", "--out", out
                command = [*prefix, *ENDORL_COMMAND, *arguments.split(), *flags]
                seconds = measure_process(command, f"{out}-cache").seconds
                print_row(name, device, f"{seconds:.0f}", summarize_run(out))
        on_cpu, on_gpu = (encode_on_device(f"{directory}/fit-GPU", x) for x in ("cpu", "gpu"))
        print(f"\nOne model's encodings differ by up to {abs(on_cpu - on_gpu).max():.1g}.")
