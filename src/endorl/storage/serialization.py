"""Pytrees to and from flat mappings of arrays, keyed by path so that fields cannot be swapped."""

from typing import Any

import equinox as eqx
import jax
import numpy as np

from endorl.core.errors import StorageError
from endorl.core.protocols import Arrays, PyTree


def _format_key(prefix: str, path: tuple[Any, ...]) -> str:
    return f"{prefix}/{jax.tree_util.keystr(path, simple=True, separator='/')}"


def to_arrays(prefix: str, tree: PyTree) -> Arrays:
    """Return the array leaves of `tree`, keyed by `prefix` and their pytree path."""
    leaves = jax.tree.leaves_with_path(tree)
    return {
        _format_key(prefix, path): np.asarray(leaf) for path, leaf in leaves if eqx.is_array(leaf)
    }


def from_arrays(prefix: str, template: PyTree, arrays: Arrays) -> PyTree:
    """Return `template` with each array leaf replaced by the entry of `arrays` with its key.

    A leaf of shape (0, 0) stands for a growable buffer, and accepts any shape.

    Raises:
        StorageError: A key under `prefix` is missing or unexpected, or its shape differs.
    """

    def restore_leaf(path: tuple[Any, ...], leaf: Any) -> Any:
        if not eqx.is_array(leaf):
            return leaf
        key = _format_key(prefix, path)
        if key not in arrays or leaf.shape not in (arrays[key].shape, (0, 0)):
            raise StorageError(
                f"No stored array has the key '{key}' and the shape {leaf.shape}. Use the network "
                "and the num_envs that the run was started with."
            )
        return jax.device_put(arrays[key]) if isinstance(leaf, jax.Array) else arrays[key]

    tree = jax.tree.map_with_path(restore_leaf, template)
    expected_keys = select_by_prefix(prefix, to_arrays(prefix, tree)).keys()
    if unexpected_keys := select_by_prefix(prefix, arrays).keys() - expected_keys:
        raise StorageError(
            f"Unexpected key '{prefix}/{min(unexpected_keys)}': the network has no such parameter. "
            "Use the network that the run was started with."
        )
    return tree


def cast_like(tree: PyTree, template: PyTree) -> PyTree:
    """Return `tree` with each array in the dtype of the corresponding array of `template`.

    A scan's carry must keep its dtypes, and with `jax_enable_x64` a step may promote them.
    """
    return jax.tree.map(lambda x, y: x if x.dtype == y.dtype else x.astype(y.dtype), tree, template)


def select_by_prefix(prefix: str, arrays: Arrays) -> Arrays:
    """Return the arrays stored under `prefix`, with the prefix removed from their keys."""
    prefix += "/"
    return {key.removeprefix(prefix): x for key, x in arrays.items() if key.startswith(prefix)}
