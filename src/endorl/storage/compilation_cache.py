"""Recovery from corrupt entries in JAX's persistent compilation cache."""

from functools import wraps
from pathlib import Path
from typing import Any

import jax


def enable_cache_recovery() -> None:
    """Make JAX delete a cache entry that it cannot load, so that it compiles and stores it again.

    JAX writes entries in place and never overwrites one. After a kill or a full disk, every later
    run would warn and compile again. It has no public hook for this, so on a release without
    the function that is wrapped here, its own behaviour remains. The patch is process-wide.
    """
    try:
        from jax._src import compilation_cache

        load_entry = compilation_cache.get_executable_and_time
    except ImportError, AttributeError:
        return

    @wraps(load_entry)
    def load_or_delete_entry(cache_key: str, *arguments: Any, **keywords: Any) -> Any:
        try:
            return load_entry(cache_key, *arguments, **keywords)
        except OSError:
            # A lock timeout or a permission error says nothing about the entry's content.
            raise
        except Exception:
            path = Path(jax.config.values["jax_compilation_cache_dir"]) / f"{cache_key}-cache"
            if not path.is_file():
                raise
            path.unlink(missing_ok=True)
            return None, None

    compilation_cache.get_executable_and_time = load_or_delete_entry
