"""The file names of a run directory, and the lock that protects it from other runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from endorl.core.errors import StorageError
from endorl.storage.files import make_write_error, read_json, write_json

StrPath = str | PathLike[str]

CONFIG_FILE = "config.json"
METRICS_FILE = "metrics.jsonl"
SIGNALS_FILE = "signals.json"
TEST_PLAN_FILE = "test_plan.csv"
RELEVANCE_FILE = "relevance.safetensors"
MODEL_FILE = "model.safetensors"
CHECKPOINT_FILE = "checkpoint.safetensors"
STRUCTURE_FILE = "structure.json"
STRUCTURE_FIGURE_FILE = "structure.png"
RESULTS_FILE = "results.json"
FIGURE_FILE = "figure.png"
REPORT_FILE = "report.html"
EVALUATION_FILE = "evaluation.json"
OFFLINE_EVALUATION_FILE = "offline_evaluation.json"
FRAMES_FILE = "frames.bin"
IMAGE_FILES = ("reconstruction.png", "sweep.png", "imagined.png", "agent.gif")
SCORE_FILE = "score.json"
BEST_DIRECTORY = "best"
RUNS_DIRECTORY = "runs"
TRIALS_DIRECTORY = "trials"
RUN_RESULTS = (SIGNALS_FILE, RELEVANCE_FILE, MODEL_FILE, CHECKPOINT_FILE)
EXPERIMENT_RESULTS = (RESULTS_FILE, FIGURE_FILE, TRIALS_DIRECTORY, RUNS_DIRECTORY)
TENSORBOARD_DIRECTORY = "tensorboard"
LOCK_FILE = ".lock"


@contextmanager
def lock_run_directory(
    directory: Path,
    metadata: dict[str, Any],
    *,
    resume: bool = False,
    results: tuple[str, ...] = RUN_RESULTS,
) -> Iterator[None]:
    """Lock `directory` for one run, and write its `config.json`.

    If a new run fails before it has any result, its files are removed, so that the corrected
    command can use the same directory.

    Args:
        directory: The run directory, which is created if necessary.
        metadata: The contents of `config.json`.
        resume: Accept a directory in which a run has already started.
        results: Names of the files and directories that count as results.

    Raises:
        StorageError: `directory` is locked, is not writable, or holds a run that cannot be resumed.
    """
    if directory.is_file():
        raise StorageError(f"{directory} is a file, but --out must be a directory.")
    lock = FileLock(directory / LOCK_FILE, blocking=False)
    try:
        directory.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise StorageError(
            f"Another process is writing to {directory}. Wait, or change --out."
        ) from None
    except OSError as error:
        raise make_write_error(directory, error) from error
    try:
        existing_names = [
            name for name in (CONFIG_FILE, METRICS_FILE, *results) if (directory / name).exists()
        ]
        # An unfinished discovery resumes when the same command is run again.
        is_rerun = _is_unfinished_discovery(directory, metadata)
        if existing_names and not (is_rerun or (resume and CONFIG_FILE in existing_names)):
            raise StorageError(
                f"{directory} already holds a run ({existing_names[0]}). Choose another --out, or "
                "add --resume to continue it."
            )
        if MODEL_FILE in existing_names and CHECKPOINT_FILE not in existing_names:
            raise StorageError(f"{directory} has a model but no {CHECKPOINT_FILE} to resume from.")
        write_json(directory / CONFIG_FILE, metadata)
        try:
            yield
        finally:
            if not existing_names and not any((directory / name).exists() for name in results):
                for name in (CONFIG_FILE, METRICS_FILE):
                    (directory / name).unlink(missing_ok=True)
    finally:
        lock.release()


def _is_unfinished_discovery(directory: Path, metadata: dict[str, Any]) -> bool:
    if metadata["command"] != "discover" or (directory / SIGNALS_FILE).exists():
        return False
    return (directory / CONFIG_FILE).exists() and read_json(directory / CONFIG_FILE) == metadata
