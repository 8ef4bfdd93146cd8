"""A run's `config.json`, and the compatibility checks on resume."""

import json
import shlex
import sys
from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import version
from os import PathLike
from pathlib import Path
from typing import Any

from endorl.adapters.factory import EnvSource
from endorl.config import DiscoverConfig, FitConfig, TrainConfig, infer_algorithm
from endorl.core.errors import UsageError
from endorl.core.validation import apply_overrides
from endorl.datasets.load import is_offline_source
from endorl.storage.files import read_json, wrap_read_errors
from endorl.storage.run_directory import CONFIG_FILE
from endorl.training.source_settings import (
    create_fine_tuning_defaults,
    match_source_config,
    read_source_config,
)

CONFIG_CLASSES: dict[str, type[TrainConfig | FitConfig | DiscoverConfig]] = {
    "train": TrainConfig,
    "fit": FitConfig,
    "discover": DiscoverConfig,
}
RUN_DESCRIPTIONS = {
    "train": "a training run",
    "fit": "a fit",
    "discover": "a discovery",
    "reproduce": "an experiment",
    "sweep": "a sweep",
}


def build_run_metadata(command: str, source: EnvSource, settings: dict[str, Any]) -> dict[str, Any]:
    """Return the contents of `config.json` for `command` on an environment or a dataset."""
    is_dataset = is_offline_source(source)
    return {
        "command": command,
        "env": source if isinstance(source, str) and not is_dataset else None,
        "log": str(source) if is_dataset and isinstance(source, str | PathLike) else None,
        "settings": settings,
        "versions": {name: version(name) for name in ("endorl", "gymnasium", "jax", "numpy")},
    }


def read_env_id(directory: Path) -> str | None:
    """Return the environment id of the run in `directory`, or None if none is stored."""
    path = directory / CONFIG_FILE
    with wrap_read_errors(path):
        env_id = read_json(path)["env"] if path.exists() else None
        return env_id and env_id.strip()


def check_module_imported(env_id: str, origin: Path | str) -> None:
    """Reject a stored `module:Id` whose module is not imported yet.

    Gymnasium would import the module, and a run directory is untrusted input.

    Args:
        env_id: The stored environment id.
        origin: Where it was stored, for the error message.

    Raises:
        UsageError: Creating the environment would import a module.
    """
    module, colon, _ = env_id.partition(":")
    if colon and module not in sys.modules:
        raise UsageError(
            f"{origin} was trained on {env_id}, which would import the module '{module}'. If you "
            f"trust that module, pass --env {shlex.quote(env_id)}, or env= in Python."
        )


def read_run_metadata(directory: Path, command: str) -> dict[str, Any] | None:
    """Return the contents of `config.json` in `directory`, or None if no run has started there.

    Raises:
        UsageError: The run was started by a command other than `command`.
    """
    path = directory / CONFIG_FILE
    if not path.exists():
        return None
    with wrap_read_errors(path):
        metadata = read_json(path)
        stored_command = metadata["command"]
        description = RUN_DESCRIPTIONS[stored_command]
        metadata["settings"] = dict(metadata["settings"])
    if stored_command != command:
        remedy = "Choose another --out"
        if (stored_command, command) == ("discover", "train"):
            remedy += f", and reuse the discovery with --signals {directory}"
        raise UsageError(
            f"{directory} holds {description}, not {RUN_DESCRIPTIONS[command]}. {remedy}."
        )
    return metadata


def read_stored_config(directory: Path, command: str) -> Any:
    """Return the config of the `command` run in `directory`, or None if it has not started."""
    metadata = read_run_metadata(directory, command)
    return metadata and apply_overrides(CONFIG_CLASSES[command](), metadata["settings"])


def check_resume_settings(
    directory: Path, stored: dict[str, Any], requested: dict[str, Any], *, budget: str | None
) -> None:
    """Check that a run can be resumed with the `requested` settings.

    Args:
        directory: The run directory, for the error message.
        stored: The settings that the run was started with.
        requested: The settings to resume with.
        budget: The name of the one setting that may increase, if any.

    Raises:
        UsageError: Any other setting differs, or `budget` decreased.
    """
    requested = flatten_settings(requested)
    for name, stored_value in flatten_settings(stored).items():
        value = requested.get(name)
        if value != stored_value and not (name == budget and requested[name] > stored_value):
            rule = f"may only increase {budget}" if budget else "cannot change its settings"
            raise UsageError(
                f"{directory} was started with {name} = {stored_value!r}, not {value!r}. A resumed "
                f"run {rule}; choose another --out for other settings."
            )


def resolve_config(
    command: str, directory: Path | None, env: EnvSource, *overrides: dict[str, Any], resume: bool
) -> Any:
    """Return the config of a new or resumed run.

    Args:
        command: "train", "fit" or "discover".
        directory: The run directory, if any.
        env: The environment, or None for a dataset.
        *overrides: Settings, of which later ones take precedence.
        resume: Apply `overrides` to the config stored in `directory`, if any, not to the defaults.

    Raises:
        UsageError: `resume` is set without a directory, or the run cannot be resumed with `env`
            and `overrides`.
    """
    if resume and directory is None:
        raise UsageError("resume=True requires the run directory as out; got out=None.")
    stored = read_stored_config(directory, command) if resume and directory else None
    if directory is None or stored is None:
        config: Any = apply_overrides(CONFIG_CLASSES[command](), *overrides)
        return _resolve_new_training(config, overrides) if command == "train" else config
    config, stored_env_id = apply_overrides(stored, *overrides), read_env_id(directory)
    if command == "train" and config.algo == "auto":
        config = replace(config, algo=stored.algo)
    env_id = env if isinstance(env, str) and stored_env_id else stored_env_id
    check_resume_settings(
        directory,
        # Subprocesses do not affect the results.
        stored.to_json() | {"env": stored_env_id, "subprocesses": config.subprocesses},
        config.to_json() | {"env": env_id},
        budget="steps" if command == "train" else None,
    )
    return config


def _resolve_new_training(config: Any, overrides: Sequence[dict[str, Any]]) -> TrainConfig:
    """Return `config`, the result of `overrides`, with its algorithm and any source's settings."""
    # A setting selects its algorithm even if it has the default value.
    algo = infer_algorithm(overrides[-1]) if config.algo == "auto" else config.algo
    if config.init_from is None:
        return replace(config, algo=algo)
    source = read_source_config(config.init_from)
    config = apply_overrides(create_fine_tuning_defaults(source), *overrides, {"algo": algo})
    return match_source_config(config, source)


def read_experiment_settings(directory: Path) -> dict[str, Any]:
    """Return the settings of the experiment in `directory`, or {} if it has not started."""
    return (read_run_metadata(directory, "reproduce") or {}).get("settings", {})


def flatten_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Flatten nested settings to dotted names. `env_kwargs` remains a single value."""
    flattened: dict[str, Any] = {}
    for name, value in settings.items():
        if isinstance(value, dict) and name != "env_kwargs":
            flattened |= {f"{name}.{key}": x for key, x in flatten_settings(value).items()}
        else:
            flattened[name] = value
    return flattened


def format_flag(name: str, value: Any) -> str:
    """Return the shell-quoted flag that sets the dotted setting `name` to `value`."""
    group, dot, field_name = name.replace("_", "-").rpartition(".")
    negation = "no-" if value is False else ""
    flag = f"--{group}{dot}{negation}{field_name}"
    if isinstance(value, bool):
        return flag
    values = value if isinstance(value, list) else [value]
    arguments = shlex.join(json.dumps(x) if isinstance(x, dict) else str(x) for x in values)
    # A separate argument with a leading minus would be parsed as a flag.
    separator = "=" if arguments.lstrip("'").startswith("-") else " "
    return f"{flag}{separator}{arguments}"
