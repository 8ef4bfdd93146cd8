"""Process-wide JAX settings, applied by the first command and never by an import."""

from functools import cache

import jax

from endorl.storage.compilation_cache import enable_cache_recovery


@cache
def configure_jax() -> None:
    """Disable asynchronous CPU dispatch, and enable recovery of the compilation cache.

    JAX reads the dispatch setting once, as it starts the backend, so it cannot be scoped to a call
    and has no effect after the first computation.
    """
    # Every result is needed at once, and a hand-off to another thread takes as long as the
    # forward pass of a small policy.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    enable_cache_recovery()
