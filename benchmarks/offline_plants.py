"""`train` on the logs of random plants, scored in the true simulator through `predict`.

Each seed is one plant. The reference is a PID controller with feed-forward that CMA-ES tunes on the
true plant, with the valves' whole range and no limit on their rate.
"""

import argparse
import os
import subprocess
import sys
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from harness import format_column, get_column, print_header, print_row
from problems.controlled_plants import CONDITIONS, ControlledPlant
from trials import add_trial_arguments, run_trials

import endorl

LOG_ROW_COUNT, SCORING_ROW_COUNT = 20_000, 20_000
LARGE_GAIN = 0.1


def run_trial(condition, seed, code_digest):
    """Run the command once. Gains are fractions of the logged controller's mean cost."""
    plant = ControlledPlant(seed, condition)
    with TemporaryDirectory() as directory:
        path, out = Path(directory) / "plant.csv", Path(directory) / "run"
        plant.record_log(LOG_ROW_COUNT).write_csv(path)
        flags = ["--action", *plant.actions, "--setpoint", *plant.setpoints]
        command = [sys.executable, "-m", "endorl", "train", path, *flags, "--reward", plant.reward]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        _, status, usage = os.wait4(subprocess.Popen([*command, "--out", out], **quiet).pid, 0)
        if status:
            raise subprocess.CalledProcessError(status, command)
        agent = endorl.load(out)
    logged, evaluation = (
        plant.score_tuning(plant.logged_tuning, SCORING_ROW_COUNT),
        agent.offline_evaluation,
    )
    with warnings.catch_warnings(action="ignore", category=endorl.OutOfRangeWarning):
        improvement = float(plant.score_agent(agent, SCORING_ROW_COUNT)) - logged
    result = {
        "seed": seed,
        "gain": improvement / -logged,
        "low": evaluation.low / -logged,
        "high": evaluation.high / -logged,
        "is_better": evaluation.verdict == "better",
        "cpu_seconds": usage.ru_utime + usage.ru_stime,
        "peak_mb": usage.ru_maxrss / 1024,
    }
    if condition == "mediocre":
        reference = plant.score_tuning(plant.tune_controller(), SCORING_ROW_COUNT)
        result["fraction"] = improvement / (reference - logged)
    return result


def print_evidence(results):
    gains, is_better = (np.array(get_column(results, key)) for key in ("gain", "is_better"))
    covered_count = sum(x["low"] <= x["gain"] <= x["high"] for x in results)
    print(
        f"\n{(is_better & (gains <= 0)).sum()} false better. Better on "
        f"{is_better[gains > LARGE_GAIN].sum()} of {(gains > LARGE_GAIN).sum()} gains over 10%. "
        f"The interval covers the truth on {covered_count} of {len(results)}."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add_trial_arguments(parser)
    parser.set_defaults(seeds=range(1_001, 1_041))
    arguments, everything = parser.parse_args(), []
    # Half of the plants are mediocre, and a quarter are in each of the other conditions.
    groups = np.split(arguments.seeds, np.array([2, 3]) * len(arguments.seeds) // 4)
    print_header("log", "plants", "gain", "of the reference's", "CPU seconds", "peak MB")
    for condition, seeds in zip(CONDITIONS, groups, strict=True):
        arguments.seeds, cases = seeds.tolist(), {condition: {"condition": condition}}
        ((_, results),) = run_trials(run_trial, cases, arguments, [__file__])
        fraction = format_column(results, "fraction", 2) if condition == "mediocre" else ""
        costs = (format_column(results, key) for key in ("cpu_seconds", "peak_mb"))
        print_row(condition, len(results), format_column(results, "gain", 3), fraction, *costs)
        everything += results
    print_evidence(everything)
    if arguments.verbose:
        print(*everything, sep="\n")
