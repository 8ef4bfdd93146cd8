"""Recovery of the true state by `fit`, with an ablation of each constraint."""

import time
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from scipy.optimize import linear_sum_assignment

from endorl.config import FitConfig
from endorl.core.validation import apply_overrides
from endorl.envs.distractors import TRUTH_KEY
from endorl.envs.structured import StructuredEnv, StructuredSystem
from endorl.experiments.config import RecoveryConfig
from endorl.experiments.endogenous_representation.metrics import compute_probe_r2
from endorl.experiments.plots import plot_recovery
from endorl.experiments.trials import TrialResult, compute_medians, run_trials
from endorl.report.progress import TrialCallback
from endorl.training.world_model_trainer import create_world_model_fitter
from endorl.world_model.world_model import WorldModel

EVAL_EPISODES = 60
# Sticky actions, as in the data that the model was fitted to.
ACTION_REPEAT_PROBABILITY = 0.7
ASR_METRICS = ("r2", "extra_size", "leak", "excess_leak")
METRICS = (*ASR_METRICS, "decision_r2", "decision_leak", "edge_f1", "seconds")
SYSTEMS = {"mixed": {}, "exogenous": {"exogenous": 2}, "direct": {"sensors": 0}}
NON_LOSS_VARIANTS: dict[str, dict[str, Any]] = {"full": {}, "no-rotation": {"rotate": False}}


def run_experiment(
    config: RecoveryConfig, directory: Path, on_progress: TrialCallback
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
    first_run = {
        task: {name: by_variant[config.variants[0]][0][name] for name in ("correlation", "sizes")}
        for task, by_variant in grid.items()
    }
    results = compute_medians(grid, METRICS) | {"first_run": first_run}
    return results, plot_recovery(first_run, results["per_run"])


def _run_trial(
    config: RecoveryConfig, task: str, variant: str, run_index: int, seed: int
) -> TrialResult:
    system = {"relevant": 4 - run_index % 2, "nonlinear": run_index % 4 > 1, "system_seed": seed}
    env_kwargs = SYSTEMS[task] | system
    zero_weight = {"losses": {variant.removeprefix("no-"): 0.0}}
    overrides = {"updates": config.updates, **NON_LOSS_VARIANTS.get(variant, zero_weight)}
    settings = {"steps": config.steps, "seed": seed, "env_kwargs": env_kwargs, "model": overrides}
    fit_config, start_time = apply_overrides(FitConfig(), settings), time.perf_counter()
    fitter = create_world_model_fitter("endorl/Structured-v0", fit_config, None, lambda _: None)
    model = fitter.run()[0].model
    seconds = time.perf_counter() - start_time
    with closing(StructuredEnv(**env_kwargs)) as env:
        return score_recovery(model, env, np.random.default_rng(seed)) | {"seconds": seconds}


def score_recovery(model: WorldModel, env: StructuredEnv, rng: np.random.Generator) -> TrialResult:
    """Score the latent state of `model` against the true state, on new episodes of `env`.

    Each R² is that of a linear probe, averaged over state variables. The leak is the R² of the
    irrelevant variables from the ASRs, less their R² from the true ASRs.

    Args:
        model: The fitted model.
        env: The environment that it was fitted to.
        rng: Source of the episodes' seeds and of the action repeats.

    Returns:
        The metrics that apply to `env`, and the "correlation" matrix and "sizes" for the figure.
    """
    episodes = [_collect_episode(model, env, rng) for _ in range(EVAL_EPISODES)]
    true_states, latent = map(np.concatenate, zip(*episodes, strict=True))
    config = env.system.config
    true_asr_size = config.relevant + config.exogenous
    asrs, decision_asrs = (latent[:, model.get_view_mask(view)] for view in ("asr", "decision"))
    asr_r2 = compute_probe_r2(asrs, true_states)
    baseline_r2 = compute_probe_r2(true_states[:, :true_asr_size], true_states[:, true_asr_size:])
    leaks = asr_r2[true_asr_size:] - baseline_r2
    extra_size = model.size - true_asr_size
    # One extra coordinate may encode one irrelevant variable.
    allowed_leak = min(1, max(0, leaks.sum())) if extra_size > 0 else 0
    joint_correlation = np.nan_to_num(np.corrcoef(true_states.T, latent.T))
    correlation = joint_correlation[: config.states, config.states :]
    scores = {
        "r2": asr_r2[:true_asr_size].mean(),
        "extra_size": extra_size,
        "leak": leaks.mean(),
        "excess_leak": leaks.mean() - allowed_leak / len(leaks),
        "decision_r2": compute_probe_r2(decision_asrs, true_states)[: config.relevant].mean(),
    }
    if config.exogenous:
        exogenous_reward = true_states @ env.system.exogenous_reward_weights
        scores["decision_leak"] = compute_probe_r2(decision_asrs, exogenous_reward[:, None]).item()
    if not config.sensors:
        scores["edge_f1"] = _compute_edge_f1(model, env.system, correlation)
    result: TrialResult = {name: float(score) for name, score in scores.items()}
    result["correlation"] = abs(correlation).round(2).tolist()
    return result | {"sizes": [true_asr_size, model.size]}


def _collect_episode(
    model: WorldModel, env: StructuredEnv, rng: np.random.Generator
) -> tuple[np.ndarray, ...]:
    """Return the true states and the latent states of one episode of random actions."""
    env.action_space.seed(seed := int(rng.integers(2**31)))
    (obs, info), action, rows = env.reset(seed=seed), env.action_space.sample(), []
    while True:
        rows.append((info[TRUTH_KEY]["state"], obs, action))
        obs, _, terminated, truncated, info = env.step(action)
        if terminated or truncated:
            break
        if rng.random() >= ACTION_REPEAT_PROBABILITY:
            action = env.action_space.sample()
    true_states, observations, actions = map(np.array, zip(*rows, strict=True))
    return true_states, model.encode(observations, actions, view="latent")


def _compute_edge_f1(model: WorldModel, system: StructuredSystem, correlation: np.ndarray) -> float:
    """Return the F1 score of all edges but those to the observation.

    Edges of unmatched latent coordinates count as false positives.
    """
    states, matched = linear_sum_assignment(-abs(correlation))
    true, learnt = system.graph, model.graph
    true_positives = (
        true.state_to_state[np.ix_(states, states)]
        & learnt.state_to_state[np.ix_(matched, matched)],
        true.action_to_state[:, states] & learnt.action_to_state[:, matched],
        true.state_to_reward[states] & learnt.state_to_reward[matched],
        true.action_to_reward & learnt.action_to_reward,
    )
    edges = (x for graph in (true, learnt) for x in graph._replace(state_to_observation=0))
    return 2 * sum(map(np.sum, true_positives)) / sum(map(np.sum, edges))
