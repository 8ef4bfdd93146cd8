"""Older formats are upgraded on reading, and the current format is read strictly."""

import json
import shutil
from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file

import endorl
from endorl.core.errors import StorageError
from endorl.rollout.episode_statistics import EpisodeStatistics
from endorl.storage.files import read_arrays, read_json, write_arrays, write_json
from endorl.storage.migrations import FORMAT_VERSION, MIGRATIONS, migrate_in_place

STORED_RUNS = Path(__file__).parent
RUN_NAMES = [
    "format_1",
    "format_1_dae",
    "format_1_asr",
    "format_1_images",
    "format_2_asr",
    "format_2_cmaes",
]
MODEL_FILE = "model.safetensors"


def read_metadata(path):
    with safe_open(path, "numpy") as file:
        return file.metadata()


def list_key_paths(value, prefix=""):
    """Return the path of each key in nested JSON, except those within settings."""
    if isinstance(value, list):
        children = list(enumerate(value))
    elif isinstance(value, dict) and not prefix.endswith("/settings"):
        children = list(value.items())
    else:
        children = []
    return {prefix}.union(*(list_key_paths(child, f"{prefix}/{key}") for key, child in children))


def test_each_older_version_has_a_migration():
    assert list(MIGRATIONS) == list(range(1, FORMAT_VERSION))


@pytest.mark.parametrize("run_name", RUN_NAMES)
def test_a_migrated_model_has_the_keys_that_are_written_today(run_name, tmp_path):
    endorl.load(STORED_RUNS / run_name).save(tmp_path)
    header = json.loads(read_metadata(tmp_path / MODEL_FILE)["endorl"])
    assert header.pop("format_version") == FORMAT_VERSION
    _, migrated_fields = read_arrays(STORED_RUNS / run_name / MODEL_FILE)
    assert list_key_paths(migrated_fields) == list_key_paths(header)


def test_renames_apply_to_the_fallback_of_a_trial():
    arrays, fields = read_arrays(STORED_RUNS / "format_2_asr/checkpoint.safetensors")
    for prefix in ("", "trial/fallback/"):
        assert f"{prefix}dynamics/initial_states" in arrays
        assert f"{prefix}learner/encoder/normalizer/delta_std" in arrays
    assert "block_labels" in fields["trial"]["fallback"]["fit"]["model"]


@pytest.mark.parametrize("file_name", [MODEL_FILE, "checkpoint.safetensors"])
def test_renames_spare_the_same_names_in_a_custom_network_and_in_settings(file_name):
    keys = [
        f"{network}/{name}"
        for network in ("networks/policy/network", "learner/ppo/networks/policy/network")
        for name in ("encoder/drive", "encoder/coding/change", "transition/inner", "world/0")
    ]
    settings = {"env_kwargs": {"world": {"block": 1, "retina": {"code": 2}}}}
    arrays, fields = dict.fromkeys(keys), {"settings": deepcopy(settings)}
    MIGRATIONS[2](file_name, fields, arrays)
    assert list(arrays) == keys
    assert fields == {"settings": settings}


def read_unmigrated_checkpoint():
    with safe_open(STORED_RUNS / "format_1/checkpoint.safetensors", "np") as file:
        header = file.metadata()["endorl"]
        return {key: file.get_tensor(key) for key in file.keys()}, json.loads(header)  # noqa: SIM118


def test_stored_values_are_not_overwritten():
    for run_name, expected in {"format_1_dae": 0, "format_1_asr": 256}.items():
        settings = read_json(STORED_RUNS / run_name / "config.json")["settings"]
        assert settings["ppo"]["max_cross_terms"] == expected
    arrays, fields = read_unmigrated_checkpoint()
    arrays["env/waits"] = np.full((2, 4), 7)
    fields["relevance"]["time_limit"] = 200
    migrate_in_place(1, "checkpoint.safetensors", fields, arrays)
    assert (arrays["env/elapsed_steps"] == 7).all()
    assert fields["relevance"]["time_limit"] == 200


def test_a_checkpoint_gets_the_initial_values_of_newer_state():
    arrays, fields = read_arrays(STORED_RUNS / "format_1/checkpoint.safetensors")
    for name, expected in EpisodeStatistics.empty(4)._asdict().items():
        np.testing.assert_array_equal(arrays[f"segment_statistics/{name}"], expected, strict=True)
    np.testing.assert_array_equal(
        arrays["env/elapsed_steps"], np.zeros((2, 4), np.int64), strict=True
    )
    assert arrays["archive/priorities"].shape == (0, 0)
    assert (fields["monitor_batch_count"], fields["reward_range"]) == (0, [])
    assert "env/resets" not in arrays


def test_a_gymnax_checkpoint_gets_a_reset_count():
    arrays, fields = read_unmigrated_checkpoint()
    arrays = {key: array for key, array in arrays.items() if not key.startswith("env/")}
    migrate_in_place(1, "checkpoint.safetensors", fields, arrays)
    assert arrays["env/resets"] == 1
    assert "env/elapsed_steps" not in arrays


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, "float32"),
        ({"dtypes": []}, "float32"),
        ({"dtypes": ["float16"]}, "float16"),
        ({"origin": [0, 1e9, 0]}, "float64"),
        ({"levels": [2, 2, 2]}, "int64"),
        ({"has_image": True}, "uint8"),
    ],
)
def test_missing_observation_dtypes_are_inferred(changes, expected):
    fields = json.loads(read_metadata(STORED_RUNS / "format_1/relevance.safetensors")["endorl"])
    fields["observations"] |= changes
    migrate_in_place(1, "relevance.safetensors", fields, {})
    assert fields["observations"]["dtypes"] == [expected]


def test_missing_links_are_inferred_for_the_report():
    links = read_json(STORED_RUNS / "format_1/signals.json")["links"]
    assert {(link["source"], link["target"]) for link in links} == {("obs[0]", "the reward")}


@pytest.mark.parametrize("name", ["results.json", "score.json", "linear-model-0.json"])
def test_results_and_trials_are_unchanged(name, tmp_path):
    fields = {"signals": 3, "settings": {}, "model": None}
    (tmp_path / name).write_text(json.dumps({"format_version": 1} | fields))
    assert read_json(tmp_path / name) == fields


def test_the_current_format_gets_no_defaults(tmp_path):
    arrays, fields = read_arrays(STORED_RUNS / "format_1" / MODEL_FILE)
    del fields["actions"]["reach"]
    write_arrays(tmp_path / MODEL_FILE, arrays, fields)
    with pytest.raises(StorageError, match=r"model\.safetensors is truncated or corrupt.*reach"):
        endorl.load(tmp_path)


@pytest.mark.parametrize("key", ["steps", "signals", "links", "data"])
def test_a_report_rejects_an_incomplete_summary(key, tmp_path):
    fields = read_json(STORED_RUNS / "format_1/signals.json")
    del fields[key]
    write_json(tmp_path / "signals.json", fields)
    with pytest.raises(StorageError, match=rf"signals\.json is truncated or corrupt.*{key}"):
        endorl.write_report(tmp_path)


def test_the_current_format_requires_a_checksum(tmp_path):
    header = json.dumps({"format_version": FORMAT_VERSION})
    save_file({"weights": np.ones(2)}, tmp_path / MODEL_FILE, {"endorl": header})
    with pytest.raises(StorageError, match="checksum"):
        read_arrays(tmp_path / MODEL_FILE)


def test_the_checksum_of_an_older_format_is_verified(tmp_path):
    path = Path(shutil.copy(STORED_RUNS / "format_1_images" / MODEL_FILE, tmp_path))
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    with pytest.raises(StorageError, match="checksum mismatch"):
        read_arrays(path)


@pytest.mark.parametrize(
    ("version", "message"),
    [
        (1, "is truncated or corrupt"),
        (0, "was not written by endorl"),
        ("1", "was not written by endorl"),
        (FORMAT_VERSION + 1, "Upgrade endorl"),
    ],
)
def test_a_file_that_cannot_be_migrated_raises_storage_error(version, message, tmp_path):
    (tmp_path / "signals.json").write_text(json.dumps({"format_version": version, "signals": 3}))
    with pytest.raises(StorageError, match=message):
        read_json(tmp_path / "signals.json")
