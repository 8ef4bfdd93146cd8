"""The lifetime of worker processes, none of which may outlive its parent."""

import os
import signal
import threading
import time
from contextlib import suppress

import psutil


def wait_for_exit(pid: int) -> None:
    """Block until the process `pid` has exited, whether or not it has been reaped."""
    # Not os.getppid(), which on Windows keeps returning the id of a parent that has exited.
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.2)


def bind_to_parent(parent_pid: int) -> None:
    """Leave Ctrl-C to the process `parent_pid`, and exit when it does, even if it is killed."""

    def exit_with_parent() -> None:
        wait_for_exit(parent_pid)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, daemon=True).start()
