"""Image perturbations. Each is sampled once per episode, and then applied to every frame."""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator

ImageShape = tuple[int, int, int]
"""Height, width and channels."""
Perturbation = Callable[[np.ndarray, int], None]
"""Perturbs uint8 frames with the axes (..., row, column, channel) in place, given the time step."""
PerturbationSampler = Callable[[ImageShape, float, Generator], Perturbation]
"""Samples a perturbation, given the image shape and a strength from 0 to 1."""

DEFAULT_KINDS = ("colours", "background", "shapes")
SHAPE_COUNT, BAR_COUNT = 6, 3
SPEED = 0.01
"""Fraction of the image's side per step."""


def _blend_layer(frames: np.ndarray, layer: np.ndarray, alpha: float) -> None:
    weight = round(256 * alpha)
    frames[...] = (frames * np.uint16(256 - weight) + layer * np.uint16(weight)) >> 8


def _sample_scrolling_layer(texture: np.ndarray, rng: Generator) -> Callable[[int], np.ndarray]:
    """Return a function from the time step to `texture`, tiled and moving at constant velocity."""
    sides = np.array(texture.shape[:2])
    tiled, start = np.tile(texture, (2, 2, 1)), rng.random(2)
    velocity = SPEED * rng.uniform(0.5, 1.5, 2) * rng.choice([-1, 1], 2)

    def get_layer(step: int) -> np.ndarray:
        row, column = ((start + step * velocity) % 1 * sides).astype(int)
        return tiled[row : row + sides[0], column : column + sides[1]]

    return get_layer


def _sample_sinusoid_texture(shape: ImageShape, max_cycles: int, rng: Generator) -> np.ndarray:
    grid = np.stack(np.meshgrid(*(np.arange(n) / n for n in shape[:2]), indexing="ij"), axis=-1)
    phases = grid @ rng.integers(-max_cycles, max_cycles + 1, (2, 6)) + rng.random(6)
    mixed = np.sin(2 * np.pi * phases) @ rng.standard_normal((6, shape[2]))
    return (127.5 + 127.5 * np.tanh(mixed)).astype(np.uint8)


def _sample_bouncing_positions(count: int, rng: Generator) -> Callable[[int], np.ndarray]:
    """Return a function from the time step to `count` positions that bounce in the unit square."""
    start, velocity = 2 * rng.random((count, 2)), SPEED * rng.uniform(-2, 2, (count, 2))
    return lambda step: np.abs((start + step * velocity) % 2 - 1)


def sample_colour_jitter(shape: ImageShape, strength: float, rng: Generator) -> Perturbation:
    """Sample a contrast and a brightness for each channel."""
    gain, shift = 1 + strength * rng.uniform(-0.5, 0.2, shape[2]), rng.uniform(-40, 80, shape[2])
    lookup_tables = (np.outer(gain, np.arange(256)) + strength * shift[:, None]).clip(0, 255)

    def perturb_frames(frames: np.ndarray, step: int) -> None:
        for channel, lookup_table in enumerate(lookup_tables.astype(np.uint8)):
            frames[..., channel] = lookup_table.take(frames[..., channel])

    return perturb_frames


def sample_background(shape: ImageShape, strength: float, rng: Generator) -> Perturbation:
    """Sample a smooth, moving texture that is blended into the whole image."""
    get_layer = _sample_scrolling_layer(_sample_sinusoid_texture(shape, 2, rng), rng)
    return lambda frames, step: _blend_layer(frames, get_layer(step), 0.5 * strength)


def sample_border(shape: ImageShape, strength: float, rng: Generator) -> Perturbation:
    """Sample a moving texture that covers the image's edges."""
    get_layer = _sample_scrolling_layer(_sample_sinusoid_texture(shape, 6, rng), rng)
    height, width = shape[:2]
    rows, columns = (round(0.12 * strength * side) for side in (height, width))
    top, bottom = np.s_[:rows, :], np.s_[height - rows :, :]
    left, right = np.s_[:, :columns], np.s_[:, width - columns :]

    def perturb_frames(frames: np.ndarray, step: int) -> None:
        for edge in (top, bottom, left, right):
            frames[(..., *edge, slice(None))] = get_layer(step)[edge]

    return perturb_frames


def sample_shapes(shape: ImageShape, strength: float, rng: Generator) -> Perturbation:
    """Sample moving discs, squares and diamonds that occlude the image."""
    get_positions = _sample_bouncing_positions(SHAPE_COUNT, rng)
    colours = rng.integers(256, size=(SHAPE_COUNT, shape[2]), dtype=np.uint8)
    masks = []
    for radius in (strength * min(shape[:2]) * rng.uniform(0.05, 0.12, SHAPE_COUNT)).astype(int):
        offsets = np.indices((2 * radius,) * 2) - radius + 0.5
        masks.append(np.linalg.norm(offsets, rng.choice([1, 2, np.inf]), axis=0) <= radius)

    def perturb_frames(frames: np.ndarray, step: int) -> None:
        for position, colour, mask in zip(get_positions(step), colours, masks, strict=True):
            row, column = (position * (np.array(shape[:2]) - len(mask))).astype(int)
            patch = frames[..., row : row + len(mask), column : column + len(mask), :]
            np.copyto(patch, colour, where=mask[..., None])

    return perturb_frames


def sample_bars(shape: ImageShape, strength: float, rng: Generator) -> Perturbation:
    """Sample semi-transparent vertical bars that move horizontally."""
    get_positions = _sample_bouncing_positions(BAR_COUNT, rng)
    colours = rng.integers(256, size=(BAR_COUNT, shape[2]), dtype=np.uint8)
    bar_width = round(0.1 * strength * shape[1])

    def perturb_frames(frames: np.ndarray, step: int) -> None:
        for position, colour in zip(get_positions(step), colours, strict=True):
            column = int(position[0] * (shape[1] - bar_width))
            _blend_layer(frames[..., column : column + bar_width, :], colour, 0.5)

    return perturb_frames


def sample_noise(shape: ImageShape, strength: float, rng: Generator) -> Perturbation:
    """Sample pixel noise that changes with every frame."""
    get_layer = _sample_scrolling_layer(rng.integers(256, size=shape, dtype=np.uint8), rng)
    return lambda frames, step: _blend_layer(frames, get_layer(37 * step), 0.3 * strength)


PERTURBATION_SAMPLERS: dict[str, PerturbationSampler] = {
    "colours": sample_colour_jitter,
    "background": sample_background,
    "border": sample_border,
    "shapes": sample_shapes,
    "bars": sample_bars,
    "noise": sample_noise,
}
