"""Upgrades of stored files to the current format. All other modules read only that format.

To change what is stored, raise `FORMAT_VERSION` and add a function to `MIGRATIONS`. A migration
spells out its file names, keys and values instead of importing them: they describe two fixed
formats, and must not follow later changes to the code.

Files are upgraded in memory, one at a time, so a resumed run directory may mix versions.
"""

import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from endorl.core.protocols import Arrays

FORMAT_VERSION = 5
CHECKSUM_REQUIRED_VERSION = 2
"""From this version on, every safetensors file has a checksum. Those before release 0.5 do not."""

type Fields = dict[str, Any]


def migrate_in_place(version: int, file_name: str, fields: Fields, arrays: Arrays) -> None:
    """Upgrade the contents of a file from format `version` to `FORMAT_VERSION`.

    Args:
        version: The file's format version.
        file_name: The file's name, which identifies its schema.
        fields: Its JSON fields.
        arrays: Its arrays, which are empty for a JSON file.
    """
    for source_version in range(version, FORMAT_VERSION):
        MIGRATIONS[source_version](file_name, fields, arrays)


def _migrate_1_to_2(file_name: str, fields: Fields, arrays: Arrays) -> None:
    """Add the keys that are optional in format 1 (releases 0.1 to 0.5) and required in format 2.

    The schemas of results, scores, evaluations and trials are the same in both.
    """
    match file_name:
        case "config.json":
            fields.setdefault("log", None)
            if fields["command"] == "train":
                _complete_train_settings(fields["settings"])
        case "signals.json":
            if "links" not in fields:
                fields["links"] = _infer_links(fields["signals"])
            _complete_verdicts(fields)
        case "structure.json":
            _complete_dataset_metadata(fields)
        case "relevance.safetensors":
            _complete_relevance(fields)
        case "model.safetensors":
            if "world" in fields:
                _complete_world_model(fields["world"])
            if "settings" in fields:
                _complete_agent(fields)
        case "checkpoint.safetensors" if "model" in fields:
            _complete_world_model(fields["model"])
        case "checkpoint.safetensors":
            _complete_train_state(fields, arrays)


def _add_missing(mapping: dict[str, Any], defaults: dict[str, Any]) -> None:
    for key, value in defaults.items():
        mapping.setdefault(key, value)


def _complete_train_settings(settings: Fields) -> None:
    # A run without this setting has a DAE critic without cross terms.
    settings["ppo"].setdefault("max_cross_terms", 0)


def _complete_agent(fields: Fields) -> None:
    fields.setdefault("env_id", None)
    _complete_train_settings(fields["settings"])
    _complete_actions(fields["actions"])
    _complete_relevance(fields["relevance"])


def _complete_world_model(fields: Fields) -> None:
    fields.setdefault("retina", None)
    _complete_observations(fields["observations"])
    _complete_actions(fields["actions"])
    _complete_dataset_metadata(fields)


def _complete_train_state(fields: Fields, arrays: Arrays) -> None:
    _complete_relevance(fields["relevance"])
    if "fit" in fields:
        _complete_world_model(fields["fit"]["model"])
    field_defaults = {
        "exploration_target": 0,
        "replay_start": 0,
        "restored": [],
        "event_iterations": [],
        "reward_range": [],
        "termination_count": 0,
        "monitor_batch_count": 0,
    }
    _add_missing(fields, field_defaults)
    array_defaults = {
        "archive/priorities": np.zeros((0, 0)),
        "segment_scores/running": np.zeros_like(arrays["scores/running"]),
        "segment_scores/latest": np.full_like(arrays["scores/latest"], np.nan),
    }
    # Only a host environment stores its step counts. A gymnax one stores its reset count.
    if "env/steps" in arrays:
        array_defaults["env/waits"] = np.zeros((2, len(arrays["env/steps"])), np.int64)
    else:
        array_defaults["env/resets"] = np.array(1)
    _add_missing(arrays, array_defaults)


def _complete_relevance(fields: Fields) -> None:
    _complete_verdicts(fields)
    _complete_observations(fields["observations"])


def _complete_verdicts(fields: Fields) -> None:
    _add_missing(fields, {"time_limit": None, "links": [], "excitation": []})
    for signal in fields["signals"]:
        _add_missing(signal, {"remedy": "", "stand_ins": []})
    _complete_dataset_metadata(fields)


def _infer_links(signals: list[Fields]) -> list[Fields]:
    """Return the edges for the report's graph, from the strongest evidence of each kept signal."""
    return [
        {key: evidence[key] for key in ("source", "target", "effect")} | {"established": True}
        for signal in signals
        if signal["verdict"] == "keep"
        for evidence in signal["evidence"].values()
        if evidence["low"] > evidence["effect"] / 2
    ]


def _complete_dataset_metadata(fields: Fields) -> None:
    metadata = fields.setdefault("data", {"summary": "", "columns": [], "warnings": []})
    for column in metadata["columns"]:
        column.setdefault("code", None)


def _complete_actions(layout: Fields) -> None:
    _add_missing(layout, {"codes": [], "reach": []})


def _complete_observations(layout: Fields) -> None:
    layout.setdefault("omitted", [])
    # The third entry of a part is its image preprocessor.
    layout["parts"] = [[*part, None] if len(part) == 2 else part for part in layout["parts"]]
    # The list is empty, not missing, in a run that release 0.5 resumed from an earlier one.
    if not layout.get("dtypes"):
        layout["dtypes"] = _infer_dtypes(layout)


def _infer_dtypes(layout: Fields) -> list[str]:
    """Return the most probable dtype of each part. A layout without dtypes has no preprocessors."""
    dtypes, start = [], 0
    for _, shape, _ in layout["parts"]:
        span = slice(start, start := start + math.prod(shape))
        if any(layout["levels"][span]):
            dtypes.append("int64")
        elif layout["has_image"]:
            dtypes.append("uint8")
        else:
            dtypes.append("float64" if any(layout["origin"][span]) else "float32")
    return dtypes


type Renames = dict[str, dict[str, str]]
"""For each parent, its children's old and new names. An empty new name removes that level.

A parent is a regular expression for a whole path: the file name, then the keys, joined by "/". It
uses the old names, so rows are independent. It must be exact, since the same name may also be a
field of a user's network or a key of an observation.
"""

_MODEL = r"model\.safetensors"
_CHECKPOINT = r"checkpoint\.safetensors"
# A checkpoint has a second agent while a change is on trial.
_AGENT_VERSION = f"{_CHECKPOINT}(/trial/fallback)?"
_ROOT = f"({_MODEL}|{_AGENT_VERSION})"
_LATENT_REPRESENTATION = f"({_MODEL}|{_AGENT_VERSION}/learner)/encoder"
_VAE_NETWORKS = f"{_ROOT}/(world/1|fit/0/parameters)/networks"
_PREDICTORS = f"{_AGENT_VERSION}/fit/0/parameters/predictors"
_WORLD_FIELDS = f"({_MODEL}/world|{_AGENT_VERSION}(/fit)?/model)"
_LEARNER = f"{_AGENT_VERSION}/learner"

ARRAY_RENAMES_2_TO_3: Renames = {
    _CHECKPOINT: {
        "cursor": "rollout_state",
        "scores": "episode_statistics",
        "segment_scores": "segment_statistics",
    },
    f"{_CHECKPOINT}/cursor/memory": {"before": "previous_features"},
    f"{_CHECKPOINT}/env": {"waits": "elapsed_steps", "copies": "env_state"},
    f"{_LEARNER}/ppo": {"optimiser": "optimizer_states"},
    f"{_LEARNER}/(dqn|ddpg)": {"weights": "networks"},
    f"{_LEARNER}/(dqn|ddpg)/weights/[01]": {"optimiser": "optimizer_state"},
    f"{_LEARNER}/(dqn|ddpg)/replay": {"table": "rows", "added": "inserted_count"},
    f"{_LEARNER}/dqn/weights": {"0": ""},
    f"{_LEARNER}/ddpg/weights": {"0": "actor", "1": "critics"},
    f"{_LEARNER}/cmaes": {"wave": "batch", "start": "initial_policy"},
    f"{_LEARNER}/cmaes/wave": {"dealt": "evaluation_count"},
    _ROOT: {"clip": "segment", "dream": "dynamics"},
    f"{_ROOT}/clip": {"rows": "obs"},
    f"{_ROOT}/dream": {"starts": "initial_states"},
    f"{_ROOT}/world": {"0": "normalizer", "1": "vae", "2": "image_encoder"},
    f"{_ROOT}/world/1": {"entry": "action_entries"},
    f"{_ROOT}/fit": {"0": "optimization", "1": "allowed_edges"},
    f"{_ROOT}/fit/0/soap": {
        "steps": "update_count",
        "momentum": "first_moment",
        "squares": "second_moment",
    },
    _LATENT_REPRESENTATION: {"coding": "normalizer", "retina": "image_encoder"},
    f"{_ROOT}/world/0|{_LATENT_REPRESENTATION}/coding": {"change": "delta_std"},
    f"{_ROOT}/world/2|{_LATENT_REPRESENTATION}/retina": {"eyes": "autoencoders"},
    f"({_VAE_NETWORKS}|{_LATENT_REPRESENTATION})/encoder": {
        "drive": "input_network",
        "recurrence": "recurrent_weights",
    },
    _VAE_NETWORKS: {"spreads": "log_stds"},
    f"{_VAE_NETWORKS}/transition": {
        "inner": "hidden_weights",
        "inner_bias": "hidden_bias",
        "outer": "output_weights",
    },
    _PREDICTORS: {"chosen": "asr", "rest": "non_asr"},
    f"{_PREDICTORS}/(context|chosen|rest)": {"log_spread": "log_std"},
}
FIELD_RENAMES_2_TO_3: Renames = {
    _CHECKPOINT: {"judged_at": "last_fit_step", "rounds": "iteration"},
    r"score\.json": {"asked": "cache_key"},
    _MODEL: {"own_network": "has_custom_network"},
    _WORLD_FIELDS: {"retina": "image_encoder", "block": "block_labels"},
    f"{_WORLD_FIELDS}/retina": {"starts": "start_indices", "code": "embedding_size"},
}


def _migrate_2_to_3(file_name: str, fields: Fields, arrays: Arrays) -> None:
    """Rename the keys that the manual does not show to standard terms. Add the new fields."""
    _rename_fields(FIELD_RENAMES_2_TO_3, file_name, fields)
    _add_space_fields(file_name, fields)
    for key in list(arrays):
        path = [file_name, *key.split("/")]
        new_names = (
            _get_new_name(ARRAY_RENAMES_2_TO_3, "/".join(path[:depth]), path[depth])
            for depth in range(1, len(path))
        )
        arrays["/".join(filter(None, new_names))] = arrays.pop(key)


SPACE_DEFAULTS_2_TO_3: dict[str, Fields] = {
    rf"(relevance\.safetensors|{_ROOT}/relevance|{_WORLD_FIELDS})/observations": {"mask_size": 0},
    f"({_MODEL}|{_WORLD_FIELDS})/actions": {"parts": []},
}
"""For each path, in the new names, the fields to add. Format 2 has no masks or nested actions."""


def _add_space_fields(path: str, fields: Fields) -> None:
    for pattern, defaults in SPACE_DEFAULTS_2_TO_3.items():
        if re.fullmatch(pattern, path):
            _add_missing(fields, defaults)
    # A resumed run must keep ignoring the environment's masks.
    if re.fullmatch(rf"(config\.json|{_MODEL})/settings", path) and "num_envs" in fields:
        fields.setdefault("action_masks", False)
    for name, value in fields.items():
        if isinstance(value, dict):
            _add_space_fields(f"{path}/{name}", value)


def _rename_fields(renames: Renames, path: str, fields: Fields) -> None:
    """Rename the keys of `fields` and of its nested objects. Lists are not searched."""
    for name, value in list(fields.items()):
        if isinstance(value, dict):
            _rename_fields(renames, f"{path}/{name}", value)
        fields[_get_new_name(renames, path, name)] = fields.pop(name)


def _get_new_name(renames: Renames, parent_path: str, name: str) -> str:
    for parent, new_names in renames.items():
        if name in new_names and re.fullmatch(parent, parent_path):
            return new_names[name]
    return name


def _migrate_3_to_4(file_name: str, fields: Fields, arrays: Arrays) -> None:
    """Add the results of identification, which are empty, to each stored set of verdicts."""
    if {"signals", "links", "excitation"} <= fields.keys():
        _add_missing(fields, {"responses": [], "validations": [], "test_plan": [], "trends": []})
        for signal in fields["signals"]:
            signal.setdefault("holds_in_halves", None)
        for action in fields["excitation"]:
            _add_missing(action, {"sources": [], "reads": [], "likely_setpoints": []})
            action.setdefault("has_hidden_input", False)
    for name, value in fields.items():
        if name == "data" and isinstance(value, dict) and "summary" in value:
            value.setdefault("row_seconds", None)
        elif isinstance(value, dict) and name != "settings":
            _migrate_3_to_4(file_name, value, arrays)


def _migrate_4_to_5(file_name: str, fields: Fields, arrays: Arrays) -> None:
    """Keep the length of SAC's returns fixed, as it was when the run started."""
    if file_name in ("config.json", "model.safetensors") and "sac" in fields.get("settings", {}):
        fields["settings"]["sac"].setdefault("terminal_n_step", 1)


MIGRATIONS: dict[int, Callable[[str, Fields, Arrays], None]] = {
    1: _migrate_1_to_2,
    2: _migrate_2_to_3,
    3: _migrate_3_to_4,
    4: _migrate_4_to_5,
}
"""For each older format version, the function that upgrades it to the next."""
