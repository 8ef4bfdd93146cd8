"""Random per-pixel affine corruptions of frames, the inputs of the denoising autoencoder."""

import numpy as np

from endorl.adapters.image_perturbations import (
    DEFAULT_KINDS,
    PERTURBATION_SAMPLERS,
    ImageShape,
    Perturbation,
    PerturbationSampler,
)
from endorl.core.image_preprocessing import MAX_PIXEL_VALUE, ImageConfig, ImagePreprocessor
from endorl.core.trajectory import Array

MAX_CORRUPTIONS = 4_096
DARK_INTENSITY, BRIGHT_INTENSITY = 32, 192
PATCH_LAYERS = 3


def sample_corruptions(
    preprocessor: ImagePreprocessor, config: ImageConfig, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Sample `count` corruptions, or `MAX_CORRUPTIONS` if that is fewer.

    Returns:
        Each corruption's output on a uniformly dark and on a uniformly bright frame, along axis 1.
        A corruption is affine in each pixel, so these determine its output on any frame.
    """
    shape, uncropped_shape = preprocessor.output_shape, preprocessor.uncropped_shape
    height, width, _ = shape
    top, left = (offset // preprocessor.shrink for offset in preprocessor.crop[::2])
    corruptions = np.empty((min(MAX_CORRUPTIONS, count), 2, *shape), np.uint8)
    for corruption in corruptions:
        # Applied before cropping, so that shapes have their true size.
        frames = np.stack(
            [np.full(uncropped_shape, x, np.uint8) for x in (DARK_INTENSITY, BRIGHT_INTENSITY)]
        )
        strength = rng.uniform(0.3, 1.0) * config.denoise
        for perturbation in _select_perturbations(rng.random()):
            perturbation(uncropped_shape, strength, rng)(frames, 0)
        cropped = frames[:, top : top + height, left : left + width]
        corruption[...] = cropped * preprocessor.get_visibility_mask()
    return corruptions


def apply_corruption(corruptions: Array, frames: Array) -> Array:
    """Apply one of `corruptions` to each of `frames`."""
    dark, bright = (corruptions[:, index].astype(float) for index in range(2))
    shift = (bright - dark) * (frames - DARK_INTENSITY) / (BRIGHT_INTENSITY - DARK_INTENSITY)
    return (dark + shift).clip(0, MAX_PIXEL_VALUE)


def _select_perturbations(uniform: float) -> list[PerturbationSampler]:
    """Return the default perturbations, random patches, both or, with probability 0.2, none."""
    perturbations: list[PerturbationSampler] = []
    if uniform < 0.45:
        perturbations += [PERTURBATION_SAMPLERS[kind] for kind in DEFAULT_KINDS]
    if 0.25 < uniform < 0.8:
        perturbations += [_sample_patches] * PATCH_LAYERS
    return perturbations


def _sample_patches(size: ImageShape, strength: float, rng: np.random.Generator) -> Perturbation:
    """Sample patches of any coverage and resolution, as a proxy for unknown perturbations."""
    coverage = min(1, 0.1 * 15 ** rng.random())
    opacity = min(1, rng.uniform(0.2, 0.6) * strength / coverage)
    alpha = opacity * (_sample_grid((*size[:2], 1), rng) < coverage)
    colours = MAX_PIXEL_VALUE * _sample_grid(size, rng)

    def blend_patches(frames: np.ndarray, step: int) -> None:
        frames[...] = frames + alpha * (colours - frames)

    return blend_patches


def _sample_grid(size: ImageShape, rng: np.random.Generator) -> np.ndarray:
    """Sample uniform values on a grid of uneven cells, from one pixel to a whole side long."""
    counts = [int(np.clip(side ** rng.uniform(-0.5, 1.2), 1, side)) for side in size[:2]]
    rows, columns = (
        np.sort(rng.integers(count, size=side)) if count < side else np.arange(side)
        for count, side in zip(counts, size, strict=False)
    )
    return rng.random((*counts, size[2]))[rows][:, columns]
