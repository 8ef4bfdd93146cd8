"""Wall time of a process that trains on CartPole for 100,000 steps, and the latency of `predict`.

The peers have RL Zoo's settings, and endorl its defaults, discovery and report included.
"""

import sys
import tempfile
import timeit
from functools import partial
from importlib import import_module

import gymnasium as gym
from commands import ENDORL_COMMAND, measure_process
from harness import evaluate_policy, format_median_range, parse_seeds, print_header, print_row

import endorl
from endorl.training.jax_setup import configure_jax

# Before SBX starts JAX, so that both dispatch in the same way.
configure_jax()

ENV_ID, STEPS = "CartPole-v1", 100_000
PEER_MODULES = {"Stable-Baselines3": "stable_baselines3", "SBX": "sbx"}
PEER_PROGRAM = """
import sys, torch
from {module} import PPO
from stable_baselines3.common.env_util import make_vec_env
torch.set_num_threads(1)
model = PPO(
    "MlpPolicy", make_vec_env("CartPole-v1", 8), n_steps=32, batch_size=256, n_epochs=20,
    gamma=0.98, gae_lambda=0.8, learning_rate=lambda remaining: 1e-3 * remaining,
    clip_range=lambda remaining: 0.2 * remaining, seed=int(sys.argv[1]),
)
model.learn(100_000).save(sys.argv[2] + "/peer")
"""


def measure_microseconds(call):
    """Return the duration of `call()`, as the best of 10 means over 200 calls."""
    return min(timeit.repeat(call, number=200, repeat=10)) / 200 * 1e6


def train_agents(seed, directory):
    """Yield each trainer's name, the wall time of its process, and the loaded agent."""
    for name, module in PEER_MODULES.items():
        command = [sys.executable, "-c", PEER_PROGRAM.format(module=module), str(seed), directory]
        seconds = measure_process(command).seconds
        yield name, seconds, import_module(module).PPO.load(f"{directory}/peer")
    for name in ("endorl, first run", "endorl, programs cached"):
        flags = "--steps", str(STEPS), "--seed", str(seed), "--out", f"{directory}/{name}"
        command = [*ENDORL_COMMAND, "train", ENV_ID, *flags]
        seconds = measure_process(command, f"{directory}/cache").seconds
        yield name, seconds, endorl.load(f"{directory}/{name}")


if __name__ == "__main__":
    results, obs = {}, gym.make(ENV_ID).reset(seed=0)[0]
    for seed in parse_seeds():
        with tempfile.TemporaryDirectory() as directory:
            for name, seconds, agent in train_agents(seed, directory):
                predict = partial(agent.predict, deterministic=True)
                final_return = evaluate_policy(predict, ENV_ID, episodes=16, seed=0)
                latency = measure_microseconds(partial(predict, obs))
                results.setdefault(name, []).append((seconds, final_return, latency))
    print_header("trainer", "seconds", "final return", "`predict`, microseconds")
    for name, rows in results.items():
        print_row(name, *map(format_median_range, zip(*rows, strict=True), (1, 0, 0), strict=True))
