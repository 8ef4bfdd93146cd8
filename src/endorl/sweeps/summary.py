"""A sweep's `results.json`: interquartile means with bootstrap intervals (Agarwal et al., 2021)."""

from pathlib import Path
from typing import Any

import numpy as np

from endorl.maths.confidence_intervals import bootstrap_iqm
from endorl.sweeps.plan import Job

OVERALL_LABEL = "all, scaled"


def summarize_jobs(jobs: list[Job], directory: Path) -> dict[str, Any]:
    """Aggregate the finished jobs by environment and variant, and then across environments.

    Args:
        jobs: All jobs of the sweep, finished or not.
        directory: The sweep's output directory.

    Returns:
        The contents of `results.json`.
    """
    groups: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for job in sorted(jobs, key=lambda job: job.env):
        runs = groups.setdefault((job.env, job.variant), [])
        if (result := job.read_result(directory)) is not None:
            returns = {name: scores["mean_return"] for name, scores in result["scores"].items()}
            run = {"seed": job.settings["seed"], "folder": job.relative_directory.as_posix()}
            run |= {name: result[name] for name in ("features", "steps", "seconds")}
            runs.append(run | {"returns": returns})
    tests, cells = list(jobs[0].tests), []
    returns_by_env: dict[str, dict[str, np.ndarray]] = {}
    for (env, variant), runs in groups.items():
        if runs:
            table = np.array([[run["returns"][test] for run in runs] for test in tests])
            returns_by_env.setdefault(env, {})[variant] = table
            scores = _compute_scores([table], tests)
            cells.append({"env": env, "variant": variant, "runs": runs, "scores": scores})
    # Each variant that ran on every environment is also scored on min-max normalized returns.
    strata: dict[str, list[np.ndarray]] = {}
    for by_variant in returns_by_env.values():
        pooled = np.hstack(list(by_variant.values()))
        best, span = pooled.max(), np.ptp(pooled) or 1
        for variant, table in by_variant.items():
            strata.setdefault(variant, []).append(1 - (best - table) / span)
    overall = [
        {"env": OVERALL_LABEL, "variant": variant, "scores": _compute_scores(tables, tests)}
        for variant, tables in strata.items()
        if len(tables) == len(returns_by_env) > 1
    ]
    missing_count = len(jobs) - sum(map(len, groups.values()))
    return {"tests": tests, "cells": cells, "overall": overall, "missing": missing_count}


def _compute_scores(strata: list[np.ndarray], tests: list[str]) -> dict[str, Any]:
    """Return each test's IQM and interval. A stratum holds returns with the axes (test, run)."""
    return {test: bootstrap_iqm(rows) for test, *rows in zip(tests, *strata, strict=True)}
