"""Error rates of `discover` on generated problems whose ground truth is known."""

import argparse
import sys
import time
from collections import Counter
from functools import partial

from harness import print_header, print_row
from problems import SPLITS, ProblemEnv, generate_log, generate_problem
from problems.logs import ROW_COUNT
from scoring import INTERVAL_RATES, VERDICT_RATES, Score, format_rates, list_mistakes, sum_counts
from trials import add_trial_arguments, run_trials

import endorl

RATES = VERDICT_RATES | INTERVAL_RATES


def score_problem(family, kind, steps, seed, code_digest):
    """Score `discover` on one generated problem. `kind` is "log" or "simulator"."""
    problem = generate_problem(family, seed)
    if kind == "log":
        source, settings = generate_log(problem, min(steps or ROW_COUNT, ROW_COUNT))
    else:
        source, settings = partial(ProblemEnv, problem), {"steps": steps} if steps else {}
    # The attribute imports JAX, which is not part of the time.
    discover, start_time = endorl.discover, time.perf_counter()
    try:
        signals = discover(source, seed=seed, progress=False, **settings).signals
    except Exception as error:
        # Reported at the end, so that one failure does not discard the other problems' results.
        return {"counts": {}, "mistakes": [], "error": repr(error)}
    seconds = time.perf_counter() - start_time
    # endorl names the entries of a Box by index.
    names = [signal.name for signal in signals]
    aliases = dict(zip(names, names if kind == "log" else problem.names, strict=True))
    score = Score(problem.truths, {aliases[signal.name]: signal for signal in signals})
    score.add_intervals(problem, aliases)
    score.counts.update(problems=1, seconds=seconds)
    return score.to_json()


def print_counts(family, kind, counts):
    seconds = counts["seconds"] / max(1, counts["problems"])
    print_row(family, kind, counts["problems"], *format_rates(counts, RATES), f"{seconds:.1f}")


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--split", choices=SPLITS, default="tuning")
    parser.add_argument("--kind", choices=("log", "simulator", "both"), default="both")
    parser.add_argument("--families", nargs="+", help="by default, all of the split")
    parser.add_argument("--steps", type=int, help="a cap on a simulator's steps and a log's rows")
    add_trial_arguments(parser)
    arguments = parser.parse_args()
    families = SPLITS[arguments.split]
    if unknown := sorted(set(arguments.families or ()) - set(families)):
        parser.error(f"--split {arguments.split} has no {unknown}. Choose from {list(families)}.")
    return arguments


def main():
    arguments = parse_arguments()
    cases = {
        (family, kind): {"family": family, "kind": kind, "steps": arguments.steps}
        for family, plant_class in SPLITS[arguments.split].items()
        for kind in plant_class.kinds
        if arguments.kind in (kind, "both") and family in (arguments.families or [family])
    }
    totals, mistakes, errors = {}, [], []
    print_header("family", "kind", "problems", *RATES, "seconds per problem")
    for (family, kind), results in run_trials(score_problem, cases, arguments, [__file__]):
        counts = sum_counts(results)
        mistakes += list_mistakes(f"{family} {kind}", arguments.seeds, results)
        errors += [
            f"{family} {kind}, seed {seed}: discover raised {result['error']}"
            for seed, result in zip(arguments.seeds, results, strict=True)
            if "error" in result
        ]
        print_counts(family, kind, counts)
        totals.setdefault(kind, Counter()).update(counts)
    if len(totals) > 1:
        totals["both"] = sum(totals.values(), Counter())
    for kind, counts in totals.items():
        print_counts("total", kind, counts)
    if arguments.verbose:
        print("", *mistakes, sep="\n")
    if errors:
        sys.exit("\n".join(errors))


if __name__ == "__main__":
    main()
