"""A resumable grid of trials, and its summary."""

from collections.abc import Callable, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import jax
import numpy as np

from endorl.experiments.config import ControlConfig, RecoveryConfig
from endorl.report.progress import TrialCallback
from endorl.storage.files import read_json, write_json
from endorl.storage.run_directory import TRIALS_DIRECTORY

GridConfig = RecoveryConfig | ControlConfig
TrialResult = dict[str, Any]
TrialGrid = dict[str, dict[str, list[TrialResult]]]
"""Trial results, indexed by task, variant and run."""


def run_trials(
    run_trial: Callable, config: GridConfig, directory: Path, on_progress: TrialCallback
) -> TrialGrid:
    """Run each trial that `directory` lacks, sequentially so that each can be timed.

    Args:
        run_trial: Maps `config`, a task, a variant, a run index and its seed to a `TrialResult`.
        config: The tasks, the variants, the number of runs and the base seed.
        directory: The experiment's output directory. Each trial is stored when it finishes.
        on_progress: Called after each new trial.

    Returns:
        The results of all trials, new or stored.
    """
    grid: TrialGrid = {task: {variant: [] for variant in config.variants} for task in config.tasks}
    trials = product(range(config.runs), config.tasks, config.variants)
    for ended_count, (run_index, task, variant) in enumerate(trials, 1):
        path = directory / TRIALS_DIRECTORY / f"{task}-{variant}-{run_index}.json"
        if not path.exists():
            if (task, variant) == (config.tasks[0], config.variants[0]):
                # Compiled programs would accumulate up to the limit of memory mappings.
                jax.clear_caches()
            seed = int(np.random.default_rng([config.seed, run_index]).integers(2**31))
            write_json(path, run_trial(config, task, variant, run_index, seed))
            on_progress(ended_count, f"{task}, {variant}, run {run_index + 1}")
        grid[task][variant].append(read_json(path))
    return grid


def map_grid(function: Callable, grid: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """Return `grid` with `function` applied to the entry of each task and variant."""
    return {task: {name: function(x) for name, x in row.items()} for task, row in grid.items()}


def collect_metric(grid: TrialGrid, name: str) -> dict[str, dict[str, list[Any]]]:
    """Return metric `name` of `grid` by task, variant and run. A missing value is None."""
    return map_grid(lambda trials: [trial.get(name) for trial in trials], grid)


def compute_medians(grid: TrialGrid, metrics: Sequence[str]) -> dict[str, Any]:
    """Summarize each metric by its median over the runs.

    Args:
        grid: The trials. A missing value, such as the time to a target that was never reached,
            counts as infinity.
        metrics: The names of the metrics.

    Returns:
        The medians by metric, task and variant, with each run's value under "per_run". An infinite
        median is None.
    """
    per_run = {name: collect_metric(grid, name) for name in metrics}
    medians = {name: map_grid(_compute_median, values) for name, values in per_run.items()}
    return medians | {"measures": list(metrics), "per_run": per_run}


def _compute_median(values: list[Any]) -> float | None:
    median = np.median([np.inf if value is None else value for value in values])
    return float(median) if np.isfinite(median) else None
