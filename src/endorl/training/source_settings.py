"""The settings that `--init-from` takes from its source. This module must not import JAX."""

from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from typing import Any

from endorl.config import TrainConfig
from endorl.core.errors import UsageError
from endorl.core.validation import apply_overrides
from endorl.storage.files import read_arrays, wrap_read_errors
from endorl.storage.run_directory import MODEL_FILE

STRUCTURAL_SETTINGS = (
    *("state", "advantage", "select", "motion", "names", "drop", "action_masks"),
    *("control.repeat", "control.reach", "encoder.hidden", "asr.view", "offline.method"),
    *("image.crop", "image.hide", "image.shrink", "image.channels", "image.code"),
)
STRUCTURAL_ALGORITHM_SETTINGS = (
    "hidden",
    "channels",
    "critics",
    "bins",
    "max_cross_terms",
    "population",
)
"""Within the algorithm's group, where it has them."""
MIN_PROGRESS = 1e-6
"""A fine-tuning run's first progress, at which a decay over this fraction is complete."""
FINE_TUNING_DEFAULTS = {"warm_up": 256, "epsilon_share": MIN_PROGRESS}
"""A trained policy's first steps are worth learning from, and it needs no random phase."""
LOG_FINE_TUNING_DEFAULTS = {"learning_rate": 1e-4, "entropy": 0.0, "gamma": 0.99}
"""After training on a log the critic is new, so its first advantages are mostly noise."""


def read_source_config(directory: str) -> TrainConfig:
    """Return the settings of the agent in `directory`.

    Raises:
        UsageError: `directory` holds no agent.
        StorageError: Its model file is corrupt.
    """
    path = Path(directory) / MODEL_FILE
    with wrap_read_errors(path):
        fields = read_arrays(path)[1] if path.is_file() else {}
        if "settings" not in fields:
            raise UsageError(
                f"--init-from {directory} holds no agent. Pass the --out directory of a training "
                "run, or use --signals to reuse a discovery."
            )
        return apply_overrides(TrainConfig(), fields["settings"])


def create_fine_tuning_defaults(source: TrainConfig) -> TrainConfig:
    """Return the default settings of a run that starts from an agent with the settings `source`."""
    group = vars(source.algorithm_config)
    inherited = _get_structural_settings(source)
    inherited |= {"keep": source.keep, "subtract": source.subtract}
    if "gamma" in group:
        inherited[f"{source.algo}.gamma"] = group["gamma"]
    layers = [{source.algo: {k: x for k, x in FINE_TUNING_DEFAULTS.items() if k in group}}]
    if source.state == "log":
        layers.append({"ppo": LOG_FINE_TUNING_DEFAULTS})
    for name, value in inherited.items():
        group_name, _, field_name = name.partition(".")
        layers.append({group_name: {field_name: value} if field_name else value})
    return apply_overrides(TrainConfig(), *layers)


def match_source_config(config: TrainConfig, source: TrainConfig) -> TrainConfig:
    """Return `config`, with `algo="auto"` replaced by the algorithm of `source`.

    Raises:
        UsageError: A setting that determines the agent's structure differs from that of `source`.
    """
    config = replace(config, algo=source.algo) if config.algo == "auto" else config
    requested = {"algo": config.algo} | _get_structural_settings(config)
    for name, value in ({"algo": source.algo} | _get_structural_settings(source)).items():
        # A table's columns have names already, and `names` matches the environment's to them.
        if requested[name] != value and (name, source.state) != ("names", "log"):
            raise UsageError(
                f"--init-from {config.init_from} was trained with {name} = {value!r}, not "
                f"{requested[name]!r}. That setting determines the agent's structure, so omit it."
            )
    return config


def _get_structural_settings(config: TrainConfig) -> dict[str, Any]:
    group = vars(config.algorithm_config)
    names = [f"{config.algo}.{name}" for name in STRUCTURAL_ALGORITHM_SETTINGS if name in group]
    return {name: attrgetter(name)(config) for name in (*STRUCTURAL_SETTINGS, *names)}
