"""Flattening of observations from any supported space into rows of named signals."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from gymnasium import spaces

from endorl.core.action_masks import check_mask_size
from endorl.core.actions import ActionLayout
from endorl.core.errors import UsageError, suggest_closest_name
from endorl.core.image_preprocessing import ImageConfig, ImagePreprocessor
from endorl.core.image_shapes import get_max_pixel_value, is_image_shape
from endorl.core.nested_spaces import (
    KeyPath,
    build_leaf_space,
    format_path,
    get_leaf,
    select_supported_leaves,
    unflatten_tree,
)

# A categorical signal is one-hot encoded, so each category is a network input.
MAX_CATEGORIES = 10_000
MASK_KEY = "action_mask"
"""The key of an action mask in a Dict observation or in `info`, and the name of its signals."""


class ObservationPart(NamedTuple):
    """One leaf array of an observation, and the path of keys to it.

    The fields are stored by position, so their order must not change.
    """

    path: KeyPath
    shape: tuple[int, ...]
    preprocessor: ImagePreprocessor | None = None
    """Set if the leaf is treated as an image. All its pixels then share the part's name."""

    @classmethod
    def from_space(cls, path: KeyPath, space: Any, image: ImageConfig | None) -> Self:
        """Describe a leaf space. It gets a preprocessor if it is an image and `image` is set."""
        if image is None or (max_value := get_max_pixel_value(space)) is None:
            return cls(path, space.shape)
        name, shape = format_path(path), space.shape
        return cls(path, shape, ImagePreprocessor.from_config(name, shape, max_value, image))

    def get_leaf(self, obs: Any) -> Any:
        """Return the leaf at `path` in an observation or an observation space."""
        return get_leaf(obs, self.path)

    def preprocess(self, array: Any, xp: Any = np) -> Any:
        """Apply the image preprocessor to `array`, if the part has one."""
        return array if self.preprocessor is None else self.preprocessor(array, xp)

    @property
    def output_shape(self) -> tuple[int, ...]:
        """The shape after preprocessing."""
        return self.shape if self.preprocessor is None else self.preprocessor.output_shape

    @property
    def size(self) -> int:
        """The number of signals."""
        return math.prod(self.output_shape)

    @property
    def name(self) -> str:
        """The path as text, such as `arm.joints[0]`."""
        return format_path(self.path)


@dataclass(frozen=True)
class ObservationLayout:
    """A serialisable description of an observation space as a flat list of named signals.

    A row holds one float32 per signal: its value minus `origin`.
    """

    parts: tuple[ObservationPart, ...]
    names: tuple[str, ...]
    levels: tuple[int, ...]
    """The number of categories of each signal; 0 for a continuous one."""
    origin: tuple[float, ...]
    """Each signal's offset. NaN until `with_origin` if its dtype is more precise than float32."""
    has_image: bool = False
    dtypes: tuple[str, ...] = ()
    """The dtype of each part."""
    omitted: tuple[str, ...] = ()
    """Dropped Dict keys with an unsupported space. They have no signals and are never read."""
    mask_size: int = 0
    """The last `mask_size` signals are a flat action mask, with two categories each."""

    @classmethod
    def from_space(
        cls,
        space: spaces.Space,
        image: ImageConfig | None = None,
        drop: Sequence[str] = (),
        entry_names: Sequence[str] = (),
    ) -> Self:
        """Return the layout of an observation space.

        Args:
            space: The space of one observation.
            image: The image preprocessing settings. With None, each pixel is an ordinary signal.
            drop: Names that the user dropped. A Dict key among them may have any space.
            entry_names: The user's names for the entries of a Box, in row-major order.

        Raises:
            UsageError: The space is unsupported, has no signals or repeats a name, or
                `entry_names` does not match it.
        """
        leaves, omitted = select_supported_leaves(space, drop)
        parts = tuple(ObservationPart.from_space(path, leaf, image) for path, leaf in leaves)
        signals, name_counts, has_image = [], Counter[str](), False
        for part, (_, leaf) in zip(parts, leaves, strict=True):
            part_signals = list(_describe_signals(part, leaf))
            name_counts.update(name for name, _, _ in part_signals)
            signals += part_signals * (part.size if part.preprocessor else 1)
            is_uint8_image = leaf.dtype == np.uint8 and is_image_shape(leaf.shape)
            has_image |= bool(part.preprocessor or is_uint8_image)
        if not signals:
            raise UsageError(f"The observation space {space} holds no signals.")
        name, count = name_counts.most_common(1)[0]
        if count > 1:
            raise UsageError(f"Two signals are both named '{name}'. Rename one of their keys.")
        names, levels, origin = zip(*signals, strict=True)
        if max(levels) > MAX_CATEGORIES:
            raise UsageError(
                f"{names[levels.index(max(levels))]} has {max(levels):,} categories, over the "
                f"limit of {MAX_CATEGORIES:,}. Split it with MultiDiscrete, or use a Box."
            )
        dtypes = tuple(str(leaf.dtype) for _, leaf in leaves)
        if entry_names:
            _check_entry_names(entry_names, space, has_image=has_image)
        return cls(parts, tuple(entry_names) or names, levels, origin, has_image, dtypes, omitted)

    def with_action_mask(self, actions: ActionLayout) -> Self:
        """Return a copy whose last signals are a mask of `actions`.

        The signals under the key `action_mask` are moved there. Without that key they are new, and
        `flatten` does not return them.

        Raises:
            UsageError: The key has the wrong size, or another signal has the name of a mask entry.
        """
        entries = sorted(self.iterate_parts(), key=lambda x: x[0].path[:1] == (MASK_KEY,))
        layout = replace(
            self.reorder_signals(
                [x for _, span, _ in entries for x in range(span.start, span.stop)]
            ),
            parts=tuple(part for part, _, _ in entries),
            dtypes=tuple(str(dtype) for _, _, dtype in entries),
        )
        size, names = actions.mask_size, layout.names
        if self.has_mask_key:
            check_mask_size(int(self.get_signal_mask([MASK_KEY]).sum()), actions, UsageError)
        else:
            names += tuple(f"{MASK_KEY}[{index}]" for index in range(size))
            if repeated := set(self.names).intersection(names[-size:]):
                raise UsageError(f"The name '{min(repeated)}' is reserved for the action mask.")
        start = len(names) - size
        levels, origin = layout.levels[:start] + (2,) * size, layout.origin[:start] + (0.0,) * size
        return replace(layout, names=names, levels=levels, origin=origin, mask_size=size)

    @cached_property
    def has_mask_key(self) -> bool:
        """Whether the observation is a Dict with the key `action_mask`."""
        return any(part.path[:1] == (MASK_KEY,) for part in self.parts)

    @cached_property
    def has_separate_mask(self) -> bool:
        """Whether rows end with an action mask that is not a part of the observation."""
        return bool(self.mask_size) and not self.has_mask_key

    @property
    def observation_size(self) -> int:
        """The number of signals that `flatten` returns."""
        return len(self.names) - (self.mask_size if self.has_separate_mask else 0)

    @property
    def feature_count(self) -> int:
        """The number of network inputs: one per continuous signal and one per category."""
        return sum(category_count or 1 for category_count in self.levels)

    @property
    def images(self) -> list[tuple[ImagePreprocessor, slice]]:
        """The preprocessor of each image, and its slice of the signals."""
        return [
            (part.preprocessor, span) for part, span, _ in self.iterate_parts() if part.preprocessor
        ]

    @property
    def image_config(self) -> ImageConfig | None:
        """Settings that give an environment's images this channel order; None without images."""
        if not self.images:
            return None
        has_first = any(image.row_axis == len(image.shape) - 2 > 0 for image, _ in self.images)
        has_last = any(image.row_axis < len(image.shape) - 2 for image, _ in self.images)
        if has_first == has_last:
            return ImageConfig(channels="auto")
        return ImageConfig(channels="last" if has_last else "first")

    def flatten(self, obs: Any, batch: tuple[int, ...], xp: Any = np) -> Any:
        """Return the signal values at full precision, with shape (*batch, observation_size).

        Args:
            obs: An observation or a batch, in the environment's format.
            batch: The batch shape of `obs`.
            xp: The array module, `numpy` or `jax.numpy`.
        """
        arrays = ((part.preprocess(part.get_leaf(obs), xp), part.size) for part in self.parts)
        columns = [xp.asarray(array, float).reshape(*batch, size) for array, size in arrays]
        return xp.concatenate(columns, axis=-1)

    def get_batch_shape(self, obs: Any) -> tuple[int, ...]:
        """Return () for one observation and (n,) for a batch of n.

        Raises:
            UsageError: A leaf of `obs` is missing or has another shape.
        """
        batch = None
        for part in self.parts:
            try:
                shape = np.shape(part.get_leaf(obs))
            except (LookupError, TypeError, ValueError) as error:
                raise UsageError(f"The observation has no array {part.name}.") from error
            if batch is None:
                batch = shape[:1] if len(shape) > len(part.shape) else ()
            if shape != (*batch, *part.shape):
                raise UsageError(
                    f"{part.name} has shape {shape}; expected {part.shape}, with or without a "
                    "batch axis. Pass the whole observation, in the environment's format."
                )
        return batch or ()

    def with_origin(self, values: np.ndarray) -> Self:
        """Set the NaN origins to `values`, so that 1e9 + 0.001 survives the cast to float32."""
        origin = np.where(np.isnan(self.origin), values, self.origin)
        return replace(self, origin=tuple(origin.tolist()))

    def to_rows(self, values: Any) -> Any:
        """Subtract the origins from flattened values, and cast them to float32."""
        return (values - self._origin).astype(np.float32)

    def unflatten_rows(self, rows: np.ndarray) -> Any:
        """Convert rows to a batch of observations in the environment's format."""
        values = rows + self._origin
        leaves = []
        for part, span, dtype in self.iterate_parts():
            array = values[:, span]
            if part.preprocessor:
                array = part.preprocessor.upsample_images(array)
            leaves.append((part.path, array.reshape(-1, *part.shape).astype(dtype)))
        return unflatten_tree(leaves, dict, tuple)

    def to_space(self) -> spaces.Space:
        """Return a space that contains the observations. The bounds of a Box are not stored."""
        leaf_spaces = [
            (part.path, build_leaf_space(self.levels[span], self._origin[span], part.shape, dtype))
            for part, span, dtype in self.iterate_parts()
        ]
        return unflatten_tree(leaf_spaces, spaces.Dict, spaces.Tuple)

    def iterate_parts(self) -> Iterator[tuple[ObservationPart, slice, np.dtype]]:
        """Yield each part, its slice of the signals and its dtype."""
        start = 0
        for part, dtype in zip(self.parts, self.dtypes, strict=True):
            span = slice(start, start := start + part.size)
            yield part, span, np.dtype(dtype)

    def get_indices_in(self, other: Self, source: str) -> list[int]:
        """Return the index of each signal in `other`.

        Signals are matched by name, or by position if the layouts differ only in their names.

        Args:
            other: The environment's layout.
            source: What this layout was stored in, as the subject of the error message.

        Raises:
            UsageError: The layouts are incompatible.
        """
        same_shape = (self.parts, self.levels) == (other.parts, other.levels)
        if same_shape and set(self.names) != set(other.names):
            return list(range(len(self.names)))
        self.check_compatible(other, source)
        index_by_name = {name: index for index, name in enumerate(other.names)}
        return [index_by_name[name] for name in self.names]

    def reorder_signals(self, order: Sequence[int]) -> Self:
        """Return a copy with the signals permuted by `order`. `parts` is unchanged."""
        fields: dict[str, Any] = {x: getattr(self, x) for x in ("names", "levels", "origin")}
        fields = {name: tuple(values[index] for index in order) for name, values in fields.items()}
        return replace(self, **fields)

    @cached_property
    def categorical_signals(self) -> tuple[np.ndarray, np.ndarray]:
        """The indices of the categorical signals, and the number of categories of each."""
        indices = np.flatnonzero(self.levels)
        return indices, np.array(self.levels, np.float32)[indices]

    @cached_property
    def _origin(self) -> np.ndarray:
        return np.nan_to_num(self.origin)

    def get_signal_mask(self, names: Sequence[str]) -> np.ndarray:
        """Return a boolean mask of the signals in `names`. A key selects all signals under it.

        Raises:
            UsageError: A name matches no signal.
        """
        selected = np.zeros(len(self.names), bool)
        for requested in names:
            prefixes = (f"{requested}[", f"{requested}.")
            matches = [name == requested or name.startswith(prefixes) for name in self.names]
            if not any(matches) and requested not in self.omitted:
                suggestion = suggest_closest_name(requested, self.names)
                raise UsageError(
                    f"There is no signal '{requested}'.{suggestion} "
                    f"The names run from '{self.names[0]}' to '{self.names[-1]}'."
                )
            selected |= matches
        return selected

    def check_compatible(self, other: Self, source: str) -> None:
        """Raise `UsageError` if the signal names, category counts or image shapes differ.

        A Box without user-defined names is compatible with the same Box with any names.

        Args:
            other: The environment's layout.
            source: What this layout was stored in, as the subject of the error message.
        """
        if self.mask_size and not other.mask_size:
            raise UsageError(f"{source} was made with action masks, and the environment has none.")
        if other.mask_size and not self.mask_size:
            raise UsageError(
                f"{source} was made without action masks, and the environment has them. Run it "
                "again on this environment, or ignore the masks with --no-action-masks."
            )
        has_default_names = not other.parts[0].path and other.names[0].startswith("obs[")
        if has_default_names and (self.parts, self.levels) == (other.parts, other.levels):
            return
        expected = set(zip(self.names, self.levels, strict=True))
        actual = set(zip(other.names, other.levels, strict=True))
        if expected != actual:
            raise UsageError(
                f"{source} was made for other observations: it has {len(expected)} signals, the "
                f"environment has {len(actual)}, and they differ at '{min(expected ^ actual)[0]}'. "
                "Use the environment that it was made with, and the same --names."
            )
        shapes = {part.path: part.shape for part in other.parts}
        for part in self.parts:
            if part.preprocessor and shapes[part.path] != part.shape:
                raise UsageError(
                    f"{source} was made for images of shape {part.shape}, and the environment's "
                    f"{part.name} has {shapes[part.path]}."
                )


def _check_entry_names(names: Sequence[str], space: spaces.Space, *, has_image: bool) -> None:
    if has_image or not isinstance(space, spaces.Box):
        actual = "an image" if has_image else f"a {type(space).__name__} space"
        raise UsageError(f"--names requires a Box observation that is no image; got {actual}.")
    if len(names) != (size := math.prod(space.shape)):
        raise UsageError(f"--names has {len(names)} names; the observation has {size} entries.")
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise UsageError(f"--names has '{name}' {count} times. Each name must be unique.")
    if not all(map(str.strip, names)):
        raise UsageError(f"--names must not have an empty name; got {list(names)}.")


def _describe_signals(part: ObservationPart, leaf: Any) -> Iterator[tuple[str, int, float]]:
    """Yield the name, category count and origin of each element of a leaf, or once for an image."""
    if part.preprocessor:
        yield part.name, 0, 0.0
        return
    if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
        levels = np.asarray(leaf.n if isinstance(leaf, spaces.Discrete) else leaf.nvec)
        origin = np.asarray(leaf.start)
    else:
        levels = np.zeros(leaf.shape, int)
        origin = np.full(leaf.shape, 0.0 if np.can_cast(leaf.dtype, np.float32) else np.nan)
    needs_index = levels.size > 1 or (not part.path and leaf.shape)
    for index in np.ndindex(*leaf.shape):
        suffix = f"[{','.join(map(str, index))}]" if needs_index else ""
        yield part.name + suffix, int(levels[index]), float(origin[index])
