import errno
import os
import signal
from itertools import pairwise

import equinox as eqx
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv
from probe_envs import (
    SignMatchingEnv,
    assert_same_run,
    create_crash_callback,
    read_run_metrics,
    train_small_agent,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import endorl
from endorl.core.errors import StorageError, UsageError
from endorl.storage.files import read_arrays, write_arrays
from endorl.storage.run_directory import lock_run_directory


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize("backend", ["gymnasium", "gymnax"])
def test_resumes_exactly_after_a_crash(backend, tmp_path):
    env_id = "endorl/DistractedPendulum-v0"
    settings = {"steps": 20_000, "backend": backend, "env_kwargs": {"drifting": 2}}
    train_small_agent(env_id, out=tmp_path / "uninterrupted", **settings)
    # Once while exploring, and once between two later discoveries.
    for step in (2_000, 11_000):
        with pytest.raises(RuntimeError, match="power cut"):
            train_small_agent(
                env_id,
                out=tmp_path / "resumed",
                resume=True,
                callback=create_crash_callback(step),
                **settings,
            )
        with (tmp_path / "resumed/metrics.jsonl").open("a") as log:
            log.write('{"step": 1')
    endorl.train(env_id, out=tmp_path / "resumed", resume=True, progress=False)
    assert_same_run(tmp_path / "uninterrupted", tmp_path / "resumed")


def test_seed_determines_the_result(tmp_path):
    for name, seed in [("a", 3), ("b", 3), ("c", 4)]:
        train_small_agent(SignMatchingEnv, seed=seed, out=tmp_path / name)
    assert_same_run(tmp_path / "a", tmp_path / "b")
    assert read_run_metrics(tmp_path / "a") != read_run_metrics(tmp_path / "c")


def test_warns_if_the_environment_state_cannot_be_restored(tmp_path):
    def make_env():
        return SyncVectorEnv([SignMatchingEnv] * 4)

    train_small_agent(make_env, out=tmp_path, callback=lambda *_: False)
    with pytest.warns(UserWarning, match="cannot be restored"):
        train_small_agent(make_env, out=tmp_path, resume=True)
    assert read_run_metrics(tmp_path)[-1]["step"] > 950


def test_finished_run_is_unchanged_unless_steps_is_raised(tmp_path):
    train_small_agent(SignMatchingEnv, out=tmp_path)
    finished_metrics = read_run_metrics(tmp_path)
    train_small_agent(SignMatchingEnv, out=tmp_path, resume=True)
    assert read_run_metrics(tmp_path) == finished_metrics
    train_small_agent(SignMatchingEnv, out=tmp_path, resume=True, steps=2_048)
    assert read_run_metrics(tmp_path)[: len(finished_metrics)] == finished_metrics
    assert read_run_metrics(tmp_path)[-1]["step"] > 1_950
    with pytest.raises(UsageError, match=r"ppo\.gamma = .*, not 0\.5"):
        train_small_agent(
            SignMatchingEnv, out=tmp_path, resume=True, steps=2_048, ppo={"gamma": 0.5}
        )


def test_checkpoint_interval_is_at_most_five_percent_of_the_budget(tmp_path):
    checkpoint_steps = [0]

    def record_checkpoint_step(metrics, agent):
        if (tmp_path / "checkpoint.safetensors").exists():
            checkpoint_steps.append(read_arrays(tmp_path / "checkpoint.safetensors")[1]["step"])

    train_small_agent(
        SignMatchingEnv, steps=15_000, state="all", out=tmp_path, callback=record_checkpoint_step
    )
    assert max(b - a for a, b in pairwise([*checkpoint_steps, 15_000])) <= 750


def test_sigint_saves_the_current_iteration(tmp_path):
    def interrupt(metrics, agent):
        signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        train_small_agent(SignMatchingEnv, steps=10**6, out=tmp_path, callback=interrupt)
    assert (
        read_arrays(tmp_path / "checkpoint.safetensors")[1]["step"]
        == read_run_metrics(tmp_path)[0]["step"]
    )
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_tensorboard_events_match_the_metrics_file(tmp_path):
    train_small_agent(SignMatchingEnv, out=tmp_path)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("net_return")
    expected = [
        (line["step"], pytest.approx(line["net_return"])) for line in read_run_metrics(tmp_path)
    ]
    assert [(event.step, event.value) for event in events] == expected


def test_does_not_overwrite_an_existing_run(tmp_path):
    train_small_agent(SignMatchingEnv, out=tmp_path)
    before = read_files(tmp_path)
    for command in (train_small_agent, endorl.discover):
        with pytest.raises(StorageError, match="already holds a run"):
            command(SignMatchingEnv, out=tmp_path)
    assert read_files(tmp_path) == before


def test_rejects_a_locked_output_directory(tmp_path):
    with (
        lock_run_directory(tmp_path, {"command": "train"}),
        pytest.raises(StorageError, match="Another process"),
    ):
        train_small_agent(SignMatchingEnv, out=tmp_path)


def test_full_disk_leaves_the_last_checkpoint_intact(tmp_path, monkeypatch):
    def raise_no_space(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def fill_disk(metrics, agent):
        if metrics["step"] > 600:
            monkeypatch.setattr(os, "fsync", raise_no_space)

    with pytest.raises(StorageError, match="No space left"):
        train_small_agent(SignMatchingEnv, out=tmp_path / "full", callback=fill_disk)
    monkeypatch.undo()
    assert not list(tmp_path.rglob("*.partial"))
    train_small_agent(SignMatchingEnv, out=tmp_path / "full", resume=True)
    train_small_agent(SignMatchingEnv, out=tmp_path / "uninterrupted")
    assert_same_run(tmp_path / "full", tmp_path / "uninterrupted")


def test_rejects_a_truncated_model_and_a_newer_format(tmp_path):
    train_small_agent(SignMatchingEnv, out=tmp_path)
    model = tmp_path / "model.safetensors"
    model.write_bytes(model.read_bytes()[:-9])
    with pytest.raises(StorageError, match=r"model\.safetensors is truncated"):
        endorl.load(tmp_path)
    write_arrays(model, {}, {"format_version": 99})
    with pytest.raises(StorageError, match="Upgrade endorl"):
        endorl.load(tmp_path)


def build_custom_network(inputs, outputs, key):
    return eqx.nn.MLP(inputs, outputs, 8, 1, key=key)


def test_trains_and_loads_a_custom_network(tmp_path):
    trained = train_small_agent(
        SignMatchingEnv, steps=6_000, network=build_custom_network, out=tmp_path
    )
    with pytest.raises(UsageError, match="network of your own"):
        endorl.load(tmp_path)
    loaded = endorl.load(tmp_path, network=build_custom_network)
    assert loaded.predict([[-1, 0, 0], [1, 0, 0]])[0].tolist() == [0, 1]
    assert loaded.value(np.ones(3)) == trained.value(np.ones(3))
