"""Submit each unfinished job to an executor, and retry it if its worker is lost."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing
from functools import partial
from pathlib import Path

from endorl.core.errors import EndorlError, UsageError, import_extra
from endorl.storage.files import write_json
from endorl.storage.run_directory import CHECKPOINT_FILE, SCORE_FILE
from endorl.sweeps.executor import Executor, JobFunction, WorkerLostError
from endorl.sweeps.plan import Job

# After this many workers are lost with no new checkpoint, the job itself must be the cause.
MAX_ATTEMPTS_WITHOUT_PROGRESS = 3


def run_jobs(
    function: JobFunction,
    jobs: list[Job],
    directory: Path,
    on_progress: Callable[[int, str], None],
    workers: int | None,
    ray: str | None,
) -> list[str]:
    """Run the jobs that have no up-to-date `score.json`, and write one for each.

    Args:
        function: Called on a worker, with a job and its run directory.
        jobs: All jobs of the sweep, finished or not.
        directory: The sweep's output directory.
        on_progress: Called when a job ends, with the number of ended jobs and a description.
        workers: Number of concurrent jobs. By default, one per core.
        ray: Address of a Ray cluster, or None for local processes.

    Returns:
        An error message for each job that failed.
    """
    if workers is not None and workers < 1:
        raise UsageError(f"workers must be at least 1, not {workers}.")
    pending = [job for job in jobs if job.read_result(directory) is None]
    if not pending:
        return []
    executor, failures = _create_executor(workers, ray), []
    with ThreadPoolExecutor(executor.worker_count) as threads, closing(executor):
        run_job = partial(_run_with_retries, executor, function, directory)
        futures = {threads.submit(run_job, job): job for job in pending}
        for ended_count, future in enumerate(as_completed(futures), len(jobs) - len(pending) + 1):
            job, error = futures[future], future.exception()
            message = f"{job.env}, {job.variant}, seed {job.settings['seed']}"
            if error is not None:
                message += f": {error if isinstance(error, EndorlError) else repr(error)}"
                failures.append(message)
            on_progress(ended_count, message)
    return failures


def _create_executor(workers: int | None, ray: str | None) -> Executor:
    if ray is None:
        from endorl.sweeps.process_executor import ProcessExecutor

        return ProcessExecutor(workers)
    import_extra("ray", extra="ray", feature="--ray")
    from endorl.sweeps.ray_executor import RayExecutor

    return RayExecutor(ray, workers)


def _run_with_retries(executor: Executor, function: JobFunction, directory: Path, job: Job) -> None:
    job_directory, attempt_count = directory.absolute() / job.relative_directory, 0
    while True:
        previous_mtime = _get_checkpoint_mtime(job_directory)
        try:
            result = executor.run_job(function, job, job_directory)
        except WorkerLostError:
            made_progress = _get_checkpoint_mtime(job_directory) != previous_mtime
            attempt_count = 1 if made_progress else attempt_count + 1
            if attempt_count == MAX_ATTEMPTS_WITHOUT_PROGRESS:
                raise
        else:
            return write_json(job_directory / SCORE_FILE, result | {"cache_key": job.cache_key})


def _get_checkpoint_mtime(directory: Path) -> int:
    path = directory / CHECKPOINT_FILE
    return path.stat().st_mtime_ns if path.exists() else 0
