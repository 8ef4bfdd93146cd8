"""The world model's first layers, which replace each image in an observation by its embedding."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from endorl.core.observations import ObservationLayout
from endorl.core.trajectory import Array
from endorl.maths.chunks import apply_in_chunks
from endorl.networks.image_autoencoder import ImageAutoencoder


class ImageObservationEncoder(eqx.Module):
    """Maps a flat observation to its non-pixel signals, followed by each image's embedding."""

    autoencoders: list[ImageAutoencoder]
    """The autoencoder of each image."""
    spans: tuple[tuple[int, int], ...] = eqx.field(static=True)
    """The start and stop index of each image in the flat observation."""
    non_pixel_indices: tuple[int, ...] = eqx.field(static=True)
    """The indices of the signals that are not pixels."""

    @staticmethod
    def create(
        layout: ObservationLayout, autoencoders: dict[int, ImageAutoencoder]
    ) -> ImageObservationEncoder:
        """Create the encoder of observations with `layout`.

        Args:
            layout: The layout of the flat observation.
            autoencoders: By ascending start index of their images. Other images are never read.
        """
        spans = tuple((x.start, x.stop) for _, x in layout.images if x.start in autoencoders)
        non_pixel_indices = tuple(np.flatnonzero(~get_pixel_mask(layout)).tolist())
        return ImageObservationEncoder(list(autoencoders.values()), spans, non_pixel_indices)

    def to_json(self) -> dict[str, Any]:
        """Return the keyword arguments of `create_autoencoder_templates`."""
        size = max((autoencoder.size for autoencoder in self.autoencoders), default=0)
        return {"start_indices": [start for start, _ in self.spans], "embedding_size": size}

    def map_signal_values(self, values: Sequence[float] | np.ndarray, fill: float) -> np.ndarray:
        """Map one value per signal to one per output, with `fill` for the embeddings."""
        embedding_values = np.full(sum(autoencoder.size for autoencoder in self.autoencoders), fill)
        return np.concatenate([np.asarray(values)[list(self.non_pixel_indices)], embedding_values])

    def extract_images(self, obs: Array) -> list[Array]:
        """Return the images of a flat observation that are encoded, in their own shapes."""
        pairs = zip(self.autoencoders, self.spans, strict=True)
        return [obs[slice(*span)].reshape(autoencoder.mean.shape) for autoencoder, span in pairs]

    def __call__(self, obs: Array) -> Array:
        """Encode one flat observation."""
        images = self.extract_images(obs)
        embeddings = map(ImageAutoencoder.encode, self.autoencoders, images, strict=True)
        signals = [obs[np.array(self.non_pixel_indices)]] if self.non_pixel_indices else []
        return jnp.concatenate([*signals, *embeddings])

    def encode_batch(self, obs: np.ndarray) -> np.ndarray:
        """Encode any number of flat observations, with one compilation."""
        return apply_in_chunks(_encode_chunk, self, obs)


def _encode_chunk(encoder: ImageObservationEncoder, obs: Array) -> Array:
    return jax.vmap(encoder)(obs)


def create_autoencoder_templates(
    layout: ObservationLayout, start_indices: Sequence[int], embedding_size: int
) -> dict[int, ImageAutoencoder]:
    """Return an untrained autoencoder for the image at each of `start_indices`, by that index."""
    rng = np.random.default_rng(0)
    return {
        span.start: ImageAutoencoder.create(np.zeros(image.output_shape), embedding_size, rng)
        for image, span in layout.images
        if span.start in start_indices
    }


def get_pixel_mask(layout: ObservationLayout) -> np.ndarray:
    """Return True for each signal that is part of an image."""
    mask = np.zeros(len(layout.names), bool)
    for _, span in layout.images:
        mask[span] = True
    return mask
