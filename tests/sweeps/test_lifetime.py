import subprocess
import sys
from threading import Thread
from unittest.mock import Mock

import pytest

from endorl.core.processes import wait_for_exit
from endorl.sweeps.executor import MAX_JOBS_PER_PROCESS


def test_detects_an_exit_that_does_not_change_getppid():
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as process:
        watcher = Thread(target=wait_for_exit, args=(process.pid,), daemon=True)
        watcher.start()
        watcher.join(0.3)
        assert watcher.is_alive()
        process.kill()
        watcher.join(10)
        assert not watcher.is_alive()


def test_ray_replaces_workers_as_often_as_the_local_executor(monkeypatch):
    ray_executor = pytest.importorskip("endorl.sweeps.ray_executor")
    monkeypatch.setattr(ray_executor, "ray", mock_ray := Mock())
    ray_executor.RayExecutor("auto", 1)
    assert mock_ray.remote.call_args.kwargs["max_calls"] == MAX_JOBS_PER_PROCESS
