"""Discovery on logs of random plants, against PCMCI and boosted trees. Needs `.[peers]`.

F1 is of the signals that decisions need, and `unsure` counts as kept. Each peer gets the threshold
and the rule that score best on each plant, which no user could know. Each run has one core.
"""

import time
from importlib import import_module

import numpy as np
import polars as pl
from harness import format_column, get_column, parse_seeds, print_header, print_row, run_grid
from plants import COLUMN_ROLES, ROLE_ANSWERS, generate_plant_log

import endorl
from endorl.maths.graph import find_ancestors, find_descendants

DISCOUNTS = (0.0, 0.9)
SIGNIFICANCE_LEVELS = 10.0 ** -np.arange(1, 13)
MISSING_FLAG = 1e9
TRAIN_ROW_COUNT = 16_000
UNTIMED_IMPORTS = (
    "endorl.api",
    "endorl.datasets.table.builder",
    "sklearn.ensemble",
    "tigramite.pcmci",
)


def select_with_endorl(table, signal_names):
    """Return one mask of the retained signals, and the three answers for each signal."""
    signals = endorl.discover(table, progress=False, **COLUMN_ROLES).signals
    answers = [(x.controllable, x.predicts_return, x.affects_decision) for x in signals]
    return [np.array([signal.verdict != "drop" for signal in signals])], answers


def select_with_pcmci(table, signal_names):
    """Return a mask for each significance level and graph criterion, and no answers."""
    from tigramite.data_processing import DataFrame
    from tigramite.independence_tests.parcorr import ParCorr
    from tigramite.pcmci import PCMCI

    # The reward is shifted by a row, so that its causes are at lag 1, the cheapest to test.
    shifted_reward = pl.col("profit").shift(1)
    data = table.select(*signal_names, *COLUMN_ROLES["action"], shifted_reward).to_numpy().copy()
    data[np.diff(table["batch"], prepend=-1) != 0] = MISSING_FLAG
    pcmci = PCMCI(DataFrame(data, missing_flag=MISSING_FLAG), ParCorr())
    p_values = pcmci.run_pcmci(tau_min=1, tau_max=1, pc_alpha=0.01)["p_matrix"][:, :, 1]
    nodes, masks, signal_count = np.arange(len(p_values)), [], len(signal_names)
    for level in SIGNIFICANCE_LEVELS:
        edges = p_values < level
        edges[-1] = edges[:, signal_count:-1] = False
        affects_reward = find_ancestors(edges, nodes == nodes[-1])
        is_controllable = find_descendants(edges, nodes >= signal_count) & (nodes < signal_count)
        for roots in (affects_reward, affects_reward & is_controllable, is_controllable):
            masks.append(find_ancestors(edges, roots)[:signal_count])
    return masks, None


def select_with_boosted_trees(table, signal_names):
    """Return a mask for each discount and importance threshold, and no answers."""
    from scipy.signal import lfilter
    from sklearn.ensemble import HistGradientBoostingRegressor
    from sklearn.inspection import permutation_importance

    inputs, masks = table.select(*signal_names, *COLUMN_ROLES["action"]).to_numpy(), []
    rewards = table["profit"].to_numpy().reshape(table["batch"].n_unique(), -1)
    train, test = slice(TRAIN_ROW_COUNT), slice(TRAIN_ROW_COUNT, None)
    for discount in DISCOUNTS:
        returns = lfilter([1], [1, -discount], rewards[:, ::-1])[:, ::-1].ravel()
        model = HistGradientBoostingRegressor(max_iter=300, random_state=0)
        model.fit(inputs[train], returns[train])
        result = permutation_importance(model, inputs[test], returns[test], random_state=0)
        importances = result.importances_mean[: len(signal_names)]
        masks += [importances >= threshold for threshold in importances]
    return masks, None


METHODS = {
    "endorl": select_with_endorl,
    "PCMCI": select_with_pcmci,
    "boosted trees": select_with_boosted_trees,
}


def run_log_trial(method, seed):
    """Score the mask with the best F1 among those that `method` returns for one plant."""
    table, roles = generate_plant_log(seed)
    expected = [ROLE_ANSWERS[role] for role in roles.values()]
    is_needed = np.array([answers.affects_decision for answers in expected])
    for module in UNTIMED_IMPORTS:
        import_module(module)
    start_time = time.perf_counter()
    masks, answers = METHODS[method](table, list(roles))
    seconds = time.perf_counter() - start_time

    def compute_f1(mask):
        return 2 * (mask & is_needed).sum() / (mask.sum() + is_needed.sum())

    is_retained = max(masks, key=compute_f1)
    is_correct = [a == b for a, b in zip(answers or expected, expected, strict=True)]
    return {
        "f1": compute_f1(is_retained),
        "needed_dropped": int((is_needed & ~is_retained).sum()),
        "needless_percent": 100 * np.mean(is_retained & ~is_needed),
        "correct_percent": 100 * np.mean(is_correct),
        "seconds": seconds,
    }


if __name__ == "__main__":
    headings = "F1", "needed signals dropped, in all", "% kept needlessly", "% right on all three"
    print_header("method", *headings, "seconds")
    cases = {name: {"method": name} for name in METHODS}
    for name, results in run_grid(run_log_trial, cases, parse_seeds()):
        needless, correct = (
            get_column(results, x) for x in ("needless_percent", "correct_percent")
        )
        print_row(
            name,
            format_column(results, "f1", 2),
            sum(get_column(results, "needed_dropped")),
            f"{np.mean(needless):.1f} (at most {max(needless):.0f})",
            f"{np.mean(correct):.1f} (at least {min(correct):.0f})" if name == "endorl" else "",
            format_column(results, "seconds", 1),
        )
