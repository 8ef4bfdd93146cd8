"""Needed signals dropped, distractors dropped, and the return of `--state auto` against `all`."""

from harness import (
    format_column,
    get_column,
    parse_seeds,
    print_header,
    print_row,
    run_discovery_trial,
    run_grid,
    run_training_trial,
    sum_verdicts,
)
from tasks import TASKS, build_clean_case, build_distracted_case


def format_drop_rate(results):
    """Return the percentage of the irrelevant signals that were dropped."""
    total = sum(sum_verdicts(results, "irrelevant drop", "irrelevant keep", "irrelevant unsure"))
    return f"{sum(sum_verdicts(results, 'irrelevant drop')) / total:.0%}"


if __name__ == "__main__":
    seeds = parse_seeds()
    clean_names = [name for name, task in TASKS.items() if task.clean_env_settings]
    cases = {(name, "distracted"): {"env": task.distracted_env_id} for name, task in TASKS.items()}
    cases |= {(name, "clean"): TASKS[name].clean_env_settings for name in clean_names}
    discovered = dict(run_grid(run_discovery_trial, cases, seeds))
    cases = {(name, "distracted"): build_distracted_case(name) for name in TASKS}
    cases |= {(name, "clean"): build_clean_case(name) for name in clean_names}
    cases |= {(name, "all"): build_clean_case(name, state="all") for name in clean_names}
    trained = dict(run_grid(run_training_trial, cases, seeds))

    print_header(
        "task",
        "needed signals ever dropped",
        "distractors dropped by `discover`",
        "by the end of `train`",
    )
    for name in TASKS:
        keys = [key for key in discovered if key[0] == name]
        needed_dropped = sum(sum(sum_verdicts(discovered[key], "needed drop")) for key in keys)
        needed_dropped += sum(sum(get_column(trained[key], "max_needed_dropped")) for key in keys)
        drop_rates = (format_drop_rate(runs[name, "distracted"]) for runs in (discovered, trained))
        print_row(name, needed_dropped, *drop_rates)

    print()
    print_header("task", "steps", "clean, `all`", "clean, `auto`", "distracted, `auto`")
    for name, task in TASKS.items():
        runs = [trained.get((name, kind)) for kind in ("all", "clean", "distracted")]
        returns = [format_column(results, "final_return") if results else "" for results in runs]
        print_row(name, f"{task.settings['steps']:,}", *returns)
