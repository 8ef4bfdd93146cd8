"""The interface between the scheduler and a pool of workers."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from endorl.core.errors import EndorlError
from endorl.sweeps.plan import Job

# Compiled programs accumulate in a process until it reaches its limit of memory mappings.
MAX_JOBS_PER_PROCESS = 20

JobFunction = Callable[[Job, Path], dict[str, Any]]
"""Runs a job in the given run directory, and returns its result."""


class WorkerLostError(EndorlError):
    """A worker exited or became unreachable before it finished its job."""


class Executor(Protocol):
    """Runs up to `worker_count` jobs at a time. Its methods are thread-safe."""

    worker_count: int

    def run_job(self, function: JobFunction, job: Job, directory: Path) -> dict[str, Any]:
        """Run `function` on a free worker, and block until it returns.

        On success and on failure, `directory` contains the job's latest checkpoint.

        Args:
            function: A picklable function, which receives `job` and a run directory.
            job: The job to run.
            directory: The job's run directory on this machine.

        Returns:
            The result of `function`.

        Raises:
            WorkerLostError: If the worker is lost. The job can be retried.
        """

    def close(self) -> None:
        """Cancel the running jobs, and reject new ones."""
