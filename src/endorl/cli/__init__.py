"""The command line's entry point, and the process-wide settings that only it may change."""

import gc
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

import platformdirs

from endorl.cli.parsing import parse_arguments
from endorl.core.errors import EndorlError
from endorl.core.escaping import escape_control_characters

COMPILATION_CACHE_MAX_BYTES = 500_000_000
GC_THRESHOLD = 50_000


def _enable_compilation_cache() -> None:
    # JAX cannot limit the size of a cache created without a limit, as the user's own may have been.
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        directory = platformdirs.user_cache_path("endorl") / "jax"
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(directory)
        os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(COMPILATION_CACHE_MAX_BYTES))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")


def _configure_process() -> None:
    """Import the API, and tune the garbage collector for a process that endorl owns."""
    gc.set_threshold(GC_THRESHOLD)
    import_module("endorl.api")
    # Scanning the long-lived objects of imported modules would take a tenth of a short run.
    gc.freeze()


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command in `argv`, by default the process's own. Exit with 2 on a usage error."""
    try:
        command = parse_arguments(sys.argv[1:] if argv is None else argv)
        if ":" in (getattr(command, "env", None) or ""):
            # Only for a module that the user typed, never for one stored in a run directory.
            sys.path.append(str(Path.cwd()))
        _enable_compilation_cache()
        if argv is None:
            _configure_process()
        warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
        command.run_command()
    except EndorlError as error:
        print(f"endorl: {escape_control_characters(str(error))}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        remedy = "train and fit continue with --resume, and the rest when rerun."
        print(f"endorl: Interrupted. {remedy}", file=sys.stderr)
        sys.exit(128 + signal.SIGINT)
