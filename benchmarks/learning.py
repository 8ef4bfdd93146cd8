"""Steps to solve the distracted tasks, and the sample cost of distractors on Pendulum."""

import numpy as np
from harness import (
    format_column,
    format_median_range,
    get_column,
    parse_seeds,
    print_header,
    print_row,
    run_grid,
    run_training_trial,
    sum_verdicts,
)
from tasks import PENDULUM_SETTINGS, build_distracted_case

if __name__ == "__main__":
    seeds = parse_seeds()
    cases = {name: build_distracted_case(name) for name in ("Pendulum", "Acrobot", "LunarLander")}
    headings = "target", "steps to reach it", "budget", "final return", "distractors retained"
    print_header("distracted task", *headings)
    for name, results in run_grid(run_training_trial, cases, seeds):
        print_row(
            name,
            cases[name]["target"],
            format_column(results, "steps_to_target"),
            f"{cases[name]['steps']:,}",
            format_column(results, "final_return"),
            format_median_range(sum_verdicts(results, "irrelevant keep", "irrelevant unsure")),
        )

    early_stopping = {"stop_when_solved": True}
    clean_case = {"env": "Pendulum-v1"} | PENDULUM_SETTINGS | early_stopping
    distracted_case = build_distracted_case("Pendulum") | early_stopping
    cases = {
        "none, `--state all`": clean_case | {"state": "all"},
        "none": clean_case,
        # Without early stopping, so that the cached trials of the first table are reused.
        "32": build_distracted_case("Pendulum"),
        "256": distracted_case | {"env_kwargs": {"drifting": 256}},
        "256, all adding to the reward": distracted_case
        | {"env_kwargs": {"drifting": 256, "reward_signals": 256}},
    }
    steps_by_case = {
        name: get_column(results, "steps_to_target")
        for name, results in run_grid(run_training_trial, cases, seeds)
    }
    baseline = min(np.median(x) for name, x in steps_by_case.items() if name.startswith("none"))
    print()
    print_header("distractors", "steps to -250", "against the faster clean run")
    for name, steps in steps_by_case.items():
        print_row(name, format_median_range(steps), f"{np.median(steps) / baseline:.2f}×")
