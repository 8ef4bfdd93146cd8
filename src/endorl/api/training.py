"""The commands that create a run: discover, train and fit."""

import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cache
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from endorl.adapters.factory import EnvSource
from endorl.agent import Agent
from endorl.api.inference import load
from endorl.config import DiscoverConfig, TrainConfig, read_preset
from endorl.core.errors import UsageError
from endorl.core.protocols import IterationResult, Trainer
from endorl.datasets.load import is_offline_source
from endorl.discovery.result import Relevance
from endorl.networks.mlp import NetworkFactory
from endorl.report.html import add_report
from endorl.report.progress import show_progress
from endorl.report.run_reader import RunReader
from endorl.report.terminal import escape_text, make_console
from endorl.storage.files import write_bytes
from endorl.storage.run_directory import (
    CHECKPOINT_FILE,
    MODEL_FILE,
    SIGNALS_FILE,
    STRUCTURE_FIGURE_FILE,
    StrPath,
    lock_run_directory,
)
from endorl.training.discovery import DiscoveryTrainer
from endorl.training.early_termination import EarlyTerminationDetector
from endorl.training.jax_setup import configure_jax
from endorl.training.log_discovery import discover_from_dataset, load_offline_dataset
from endorl.training.loop import run_training_loop
from endorl.training.periodic_evaluation import EvaluatingTrainer
from endorl.training.run_metadata import build_run_metadata, resolve_config
from endorl.training.state import TrainState
from endorl.training.trainer import open_trainer
from endorl.training.world_model_trainer import WorldModelTrainer, create_world_model_fitter
from endorl.world_model.world_model import WorldModel

Callback = Callable[[dict[str, float], Agent], Mapping[str, float] | bool | None]

PYTHON_POLICY = "<Python object>"
"""What `config.json` records of a policy that is not a run directory."""
DISCOVERY_CHECKPOINT_SECONDS = 10


def discover(
    source: EnvSource,
    *,
    out: StrPath | None = None,
    resume: bool = False,
    policy: StrPath | Agent | Callable[[Any], Any] | None = None,
    progress: bool = True,
    **settings: Any,
) -> Relevance:
    """Determine which signals matter for decisions.

    Args:
        source: An environment, a data frame, a table file, or a Minari dataset.
        out: The output directory. An unfinished discovery there continues if its settings are
            the same.
        resume: Take the settings stored in `out`, so that they need not be repeated.
        policy: The exploration policy, to which noise is added: a training run's directory, an
            agent, or a function from one observation to one action. By default, PPO learns one.
        progress: Show a progress bar on standard error.
        **settings: The fields of `DiscoverConfig`.

    Returns:
        A verdict on every signal, and the model of the exogenous reward.
    """
    configure_jax()
    directory = None if out is None else Path(out)
    env = None if is_offline_source(source) else source
    if isinstance(policy, str | PathLike):
        settings["policy"], policy = policy, None
    elif policy is not None:
        settings["policy"] = PYTHON_POLICY
    config = resolve_config("discover", directory, env, settings, resume=resume)
    if env is None and config.policy is not None:
        raise UsageError("--policy requires an environment, but the source is a log.")
    with ExitStack() as stack:
        if directory is not None:
            metadata = build_run_metadata("discover", source, config.to_json())
            stack.enter_context(lock_run_directory(directory, metadata, resume=resume))
        if directory is not None and (directory / SIGNALS_FILE).exists():
            relevance = Relevance.load(directory)
        elif env is None:
            relevance = discover_from_dataset(load_offline_dataset(source, config), config)
            if directory is not None:
                relevance.save(directory)
        else:
            relevance = _discover_in_env(source, config, policy, directory, progress=progress)
        if directory is not None:
            (directory / CHECKPOINT_FILE).unlink(missing_ok=True)
            add_report(directory)
    return relevance


def _discover_in_env(
    source: EnvSource,
    config: DiscoverConfig,
    policy: Any,
    directory: Path | None,
    *,
    progress: bool,
) -> Relevance:
    config.check_no_table_settings(str(source))
    if policy is None and config.policy is not None:
        if config.policy == PYTHON_POLICY:
            raise UsageError(
                "This discovery was started with a Python object as its policy. Pass it as policy=."
            )
        policy = load(config.policy)
        if not isinstance(policy, Agent):
            raise UsageError(f"--policy requires a training run; {config.policy} holds no agent.")
    with closing(config.open_env(source)) as env:
        trainer = DiscoveryTrainer(env, config, policy)
        with show_progress(config.steps, enabled=progress) as update_progress:
            outcome = run_training_loop(
                trainer,
                config.steps,
                directory,
                lambda result, _: update_progress(result) is None,
                log_metrics=False,
                checkpoint_seconds=DISCOVERY_CHECKPOINT_SECONDS,
            )
    if outcome.relevance is None:
        # The caller's own signal handler did not raise, and provisional verdicts are not safe.
        raise KeyboardInterrupt
    return outcome.relevance


def train(
    env: EnvSource,
    *,
    out: StrPath | None = None,
    resume: bool = False,
    preset: str | None = None,
    network: NetworkFactory | None = None,
    callback: Callback | None = None,
    eval_env: EnvSource = None,
    progress: bool = True,
    **settings: Any,
) -> Agent:
    """Train an agent.

    Args:
        env: An environment, its id, or a function that creates one. Or a log: a data frame, a
            table file or a Minari dataset.
        out: The run directory. By default, nothing is saved.
        resume: Continue from the checkpoint in `out`, with the settings stored there.
        preset: The name of a set of settings that comes with endorl.
        network: `network(inputs, outputs, key)` builds the actor and the critic, as Equinox
            modules.
        callback: `callback(metrics, agent)` runs after each iteration. It stops training by
            returning False, or returns a mapping of further metrics to log.
        eval_env: The environment for `eval_every`. By default a copy of `env`, which must then be
            an id or a factory.
        progress: Show a progress bar on standard error.
        **settings: The fields of `TrainConfig`, which override the preset.

    Returns:
        The agent at the end of training.
    """
    configure_jax()
    directory = None if out is None else Path(out)
    config = resolve_config("train", directory, env, read_preset(preset), settings, resume=resume)
    if is_offline_source(env):
        for name, value in {"network": network, "callback": callback, "eval_env": eval_env}.items():
            if value is not None:
                raise UsageError(f"{name} requires an environment; the source is a log.")
        return _train_offline(env, config, directory, resume=resume, progress=progress)
    config.check_no_table_settings(str(env))
    if eval_env is not None and config.eval_every is None:
        raise UsageError("eval_env requires eval_every; got eval_every=None.")
    env_id = env if isinstance(env, str) else None
    with ExitStack() as stack:
        trainer = stack.enter_context(open_trainer(env, config, directory, network))
        if not (resume and directory and (directory / CHECKPOINT_FILE).exists()):
            # An unsuitable source is rejected before anything is written.
            trainer.load_source()
        evaluating_trainer = None
        if config.eval_every is not None:
            evaluating_trainer = EvaluatingTrainer(trainer, env, eval_env)
            stack.callback(evaluating_trainer.close)
        if directory is not None:
            metadata = build_run_metadata("train", env, trainer.config.to_json())
            stack.enter_context(lock_run_directory(directory, metadata, resume=resume))
        update_progress = stack.enter_context(show_progress(config.steps, enabled=progress))

        @cache
        def get_detector() -> EarlyTerminationDetector:
            # Lazily, since resuming first truncates the metrics to the checkpoint.
            return EarlyTerminationDetector(RunReader(directory).metrics if directory else ())

        def on_iteration(result: IterationResult, agent: Agent) -> bool:
            warning = get_detector().add_metrics(result.metrics)
            notes = (f"Step {result.step:,}: {warning}",) if warning else ()
            update_progress(result._replace(notes=result.notes + notes))
            # An increment of a world model's fit has no rollout to report.
            if callback is None or not result.metrics:
                return True
            should_continue = _run_callback(callback, result, replace(agent, env_id=env_id))
            if evaluating_trainer and not should_continue:
                result.metrics.update(evaluating_trainer.evaluate_latest_agent())
            return should_continue

        loop_trainer: Trainer[TrainState] = evaluating_trainer or trainer
        agent = run_training_loop(loop_trainer, config.steps, directory, on_iteration)
        if directory is not None:
            _write_figures_and_report(directory, agent.model)
    return replace(agent, env_id=env_id)


def _train_offline(
    source: Any, config: TrainConfig, directory: Path | None, *, resume: bool, progress: bool
) -> Agent:
    # Imported lazily, since training in an environment needs none of it.
    from endorl.training.offline_trainer import load_training_log, train_on_log

    if resume and directory is not None and (directory / MODEL_FILE).exists():
        return load(directory)
    dataset, console = load_training_log(source, config), make_console(stderr=True)
    console.quiet = not progress
    with ExitStack() as stack:
        if directory is not None:
            metadata = build_run_metadata("train", source, config.to_json())
            stack.enter_context(lock_run_directory(directory, metadata, resume=resume))
        agent = train_on_log(dataset, config, lambda text: console.print(escape_text(text)))
        if directory is not None:
            agent.save(directory)
            add_report(directory)
    return agent


def _run_callback(callback: Callback, result: IterationResult, agent: Agent) -> bool:
    """Add any metrics that `callback` returns to `result`, and return whether to continue."""
    logged = {"step": result.step, **result.metrics}
    returned = callback(logged.copy(), agent)
    if not isinstance(returned, Mapping):
        return returned is None or bool(returned)
    for name, value in returned.items():
        array = np.asarray(value)
        if not isinstance(name, str) or array.size != 1 or array.dtype.kind not in "biuf":
            raise UsageError(
                f"callback must map names to numbers; it returned {name!r}: {value!r:.80}."
            )
        number = float(array.item())
        # The log takes "update" for the position of a fit.
        if name == "update" or (name in logged and logged[name] != number):
            raise UsageError(f"callback returned the metric '{name}', whose name endorl uses.")
        if name not in logged and math.isfinite(number):
            result.metrics[name] = number
    return True


def fit(
    source: EnvSource,
    *,
    out: StrPath | None = None,
    resume: bool = False,
    progress: bool = True,
    **settings: Any,
) -> WorldModel:
    """Fit a world model and find its action-sufficient state representations (ASRs).

    Args:
        source: An environment, a data frame, a table file, or a Minari dataset.
        out: The run directory. By default, nothing is saved.
        resume: Continue from the checkpoint in `out`, with the settings stored there.
        progress: Show a progress bar on standard error.
        **settings: The fields of `FitConfig`.

    Returns:
        The fitted model.
    """
    configure_jax()
    directory = None if out is None else Path(out)
    env = None if is_offline_source(source) else source
    config = resolve_config("fit", directory, env, settings, resume=resume)
    with ExitStack() as stack:
        if directory is not None:
            metadata = build_run_metadata("fit", source, config.to_json())
            stack.enter_context(lock_run_directory(directory, metadata, resume=resume))
        with show_progress(config.steps, enabled=progress and env is not None) as update_progress:
            fitter = create_world_model_fitter(source, config, directory, update_progress)
        trainer = WorldModelTrainer(fitter)
        update_progress = stack.enter_context(show_progress(fitter.total_updates, enabled=progress))
        model = run_training_loop(
            trainer,
            fitter.total_updates,
            directory,
            lambda result, _: update_progress(result) is None,
        )
        if directory is not None:
            Relevance.create_unexamined(model.observations).save_summary(directory)
            _write_figures_and_report(directory, model)
    return model


def _write_figures_and_report(directory: Path, model: WorldModel | None) -> None:
    if model is not None:
        # Matplotlib takes half a second to import, so import it only when there are figures.
        from endorl.report.reconstruction_plots import plot_reconstructions
        from endorl.report.structure_plots import plot_structure

        write_bytes(directory / STRUCTURE_FIGURE_FILE, plot_structure(model))
        for name, image in plot_reconstructions(model).items():
            write_bytes(directory / name, image)
    add_report(directory)
