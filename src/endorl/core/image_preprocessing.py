"""Cropping, masking and downsampling of image observations."""

import math
from typing import Annotated, Any, NamedTuple

import numpy as np
from msgspec import Meta

from endorl.core.errors import UsageError
from endorl.core.image_shapes import ChannelOrder, get_spatial_axes
from endorl.core.validation import BaseConfig, NonNegativeInt, PositiveInt, UnitFloat

DEFAULT_MAX_SIDE = 64
MAX_PIXEL_VALUE = 255


class ImageConfig(BaseConfig):
    """Settings of image preprocessing and of the image autoencoder."""

    crop: tuple[int, ...] = ()
    """TOP BOTTOM LEFT RIGHT of the region to use, in pixels. By default, the whole image."""
    hide: tuple[int, ...] = ()
    """TOP BOTTOM LEFT RIGHT of a region to set to black, such as a score display."""
    shrink: NonNegativeInt = 0
    """Downsampling factor. 0 selects the smallest that gives at most 64 × 64 pixels."""
    channels: ChannelOrder = "auto"
    """Position of the channel axis, if the image's shape is ambiguous."""
    code: Annotated[int, Meta(ge=2, le=256)] = 32
    """Embedding size of one image."""
    updates: PositiveInt = 3_000
    """Gradient steps of the autoencoder in each fit. A small dataset gets fewer."""
    denoise: UnitFloat = 0.0
    """Train the autoencoder to remove visual distraction of up to this strength, from 0 to 1."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("crop", "hide"):
            box = getattr(self, name)
            if box and not (len(box) == 4 and 0 <= box[0] < box[1] and 0 <= box[2] < box[3]):
                raise UsageError(f"image.{name} takes TOP BOTTOM LEFT RIGHT, not {list(box)}.")


class ImagePreprocessor(NamedTuple):
    """Maps images to integer values from 0 to 255, with the axes (row, column, channel).

    The fields are stored by position, so their order must not change.
    """

    shape: tuple[int, ...]
    """The shape of one input image."""
    row_axis: int
    crop: tuple[int, ...]
    """(top, bottom, left, right), in input pixels."""
    hide: tuple[int, ...]
    """(top, bottom, left, right) of the masked region, in output pixels."""
    shrink: int
    """The downsampling factor."""
    gain: float
    """Scales the maximum input value to 255."""

    @staticmethod
    def from_config(
        name: str, shape: tuple[int, ...], max_value: float, config: ImageConfig
    ) -> ImagePreprocessor:
        """Create the preprocessor of one image.

        Args:
            name: The image's signal name, for error messages.
            shape: The shape of the image.
            max_value: The upper bound of its pixel values.
            config: The crop, the mask, the downsampling factor and the channel order.

        Raises:
            UsageError: The crop or the downsampling factor exceeds the image.
        """
        row_axis = get_spatial_axes(shape, config.channels)[0]
        rows, columns = shape[row_axis : row_axis + 2]
        top, bottom, left, right = config.crop or (0, rows, 0, columns)
        height, width = bottom - top, right - left
        default_factor = min(math.ceil(max(height, width) / DEFAULT_MAX_SIDE), height, width)
        factor = config.shrink or default_factor
        if bottom > rows or right > columns or factor > min(height, width):
            raise UsageError(
                f"{name} has {rows} rows and {columns} columns, too few for "
                f"image.crop={list(config.crop)} and image.shrink={config.shrink}. Change them, "
                "or use the preset of this environment."
            )
        crop = top, bottom - height % factor, left, right - width % factor
        mask_edges = (np.array(config.hide or (0,) * 4) - (top, top, left, left)).clip(0)
        hide = tuple(((mask_edges + (0, factor - 1) * 2) // factor).tolist())
        return ImagePreprocessor(shape, row_axis, crop, hide, factor, MAX_PIXEL_VALUE / max_value)

    @property
    def _canonical_shape(self) -> tuple[int, ...]:
        """The input shape as (merged leading axes, rows, columns, merged trailing axes)."""
        rows, columns, *trailing_shape = self.shape[self.row_axis :]
        return math.prod(self.shape[: self.row_axis]), rows, columns, math.prod(trailing_shape)

    @property
    def output_shape(self) -> tuple[int, int, int]:
        """The shape of one preprocessed image."""
        (top, bottom, left, right), (leading, _, _, trailing) = self.crop, self._canonical_shape
        return (bottom - top) // self.shrink, (right - left) // self.shrink, leading * trailing

    @property
    def uncropped_shape(self) -> tuple[int, int, int]:
        """The output shape without cropping."""
        leading, rows, columns, trailing = self._canonical_shape
        return rows // self.shrink, columns // self.shrink, leading * trailing

    def get_visibility_mask(self) -> np.ndarray:
        """Return a (row, column, 1) mask that is 0 in the `hide` region and 1 elsewhere."""
        mask = np.ones((*self.output_shape[:2], 1), np.float32)
        mask[slice(*self.hide[:2]), slice(*self.hide[2:])] = 0
        return mask

    def __call__(self, image: Any, xp: Any = np) -> Any:
        """Preprocess one image or a batch. The result always has one batch axis."""
        (top, bottom, left, right), factor = self.crop, self.shrink
        rows, columns, _ = self.output_shape
        leading, _, _, trailing = self._canonical_shape
        planes = xp.asarray(image).reshape(-1, *self._canonical_shape[1:])
        cropped = planes[:, top:bottom, left:right]
        strips = cropped.reshape(-1, rows, factor, columns * factor * trailing)
        row_sums = strips.sum(axis=2, dtype="float32").reshape(-1, factor * trailing)
        # A matrix product, because NumPy is slow to sum along a short axis.
        sums = row_sums @ np.tile(np.eye(trailing, dtype="f"), (factor, 1))
        # The 0.25 keeps integer sums off the rounding boundary, where runtimes disagree.
        means = xp.floor((sums * self.gain + (factor**2 / 2 + 0.25)) / factor**2)
        means = means.clip(0, MAX_PIXEL_VALUE)
        means = means.reshape(-1, leading, rows, columns, trailing).transpose(0, 2, 3, 1, 4)
        return means.reshape(-1, *self.output_shape) * self.get_visibility_mask()

    def upsample_images(self, outputs: np.ndarray) -> np.ndarray:
        """Return a batch of input images that would be preprocessed to `outputs`."""
        (top, bottom, left, right), (leading, _, _, trailing) = self.crop, self._canonical_shape
        rows, columns, _ = self.output_shape
        planes = outputs.reshape(-1, rows, columns, leading, trailing).transpose(0, 3, 1, 2, 4)
        images = np.zeros((len(planes), *self._canonical_shape), np.float32)
        upsampled = planes.repeat(self.shrink, axis=2).repeat(self.shrink, axis=3)
        images[:, :, top:bottom, left:right] = upsampled.clip(0, MAX_PIXEL_VALUE) / self.gain
        return images.reshape(-1, *self.shape)
