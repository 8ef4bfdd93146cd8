"""A script that removes ViZDoom's engine and files when its parent finishes or is killed."""

import shutil
import sys
from contextlib import suppress
from pathlib import Path


def kill_engines(engine_directory: Path) -> None:
    """Kill each engine that runs in `engine_directory`, and unlink its shared memory."""
    # Imported here because the parent usually closes the engine itself.
    import psutil

    for process in psutil.process_iter(["cwd", "cmdline"]):
        arguments = process.info["cmdline"] or []
        if process.info["cwd"] == str(engine_directory) and "+viz_instance_id" in arguments:
            with suppress(psutil.NoSuchProcess):
                process.kill()
            instance_id = arguments[arguments.index("+viz_instance_id") + 1]
            for shared_file in Path("/dev/shm").glob(f"ViZDoom*{instance_id}"):
                shared_file.unlink(missing_ok=True)


if __name__ == "__main__":
    engine_directory = Path(sys.argv[1]).resolve()
    # End of input without a message means that the parent exited without closing the engine.
    if not sys.stdin.read(1):
        kill_engines(engine_directory)
    shutil.rmtree(engine_directory, ignore_errors=True)
