"""`run_grid` with a worker limit, and a cache that a change to the code invalidates."""

import hashlib
from pathlib import Path

import numpy as np
import psutil
from harness import SEEDS, run_grid

import endorl


def add_trial_arguments(parser):
    """Add the flags that `run_trials` and its callers read."""
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS)
    parser.add_argument("--workers", type=int, help="processes; by default, one for each core")
    parser.add_argument("--verbose", action="store_true", help="print one line for each mistake")


def compute_code_digest(paths):
    """Return a hash of endorl's source, the shared benchmark code, and the files in `paths`."""
    digest = hashlib.sha256()
    shared_paths = [Path(__file__).parent / name for name in ("problems", "scoring.py")]
    for path in map(Path, [Path(endorl.__file__).parent, *shared_paths, *paths]):
        for file in sorted(path.rglob("*.py")) if path.is_dir() else [path]:
            digest.update(file.read_bytes())
    return digest.hexdigest()


def run_trials(trial, cases, arguments, source_paths):
    """Yield each case's name and results. `trial` takes `code_digest`, only for the cache key."""
    process = psutil.Process()
    cores = process.cpu_affinity()
    if arguments.workers and arguments.workers < len(cores):
        # `run_grid` starts one worker for each core of this process.
        load = np.take(psutil.cpu_percent(0.2, percpu=True), cores, mode="clip")
        process.cpu_affinity([cores[index] for index in load.argsort()[: arguments.workers]])
    key = {"code_digest": compute_code_digest(source_paths)}
    try:
        yield from run_grid(trial, {name: x | key for name, x in cases.items()}, arguments.seeds)
    finally:
        process.cpu_affinity(cores)
