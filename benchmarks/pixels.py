"""Score runs of the two presets through `load` and `predict`, in Gymnasium's own environments."""

import argparse
import json
from pathlib import Path

import numpy as np
from harness import print_header, print_row

import endorl
from endorl.adapters.factory import make_gymnasium
from endorl.experiments.image_benchmarks import EVAL_DISTRACTORS

FIRST_SEED = 1_000_000


def generate_returns(run_directory, distractors, episode_count):
    """Yield the return of each episode of a saved agent, under these visual distractors."""
    agent = endorl.load(run_directory)
    env_id = json.loads((run_directory / "config.json").read_text())["env"]
    with make_gymnasium(env_id, **agent.config.env_kwargs) as base_env:
        env = endorl.VisuallyDistracted(base_env, distractors) if distractors else base_env
        for seed in range(FIRST_SEED, FIRST_SEED + episode_count):
            (obs, _), state, episode_return, done = env.reset(seed=seed), None, 0, False
            while not done:
                action, state = agent.predict(obs, state)
                obs, reward, terminated, truncated, _ = env.step(action)
                episode_return, done = episode_return + reward, terminated or truncated
            yield episode_return


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("run_directories", type=Path, nargs="+")
    parser.add_argument("--episodes", type=int, default=100)
    parser.add_argument(
        "--tests", nargs="+", default=list(EVAL_DISTRACTORS), choices=EVAL_DISTRACTORS
    )
    arguments = parser.parse_args()
    print_header("run", "test", "mean ± std", "median")
    for run_directory in arguments.run_directories:
        for test in arguments.tests:
            returns = list(
                generate_returns(run_directory, EVAL_DISTRACTORS[test], arguments.episodes)
            )
            mean_and_std = f"{np.mean(returns):.0f} ± {np.std(returns):.0f}"
            print_row(run_directory.name, test, mean_and_std, f"{np.median(returns):.0f}")
