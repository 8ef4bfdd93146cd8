"""Files that another process has open, and corrupt compilation cache entries."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from endorl.storage import files

CACHE_PROGRAM = """
import pathlib, sys, warnings, jax
from endorl.training.jax_setup import configure_jax
configure_jax()
warnings.simplefilter("error")
def increment(x):
    return x + 1
jax.jit(increment)(1)
(entry,) = pathlib.Path(sys.argv[1]).glob("jit_increment*-cache")
for size in (0, entry.stat().st_size // 2):
    entry.write_bytes(entry.read_bytes()[:size])
    jax.clear_caches()
    assert jax.jit(increment)(1) == 2
    assert entry.stat().st_size > size
"""


def test_replaces_a_truncated_compilation_cache_entry(tmp_path):
    variables = os.environ | {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    subprocess.run([sys.executable, "-c", CACHE_PROGRAM, tmp_path], env=variables, check=True)


@pytest.mark.parametrize(("failure_count", "is_atomic"), [(2, True), (100, False)])
def test_writes_a_file_that_windows_refuses_to_replace(
    failure_count, is_atomic, tmp_path, monkeypatch
):
    path, replace_path, attempts = tmp_path / "model", Path.replace, []

    def replace_unless_open(source, target):
        attempts.append(target)
        if len(attempts) <= failure_count:
            raise PermissionError(13, "Access is denied")
        return replace_path(source, target)

    monkeypatch.setattr(Path, "replace", replace_unless_open)
    monkeypatch.setattr(files, "REPLACE_RETRY_DELAYS", (0, 0, 0))
    path.write_bytes(b"previous content")
    inode = path.stat().st_ino
    files.write_bytes(path, b"new")
    assert path.read_bytes() == b"new"
    assert (path.stat().st_ino != inode) == is_atomic
    assert list(tmp_path.iterdir()) == [path]
