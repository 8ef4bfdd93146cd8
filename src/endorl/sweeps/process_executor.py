"""An executor of local processes, each pinned to its own subset of the cores."""

import os
import threading
from concurrent.futures import BrokenExecutor, CancelledError
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import numpy as np
from loky import ProcessPoolExecutor, cpu_count

from endorl.core.processes import bind_to_parent
from endorl.sweeps.executor import MAX_JOBS_PER_PROCESS, JobFunction, WorkerLostError
from endorl.sweeps.plan import Job


@dataclass
class _Worker:
    cores: list[int]
    pool: ProcessPoolExecutor | None = None
    job_count: int = 0


class ProcessExecutor:
    """Runs jobs in one pool per worker, since losing a process breaks its whole pool.

    Args:
        worker_count: Number of processes. With None, one per core.
    """

    def __init__(self, worker_count: int | None) -> None:
        self.worker_count = worker_count or cpu_count()
        cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
        # With more workers than cores, none is pinned.
        pinned_cores = cores if self.worker_count <= len(cores) else []
        partitions = np.array_split(pinned_cores, self.worker_count)
        self._workers = [_Worker(partition.tolist()) for partition in partitions]
        self._closed, self._lock = False, threading.Lock()
        self._idle_workers: SimpleQueue[_Worker] = SimpleQueue()
        for worker in self._workers:
            self._idle_workers.put(worker)

    def run_job(self, function: JobFunction, job: Job, directory: Path) -> dict[str, Any]:
        """Return the result of `function` on a free worker. See `Executor.run_job`."""
        worker = self._idle_workers.get()
        try:
            with self._lock:
                if self._closed:
                    raise CancelledError
                worker.pool = worker.pool or _start_process(worker.cores)
                future = worker.pool.submit(function, job, directory)
            worker.job_count += 1
            return future.result()
        except BrokenExecutor as error:
            worker.job_count = 0
            raise WorkerLostError("The worker process exited, possibly out of memory.") from error
        finally:
            if worker.job_count % MAX_JOBS_PER_PROCESS == 0:
                self._stop_process(worker)
            self._idle_workers.put(worker)

    def _stop_process(self, worker: _Worker) -> None:
        with self._lock:
            pool, worker.pool = worker.pool, None
        if pool is not None:
            pool.shutdown(kill_workers=True)

    def close(self) -> None:
        """Cancel the running jobs, and reject new ones."""
        with self._lock:
            self._closed = True
        for worker in self._workers:
            self._stop_process(worker)


def _start_process(cores: list[int]) -> ProcessPoolExecutor:
    # On a GPU, the first worker would otherwise preallocate most of the memory.
    env = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "OMP_NUM_THREADS": str(max(1, len(cores)))}
    initargs = cores, os.getpid()
    return ProcessPoolExecutor(1, initializer=_initialize_worker, initargs=initargs, env=env)


def _initialize_worker(cores: list[int], parent_pid: int) -> None:
    if cores:
        os.sched_setaffinity(0, cores)
    bind_to_parent(parent_pid)
