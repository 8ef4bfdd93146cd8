"""Learning curves on each state representation of a world model, with and without imagination."""

import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from endorl.adapters.factory import open_env
from endorl.agent import Agent
from endorl.config import TrainConfig
from endorl.core.protocols import IterationResult
from endorl.core.validation import apply_overrides
from endorl.experiments.config import ControlConfig
from endorl.experiments.plots import plot_control
from endorl.experiments.trials import TrialResult, collect_metric, compute_medians, run_trials
from endorl.report.progress import TrialCallback
from endorl.rollout.evaluation import Evaluator
from endorl.training.loop import run_training_loop
from endorl.training.trainer import open_trainer

EVAL_EPISODES = 128
EVAL_INTERVAL = 1_000
# Of the gap between the untrained return and the best final return on the same system.
TARGET_FRACTION = 0.9
TARGET_METRICS = ("steps_to_target", "failures_to_target", "steps_to_match")
METRICS = (*TARGET_METRICS, "final_return", "failures", "seconds")

_SYSTEM_SIZE = {"states": 24, "sensors": 48}
TASKS: dict[str, tuple[str, dict[str, Any]]] = {
    "survive": ("endorl/Survival-v0", _SYSTEM_SIZE),
    "regulate": ("endorl/Structured-v0", _SYSTEM_SIZE | {"exogenous": 2}),
}
_UNSTRUCTURED = {"model": {"structured": False}}
_IMAGINED = {"asr": {"imagined": 4}}  # Model steps per real step.
VARIANTS: dict[str, dict[str, Any]] = {
    "raw": {"state": "all"},
    "unstructured": _UNSTRUCTURED,
    "latent": {"asr": {"view": "latent"}},
    "asr": {},
    "decision": {"asr": {"view": "decision"}},
    "joint": {"asr": {"frozen": False}},
    "asr-imagined": _IMAGINED,
    "unstructured-imagined": _UNSTRUCTURED | _IMAGINED,
}


class CurvePoint(NamedTuple):
    """One evaluation during training. It is stored as a list."""

    step: int
    clean_return: float
    failure_count: int


def run_experiment(
    config: ControlConfig, directory: Path, on_progress: TrialCallback
) -> tuple[dict[str, Any], bytes]:
    """Run the trials that `directory` lacks, and summarize all of them.

    Args:
        config: The experiment's settings.
        directory: Its output directory.
        on_progress: Called after each new trial.

    Returns:
        The results for `results.json`, and the figure as a PNG.
    """
    grid = run_trials(_run_trial, config, directory, on_progress)
    for by_variant in grid.values():
        for trials in zip(*by_variant.values(), strict=True):
            _add_target_metrics(dict(zip(by_variant, trials, strict=True)))
    curves = collect_metric(grid, "curve")
    return compute_medians(grid, METRICS) | {"curves": curves}, plot_control(curves, config.steps)


def _run_trial(config: ControlConfig, task: str, variant: str, _: int, seed: int) -> TrialResult:
    env_id, env_kwargs = TASKS[task]
    env_kwargs = env_kwargs | {"system_seed": seed}
    shared = {"state": "asr", "backend": "gymnax", "env_kwargs": env_kwargs, "seed": seed}
    shared |= {name: getattr(config, name) for name in ("steps", "explore_steps", "algo")}
    shared |= {"model": {"updates": config.updates}}
    train_config = apply_overrides(TrainConfig(), shared, VARIANTS[variant])
    env_options: dict[str, Any] = {"seed": seed, "backend": "gymnax", "keywords": env_kwargs}
    env = open_env(env_id, num_envs=EVAL_EPISODES, scoring=True, **env_options)
    curve: list[CurvePoint] = []
    failure_count, eval_seconds = 0, 0.0

    def evaluate_if_due(result: IterationResult, agent: Agent) -> bool:
        nonlocal failure_count, eval_seconds
        failure_count += int(result.metrics.get("terminations", 0))
        if not curve or result.finished or result.step >= curve[-1].step + 0.9 * EVAL_INTERVAL:
            start_time = time.perf_counter()
            evaluator = Evaluator(env, agent.actor, agent.relevance.exogenous_reward, 10_000)
            clean_return = evaluator.evaluate(EVAL_EPISODES).to_json()["mean_clean_return"]
            curve.append(CurvePoint(result.step, clean_return, failure_count))
            eval_seconds += time.perf_counter() - start_time
        return True

    start_time = time.perf_counter()
    with open_trainer(env_id, train_config) as trainer:
        evaluate_if_due(IterationResult(0, {}, finished=False), trainer.get_result(trainer.init()))
        run_training_loop(trainer, train_config.steps, None, evaluate_if_due)
    seconds = time.perf_counter() - start_time - eval_seconds
    totals = {"failures": failure_count, "seconds": seconds}
    return {"curve": curve, "final_return": curve[-1].clean_return} | totals


def _add_target_metrics(trials: dict[str, TrialResult]) -> None:
    """Add `TARGET_METRICS` to the trials of one system, for the targets that each one reached."""
    curves = {name: list(map(CurvePoint._make, trial["curve"])) for name, trial in trials.items()}
    untrained = np.median([curve[0].clean_return for curve in curves.values()])
    best = max(trial["final_return"] for trial in trials.values())
    target = untrained + TARGET_FRACTION * (best - untrained)
    baseline = trials["unstructured"]["final_return"] if "unstructured" in trials else np.inf
    for variant, trial in trials.items():
        # In reverse, so that the first point to reach a target is the one that remains.
        for point in reversed(curves[variant]):
            if point.clean_return >= target:
                trial.update(steps_to_target=point.step, failures_to_target=point.failure_count)
            if point.clean_return >= baseline:
                trial.update(steps_to_match=point.step)
