"""`results.json`: each metric by mixing and objective, with its interval and every run's value."""

from typing import Any

import numpy as np

from endorl.core.protocols import Arrays
from endorl.experiments.endogenous_representation.metrics import BLOCKS
from endorl.experiments.trials import TrialGrid, collect_metric, map_grid
from endorl.maths.confidence_intervals import compute_ci_half_width


def summarize_trials(grid: TrialGrid, steps: list[int]) -> dict[str, Any]:
    """Aggregate the runs of each mixing and objective.

    Args:
        grid: The stored arrays of each trial, by mixing, objective and run.
        steps: The gradient steps at which the curves were sampled.

    Returns:
        Each metric's mean, with "intervals", "per_run", "curves" and "curve_steps".
    """
    metrics = map_grid(lambda trials: list(map(_get_trial_metrics, trials)), grid)
    names = next(trials[0] for row in metrics.values() for trials in row.values())
    per_run = {name: collect_metric(metrics, name) for name in names}
    means = {name: map_grid(lambda x: float(np.mean(x)), per_run[name]) for name in names}
    intervals = {name: map_grid(_compute_interval, per_run[name]) for name in names}
    curves = {"curves": map_grid(_average_curves, grid), "curve_steps": steps}
    return {**means, "intervals": intervals, "per_run": per_run, **curves}


def _get_trial_metrics(trial: Arrays) -> dict[str, float]:
    final = {f"{block}_sensitivity": trial[block][-1] for block in BLOCKS}
    scalars = {name: value for name, value in sorted(trial.items()) if value.ndim == 0}
    ratio = trial["exogenous"][-1] / trial["endogenous"][-1]
    return {name: float(x) for name, x in ({"exo_endo_ratio": ratio} | final | scalars).items()}


def _compute_interval(values: list[float]) -> list[float] | None:
    mean, half_width = float(np.mean(values)), float(compute_ci_half_width(np.array(values)))
    return [mean - half_width, mean + half_width] if len(values) > 1 else None


def _average_curves(trials: list[Arrays]) -> dict[str, Any]:
    curves = {}
    for block in BLOCKS:
        values = np.array([trial[block] for trial in trials], float)
        half_width = compute_ci_half_width(values).tolist() if len(trials) > 1 else None
        curves[block] = {"mean": values.mean(axis=0).tolist(), "half_width": half_width}
    return curves
