"""An executor on a Ray cluster. It transfers each job's files, so it needs no shared disk."""

import logging
import threading
import time
from collections.abc import Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue
from tempfile import TemporaryDirectory
from typing import Any

import ray

from endorl.core.errors import UsageError
from endorl.storage import run_directory
from endorl.storage.files import PARTIAL_SUFFIX, write_bytes
from endorl.storage.run_directory import CONFIG_FILE, FRAMES_FILE, LOCK_FILE, METRICS_FILE
from endorl.sweeps.executor import MAX_JOBS_PER_PROCESS, JobFunction, WorkerLostError
from endorl.sweeps.plan import Job
from endorl.training.loop import AFTER_CHECKPOINT

Files = dict[str, bytes]
"""File contents by relative path."""


class RayExecutor:
    """Runs jobs as tasks on a Ray cluster.

    Args:
        address: HOST:PORT, or "auto".
        worker_count: Number of concurrent jobs. With None, one per CPU of the cluster.
    """

    def __init__(self, address: str, worker_count: int | None) -> None:
        self._owns_connection = not ray.is_initialized()
        if address.startswith("ray://"):
            raise UsageError(
                "--ray requires the HOST:PORT of a cluster that this machine is a node of; "
                f"got the Ray Client address {address}."
            )
        try:
            if self._owns_connection:
                ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
        except (OSError, ValueError, RuntimeError) as error:
            raise UsageError(f"Cannot join a Ray cluster at {address}: {error}") from error
        self.worker_count = worker_count or max(1, int(ray.cluster_resources().get("CPU", 0)))
        # Ray's own retry would restart from the submitted files, not from the latest checkpoint.
        create_task = ray.remote(num_cpus=1, max_retries=0, max_calls=MAX_JOBS_PER_PROCESS)
        self._task: Any = create_task(_run_remote_job)
        self._active_streams: list[Any] = []
        self._closed, self._lock = False, threading.Lock()

    def run_job(self, function: JobFunction, job: Job, directory: Path) -> dict[str, Any]:
        """Return the result of `function` on a free worker. See `Executor.run_job`."""
        files = _read_changed_files(directory, {})
        with self._lock:
            if self._closed:
                raise CancelledError
            self._active_streams.append(stream := self._task.remote(function, job, files))
        try:
            for message in stream:
                files, result = ray.get(message)
                _write_files(directory, files)
        except ray.exceptions.RayTaskError as error:
            raise error.cause from None
        except ray.exceptions.RayError as error:
            raise WorkerLostError(f"The Ray worker was lost: {type(error).__name__}.") from error
        finally:
            with self._lock:
                self._active_streams.remove(stream)
        return result

    def close(self) -> None:
        """Cancel the running jobs, and reject new ones."""
        with self._lock:
            self._closed = True
            for stream in self._active_streams:
                ray.cancel(stream, force=True)
        while self._active_streams:
            time.sleep(0.05)
        if self._owns_connection:
            ray.shutdown()


def _run_remote_job(function: JobFunction, job: Job, files: Files) -> Iterator[tuple[Files, Any]]:
    """Yield the changed files at each checkpoint, and finally those files with the result."""
    with TemporaryDirectory(prefix="endorl-") as root, ThreadPoolExecutor(1) as thread:
        directory = Path(root) / job.relative_directory.name
        versions: dict[Path, tuple[int, int]] = {}
        messages: SimpleQueue[Files | None] = SimpleQueue()
        _write_files(directory, files)
        _read_changed_files(directory, versions)

        def run_function() -> dict[str, Any]:
            AFTER_CHECKPOINT.set(lambda: messages.put(_read_changed_files(directory, versions)))
            return function(job, directory)

        future = thread.submit(run_function)
        future.add_done_callback(lambda _: messages.put(None))
        for changed_files in iter(messages.get, None):
            yield changed_files, None
        yield _read_changed_files(directory, versions), future.result()


def _read_changed_files(directory: Path, versions: dict[Path, tuple[int, int]]) -> Files:
    """Read the files whose (mtime, size) differs from `versions`, and update `versions`."""
    files = {}
    for path in directory.rglob("*"):
        if path.is_file() and path.name != LOCK_FILE and path.suffix != PARTIAL_SUFFIX:
            status = path.stat()
            if versions.get(path) != (version := (status.st_mtime_ns, status.st_size)):
                versions[path] = version
                files[path.relative_to(directory).as_posix()] = path.read_bytes()
    return files


def _write_files(directory: Path, files: Files) -> None:
    # Use a local run's write order, so that an interrupted transfer leaves a resumable state.
    ranks = {CONFIG_FILE: 0, FRAMES_FILE: 1, METRICS_FILE: 1, run_directory.CHECKPOINT_FILE: 2}
    for name in sorted(files, key=lambda name: ranks.get(name, 3)):
        write_bytes(directory / name, files[name])
