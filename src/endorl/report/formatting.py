"""Text and tables shared by the terminal output and the HTML report."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from endorl.datasets.metadata import ColumnSchema
from endorl.discovery.result import NEVER_VARIED, Signal

MAX_LISTED_NAMES = 8
SCORE_LABELS = {
    "observation": "the observation, from the state",
    "next_observation": "the next observation",
    "next_observation_if_unchanged": "  (by assuming that nothing changes)",
    "reward": "the reward, from the ASRs and the action",
    "termination": "termination, from the same (share of the entropy)",
}
ENDOGENOUS_METRIC_LABELS = {
    "exo_endo_ratio": "ratio",
    "endogenous_sensitivity": "endogenous |Dφ|",
    "advantage_error": "advantage error",
    "endogenous_noisy_probe": "endogenous R²",
    "exogenous_noisy_probe": "exogenous R²",
}
ENDOGENOUS_LEGEND = (
    "Means over runs, with 95% intervals. ratio: exogenous over endogenous |Dφ|. error: as a share "
    "of the true advantage's variance. R²: of a linear probe on φ with 10% noise."
)


def format_names(names: Sequence[str]) -> str:
    """Return the first `MAX_LISTED_NAMES` of `names`, with commas, and a count of the rest."""
    text, omitted_count = ", ".join(names[:MAX_LISTED_NAMES]), len(names) - MAX_LISTED_NAMES
    return f"{text} and {omitted_count} more" if omitted_count > 0 else text


def describe_column(column: ColumnSchema) -> str:
    """Return a description of the type or categories of `column`, and of its missing values."""
    labels = [label if isinstance(label, str) else f"{label:g}" for label in column.labels]
    kind = "" if column.kind == "time" else column.kind
    parts = [f"levels ({format_names(labels)})" if labels else kind]
    if column.missing:
        examples = f" ({format_names(column.unread)})" if column.unread else ""
        parts.append(f"{column.missing:,} missing{examples}")
    return ", ".join(filter(None, parts))


def merge_constant_signals(signals: Sequence[Signal]) -> list[Signal]:
    """Return `signals`, with those that never varied as one entry at the end."""
    constant = [signal for signal in signals if signal.reason == NEVER_VARIED]
    merged = [signal for signal in signals if signal.reason != NEVER_VARIED]
    if constant:
        merged.append(replace(constant[0], name=format_names([signal.name for signal in constant])))
    return merged


def number_shared_reasons(signals: Sequence[Signal]) -> dict[str, int]:
    """Return a number, from 1, for each reason that several rows of the verdict table have."""
    counts = Counter(signal.reason for signal in merge_constant_signals(signals))
    shared = (reason for reason, count in counts.most_common() if count > 1)
    return {reason: number for number, reason in enumerate(shared, 1)}


def format_effect(signal: Signal) -> str:
    """Return the effect of `signal` on decisions with its 95% half-width, or "" if unmeasured."""
    estimate = signal.evidence.get("affects_decision")
    return f"{estimate.effect:.2f} ± {estimate.high - estimate.effect:.2f}" if estimate else ""


def group_by_remedy(signals: Iterable[Signal]) -> list[tuple[str, str]]:
    """Return each remedy with the names of the unsure `signals` that it applies to."""
    groups: dict[str, list[str]] = {}
    for signal in signals:
        if signal.remedy:
            groups.setdefault(signal.remedy, []).append(signal.name)
    return [(remedy, format_names(names)) for remedy, names in groups.items()]


def build_decomposition_table(episodes: list[dict[str, Any]]) -> list[list[str]]:
    """Tabulate each episode's return as start value, skill and luck.

    Args:
        episodes: The "explanations" of an evaluation's JSON.

    Returns:
        A row per episode: its index, its return, and each term with its error.
    """
    rows = []
    for index, episode in enumerate(episodes):
        errors = episode["errors"]
        terms = (f"{np.sum(episode[x]):.4g} ± {float(f'{errors[x]:.2g}'):g}" for x in errors)
        rows.append([str(index), f"{np.sum(episode['rewards']):.4g}", *terms])
    return rows


def build_results_table(results: dict[str, Any]) -> tuple[list[list[str]], str]:
    """Tabulate the `results.json` of an experiment or a sweep.

    Args:
        results: The contents of the file.

    Returns:
        The rows, starting with the header, and the legend.
    """
    if "cells" in results:
        return _build_sweep_table(results)
    if "measures" in results:
        rows = [["task", "variant", *(name.replace("_", " ") for name in results["measures"])]]
        for task, variant in product(results["tasks"], results["variants"]):
            values = (results[name][task][variant] for name in results["measures"])
            cells = ["-" if x is None else f"{x:,.{0 if abs(x) >= 10 else 2}f}" for x in values]
            rows.append([task, variant, *cells])
        return rows, "Medians over the runs. results.json has every run."
    rows = [["mixing", "objective", *ENDOGENOUS_METRIC_LABELS.values()]]
    for mixing, objective in product(results["mixings"], results["objectives"]):
        rows.append([mixing, objective])
        for name in ENDOGENOUS_METRIC_LABELS:
            mean, interval = (x[name][mixing][objective] for x in (results, results["intervals"]))
            rows[-1].append(f"{mean:.4f}" + (f" ± {interval[1] - mean:.4f}" if interval else ""))
    return rows, ENDOGENOUS_LEGEND


def _build_sweep_table(results: dict[str, Any]) -> tuple[list[list[str]], str]:
    def format_score(iqm: float, interval: list[float] | None) -> str:
        return f"{iqm:.4g} ({interval[0]:.4g} to {interval[1]:.4g})" if interval else f"{iqm:.4g}"

    rows = [["environment", "variant", *results["tests"], "seeds", "features"]]
    for cell in results["cells"] + results["overall"]:
        sizes = sorted(run["features"] for run in cell.get("runs", ()))
        counts = [str(len(sizes)), str(sizes[len(sizes) // 2])] if sizes else ["", ""]
        scores = (format_score(**cell["scores"][test]) for test in results["tests"])
        rows.append([cell["env"], cell["variant"], *scores, *counts])
    legend = "Interquartile means of the seeds' mean returns, with 95% bootstrap intervals."
    if results["overall"]:
        legend += " Scaled returns run from each environment's worst run (0) to its best (1)."
    if results["missing"]:
        legend += f" {results['missing']} runs have not finished."
    return rows, legend
