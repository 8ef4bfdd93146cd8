"""Apply a compiled function to any number of rows, with one compilation."""

from collections.abc import Callable

import equinox as eqx
import numpy as np

from endorl.core.protocols import PyTree

CHUNK_SIZE = 512


def apply_in_chunks(function: Callable, model: PyTree, rows: np.ndarray) -> np.ndarray:
    """Compute `function(model, rows)` in chunks of a fixed size.

    `function` must treat rows independently: the last chunk is padded with copies of the last row.
    """
    compiled = eqx.filter_jit(function)
    outputs = [
        compiled(model, rows.take(np.arange(start, start + CHUNK_SIZE), axis=0, mode="clip"))
        for start in range(0, len(rows), CHUNK_SIZE)
    ]
    return np.concatenate(outputs)[: len(rows)]
