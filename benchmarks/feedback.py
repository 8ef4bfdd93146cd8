"""Discovery on logs of plants under PID control, against PCMCI and ARX. Needs `.[peers]`.

F1 is of the needed signals, and `unsure` counts as kept. Each peer is told the reward's inputs, and
gets the significance level that scores best over all the plants. Each run has one core.
"""

import argparse
from importlib import import_module
from time import process_time

import numpy as np
import scipy
from harness import format_column, get_column, print_header, print_row
from problems.control_loops import ProcessPlant
from trials import add_trial_arguments, run_trials

import endorl
from endorl.maths.graph import find_ancestors

PLANT_SEEDS = range(100, 130)
SIGNIFICANCE_LEVELS = 10.0 ** -np.array([2, 3, 4, 6, 9, 12, 20, 40])
# The longest dead time is 8 rows, after the row of the step.
PCMCI_MAX_LAG, ARX_ORDER = 9, 20
UNTIMED_IMPORTS = ("endorl.api", "endorl.datasets.table.builder", "scipy.signal")


def discover_plant(plant, table):
    """Return the result of `discover` on a log of `plant`."""
    roles = {"action": plant.actions, "setpoint": plant.setpoints, "reward": plant.reward}
    return endorl.discover(table, progress=False, **roles)


def compute_f1(plant, retained_names):
    """Return the F1 score of `retained_names` against the signals that `plant` needs."""
    needed = {name for name, (is_needed, _) in plant.get_truths().items() if is_needed}
    return 2 * len(needed & {*retained_names}) / (len(needed) + len(retained_names))


def list_false_claims(plant, relevance):
    """Return the verdicts and the answers on `controllable` that contradict the truth."""
    truths, claims = plant.get_truths(), []
    for signal in relevance.signals:
        is_needed, is_moved = truths[signal.name]
        if signal.verdict == ("drop" if is_needed else "keep"):
            claims.append(f"{signal.name} {signal.verdict}")
        if signal.controllable not in (None, is_moved):
            claims.append(f"{signal.name} controllable={signal.controllable}")
    return claims


def score_responses(plant, relevance):
    """Return (relative gain error, dead time error, is covered) for each true response."""
    estimates, scores = {(x.source, x.target): x for x in relevance.responses}, {}
    for pair, (gain, dead_time) in plant.get_responses().items():
        if (x := estimates.get(pair)) is None or x.gain is None:
            scores[" -> ".join(pair)] = np.inf, np.inf, False
        else:
            is_covered = x.gain_low <= gain <= x.gain_high
            scores[" -> ".join(pair)] = x.gain / gain - 1, x.dead_time - dead_time, is_covered
    return scores


def run_endorl(seed, code_digest):
    """Score the verdicts and the responses on one log with set-point changes."""
    plant = ProcessPlant(seed)
    table, truths = plant.simulate_log(), plant.get_truths()
    for module in UNTIMED_IMPORTS:
        import_module(module)
    start_time = process_time()
    relevance = discover_plant(plant, table)
    return {
        "seconds": process_time() - start_time,
        "f1": [compute_f1(plant, relevance.keep)],
        "verdicts": [(x.name, truths[x.name][0], x.verdict) for x in relevance.signals],
        "false_claims": list_false_claims(plant, relevance),
        "responses": score_responses(plant, relevance),
    }


def compute_pcmci_p_values(values):
    """Return the smallest p-value over the lags, times their number, by (source, target)."""
    from tigramite.data_processing import DataFrame
    from tigramite.independence_tests.parcorr import ParCorr
    from tigramite.pcmci import PCMCI

    results = PCMCI(DataFrame(values), ParCorr()).run_pcmci(
        tau_min=1, tau_max=PCMCI_MAX_LAG, pc_alpha=0.01
    )
    return PCMCI_MAX_LAG * results["p_matrix"][:, :, 1:].min(axis=-1)


def compute_arx_p_values(values):
    """Return the p-value of the Wald test of all lags of a source, by (source, target)."""
    values, count = values - values.mean(axis=0), values.shape[1]
    lags = np.lib.stride_tricks.sliding_window_view(values[:-1], ARX_ORDER, axis=0)
    design, targets = lags.reshape(len(lags), -1), values[ARX_ORDER:]
    inverse = np.linalg.inv(design.T @ design + 1e-6 * np.eye(design.shape[1]))
    weights = inverse @ (design.T @ targets)
    variances = (targets - design @ weights).var(axis=0)
    blocks = (np.s_[ARX_ORDER * x : ARX_ORDER * (x + 1)] for x in range(count))
    wald = [np.sum(weights[x] * np.linalg.solve(inverse[x, x], weights[x]), 0) for x in blocks]
    return scipy.special.chdtrc(ARX_ORDER, wald / variances)


def run_peer(method, seed, code_digest):
    """Return the F1 score at each significance level. Set points are known to move only valves."""
    plant = ProcessPlant(seed)
    table = plant.simulate_log().drop(plant.setpoints)
    names, start_time = np.array(table.columns), process_time()
    p_values = {"PCMCI": compute_pcmci_p_values, "ARX": compute_arx_p_values}[method](
        table.to_numpy()
    )
    seconds, is_action = process_time() - start_time, np.isin(names, plant.actions)
    is_output = np.strings.startswith(names, "output")
    masks = (find_ancestors((p_values < x) & ~is_action, is_output) for x in SIGNIFICANCE_LEVELS)
    f1 = [compute_f1(plant, [*names[mask & ~is_action], *plant.setpoints]) for mask in masks]
    return {"seconds": seconds, "f1": f1}


def run_test_plan(seed, code_digest):
    """Discover under a proportional law, follow the test plan, and discover on the test's rows."""
    plant = ProcessPlant(seed)
    before = discover_plant(plant, plant.simulate_log(is_proportional=True))
    unsure = {x.name for x in before.signals if x.verdict == "unsure"}
    result = {"false_claims": list_false_claims(plant, before), "unsure": len(unsure)}
    responses = score_responses(plant, before)
    result["false_claims"] += [k for k, x in responses.items() if np.isfinite(x[0]) and not x[2]]
    sequence = before.get_test_sequence()
    offsets = np.zeros((len(sequence), len(plant.actions)))
    for test in before.test_plan:
        offsets[:, plant.actions.index(test.action)] = sequence[f"add to {test.action}"]
    table = plant.simulate_log(len(offsets), is_proportional=True, offsets=offsets, stream=2)
    after = discover_plant(plant, table)
    return result | {
        "rows": len(table),
        "remaining": [x.name for x in after.signals if x.verdict == "unsure" and x.name in unsure],
        "later_false_claims": list_false_claims(plant, after),
    }


def print_verdicts_and_responses(results):
    """Print the totals over endorl's `results`."""
    verdicts = [x[1:] for result in results for x in result["verdicts"]]
    for label, is_needed in {"needed": True, "irrelevant": False}.items():
        found = [verdict for truth, verdict in verdicts if truth == is_needed]
        counts = ", ".join(f"{found.count(x)} {x}" for x in ("keep", "unsure", "drop"))
        print(f"Of {len(found)} {label} signals: {counts}.")
    claims = [x for result in results for x in result["false_claims"] if "controllable" in x]
    print(f"Wrong answers on controllable: {len(claims)}.")
    gain, dead_time, is_covered = np.abs([x for r in results for x in r["responses"].values()]).T
    print(
        f"Of {len(gain)} responses, {np.isinf(gain).sum()} are missing. Median gain error "
        f"{np.median(gain):.1%}; covered {is_covered.mean():.1%}; median dead time error "
        f"{np.median(dead_time):g}, and within one row {np.mean(dead_time <= 1):.1%}."
    )


def print_test_plans(results):
    """Print the totals over the results of `run_test_plan`."""
    false_count, remaining_count, later_count = (
        sum(map(len, get_column(results, key)))
        for key in ("false_claims", "remaining", "later_false_claims")
    )
    unsure_count = sum(get_column(results, "unsure"))
    print(
        f"Under a proportional law: {false_count} false claims. Tests of "
        f"{format_column(results, 'rows')} rows settle {unsure_count - remaining_count} of "
        f"{unsure_count} unsure signals, with {later_count} false claims."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    methods = ["endorl", "ARX", "PCMCI"]
    parser.add_argument("--methods", nargs="*", choices=methods, default=methods)
    parser.add_argument("--test-plans", action=argparse.BooleanOptionalAction, default=True)
    add_trial_arguments(parser)
    parser.set_defaults(seeds=PLANT_SEEDS)
    arguments = parser.parse_args()
    print_header("method", "mean F1", "CPU seconds")
    scores = {}
    for method in arguments.methods:
        trial, case = (run_endorl, {}) if method == "endorl" else (run_peer, {"method": method})
        ((_, scores[method]),) = run_trials(trial, {method: case}, arguments, [__file__])
        f1 = np.mean(get_column(scores[method], "f1"), axis=0).max()
        print_row(method, f"{f1:.3f}", format_column(scores[method], "seconds", 1))
    if "endorl" in scores:
        print_verdicts_and_responses(scores["endorl"])
    if arguments.test_plans:
        ((_, results),) = run_trials(run_test_plan, {"": {}}, arguments, [__file__])
        print_test_plans(results)
