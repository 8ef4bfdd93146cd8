"""Conversion between a policy's flat, normalised actions and an environment's action space."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from gymnasium import spaces

from endorl.core.errors import UsageError
from endorl.core.nested_spaces import KeyPath, get_leaf, iterate_leaf_spaces, unflatten_tree

# Environments declare an unbounded dimension with infinity or with the largest float32.
UNBOUNDED_THRESHOLD = 1e30


class ActionPart(NamedTuple):
    """One leaf of a Dict or Tuple action space. The fields are stored by position."""

    path: KeyPath
    shape: tuple[int, ...]
    dtype: str

    @property
    def name(self) -> str:
        """The path as text, such as `action.arm[0]`."""
        return "action" + "".join(f".{x}" if isinstance(x, str) else f"[{x}]" for x in self.path)


@dataclass(frozen=True)
class ActionLayout:
    """A serialisable description of an action space.

    A normalised action is a flat vector. A discrete dimension holds a zero-based category index,
    and in a continuous one the range [-1, 1] spans the Box.
    """

    discrete: bool
    shape: tuple[int, ...]
    dtype: str
    low: tuple[float, ...]
    high: tuple[float, ...]
    codes: tuple[tuple[float, ...], ...] = ()
    """In a dataset, the category values of each dimension; empty for a continuous dimension."""
    reach: tuple[float, ...] = ()
    """The values that -1 and 1 map to in each dimension. If empty, they map to the bounds."""
    parts: tuple[ActionPart, ...] = ()
    """The leaves of a Dict or Tuple space. The other fields then describe their concatenation."""

    @classmethod
    def from_space(cls, space: spaces.Space) -> Self:
        """Return the layout of an action space.

        Raises:
            UsageError: The space is unsupported or contains a single action.
        """
        leaves = dict(iterate_leaf_spaces(space))
        parts = tuple(ActionPart(path, x.shape, str(x.dtype)) for path, x in leaves.items())
        bounds = [_get_bounds(leaves[part.path], part) for part in parts]
        low, high = map(tuple, np.hstack([np.empty((2, 0)), *bounds]).tolist())
        if low == high:
            raise UsageError(f"The action space {space} allows only one action. Widen its bounds.")
        names_by_kind = {not isinstance(leaves[x.path], spaces.Box): x.name for x in parts}
        if len(names_by_kind) > 1:
            raise UsageError(
                f"action_space mixes the Box {names_by_kind[False]} with the discrete "
                f"{names_by_kind[True]}, which is not supported. Declare the discrete parts as a "
                "Box of an integer dtype, which is rounded, or convert the Box to MultiDiscrete "
                "with gymnasium.wrappers.TransformAction."
            )
        (discrete,) = names_by_kind
        if not parts[0].path:
            return cls(discrete, parts[0].shape, parts[0].dtype, low, high)
        dtype = str(np.result_type(*(part.dtype for part in parts)))
        return cls(discrete, (len(low),), dtype, low, high, parts=parts)

    @classmethod
    def from_logged_values(
        cls, unique_values: Sequence[np.ndarray], is_discrete: Sequence[bool]
    ) -> Self:
        """Infer the layout from the actions in a dataset.

        Args:
            unique_values: The sorted unique values of each dimension.
            is_discrete: For each dimension, whether those values are its categories.
        """
        low, high = (tuple(float(values[end]) for values in unique_values) for end in (0, -1))
        dimensions = zip(unique_values, is_discrete, strict=True)
        codes = tuple(tuple(values.tolist()) if discrete else () for values, discrete in dimensions)
        shape = (len(unique_values),)
        return cls(all(is_discrete), shape, "float64", low, high, codes if any(is_discrete) else ())

    def with_reach(self, reach: tuple[float, ...]) -> Self:
        """Return a copy that maps [-1, 1] to `reach`, a flat (low, high) pair per dimension.

        Raises:
            UsageError: The space is discrete, or `reach` is not one increasing pair per dimension.
        """
        pairs = np.resize(reach, (self.size, 2))
        if reach and (self.discrete or len(reach) != pairs.size or (np.diff(pairs) <= 0).any()):
            raise UsageError(
                "control.reach takes a lower and a higher number for each dimension of a Box "
                f"action space; got {list(reach)} for {self.to_space()}."
            )
        return replace(self, reach=reach)

    def to_space(self) -> spaces.Space:
        """Return the equivalent Gymnasium space."""
        if self.parts:
            layouts = [
                (x.path, ActionLayout(self.discrete, *x[1:], self.low[span], self.high[span]))
                for x, span in self._iterate_parts()
            ]
            leaf_spaces = [(path, leaf.to_space()) for path, leaf in layouts]
            return unflatten_tree(leaf_spaces, spaces.Dict, spaces.Tuple)
        dtype: Any = np.dtype(self.dtype)
        bounds = np.array([self.low, self.high]).reshape(2, *self.shape)
        low, high = np.where(abs(bounds) < UNBOUNDED_THRESHOLD, bounds, np.copysign(np.inf, bounds))
        if not self.discrete:
            return spaces.Box(np.array(low, dtype), np.array(high, dtype), dtype=dtype)
        if not self.shape:
            return spaces.Discrete(int(high - low + 1), start=int(low))
        return spaces.MultiDiscrete(high - low + 1, dtype, start=low)

    @property
    def size(self) -> int:
        """The number of action dimensions."""
        return len(self.low)

    @property
    def names(self) -> tuple[str, ...]:
        """The name of each dimension."""
        if not self.parts:
            return tuple(f"action[{index}]" for index in range(self.size))
        sizes = ((part.name, math.prod(part.shape)) for part in self.parts)
        return tuple(f"{x}[{i}]" if size > 1 else x for x, size in sizes for i in range(size))

    @property
    def levels(self) -> tuple[int, ...]:
        """The number of categories of each dimension; 0 for a continuous one."""
        if self.codes:
            return tuple(map(len, self.codes))
        bounds = zip(self.low, self.high, strict=True)
        return tuple(int(high - low) + 1 if self.discrete else 0 for low, high in bounds)

    @cached_property
    def mask_size(self) -> int:
        """The number of entries of a flat action mask."""
        return sum(self.levels)

    @cached_property
    def mask_offsets(self) -> np.ndarray:
        """The index in a flat action mask of each dimension's first category."""
        return np.cumsum([0, *self.levels[:-1]])

    def check_compatible(self, other: Self) -> None:
        """Raise `UsageError` if an environment's layout has other keys, bounds or levels."""
        if (self.names, self.levels) != (other.names, other.levels) or not np.allclose(
            [self.low, self.high], [other.low, other.high]
        ):
            raise UsageError(
                f"The agent's action space is {self.to_space()}, and the environment's is "
                f"{other.to_space()}. Use an environment with the same action space."
            )

    @cached_property
    def _affine_map(self) -> tuple[np.ndarray, np.ndarray]:
        """The offset and the scale that map a normalised action to the environment's units."""
        low, high = self._bounds
        if self.discrete:
            return low, np.ones(self.size)
        if self.reach:
            reach_low, reach_high = np.reshape(self.reach, (-1, 2)).T
            return (reach_low + reach_high) / 2, (reach_high - reach_low) / 2
        is_bounded = (low > -UNBOUNDED_THRESHOLD) & (high < UNBOUNDED_THRESHOLD)
        offset = np.where(is_bounded, (low + high) / 2, np.clip(0, low + 1, high - 1))
        return offset, np.where(is_bounded, (high - low) / 2, 1.0)

    @cached_property
    def _bounds(self) -> tuple[np.ndarray, np.ndarray]:
        return np.array(self.low), np.array(self.high)

    def to_env(self, action: Any, xp: Any = np) -> Any:
        """Scale, clip, reshape and cast normalised actions for the environment.

        The result is one array. For a Dict or Tuple space, `unflatten` gives it the structure.

        Args:
            action: Normalised actions, with any leading axes.
            xp: The array module, `numpy` or `jax.numpy`.
        """
        (offset, scale), (low, high) = self._affine_map, self._bounds
        value = xp.minimum(xp.maximum(offset + scale * action, low), high)
        if not self.dtype.startswith("float"):
            value = xp.rint(value)
        # JAX has no 64-bit types by default, and its environments expect the 32-bit ones.
        dtype = self.dtype if value.dtype == np.float64 else self.dtype.replace("64", "32")
        return value.astype(dtype).reshape((*action.shape[:-1], *self.shape))

    def unflatten(self, array: Any) -> Any:
        """Return a result of `to_env` in the structure of the space, with the same leading axes."""
        if not self.parts:
            return array[()]
        leaves = []
        for part, span in self._iterate_parts():
            leaf = array[..., span].reshape((*array.shape[:-1], *part.shape))
            if not (self.discrete or part.dtype.startswith("float")):
                leaf = leaf.round()
            # As in `to_env`: an array of a narrower type than declared comes from JAX.
            dtype = part.dtype if array.dtype == self.dtype else part.dtype.replace("64", "32")
            leaf = leaf.astype(dtype)
            leaves.append((part.path, leaf[()] if self.discrete else leaf))
        return unflatten_tree(leaves, dict, tuple)

    def flatten(self, action: Any, batch: tuple[int, ...]) -> np.ndarray:
        """Return actions in the structure of the space as an array with shape (*batch, size)."""
        leaves = [get_leaf(action, part.path) for part in self.parts] or [action]
        return np.concatenate([np.reshape(leaf, (*batch, -1)) for leaf in leaves], axis=-1)

    def _iterate_parts(self) -> Iterator[tuple[ActionPart, slice]]:
        start = 0
        for part in self.parts:
            yield part, slice(start, start := start + math.prod(part.shape))

    def from_env(self, action: Any, xp: Any = np) -> Any:
        """Flatten and normalise one action of the environment, or one result of `to_env`."""
        if self.parts and isinstance(action, dict | tuple):
            action = self.flatten(action, ())
        return self.from_env_batch(xp.ravel(action))

    def from_env_batch(self, actions: Any) -> Any:
        """Normalise flattened actions of the environment, with any leading axes."""
        offset, scale = self._affine_map
        normalised = (actions - offset) / np.where(scale > 0, scale, 1.0)
        if not self.codes:
            return normalised
        # A category's index is the number of midpoints between adjacent codes that lie below it.
        midpoints = np.full((self.size, max(self.levels)), np.inf)
        for row, codes in zip(midpoints, self.codes, strict=True):
            row[: max(len(codes) - 1, 0)] = np.add(codes[1:], codes[:-1]) / 2
        is_discrete = np.array(self.levels) > 0
        return normalised * ~is_discrete + (actions[..., None] > midpoints).sum(axis=-1)

    def to_logged_values(self, actions: np.ndarray) -> np.ndarray:
        """Invert `from_env_batch` for a dataset's actions, without clipping them."""
        offset, scale = self._affine_map
        values = offset + scale * actions
        for dimension, codes in enumerate(self.codes):
            if codes:
                values[..., dimension] = np.take(codes, actions[..., dimension].astype(int))
        return values

    def get_category_values(self, dimension: int) -> Sequence[float]:
        """Return the category values of a discrete dimension, in the environment's units."""
        if self.codes:
            return self.codes[dimension]
        return [self.low[dimension] + index for index in range(self.levels[dimension])]

    def clip_to_space(self, action: np.ndarray) -> np.ndarray:
        """Return normalised actions after the clipping and rounding that `to_env` applies."""
        if self.codes:
            return action
        return self.from_env_batch(self.to_env(action).reshape(action.shape))


def _get_bounds(leaf: spaces.Space, part: ActionPart) -> np.ndarray:
    """Return the lowest and the highest value of each dimension, with shape (2, dimensions)."""
    bounds: Any
    if isinstance(leaf, spaces.Box):
        bounds = leaf.low, leaf.high
    elif isinstance(leaf, spaces.Discrete):
        bounds = leaf.start, int(leaf.start) + int(leaf.n) - 1
    elif isinstance(leaf, spaces.MultiDiscrete):
        bounds = leaf.start, leaf.start + leaf.nvec - 1
    elif isinstance(leaf, spaces.MultiBinary):
        bounds = np.zeros(leaf.shape), np.ones(leaf.shape)
    else:
        raise UsageError(
            f"{part.name if part.path else 'action_space'} is a {type(leaf).__name__} space, which "
            "is not supported. Use Box, Discrete, MultiDiscrete, MultiBinary, Tuple or Dict; "
            "gymnasium.wrappers.TransformAction can convert it."
        )
    return np.array(bounds, float).clip(-UNBOUNDED_THRESHOLD, UNBOUNDED_THRESHOLD).reshape(2, -1)
