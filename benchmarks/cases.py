"""Score `discover` and `train` on a directory of simulators and plant logs.

`simulators.py` lists environment classes in `CASES`, each with the names of its `required`
signals. `logs.py` is optional, and holds the functions that `case_logs.LOGS` calls.
"""

import argparse
import importlib.util
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import case_logs
import numpy as np
from harness import (
    evaluate_agent,
    format_column,
    format_median_range,
    get_column,
    print_header,
    print_row,
)
from problems.plant import Truth
from scoring import VERDICT_RATES, Score, format_rates, list_mistakes, sum_counts
from trials import add_trial_arguments, run_trials

import endorl

PARTS = ("discover", "auto", "all", "logs")
SIMULATOR_RATES = {name: VERDICT_RATES[name] for name in ("needed dropped", "irrelevant dropped")}


@cache
def import_module(directory, name):
    """Import the file `name`.py in `directory`."""
    # By path, because `logs` is also the name of a benchmark.
    spec = importlib.util.spec_from_file_location(name, Path(directory, f"{name}.py"))
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def load_simulators(directory):
    """Return the environment classes in `directory`, by name."""
    return {case.__name__: case for case in import_module(directory, "simulators").CASES}


def score_simulator(directory, name, part, steps, seed, code_digest):
    """Score one run on a simulator. `part` is "discover", or the `state` setting of `train`."""
    case = load_simulators(directory)[name]
    command = endorl.discover if part == "discover" else partial(endorl.train, algo="ppo")
    settings = {"steps": steps} if steps else {}
    if part != "discover":
        settings["state"] = part
    start_time = perf_counter()
    outcome = command(case, seed=seed, progress=False, **settings)
    result = {"seconds": perf_counter() - start_time}
    if part != "discover":
        result["return"] = evaluate_agent(outcome, case)
        outcome = outcome.relevance
    signals = {signal.name: signal for signal in outcome.signals}
    roles = dict.fromkeys(signals, "irrelevant") | dict.fromkeys(case.required, "needed")
    truths = {name: Truth(name, role, controllable=None) for name, role in roles.items()}
    return result | Score(truths, signals).to_json()


def score_log(directory, name, seed, code_digest):
    """Score `discover` on one simulated log."""
    log, discover = case_logs.LOGS[name], endorl.discover
    with TemporaryDirectory() as temporary_directory:
        # Through a file, so that the reader's handling of codes and times is scored too.
        path = Path(temporary_directory, f"{name}.csv")
        log.simulate(import_module(directory, "logs"), seed).to_csv(path, index=False)
        start_time = perf_counter()
        relevance = discover(
            path, action=[log.action], reward=log.reward, seed=seed, progress=False
        )
    result = {"seconds": perf_counter() - start_time}
    return (
        result | Score(log.truths, {signal.name: signal for signal in relevance.signals}).to_json()
    )


def print_verdicts(title, results_by_name, rates, arguments):
    """Print a table of error rates, and with `--verbose` each mistake."""
    print_header(title, *rates, "seconds")
    all_results, mistakes = [], []
    for name, results in results_by_name:
        all_results += results
        mistakes += list_mistakes(name, arguments.seeds, results)
        seconds = format_column(results, "seconds", 1)
        print_row(name, *format_rates(sum_counts(results), rates), seconds)
    print_row("total", *format_rates(sum_counts(all_results), rates), "")
    print("", *mistakes if arguments.verbose else (), sep="\n")


def print_returns(trained, names):
    """Print a table of returns, with a column for each `state` setting."""
    print_header("return", *(f"`{state}`" for state in trained), "")
    for name in names:
        returns = {state: get_column(results[name], "return") for state, results in trained.items()}
        is_worse = len(returns) == 2 and np.median(returns["auto"]) < min(returns["all"])
        remark = "the median of `auto` is below every seed of `all`" if is_worse else ""
        print_row(name, *(format_median_range(values, 1) for values in returns.values()), remark)
    print()


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--cases", nargs="+", help="names of simulators or logs; by default, all")
    parser.add_argument("--steps", type=int, default=40_000, help="the budget of `train`")
    parser.add_argument("--discover-steps", type=int, help="a cap on the steps of `discover`")
    add_trial_arguments(parser)
    arguments = parser.parse_args()
    if not (arguments.directory / "simulators.py").is_file():
        parser.error(f"{arguments.directory} has no simulators.py.")
    has_logs = (arguments.directory / "logs.py").is_file()
    simulators = list(load_simulators(arguments.directory))
    logs = list(case_logs.LOGS) if has_logs else []
    selected = arguments.cases or simulators + logs
    if unknown := sorted(set(selected) - {*simulators, *logs}):
        parser.error(f"There are no cases {unknown}. Choose from {simulators + logs}.")
    arguments.simulators = [name for name in simulators if name in selected]
    arguments.logs = [name for name in logs if name in selected]
    return arguments


def main():
    arguments = parse_arguments()
    source_paths = [__file__, case_logs.__file__, *sorted(arguments.directory.glob("*.py"))]

    def run_cases(trial, names, **settings):
        settings["directory"] = str(arguments.directory.resolve())
        cases = {name: {"name": name, **settings} for name in names}
        return run_trials(trial, cases, arguments, source_paths)

    trained = {}
    for part in ("discover", "auto", "all"):
        if part not in arguments.parts or not arguments.simulators:
            continue
        steps = arguments.discover_steps if part == "discover" else arguments.steps
        results = run_cases(score_simulator, arguments.simulators, part=part, steps=steps)
        if part == "discover":
            print_verdicts("`discover`", results, SIMULATOR_RATES, arguments)
        else:
            trained[part] = dict(results)
    if "auto" in trained:
        print_verdicts("end of `train`", trained["auto"].items(), SIMULATOR_RATES, arguments)
    if trained:
        print_returns(trained, arguments.simulators)
    if "logs" in arguments.parts and arguments.logs:
        print_verdicts("log", run_cases(score_log, arguments.logs), VERDICT_RATES, arguments)


if __name__ == "__main__":
    main()
