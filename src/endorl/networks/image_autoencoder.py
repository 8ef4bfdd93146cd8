"""A convolutional autoencoder of one image."""

import math
from itertools import pairwise

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float

from endorl.core.image_preprocessing import MAX_PIXEL_VALUE
from endorl.core.trajectory import Array
from endorl.networks.conv import ConvFactory, ConvNet, convolve_transposed
from endorl.networks.mlp import Mlp, sample_key

PATCH_SIZES = (4, 2)
CONV_CHANNELS = (24, 48)
DENSE_UNITS = 256
# The typical magnitude of a pixel after subtracting the mean image.
PIXEL_SCALE = MAX_PIXEL_VALUE / 4
# Cancels the 0.01 gain of a policy's output layer, which would leave only noise in the embedding.
EMBEDDING_GAIN = 100.0

Image = Float[Array, "rows columns channels"]
Embedding = Float[Array, " embedding"]


class ImageAutoencoder(eqx.Module):
    """An autoencoder of images with pixel values from 0 to 255."""

    mean: Image
    """The mean image, which is not trained."""
    encoder: ConvNet
    decoder: Mlp
    """The dense layers of the decoder. `kernels` and `biases` are its transposed convolutions."""
    kernels: list[Array]
    biases: list[Array]
    feature_map_shape: tuple[int, ...] = eqx.field(static=True)

    @staticmethod
    def create(mean: np.ndarray, embedding_size: int, rng: np.random.Generator) -> ImageAutoencoder:
        """Initialise an autoencoder for images whose mean image is `mean`."""

        def sample_weights(*shape: int) -> np.ndarray:
            return rng.standard_normal(shape, np.float32) / shape[0] ** 0.5

        factory = ConvFactory(mean.shape, CONV_CHANNELS, (DENSE_UNITS,), PATCH_SIZES)
        encoder = factory(mean.size, embedding_size, sample_key(rng))
        encoder.dense.weights[-1] *= EMBEDDING_GAIN
        map_size = math.prod(factory.feature_map_shape)
        weights = [sample_weights(*x) for x in pairwise((embedding_size, DENSE_UNITS, map_size))]
        biases = [np.zeros(size, np.float32) for size in (DENSE_UNITS, map_size)]
        # The decoder mirrors the encoder.
        channels = pairwise((*CONV_CHANNELS[::-1], mean.shape[2]))
        layers = list(zip(PATCH_SIZES[::-1], channels, strict=True))
        return ImageAutoencoder(
            mean.astype(np.float32),
            encoder,
            Mlp(weights, biases, relu=True),
            [sample_weights(inputs, size, size, outputs) for size, (inputs, outputs) in layers],
            [np.zeros(outputs, np.float32) for _, (_, outputs) in layers],
            factory.feature_map_shape,
        )

    @property
    def size(self) -> int:
        """The embedding size."""
        return len(self.decoder.weights[0])

    def encode(self, image: Image) -> Embedding:
        """Return the embedding of one image."""
        return self.encoder(((image - jax.lax.stop_gradient(self.mean)) / PIXEL_SCALE).ravel())

    def decode(self, embedding: Embedding) -> Image:
        """Reconstruct one image from its embedding."""
        grid = self.decoder(embedding).reshape(self.feature_map_shape)
        for kernel, bias in zip(self.kernels, self.biases, strict=True):
            grid = convolve_transposed(jax.nn.relu(grid), kernel) + bias
        rows, columns, _ = self.mean.shape
        return jax.lax.stop_gradient(self.mean) + PIXEL_SCALE * grid[:rows, :columns]
