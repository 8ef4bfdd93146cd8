"""`discover` and PPO on MuJoCo robots among irrelevant signals. Needs `gymnasium[mujoco]`."""

import argparse
from time import process_time

import numpy as np
import robot_envs
from harness import (
    evaluate_agent,
    format_column,
    format_median_range,
    get_column,
    print_header,
    print_row,
)
from robot_envs import ROBOTS
from scoring import VERDICT_RATES, Score, format_rates, list_mistakes, sum_counts
from trials import add_trial_arguments, run_trials

import endorl

PARTS = ("discover", "train")
SOURCE_PATHS = (__file__, robot_envs.__file__)
TRAIN_STEPS = 100_000
BASELINE = "cheetah_clean", "all"
TRAINING_RUNS = (
    BASELINE,
    ("cheetah_noisy", "auto"),
    ("cheetah_noisy", "all"),
    ("cheetah_neighbours", "auto"),
)


def score_signals(robot, signals):
    """Score the verdicts of `signals` against the ground truth of `robot`."""
    with ROBOTS[robot]() as env:
        truths = {signal.name: truth for signal, truth in zip(signals, env.truths, strict=True)}
    return Score(truths, {signal.name: signal for signal in signals}).to_json()


def discover_robot(robot, steps, seed, code_digest):
    """Run `discover` once, and return its CPU time and its score."""
    settings = {"steps": steps} if steps else {}
    discover, start_time = endorl.discover, process_time()
    signals = discover(ROBOTS[robot], seed=seed, progress=False, **settings).signals
    return {"seconds": process_time() - start_time} | score_signals(robot, signals)


def train_robot(robot, state, steps, episodes, seed, code_digest):
    """Train once, and return the CPU time, the clean return and the score of the verdicts."""
    train, start_time = endorl.train, process_time()
    agent = train(ROBOTS[robot], algo="ppo", state=state, steps=steps, seed=seed, progress=False)
    result = {"seconds": process_time() - start_time}
    result["return"] = evaluate_agent(agent, ROBOTS[robot], episodes)
    return result | score_signals(robot, agent.relevance.signals)


def run_discovery(arguments):
    """Print the table, and return the mistakes."""
    cases = {robot: {"robot": robot, "steps": arguments.steps} for robot in arguments.robots}
    print_header("robot", *VERDICT_RATES, "CPU seconds")
    mistakes = []
    for robot, results in run_trials(discover_robot, cases, arguments, SOURCE_PATHS):
        rates = format_rates(sum_counts(results), VERDICT_RATES)
        print_row(robot, *rates, format_column(results, "seconds", 1))
        mistakes += list_mistakes(robot, arguments.seeds, results)
    return mistakes


def run_training(arguments):
    """Print the table, and return the mistakes."""
    budget = {"steps": arguments.steps or TRAIN_STEPS, "episodes": arguments.episodes}
    cases = {
        (robot, state): {"robot": robot, "state": state, **budget}
        for robot, state in TRAINING_RUNS
        if robot in arguments.robots
    }
    rates = {name: VERDICT_RATES[name] for name in ("needed dropped", "irrelevant dropped")}
    print_header("robot", "state", "clean return", "of the clean robot's", *rates, "CPU seconds")
    mistakes, baseline = [], 0
    for (robot, state), results in run_trials(train_robot, cases, arguments, SOURCE_PATHS):
        returns = get_column(results, "return")
        if (robot, state) == BASELINE:
            baseline = np.median(returns)
        print_row(
            robot,
            f"`{state}`",
            format_median_range(returns),
            f"{np.median(returns) / baseline:.0%}" if baseline > 0 else "",
            *format_rates(sum_counts(results if state == "auto" else []), rates),
            format_column(results, "seconds", 1),
        )
        if state == "auto":
            mistakes += list_mistakes(robot, arguments.seeds, results)
    return mistakes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--robots", nargs="+", choices=ROBOTS, default=list(ROBOTS))
    parser.add_argument("--steps", type=int, help=f"by default, {TRAIN_STEPS:,} for `train`")
    parser.add_argument("--episodes", type=int, default=16, help="to evaluate each agent on")
    add_trial_arguments(parser)
    arguments = parser.parse_args()
    for part in arguments.parts:
        mistakes = run_discovery(arguments) if part == "discover" else run_training(arguments)
        print("", *mistakes if arguments.verbose else (), sep="\n")


if __name__ == "__main__":
    main()
