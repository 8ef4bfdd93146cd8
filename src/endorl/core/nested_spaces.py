"""Traversal and construction of nested Dict and Tuple spaces, by the key paths of their leaves."""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from itertools import groupby
from operator import getitem
from typing import Any

import numpy as np
from gymnasium import spaces

from endorl.core.errors import UsageError

KeyPath = tuple[str | int, ...]
Leaf = tuple[KeyPath, Any]
"""An array or a space, with its key path first."""

SUPPORTED_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def get_leaf(tree: Any, path: KeyPath) -> Any:
    """Return the entry at `path` in nested dicts and tuples, or in a nested space."""
    return reduce(getitem, path, tree)


def unflatten_tree(items: list[Leaf], make_dict: Callable, make_tuple: Callable) -> Any:
    """Rebuild nested dicts and tuples from (path, leaf) pairs in depth-first order."""
    first_path, first_leaf = items[0]
    if not first_path:
        return first_leaf
    children = [
        (key, unflatten_tree([(path[1:], leaf) for path, leaf in group], make_dict, make_tuple))
        for key, group in groupby(items, lambda item: item[0][0])
    ]
    is_dict = isinstance(first_path[0], str)
    return make_dict(children) if is_dict else make_tuple(child for _, child in children)


def build_leaf_space(
    levels: Sequence[int], start: np.ndarray, shape: tuple[int, ...], dtype: Any
) -> Any:
    """Return a categorical space if `levels` has category counts, and an unbounded Box if not."""
    if any(levels) and not shape:
        return spaces.Discrete(levels[0], start=int(start[0]))
    if any(levels):
        return spaces.MultiDiscrete(np.reshape(levels, shape), dtype, start=start.reshape(shape))
    if dtype.kind == "f":
        return spaces.Box(-np.inf, np.inf, shape, dtype)
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return spaces.Box(low, high, shape, dtype)


def iterate_leaf_spaces(space: spaces.Space, path: KeyPath = ()) -> Iterator[Leaf]:
    """Yield the path and the space of everything in `space` that is not a Dict or a Tuple."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        children: Any = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
        for key, child in children:
            yield from iterate_leaf_spaces(child, (*path, key))
    else:
        yield path, space


def select_supported_leaves(
    space: spaces.Space, drop: Sequence[str]
) -> tuple[list[Leaf], tuple[str, ...]]:
    """Return the leaves to read, and the names in `drop` that hold an unsupported space."""
    all_leaves, omitted_paths = list(iterate_leaf_spaces(space)), []
    for path, leaf in all_leaves:
        if isinstance(leaf, SUPPORTED_SPACES):
            continue
        key_paths = [path[: depth + 1] for depth, key in enumerate(path) if isinstance(key, str)]
        dropped_paths = [key_path for key_path in key_paths if format_path(key_path) in drop]
        if not dropped_paths:
            hint = f" To ignore it, pass --drop {format_path(key_paths[-1])}." if key_paths else ""
            raise UsageError(
                f"{format_path(path)} is a {type(leaf).__name__} space, which is not supported. "
                "Use Box, Discrete, MultiDiscrete, MultiBinary, Tuple or Dict; gymnasium.wrappers."
                f"FilterObservation and TransformObservation can convert it.{hint}"
            )
        omitted_paths.append(dropped_paths[-1])
    supported = [
        (path, leaf)
        for path, leaf in all_leaves
        if not any(path[: len(prefix)] == prefix for prefix in omitted_paths)
    ]
    return supported, tuple(dict.fromkeys(map(format_path, omitted_paths)))


def format_path(path: KeyPath) -> str:
    """Return `path` as a signal name, such as `arm.joints[0]`."""
    text = "".join(f".{key}" if isinstance(key, str) else f"[{key}]" for key in path)
    return text[1:] if text.startswith(".") else f"obs{text}"
