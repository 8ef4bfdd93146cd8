"""Checks of estimated allocations against the available memory."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil

from endorl.core.errors import UsageError

# The memory that one feature of one step takes during a gradient update.
BYTES_PER_FEATURE = 24
PROCESS_CGROUPS = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")


def check_memory_limit(size: int, subject: str, remedy: str) -> None:
    """Raise `UsageError` if `size` bytes exceed the physical memory or a container's limit.

    Args:
        size: The estimated allocation, in bytes.
        subject: The subject of the error message.
        remedy: The last sentence of the error message.
    """
    physical_memory = psutil.virtual_memory().total
    limit = min([physical_memory, *_read_cgroup_limits()])
    if size > limit:
        source = "this machine has" if limit == physical_memory else "the cgroup's memory limit is"
        raise UsageError(
            f"{subject} would need about {size / 1e9:,.1f} GB, and {source} {limit / 1e9:,.1f} GB. "
            f"{remedy}"
        )


def _read_cgroup_limits() -> Iterator[int]:
    """Yield the memory limit, in bytes, of this process's cgroup and of each ancestor."""
    lines = []
    with suppress(OSError):
        lines = PROCESS_CGROUPS.read_text(errors="surrogateescape").splitlines()
    for line in lines:
        _, controllers, name = line.split(":", 2)
        if not controllers:  # cgroup v2
            mount_point, file_name = CGROUP_ROOT, "memory.max"
        elif "memory" in controllers.split(","):
            mount_point, file_name = CGROUP_ROOT / "memory", "memory.limit_in_bytes"
        else:
            continue
        # A container may mount its own cgroup as the root, where only the last ancestor exists.
        cgroup = PurePosixPath(name.lstrip("/"))
        for directory in (cgroup, *cgroup.parents):
            with suppress(OSError, ValueError):  # A missing file and "max" both mean no limit.
                yield int((mount_point / directory / file_name).read_text())
