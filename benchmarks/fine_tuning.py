"""Steps to solve Pendulum at another gravity, by fine-tuning and from scratch.

The task counts as solved once an evaluation's return is within 15% of the median final return of
the runs from scratch. Both kinds of run have the same budget and the same evaluation episodes.
"""

import argparse
import json
import math
import tempfile
from pathlib import Path

import numpy as np
from harness import SEEDS, format_median_range, print_header, print_row, run_grid

import endorl
from endorl.training.periodic_evaluation import SEED_OFFSET

ENV_ID = "Pendulum-v1"
EVAL_EPISODES = 16
EVAL_INTERVAL = 256
RETURN_TOLERANCE = 0.15


def run_fine_tuning_trial(seed, gravity, **settings):
    """Return the (step, return) curves at `gravity`. That of fine-tuning starts at step 0."""
    settings |= {"seed": seed, "progress": False}
    target_task = {"env_kwargs": {"g": gravity}}
    evaluation = {"eval_every": EVAL_INTERVAL, "eval_episodes": EVAL_EPISODES}
    with tempfile.TemporaryDirectory() as directory:
        source = Path(directory, "source")
        agent = endorl.train(ENV_ID, out=source, **settings)
        zero_shot = endorl.evaluate(
            agent, episodes=EVAL_EPISODES, seed=seed + SEED_OFFSET, **target_task
        )
        curves = {"from scratch": [], "fine-tuned": [(0, float(zero_shot.returns.mean()))]}
        for name, init_from in {"from scratch": None, "fine-tuned": source}.items():
            out = Path(directory, name)
            endorl.train(
                ENV_ID, out=out, init_from=init_from, **target_task, **evaluation, **settings
            )
            records = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
            curves[name] += [(x["step"], x["eval_return"]) for x in records if "eval_return" in x]
    return curves


def find_first_solved_step(curve, target):
    """Return the first step of `curve` whose return reaches `target`, or infinity."""
    return next((step for step, value in curve if value >= target), math.inf)


def print_results(results):
    """Print the target, the source's zero-shot return, and the steps of each kind of run."""
    reference = np.median([x["from scratch"][-1][1] for x in results])
    target = reference - RETURN_TOLERANCE * abs(reference)
    zero_shot = [x["fine-tuned"][0][1] for x in results]
    print(f"Target {target:.0f}. The source's zero-shot return: {format_median_range(zero_shot)}.")
    if solved_count := sum(value >= target for value in zero_shot):
        print(f"{solved_count} of the sources already reach the target. Choose another --gravity.")
    print_header("run", "steps to the target", "final return")
    for name in results[0]:
        steps = [find_first_solved_step(x[name], target) for x in results]
        final_returns = [x[name][-1][1] for x in results]
        print_row(name, format_median_range(steps), format_median_range(final_returns))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS[:3])
    parser.add_argument("--gravity", type=float, default=15.0, help="The source's is 10.")
    parser.add_argument("--steps", type=int, default=20_000)
    parser.add_argument("--algo", default="auto")
    arguments = vars(parser.parse_args())
    seeds = arguments.pop("seeds")
    for _, results in run_grid(run_fine_tuning_trial, {ENV_ID: arguments}, seeds):
        print_results(results)
