"""Settings for every test process, and the skipping of tests that need an absent extra."""

import os
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from hypothesis import settings

# The modules of the extras that `.[test]` does not install on every version of Python.
OPTIONAL_MODULES = {"envpool", "gymnax", "h5py", "minari", "onnx", "onnxruntime", "ray"}

# Test processes already occupy every core.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Ray reads this as it is imported. Otherwise it looks for a route to the internet.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
os.environ.setdefault("SDL_AUDIODRIVER", "dummy")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")

# Workers and their child processes share a compilation cache outside the user's home directory.
if "PYTEST_XDIST_WORKER" not in os.environ:
    CACHE_DIRECTORY = TemporaryDirectory(prefix="endorl-tests-")
    os.environ["JAX_COMPILATION_CACHE_DIR"] = CACHE_DIRECTORY.name
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.1"


def pytest_configure():
    # Imported here, since JAX reads the variables above on import.
    from endorl.storage.compilation_cache import enable_cache_recovery

    # One worker may read a cache entry that another is still writing.
    enable_cache_recovery()


def find_missing_module(error):
    """Return the one of `OPTIONAL_MODULES` whose absence led to `error`, or None."""
    while error is not None:
        if isinstance(error, ModuleNotFoundError) and error.name in OPTIONAL_MODULES:
            return error.name
        error = error.__cause__ or error.__context__
    return None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except (Exception, SystemExit) as error:
        if module := find_missing_module(error):
            pytest.skip(f"needs {module}")
        raise


pytest_runtest_setup = pytest_runtest_call


def pytest_addoption(parser):
    parser.addoption(
        "--skipped-file",
        type=Path,
        help="Write the ids of the skipped tests to this file, for `pytest @FILE` to run them.",
    )


def pytest_terminal_summary(terminalreporter, config):
    if path := config.getoption("--skipped-file"):
        node_ids = {report.nodeid for report in terminalreporter.stats.get("skipped", [])}
        path.write_text("".join(f"{node_id}\n" for node_id in sorted(node_ids)), "utf-8")
