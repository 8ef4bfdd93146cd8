"""The commands that use a run: load, evaluate, export and sensitivity."""

import os
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from endorl.adapters.factory import EnvSource, make_gymnasium
from endorl.adapters.options import EnvOptions
from endorl.agent import Agent
from endorl.config import EvaluateConfig
from endorl.core.errors import StorageError, UsageError, import_extra
from endorl.core.validation import apply_overrides
from endorl.discovery.result import Relevance
from endorl.maths.sensitivity import compute_input_sensitivity
from endorl.networks.mlp import NetworkFactory
from endorl.report.html import add_report
from endorl.report.run_reader import RunReader
from endorl.report.video import record_video
from endorl.rollout.evaluation import Evaluation, Evaluator
from endorl.storage import run_directory
from endorl.storage.files import read_arrays, wrap_read_errors, write_json
from endorl.storage.run_directory import MODEL_FILE, RELEVANCE_FILE, StrPath
from endorl.training.evaluation_env import inherit_env_settings, open_evaluation_env
from endorl.training.jax_setup import configure_jax
from endorl.training.return_decomposition import evaluate_with_decomposition
from endorl.training.run_metadata import check_module_imported, read_env_id
from endorl.world_model.world_model import WorldModel

MAX_NUM_ENVS = 16


def export(result: Agent | WorldModel | StrPath, out: StrPath) -> float:
    """Write an agent's policy, or a fitted model's encoder, as ONNX.

    Args:
        result: The result of `train` or `fit`, or its run directory.
        out: The `.onnx` file to write.

    Returns:
        The largest difference between the file's outputs and the original's.

    Raises:
        UsageError: `result` cannot be exported, or `out` has another suffix.
    """
    for module in ("onnx", "onnxruntime"):
        import_extra(module, extra="onnx", feature="Export")
    from endorl.onnx_export.export import export_onnx

    if Path(out).suffix.lower() != ".onnx":
        raise UsageError(f"out must end in .onnx; got {out}.")
    loaded = load(result) if isinstance(result, str | os.PathLike) else result
    if not isinstance(loaded, Agent | WorldModel):
        raise UsageError(
            f"export requires the result of train or fit; got {type(loaded).__name__}. To use a "
            "discovery with another library, call its wrap(env)."
        )
    return export_onnx(loaded, Path(out))


def load(folder: StrPath, *, network: NetworkFactory | None = None) -> Any:
    """Load the result of a run.

    Args:
        folder: The run directory.
        network: The network factory that the agent was trained with, if it was a custom one.

    Returns:
        The agent of a training run, the world model of a fit, or the verdicts of a discovery.

    Raises:
        StorageError: The run's files are missing or corrupt.
        UsageError: The agent has a custom network, and `network` is None.
    """
    configure_jax()
    directory = Path(folder)
    if (directory / RELEVANCE_FILE).exists() and not (directory / MODEL_FILE).exists():
        return Relevance.load(directory)
    with wrap_read_errors(directory / MODEL_FILE):
        arrays, fields = read_arrays(directory / MODEL_FILE)
        if "settings" not in fields:
            return WorldModel.restore(arrays, fields["world"])
        agent = Agent.restore(directory, arrays, fields, network)
    # The id may be stored in config.json only, but a corrupt config.json must not prevent loading.
    with suppress(StorageError):
        agent = replace(agent, env_id=read_env_id(directory) or agent.env_id)
    return agent


def evaluate(
    agent: Agent | StrPath,
    env: EnvSource = None,
    *,
    video: StrPath | None = None,
    progress: bool = True,
    **settings: Any,
) -> Evaluation:
    """Evaluate an agent, by default with deterministic actions.

    Args:
        agent: An agent, a run directory, or a directory that `Agent.save` wrote. An explanation
            on a run's own environment is added to that run's report.
        env: The environment. By default, the id that the agent was trained on.
        video: A file to record one episode of deterministic actions to.
        progress: Accepted as by the other commands. Evaluation prints nothing either way.
        **settings: The fields of `EvaluateConfig`.

    Returns:
        The return, the length, the success and the numbers from `info` of each episode.

    Raises:
        UsageError: `agent` is not an agent, or the environment is unknown or incompatible.
    """
    directory = None
    if isinstance(agent, Agent):
        training_env_id = agent.env_id if env is None else None
    else:
        directory = Path(agent)
        agent = load(directory)
        if not isinstance(agent, Agent):
            description = "a world model" if isinstance(agent, WorldModel) else "a discovery"
            raise UsageError(f"{directory} holds {description}, not an agent. Run train first.")
        training_env_id = read_env_id(directory) or agent.env_id
    if env is None and training_env_id is None:
        raise UsageError("The agent has no stored environment id. Pass --env, or env= in Python.")
    if env is None and training_env_id:
        check_module_imported(training_env_id, directory or "The agent")
        env = training_env_id
    config, observations = apply_overrides(EvaluateConfig(), settings), agent.relevance.observations
    if is_training_env := env == training_env_id:
        has_images = bool(observations.images)
        config = inherit_env_settings(config, env, agent.config, has_images=has_images)
    num_envs = MAX_NUM_ENVS if config.explain else min(config.episodes, MAX_NUM_ENVS)
    layouts = observations, agent.actions
    eval_env = open_evaluation_env(
        env, config, agent.config, layouts, num_envs, agent.table_interface
    )
    with closing(eval_env):
        if video is not None:
            _record_episode(agent, env, config, Path(video))
        reward_model = agent.relevance.exogenous_reward
        evaluator = Evaluator(
            eval_env, agent.actor, reward_model, config.max_steps, config.info_keys
        )
        if config.explain:
            evaluation = evaluate_with_decomposition(agent, evaluator, config)
        else:
            distribution = agent.networks.policy.distribution
            sample_noise = partial(distribution.sample_noise, np.random.default_rng(config.seed))
            evaluation = evaluator.evaluate(
                config.episodes, sample_noise=None if config.deterministic else sample_noise
            )
    if missing_keys := [key for key in config.info_keys if key not in evaluation.info]:
        raise UsageError(f"info_keys names {missing_keys}, for which no step's info had a number.")
    if config.explain and directory and is_training_env:
        _store_evaluation(evaluation, directory)
    return evaluation


def _store_evaluation(evaluation: Evaluation, directory: Path) -> None:
    """Add `evaluation` to the report in `directory`, if that is a writable run directory."""
    if (directory / run_directory.CONFIG_FILE).exists() and os.access(directory, os.W_OK):
        content = evaluation.to_json() | {"step": RunReader(directory).step}
        write_json(directory / run_directory.EVALUATION_FILE, content)
        add_report(directory)


def sensitivity(model: Any, inputs: Any, *, per_output: bool = False) -> np.ndarray:
    """Compute the mean of |d output / d input| for each input, over the outputs and the samples.

    Args:
        model: A JAX function of one sample, a `Representation` or an agent.
        inputs: The samples, stacked along the first axis.
        per_output: Keep a leading axis of outputs instead of averaging over them.

    Returns:
        An array with the shape of one sample, or for an agent with one entry per signal.
    """
    if isinstance(model, Agent):
        rows = model.preprocess_observation(inputs)
        jacobian = sensitivity(model.representation, rows, per_output=True)
        # A category has no derivative, and zero would imply that it is irrelevant.
        is_categorical = np.array(model.relevance.observations.levels) > 0
        jacobian[:, is_categorical & (model.selection.get_signal_gains() > 0)] = np.nan
    elif hasattr(model, "init_memory"):
        jacobian = compute_input_sensitivity(lambda x: model.features(model.init_memory(x)), inputs)
    else:
        jacobian = compute_input_sensitivity(model, inputs)
    return jacobian if per_output else jacobian.mean(axis=0)


def _record_episode(agent: Agent, source: EnvSource, config: EvaluateConfig, path: Path) -> None:
    with ExitStack() as stack:
        if isinstance(source, str):
            env_kwargs = config.env_kwargs | {"render_mode": "rgb_array"}
            try:
                source = stack.enter_context(make_gymnasium(source, **env_kwargs))
            except TypeError as error:
                raise UsageError(
                    f"video requires render_mode='rgb_array', which {source} rejected: {error}"
                ) from error
        if not isinstance(source, gym.Env):
            raise UsageError(
                f"video requires a Gymnasium id or a single Env; got {type(source).__name__}."
            )
        if agent.table_interface is not None:
            raise UsageError("video requires an agent that was not trained on a table.")
        seed, image = config.seed, agent.config.image
        env = EnvOptions(seed=seed, image=image, distraction=config.distraction).wrap(source)
        record_video(agent, env, path, seed, config.max_steps)
