"""Comparison of runs. Runs that differ only in their seed form one group."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from endorl.maths.confidence_intervals import compute_ci_half_width
from endorl.report.charts import Chart, build_chart
from endorl.report.run_reader import RunReader
from endorl.training.run_metadata import format_flag

CHART_TITLES = {
    "return": "Return",
    "net_return": "Return, less its exogenous part",
    "eval_return": "Return in evaluation",
    "eval_success_rate": "Success rate in evaluation",
    "reward": "Reward per step",
    "signals": "Signals in use",
    "features": "Features in use",
    "reward_loss": "Reward loss",
    "observation_loss": "Observation loss",
    "dynamics_loss": "Dynamics loss",
}

RunGroups = dict[str, list[RunReader]]


def group_runs(runs: Sequence[RunReader]) -> RunGroups:
    """Return `runs` grouped by all settings but the seed, labelled by those that differ."""
    groups: dict[tuple[str, ...], list[RunReader]] = {}
    for run in runs:
        flags = (format_flag(name, x) for name, x in run.overrides.items() if name != "seed")
        key = (run.subcommand, run.source or "", *flags)
        group = groups.setdefault(key, [])
        # A repeated seed is not an independent sample. It may be a run on another unnamed source.
        if any(other.overrides.get("seed") == run.overrides.get("seed") for other in group):
            groups[(*key, str(run.path))] = [run]
        else:
            group.append(run)
    shared = set.intersection(*map(set, groups))
    return {
        " ".join(part for part in key if part and part not in shared) or "defaults": group
        for key, group in groups.items()
    }


def build_learning_curves(groups: RunGroups) -> list[Chart]:
    """Return a chart for each logged metric, with one line for each of `groups`."""
    runs = [run for group in groups.values() for run in group]
    metrics = [name for name in CHART_TITLES if any(len(run.get_curve(name)) > 1 for run in runs)]
    if all(np.array_equal(run.get_curve("return"), run.get_curve("net_return")) for run in runs):
        metrics = [name for name in metrics if name != "net_return"]
    if "return" in metrics:
        metrics.remove("reward")
    is_fit = all(run.subcommand == "fit" for run in runs)
    x_label, charts = "gradient steps" if is_fit else "environment steps", []
    for name in metrics:
        curves = {label: [run.get_curve(name) for run in group] for label, group in groups.items()}
        charts.append(build_chart(CHART_TITLES[name], x_label, curves))
    return list(filter(None, charts))


def _get_final_metrics(run: RunReader) -> dict[str, float]:
    metrics = {}
    for name, label in {"return": "final return", "net_return": "final net return"}.items():
        if len(curve := run.get_curve(name)):
            metrics[label] = curve[-1, 1]
    if run.signals:
        for verdict in ("keep", "unsure", "drop"):
            metrics[verdict] = sum(signal.verdict == verdict for signal in run.signals)
    if run.structure:
        metrics["ASRs"] = len(run.structure["asr"])
        if "reward" in (scores := run.structure["held_out"]):
            metrics["reward R²"] = scores["reward"]
    return metrics


def build_summary_table(groups: RunGroups) -> list[list[str]]:
    """Return a header and a row for each of `groups`: mean final metrics with 95% intervals."""
    metrics = {label: list(map(_get_final_metrics, group)) for label, group in groups.items()}
    names = list(dict.fromkeys(name for runs in metrics.values() for run in runs for name in run))
    rows = [["runs", "seeds", *names]]
    for label, runs in metrics.items():
        cells = (_format_mean([run[name] for run in runs if name in run]) for name in names)
        rows.append([label, str(len(runs)), *cells])
    return rows


def _format_mean(values: list[float]) -> str:
    interval = f" ± {compute_ci_half_width(np.array(values)):.3g}" if len(values) > 1 else ""
    return f"{np.mean(values):.4g}{interval}" if values else ""


def build_agreement_table(groups: RunGroups) -> list[list[str]]:
    """Return each signal's verdict counts in each of `groups`, with kept signals first."""
    groups = {label: runs for label, runs in groups.items() if any(run.signals for run in runs)}
    counts: dict[str, dict[str, Counter]] = {}
    for label, runs in groups.items():
        for signal in (signal for run in runs for signal in run.signals):
            by_group = counts.setdefault(signal.name, {key: Counter() for key in groups})
            by_group[label][signal.verdict] += 1

    def format_cell(verdicts: Counter) -> str:
        return ", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common())

    rows = [[name, *map(format_cell, by_group.values())] for name, by_group in counts.items()]
    rows.sort(key=lambda row: [not any(x in cell for cell in row[1:]) for x in ("keep", "unsure")])
    return [["signal", *groups], *rows] if rows else []
