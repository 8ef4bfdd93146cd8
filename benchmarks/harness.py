"""Shared benchmark code: evaluation, Markdown tables, and parallel trials with cached results."""

import argparse
import hashlib
import json
import math
import os
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil

import endorl
from endorl.envs.distractors import RELEVANT_ROLES

CACHE_DIRECTORY = Path(__file__).parent / "cache"
SEEDS = (21, 22, 23, 24, 25)
PERIODIC_EVAL_EPISODES = 16
FINAL_EVAL_EPISODES = 48
FINAL_EVAL_SEED = 10_000


def parse_seeds():
    """Return `--seeds`, for a script that has no other flag."""
    parser = argparse.ArgumentParser()
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS)
    return parser.parse_args().seeds


def get_signal_roles(env_id, env_kwargs=None):
    """Return each signal's true role. Every signal of an undistracted task counts as needed."""
    with gym.make(env_id, **(env_kwargs or {})) as env:
        obs, info = env.reset(seed=0)
    return info.get(endorl.TRUTH_KEY, {}).get("roles", ["plant"] * len(obs))


def count_verdicts(relevance, roles):
    """Count the signals by ground truth and verdict, with keys such as "needed drop"."""
    return Counter(
        f"{'needed' if role in RELEVANT_ROLES else 'irrelevant'} {signal.verdict}"
        for role, signal in zip(roles, relevance.signals, strict=True)
    )


def evaluate_agent(agent, env, episodes=FINAL_EVAL_EPISODES, seed=FINAL_EVAL_SEED):
    """Return the mean return on held-out episodes, without the exogenous reward."""
    env_settings = {"env_kwargs": agent.config.env_kwargs, "backend": agent.config.backend}
    result = endorl.evaluate(agent, env, episodes=episodes, seed=seed, **env_settings)
    return float((result.returns if result.clean_returns is None else result.clean_returns).mean())


def evaluate_policy(predict, env_id, episodes=FINAL_EVAL_EPISODES, seed=FINAL_EVAL_SEED):
    """Return the mean return of `predict(obs, state)`, which may be from any library."""
    envs = gym.make_vec(env_id, episodes, vectorization_mode="sync")
    obs, _ = envs.reset(seed=seed)
    state, is_active, returns = None, True, 0
    while np.any(is_active):
        action, state = predict(obs, state)
        obs, reward, terminated, truncated, _ = envs.step(action)
        returns = returns + is_active * reward
        is_active = is_active & ~(terminated | truncated)
    return float(returns.mean())


def run_training_trial(env, target=None, eval_interval=2048, stop_when_solved=False, **settings):
    """Train once, by default with PPO, and evaluate periodically until any `target` is reached.

    Evaluations are `eval_interval` steps apart, or 10% of the steps so far if that is more.
    """
    roles = get_signal_roles(env, settings.get("env_kwargs"))
    result = {"steps_to_target": math.inf, "max_needed_dropped": 0, "curve": []}
    last_eval_step = 0

    def callback(metrics, agent):
        nonlocal last_eval_step
        step, curve = metrics["step"], result["curve"]
        dropped_count = count_verdicts(agent.relevance, roles)["needed drop"]
        result["max_needed_dropped"] = max(result["max_needed_dropped"], dropped_count)
        is_due = step >= last_eval_step + max(0.9 * eval_interval, 0.1 * last_eval_step)
        if target is not None and is_due and result["steps_to_target"] == math.inf:
            last_eval_step = step
            curve.append(evaluate_agent(agent, env, PERIODIC_EVAL_EPISODES, seed=len(curve)))
            if curve[-1] >= target:
                result["steps_to_target"] = step
                return not stop_when_solved
        return True

    start_time = time.perf_counter()
    agent = endorl.train(env, callback=callback, progress=False, **{"algo": "ppo"} | settings)
    result["seconds"] = time.perf_counter() - start_time
    result["final_return"] = evaluate_agent(agent, env)
    return result | {"verdicts": count_verdicts(agent.relevance, roles)}


def run_discovery_trial(env, **settings):
    """Run `discover` once, and count its verdicts."""
    relevance = endorl.discover(env, progress=False, **settings)
    roles = get_signal_roles(env, settings.get("env_kwargs"))
    return {"verdicts": count_verdicts(relevance, roles)}


def _run_cached(trial, arguments):
    key = json.dumps([trial.__name__, arguments], sort_keys=True)
    path = CACHE_DIRECTORY / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"
    if not path.exists():
        temporary_path = path.with_suffix(f".{os.getpid()}")
        temporary_path.write_text(json.dumps(trial(**arguments)))
        temporary_path.replace(path)
    return json.loads(path.read_text())


def _pin_to_core(core_queue):
    psutil.Process().cpu_affinity([core_queue.get()])


def run_grid(trial, cases, seeds):
    """Yield each case's name and its results by seed. Delete `cache/` to measure again."""
    CACHE_DIRECTORY.mkdir(exist_ok=True)
    os.environ["OMP_NUM_THREADS"] = "1"
    # On a GPU, the first worker would otherwise take most of its memory.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    context = get_context("spawn")
    core_queue, cores = context.Queue(), psutil.Process().cpu_affinity()
    for core in cores:
        core_queue.put(core)
    with ProcessPoolExecutor(len(cores), context, _pin_to_core, (core_queue,)) as pool:
        futures_by_case = {
            name: [pool.submit(_run_cached, trial, arguments | {"seed": seed}) for seed in seeds]
            for name, arguments in cases.items()
        }
        for name, futures in futures_by_case.items():
            yield name, [future.result() for future in futures]


def compare_throughput(peer_benchmarks, endorl_benchmarks):
    """Print a table of benchmarks by name, each a function from a seed to steps per second."""
    benchmarks = peer_benchmarks | endorl_benchmarks
    rates = {name: [] for name in benchmarks}
    # Interleaved, each in a process of its own, so that none inherits threads or a warm cache.
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for seed in parse_seeds():
            for name, measure in benchmarks.items():
                rates[name].append(pool.submit(measure, seed).result())
    best_peer_rate = max(np.median(rates[name]) for name in peer_benchmarks)
    print_header("trainer", "steps per second", "against the fastest peer")
    for name, values in rates.items():
        print_row(name, format_median_range(values), f"{np.median(values) / best_peer_rate:.1f}×")


def format_median_range(values, digits=0):
    """Return "median (min to max)", with "never" for an infinite value."""
    low, median, high = (
        "never" if math.isinf(x) else f"{x:,.{digits}f}"
        for x in (min(values), np.median(values), max(values))
    )
    return median if low == high else f"{median} ({low} to {high})"


def get_column(results, key):
    """Return the value of `key` in each result."""
    return [result[key] for result in results]


def format_column(results, key, digits=0):
    """Return the median and the range of `key` over `results`."""
    return format_median_range(get_column(results, key), digits)


def sum_verdicts(results, *keys):
    """Return, for each result, the sum of the verdict counts with these keys."""
    return [sum(result["verdicts"].get(key, 0) for key in keys) for result in results]


def print_header(*headings):
    """Print the header of a Markdown table."""
    print_row(*headings)
    print("|" + "---|" * len(headings))


def print_row(*cells):
    """Print one row of a Markdown table."""
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
