"""Detection of image spaces and of their channel order."""

import math
from typing import Any, Literal

import numpy as np

from endorl.core.errors import UsageError

ChannelOrder = Literal["auto", "first", "last"]

MIN_SIDE = 16
# A smaller float array is treated as a vector of signals.
MIN_FLOAT_PIXELS = 1_025


def is_image_shape(shape: tuple[int, ...]) -> bool:
    """Return True if at least two axes have a size of `MIN_SIDE` or more."""
    return sum(size >= MIN_SIDE for size in shape) >= 2


def get_max_pixel_value(space: Any) -> float | None:
    """Return the upper bound of an image space, or None if `space` is not an image."""
    if not hasattr(space, "high") or not is_image_shape(space.shape):
        return None
    max_value = float(space.high.max())
    if space.dtype == np.uint8:
        return max_value or None
    is_image = max_value in (1, 255) and not space.low.any() and space.high.min() == max_value
    return max_value if is_image and math.prod(space.shape) >= MIN_FLOAT_PIXELS else None


def get_spatial_axes(shape: tuple[int, ...], channels: ChannelOrder = "auto") -> tuple[int, int]:
    """Return the indices of the row axis and the column axis.

    Args:
        shape: The shape of a greyscale, channels-first or channels-last image, or of a stack.
        channels: The channel order. With "auto", it is inferred from `shape`.

    Raises:
        UsageError: No channel order fits `shape`, or both do.
    """
    rank = len(shape)
    axes_by_order = {"first": (rank - 2, rank - 1), "last": (rank - 3, rank - 2)}
    candidates = [
        axes
        for order, axes in axes_by_order.items()
        if (channels in ("auto", order) or rank == 2)
        and axes[0] >= 0
        and min(shape[axis] for axis in axes) >= MIN_SIDE
    ]
    if len(candidates) > 1:
        raise UsageError(
            f"An image of shape {shape} could have its channels first or last. Pass "
            "--image.channels first or last, or channels='first' or 'last' in Python."
        )
    if not candidates:
        raise UsageError(
            f"The shape {shape} has no adjacent row and column axes of size {MIN_SIDE} or more "
            f"with channels={channels!r}."
        )
    return candidates[0]


def view_channels_last(image: np.ndarray, spatial_axes: tuple[int, int]) -> np.ndarray:
    """Return a writable view of `image` with the axes (..., row, column, channel)."""
    if spatial_axes[1] < image.ndim - 1:
        return image
    is_rgb = image.ndim > 2 and image.shape[-3] == 3
    return np.moveaxis(image, -3, -1) if is_rgb else image[..., None]
