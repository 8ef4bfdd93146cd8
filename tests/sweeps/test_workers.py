import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from probe_envs import SMALL_PPO_SETTINGS, assert_same_run, train_small_agent

import endorl
from endorl.cli import main

SETTINGS = {"steps": 12_000, "state": "all", "num_envs": 4, "ppo": SMALL_PPO_SETTINGS}
PLAN = {"envs": ["CartPole-v1"], "seeds": [0, 1], "settings": SETTINGS}
FIRST_RUN = "runs/CartPole-v1/defaults/seed-0"


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def find_workers(pid):
    children = psutil.Process(pid).children(recursive=True)
    return [x for x in children if x.status() != "zombie" and "LokyProcess" in str(x.cmdline())]


def assert_matches_uninterrupted_run(directory, tmp_path):
    train_small_agent("CartPole-v1", out=tmp_path / "reference", **SETTINGS)
    assert_same_run(tmp_path / "reference", directory / FIRST_RUN)
    (cell,) = json.loads((directory / "results.json").read_text())["cells"]
    returns = [run["returns"]["return"] for run in cell["runs"]]
    assert returns[0] == endorl.evaluate(tmp_path / "reference").returns.mean()
    assert cell["scores"]["return"]["iqm"] == pytest.approx(sum(returns) / 2)


def test_sweep_recovers_from_killed_processes_and_skips_finished_runs(tmp_path, capsys):
    (plan := tmp_path / "plan.json").write_text(json.dumps(PLAN))
    out = tmp_path / "sweep"
    argv = ["sweep", str(plan), "--workers", "1", "--out", str(out)]
    with subprocess.Popen([sys.executable, "-m", "endorl", *argv]) as process:
        wait_until((out / FIRST_RUN / "checkpoint.safetensors").exists)
        find_workers(process.pid)[0].kill()
        wait_until((out / FIRST_RUN / "score.json").exists)
        (worker,) = find_workers(process.pid)
        process.kill()
    wait_until(lambda: not worker.is_running() or worker.status() == "zombie")
    mtime = (out / FIRST_RUN / "score.json").stat().st_mtime_ns

    plan.write_text(json.dumps(PLAN | {"envs": ["CartPole-v1", "Missing-v0"]}))
    with pytest.raises(SystemExit):
        main(argv)
    assert "2 of the runs failed" in capsys.readouterr().err
    assert (out / FIRST_RUN / "score.json").stat().st_mtime_ns == mtime
    assert "2 runs have not finished" in (out / "report.html").read_text()
    assert not find_workers(os.getpid())
    assert_matches_uninterrupted_run(out, tmp_path)
    with pytest.raises(endorl.EndorlError, match="was started with num_envs = 4"):
        endorl.sweep(PLAN | {"settings": SETTINGS | {"num_envs": 2}}, out=out)


@pytest.fixture
def cluster(monkeypatch, tmp_path):
    """Two nodes on loopback. The head node has no CPUs, so it runs no jobs."""
    # Without a provider in this file, Ray queries cloud metadata services.
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    from ray.cluster_utils import Cluster

    node = {"node_ip_address": "127.0.0.1", "object_store_memory": 100_000_000}
    head = node | {"num_cpus": 0, "include_dashboard": False}
    cluster = Cluster(initialize_head=True, head_node_args=head)
    yield cluster, lambda: cluster.add_node(num_cpus=1, **node)
    cluster.shutdown()


def test_ray_sweep_resumes_from_its_checkpoint_after_node_loss(cluster, tmp_path):
    (nodes, add_node), out = cluster, tmp_path / "sweep"
    node = add_node()
    with ThreadPoolExecutor(1) as thread:
        result = thread.submit(endorl.sweep, PLAN, out=out, ray=nodes.address, progress=False)
        wait_until(lambda: result.done() or (out / FIRST_RUN / "checkpoint.safetensors").exists())
        nodes.remove_node(node, allow_graceful=False)
        assert not (out / FIRST_RUN / "score.json").exists()
        add_node()
        result.result(timeout=120)
    # Each attempt creates its own event file, so one of them came from the removed node.
    assert len(list((out / FIRST_RUN / "tensorboard").iterdir())) == 2
    assert_matches_uninterrupted_run(out, tmp_path)
