"""Figure 2 of Pan and Schölkopf (2023): which part of the state each objective's φ depends on."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from itertools import batched, pairwise, product
from operator import itemgetter
from pathlib import Path
from threading import Event
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np

from endorl.advantages.config import EncoderConfig, Objective
from endorl.core.protocols import PyTree
from endorl.envs.toy import Mixing, ToyConfig, ToySystem
from endorl.experiments.config import EndogenousConfig
from endorl.experiments.endogenous_representation import metrics
from endorl.experiments.endogenous_representation.summary import summarize_trials
from endorl.experiments.endogenous_representation.training import ToyLearner, ToyTrainState
from endorl.experiments.plots import plot_sensitivity
from endorl.experiments.trials import TrialGrid, map_grid
from endorl.report.progress import TrialCallback
from endorl.storage.files import read_arrays, write_arrays
from endorl.storage.run_directory import TRIALS_DIRECTORY

CURVE_POINTS = 25
GPU_GROUP_SIZE = 32


class _Trial(NamedTuple):
    mixing: Mixing
    objective: Objective
    run_index: int
    path: Path


class _TrialKeys(NamedTuple):
    whitening: Any
    training: Any
    evaluation: Any


def run_experiment(
    config: EndogenousConfig, directory: Path, on_progress: TrialCallback
) -> tuple[dict[str, Any], bytes]:
    """Run the trials that `directory` lacks, and summarize all of them.

    Args:
        config: The experiment's settings.
        directory: Its output directory.
        on_progress: Called after each new trial.

    Returns:
        The results for `results.json`, and the figure as a PNG.
    """
    cells: dict[str, dict[str, list[_Trial]]] = {mixing: {} for mixing in config.mixings}
    for mixing, objective, run in product(config.mixings, config.objectives, range(config.runs)):
        path = directory / TRIALS_DIRECTORY / f"{mixing}-{objective}-{run}.safetensors"
        cells[mixing].setdefault(objective, []).append(_Trial(mixing, objective, run, path))
    _run_missing_trials(config, [x for row in cells.values() for x in row.values()], on_progress)
    grid: TrialGrid = map_grid(lambda trials: [read_arrays(x.path)[0] for x in trials], cells)
    results = summarize_trials(grid, _get_eval_steps(config.steps))
    # The units of two runs do not correspond, so only the first run's Jacobian is shown.
    return results, plot_sensitivity(results, map_grid(lambda trials: trials[0]["jacobian"], grid))


def _run_missing_trials(
    config: EndogenousConfig, cells: list[list[_Trial]], on_progress: TrialCallback
) -> None:
    """Run the trials that have no file on a thread pool, in groups within each of `cells`."""
    # One run's matrices are too small to parallelize over cores, and far too small for a GPU.
    # There, runs are batched, and the second thread only compiles the next group.
    is_cpu = jax.default_backend() == "cpu"
    size, thread_count = (1, os.cpu_count()) if is_cpu else (GPU_GROUP_SIZE, 2)
    missing = [[trial for trial in cell if not trial.path.exists()] for cell in cells]
    groups = [list(group) for cell in missing for group in batched(cell, size, strict=False)]
    stop, pool = Event(), ThreadPoolExecutor(thread_count)
    try:
        futures = [pool.submit(_run_group, config, group, stop) for group in groups]
        ended = (trial for future in as_completed(futures) for trial in future.result())
        for count, trial in enumerate(ended, config.trial_count - sum(map(len, missing)) + 1):
            label = f"{trial.mixing} mixing, {trial.objective}, run {trial.run_index + 1}"
            on_progress(count, label)
    finally:
        stop.set()
        pool.shutdown(cancel_futures=True)


def _get_eval_steps(steps: int) -> list[int]:
    return np.unique(np.linspace(0, steps, CURVE_POINTS + 1).round().astype(int)).tolist()


# A GPU would otherwise round products to three digits, an error as large as the best ratios.
@jax.default_matmul_precision("highest")
def _run_group(config: EndogenousConfig, group: list[_Trial], stop: Event) -> list[_Trial]:
    """Train a batch of runs of one mixing and objective, and store each."""
    encoder_config = EncoderConfig(
        effects_weight=config.effects_weight, crowding_weight=config.crowding_weight
    )
    learner = ToyLearner(group[0].objective, config.steps, encoder_config)
    samples = [_sample_trial_inputs(config, learner, trial) for trial in group]
    systems, networks, keys = jax.tree.map(lambda *x: np.stack(x), *samples)
    states = _map_over_runs(ToyLearner.init_state, [learner], systems, networks, keys.whitening)
    jacobians = []
    for bounds in pairwise([0, *_get_eval_steps(config.steps)]):
        if stop.is_set():
            return []
        shared = [learner, np.array(bounds)]
        states, jacobian = _map_over_runs(_train_segment, shared, systems, states, keys)
        jacobians.append(np.asarray(jacobian))
    stacked = systems, jax.device_get(states), keys.evaluation, np.stack(jacobians, axis=1)
    for index, trial in enumerate(group):
        system, state, key, history = jax.tree.map(itemgetter(index), stacked)
        arrays = {name: history[..., x].mean(axis=(1, 2)) for name, x in metrics.BLOCKS.items()}
        final_metrics = metrics.compute_final_metrics(system, state.encoder, key)
        arrays |= {name: np.array(value) for name, value in final_metrics.items()}
        write_arrays(trial.path, arrays | {"jacobian": history[-1]}, {})
    return group


def _sample_trial_inputs(config: EndogenousConfig, learner: ToyLearner, trial: _Trial) -> PyTree:
    """Sample a trial's system, initial weights and PRNG keys."""
    rng = np.random.default_rng([config.seed, trial.run_index])
    seed = int(rng.integers(2**62))
    toy_config = ToyConfig(mixing=trial.mixing, mixing_gain=config.mixing_gain, system_seed=seed)
    keys = _TrialKeys(*rng.integers(2**32, size=(3, 2), dtype=np.uint32))
    return ToySystem.from_config(toy_config), learner.init_networks(rng), keys


@eqx.filter_jit
def _map_over_runs(function: Callable, shared: list[Any], *stacked: PyTree) -> PyTree:
    """Call `function(*shared, *stacked)` for each index of the leading axis of `stacked`."""
    function = partial(function, *shared)
    if len(jax.tree.leaves(stacked)[0]) > 1:
        return jax.vmap(function)(*stacked)
    # XLA's batched matrix products are slow on CPUs, even for a batch of one.
    return jax.tree.map(lambda x: x[None], function(*jax.tree.map(lambda x: x[0], stacked)))


def _train_segment(
    learner: ToyLearner, bounds: Any, system: ToySystem, state: ToyTrainState, keys: _TrialKeys
) -> tuple[ToyTrainState, jax.Array]:
    """Train from one step of `bounds` to the other, and return the state and its mean |Dφ|."""
    state = learner.train(system, state, keys.training, *bounds)
    return state, metrics.compute_jacobian(system, state.encoder, keys.evaluation)
