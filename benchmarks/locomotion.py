"""`endorl train` at its defaults on the distracted robots. Needs `.[mujoco]`.

Each run is a whole command on one core, so its time is an upper bound for two cores.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from tempfile import TemporaryDirectory

from harness import (
    count_verdicts,
    evaluate_agent,
    format_column,
    get_signal_roles,
    print_header,
    print_row,
)
from trials import add_trial_arguments, run_trials

import endorl
from endorl.envs.robots import ROBOT_KEYWORDS

EPISODE_COUNT = 16
# name: (task id without its namespace and version, env_kwargs, steps)
CASES = {
    **{f"Noisy{robot}": (f"Noisy{robot}", {}, 100_000) for robot in ROBOT_KEYWORDS},
    "CleanHalfCheetah": ("NoisyHalfCheetah", {"noise_fraction": 0}, 100_000),
    "CrowdedHalfCheetah": ("CrowdedHalfCheetah", {}, 100_000),
    "WindyHalfCheetah": ("WindyHalfCheetah", {}, 100_000),
    "VeryNoisyHalfCheetah": ("NoisyHalfCheetah", {"noise_fraction": 0.98}, 300_000),
}


def train_robot(case, seed, code_digest):
    """Run the command once, and return its clean return, its cost and its verdicts."""
    task, env_kwargs, steps = CASES[case]
    env_id = f"endorl/{task}-v0"
    with TemporaryDirectory() as directory:
        flags = [f"--steps={steps}", f"--seed={seed}", f"--env-kwargs={json.dumps(env_kwargs)}"]
        command = [sys.executable, "-m", "endorl", "train", env_id, "--out", directory, *flags]
        start_time = time.perf_counter()
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start_time
        if status:
            raise subprocess.CalledProcessError(status, command)
        agent = endorl.load(directory)
    verdicts = count_verdicts(agent.relevance, get_signal_roles(env_id, env_kwargs))
    return {
        "return": evaluate_agent(agent, env_id, EPISODE_COUNT),
        "needed_dropped": verdicts["needed drop"],
        "distractors_retained": verdicts["irrelevant keep"] + verdicts["irrelevant unsure"],
        "seconds": seconds,
        "cpu_seconds": usage.ru_utime + usage.ru_stime,
        "peak_mb": usage.ru_maxrss / 1024,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    add_trial_arguments(parser)
    arguments = parser.parse_args()
    keys = "return", "needed_dropped", "distractors_retained", "seconds", "cpu_seconds", "peak_mb"
    print_header("task", "steps", *(key.replace("_", " ") for key in keys))
    cases = {case: {"case": case} for case in arguments.cases}
    for case, results in run_trials(train_robot, cases, arguments, [__file__]):
        print_row(case, f"{CASES[case][2]:,}", *(format_column(results, key) for key in keys))
