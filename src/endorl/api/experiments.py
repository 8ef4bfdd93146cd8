"""The functions that launch many runs: `sweep` and `reproduce`."""

import time
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from endorl.api.inference import evaluate
from endorl.api.training import train
from endorl.config import read_settings
from endorl.core.errors import EndorlError, UsageError
from endorl.core.validation import apply_overrides, config_to_json
from endorl.experiments.config import get_default_config
from endorl.experiments.image_benchmarks import build_sweep_plan
from endorl.report.html import add_report
from endorl.report.progress import show_trial_progress
from endorl.report.run_reader import RunReader
from endorl.storage import run_directory
from endorl.storage.files import write_bytes, write_json
from endorl.storage.run_directory import EXPERIMENT_RESULTS, StrPath, lock_run_directory
from endorl.sweeps.plan import Job, Plan
from endorl.sweeps.scheduler import run_jobs
from endorl.sweeps.summary import summarize_jobs
from endorl.training import run_metadata
from endorl.training.jax_setup import configure_jax

# The module with each experiment's `run_experiment`. The other experiments are sweeps. These are
# imported on use, because Matplotlib takes half a second to import.
EXPERIMENT_MODULES = {
    "endogenous-representation": "endorl.experiments.endogenous_representation.experiment",
    "asr-recovery": "endorl.experiments.asr_recovery",
    "asr-control": "endorl.experiments.asr_control",
}


def sweep(
    plan: StrPath | Mapping[str, Any],
    out: StrPath,
    *,
    workers: int | None = None,
    ray: str | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Train and evaluate every combination of environment, variant and seed.

    Args:
        plan: A TOML or JSON file, or its contents.
        out: Output directory. Its finished runs are skipped, and the others resume.
        workers: Number of concurrent runs. By default, one per core.
        ray: Address of a Ray cluster, as HOST:PORT or "auto". By default, use local processes.
        progress: Whether to show progress on standard error.

    Returns:
        The contents of `results.json`.

    Raises:
        EndorlError: If the plan is invalid, or, after the report is written, if any run failed.
    """
    fields = plan if isinstance(plan, Mapping) else read_settings(Path(plan))
    parsed_plan, directory = apply_overrides(Plan(), fields), Path(out)
    run_metadata.read_run_metadata(directory, "sweep")
    jobs = parsed_plan.create_jobs(directory)
    metadata = run_metadata.build_run_metadata("sweep", None, config_to_json(parsed_plan))
    with lock_run_directory(directory, metadata, resume=True, results=EXPERIMENT_RESULTS):
        results, failures = _run_and_summarize(jobs, directory, workers, ray, progress)
        write_json(directory / run_directory.RESULTS_FILE, results)
        add_report(directory)
    _raise_on_failures(failures)
    return results


def _run_and_summarize(
    jobs: list[Job], directory: Path, workers: int | None, ray: str | None, progress: bool
) -> tuple[dict[str, Any], list[str]]:
    with show_trial_progress(len(jobs), enabled=progress) as on_progress:
        failures = run_jobs(train_and_evaluate, jobs, directory, on_progress, workers, ray)
    return summarize_jobs(jobs, directory), failures


def _raise_on_failures(failures: list[str]) -> None:
    if failures:
        raise EndorlError(
            f"{len(failures)} of the runs failed. The report covers the others; repeat the command "
            f"to retry. First failure: {failures[0]}"
        )


def train_and_evaluate(job: Job, directory: Path) -> dict[str, Any]:
    """Train or resume one run of a sweep, and evaluate it.

    Args:
        job: The environment, and the settings of the training and of each evaluation.
        directory: The run directory.

    Returns:
        The contents of `score.json`.
    """
    start_time = time.perf_counter()
    agent = train(job.env, out=directory, resume=True, progress=False, **job.settings)
    seconds = time.perf_counter() - start_time
    scores = {name: evaluate(directory, job.env, **x).to_json() for name, x in job.tests.items()}
    step_count = RunReader(directory).step
    return {"scores": scores, "features": agent.size, "steps": step_count, "seconds": seconds}


def reproduce(
    name: str,
    out: StrPath,
    *,
    workers: int | None = None,
    ray: str | None = None,
    progress: bool = True,
    **settings: Any,
) -> dict[str, Any]:
    """Run an experiment of the papers, and write its results, figure and report.

    Args:
        name: endogenous-representation, asr-recovery, asr-control, carracing or take-cover.
        out: Output directory. Its finished trials are reused.
        workers: As for `sweep`. Only carracing and take-cover accept it.
        ray: As for `sweep`. Only carracing and take-cover accept it.
        progress: Whether to show progress on standard error.
        **settings: Fields of the experiment's class in `endorl.experiments.config`.

    Returns:
        The contents of `results.json`.

    Raises:
        EndorlError: If a setting is invalid or differs from those in `out`, or if any run failed.
    """
    configure_jax()
    config: Any = apply_overrides(get_default_config(name), settings)
    if (workers or ray) and name in EXPERIMENT_MODULES:
        raise UsageError(
            f"{name} runs in this process and does not support workers or ray; "
            f"got workers={workers}, ray={ray!r}."
        )
    directory, settings = Path(out), {"experiment": name} | config_to_json(config)
    # Stored trials are reused, so their settings must match.
    stored_settings = run_metadata.read_experiment_settings(directory)
    run_metadata.check_resume_settings(directory, stored_settings, settings, budget="runs")
    metadata = run_metadata.build_run_metadata("reproduce", None, settings)
    failures: list[str] = []
    with lock_run_directory(directory, metadata, resume=True, results=EXPERIMENT_RESULTS):
        if name in EXPERIMENT_MODULES:
            experiment = import_module(EXPERIMENT_MODULES[name])
            with show_trial_progress(config.trial_count, enabled=progress) as on_progress:
                results, figure = experiment.run_experiment(config, directory, on_progress)
        else:
            from endorl.experiments.plots import plot_training_returns

            jobs = apply_overrides(Plan(), build_sweep_plan(config)).create_jobs(directory)
            results, failures = _run_and_summarize(jobs, directory, workers, ray, progress)
            figure = plot_training_returns(directory, results)
        results = settings | results
        write_bytes(directory / run_directory.FIGURE_FILE, figure)
        write_json(directory / run_directory.RESULTS_FILE, results)
        add_report(directory, get_default_config)
    _raise_on_failures(failures)
    return results
