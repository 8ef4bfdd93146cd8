"""A corrupt run directory loads as the same agent or raises an `EndorlError`."""

import json
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from probe_envs import ProbeEnv, assert_same_run, train_small_agent
from safetensors.numpy import save_file

import endorl
from endorl.datasets.table.builder import read_table
from endorl.datasets.table.config import TableConfig
from endorl.storage import files
from endorl.storage.files import read_arrays

SETTINGS = {"steps": 1_024, "state": "all"}
INVALID_VALUES = [None, -1, 10**12, 1e308, "", "x", [], [[]], [10**9], {}, True]


@pytest.fixture(scope="module")
def reference_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("reference_run")
    train_small_agent("CartPole-v1", out=directory, **SETTINGS)
    return directory


@pytest.fixture
def run_copy(reference_run, tmp_path):
    return Path(shutil.copytree(reference_run, tmp_path / "run_copy"))


def test_a_bit_flip_or_truncation_never_loads_different_arrays(reference_run, run_copy):
    path, rng = run_copy / "model.safetensors", np.random.default_rng(0)
    content, expected, error_count = path.read_bytes(), read_arrays(reference_run / path.name), 0
    for offset in rng.integers(len(content), size=300):
        tail = bytes([content[offset] ^ 1 << rng.integers(8)]) + content[offset + 1 :]
        path.write_bytes(content[:offset] + (tail if offset % 4 else b""))
        try:
            np.testing.assert_equal(read_arrays(path), expected)
        except endorl.EndorlError:
            error_count += 1
    assert error_count > 280


def corrupt_random_field(fields, rng):
    key = rng.choice(list(fields)) if isinstance(fields, dict) else rng.integers(len(fields))
    if isinstance(fields[key], dict | list) and fields[key] and rng.random() < 0.85:
        corrupt_random_field(fields[key], rng)
    elif rng.random() < 0.2:
        del fields[key]
    else:
        fields[key] = INVALID_VALUES[rng.integers(len(INVALID_VALUES))]


@pytest.mark.parametrize("run_name", ["format_1", "format_1_asr"])
def test_a_corrupt_header_loads_or_raises_endorl_error(run_name, tmp_path):
    arrays, fields = read_arrays(Path(__file__).parent / run_name / "model.safetensors")
    rng, error_count = np.random.default_rng(0), 0
    for _ in range(60):
        header = json.loads(json.dumps(fields))
        corrupt_random_field(header, rng)
        text = json.dumps({"format_version": 1, **header})
        save_file(arrays, tmp_path / "model.safetensors", {"endorl": text})
        try:
            endorl.load(tmp_path)
        except endorl.EndorlError:
            error_count += 1
    assert error_count > 20


def test_a_module_named_in_the_run_directory_is_imported_only_on_request(run_copy, monkeypatch):
    (run_copy / "untrusted.py").write_text("")
    monkeypatch.syspath_prepend(run_copy)
    metadata = json.loads((run_copy / "config.json").read_text())
    (run_copy / "config.json").write_text(json.dumps(metadata | {"env": "untrusted:CartPole-v1"}))
    endorl.write_report(run_copy)
    with pytest.raises(endorl.EndorlError, match="--env untrusted:CartPole-v1"):
        endorl.evaluate(run_copy)
    with pytest.raises(endorl.EndorlError):
        train_small_agent(
            "endorl/DistractedCartPole-v0", env_kwargs={"plant": "untrusted:CartPole-v1"}
        )
    assert "untrusted" not in sys.modules
    endorl.evaluate(run_copy, "untrusted:CartPole-v1", episodes=1)
    assert sys.modules.pop("untrusted")


class KilledError(BaseException):
    pass


@pytest.mark.parametrize("write_count", range(1, 9))
def test_a_run_killed_at_any_write_resumes_to_the_same_result(
    write_count, reference_run, tmp_path, monkeypatch
):
    remaining_writes = iter(range(write_count))

    def fsync_until_killed(_):
        if next(remaining_writes, None) is None:
            raise KilledError

    with monkeypatch.context() as patch, pytest.raises(KilledError):
        patch.setattr(files.os, "fsync", fsync_until_killed)
        train_small_agent("CartPole-v1", out=tmp_path, **SETTINGS)
    train_small_agent("CartPole-v1", out=tmp_path, resume=True, **SETTINGS)
    assert_same_run(reference_run, tmp_path)


def test_only_an_unfinished_discovery_with_the_same_settings_can_be_rerun(tmp_path):
    settings = {"out": tmp_path, "steps": 1_000, "progress": False}
    endorl.discover(ProbeEnv, **settings)
    with pytest.raises(endorl.EndorlError, match="already holds a run"):
        endorl.discover(ProbeEnv, **settings)
    (tmp_path / "signals.json").unlink()
    with pytest.raises(endorl.EndorlError, match="already holds a run"):
        endorl.discover(ProbeEnv, seed=1, **settings)
    assert endorl.discover(ProbeEnv, **settings).keep == endorl.load(tmp_path).keep


def test_a_corrupt_table_is_read_or_raises_endorl_error(tmp_path):
    rng, success_count = np.random.default_rng(0), 0
    rows = (f"{t // 20};{rng.random():.3f};{'ab'[t % 2]};{t % 3};{t / 7:.2f}" for t in range(60))
    content = "\n".join(["run;x;mode;a;r", *rows]).encode()
    fragments = [b";", b",", b"\n", b'"', b"\0", b"\xff\xfe", b"1e999", b"nan", b"\r", b"a", b""]
    for _ in range(150):
        corrupted = bytearray(content)
        for offset in rng.integers(rng.choice([20, len(content)]), size=rng.integers(1, 6)):
            corrupted[offset : offset + rng.integers(4)] = fragments[rng.integers(len(fragments))]
        (tmp_path / "log.csv").write_bytes(corrupted)
        with suppress(endorl.EndorlError):
            dataset = read_table(
                tmp_path / "log.csv", TableConfig(action=("a",), reward="r", episode="run")
            )
            assert np.isfinite(dataset.to_trajectory().reward).all()
            success_count += 1
    assert 20 < success_count < 150
