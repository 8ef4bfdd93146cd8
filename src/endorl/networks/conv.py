"""Convolution by im2col and a matrix product, and a convolutional network for grid observations."""

import math
from dataclasses import dataclass
from itertools import pairwise

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from endorl.core.errors import UsageError
from endorl.core.observations import ObservationLayout
from endorl.networks.mlp import Mlp, MlpFactory, create_numpy_rng, sample_orthogonal

KERNEL_SIZE = 3


def convolve(
    grid: Float[Array, "height width inputs"],
    kernel: Float[Array, "size size inputs outputs"],
    *,
    strided: bool = False,
) -> Float[Array, "rows columns outputs"]:
    """Convolve without padding. The stride is the kernel size if `strided`, and otherwise 1.

    The gradients of XLA's own convolution are ten times slower on CPUs.
    """
    size = len(kernel)
    if strided:
        rows, columns = (extent // size for extent in grid.shape[:2])
        patches = grid.reshape(rows, size, columns, -1).swapaxes(1, 2).reshape(rows, columns, -1)
    else:
        rows, columns = (extent - size + 1 for extent in grid.shape[:2])
        shifted = [grid[y : y + rows, x : x + columns] for y, x in np.ndindex(size, size)]
        patches = jnp.concatenate(shifted, axis=-1)
    return patches @ kernel.reshape(-1, kernel.shape[-1])


def convolve_transposed(
    grid: Float[Array, "rows columns inputs"], kernel: Float[Array, "inputs size size outputs"]
) -> Float[Array, "height width outputs"]:
    """Apply a transposed convolution whose stride is the kernel size: each cell becomes a patch."""
    (rows, columns, input_channels), size = grid.shape, kernel.shape[1]
    patches = convolve(grid, kernel.reshape(1, 1, input_channels, -1), strided=True)
    pixel_rows = patches.reshape(rows, columns, size, -1).swapaxes(1, 2)
    return pixel_rows.reshape(rows * size, columns * size, -1)


class ConvNet(eqx.Module):
    """ReLU convolutions followed by an MLP."""

    kernels: list[Float[Array, "size size inputs outputs"]]
    biases: list[Float[Array, " outputs"]]
    dense: Mlp
    shape: tuple[int, ...] = eqx.field(static=True)
    """The input grid's (height, width, channels)."""
    strided: bool = eqx.field(static=True, default=False)
    """Each stride equals the kernel size, and the grid is zero-padded to a multiple of them."""

    def __call__(self, features: Float[Array, " features"]) -> Float[Array, " outputs"]:
        """Apply the network. Features before the flattened grid bypass the convolutions."""
        extra_features, flat_grid = jnp.split(features, [len(features) - math.prod(self.shape)])
        grid = flat_grid.reshape(self.shape)
        if self.strided:
            for axis in (0, 1):
                if padding := -grid.shape[axis] % math.prod(map(len, self.kernels)):
                    padding_shape = (*grid.shape[:axis], padding, *grid.shape[axis + 1 :])
                    grid = jnp.concatenate([grid, jnp.zeros(padding_shape)], axis=axis)
        for kernel, bias in zip(self.kernels, self.biases, strict=True):
            grid = jax.nn.relu(convolve(grid, kernel, strided=self.strided) + bias)
        return self.dense(jnp.concatenate([extra_features, grid.ravel()]))


@dataclass(frozen=True)
class ConvFactory:
    """A `NetworkFactory` of `ConvNet`s with orthogonal weights."""

    shape: tuple[int, ...]
    channels: tuple[int, ...]
    hidden_sizes: tuple[int, ...]
    patch_sizes: tuple[int, ...] = ()
    """The kernel size and stride of each layer. If empty, kernels are 3 × 3 with stride 1."""

    @staticmethod
    def from_layout(
        observations: ObservationLayout, channels: tuple[int, ...], hidden_sizes: tuple[int, ...]
    ) -> ConvFactory:
        """Create a factory of networks with 3 × 3 convolutions over the whole observation.

        Raises:
            UsageError: The observation is not one channels-last grid, or is too small.
        """
        shapes = [part.output_shape for part in observations.parts]
        if len(shapes) > 1 or len(shapes[0]) not in (2, 3) or any(observations.levels):
            raise UsageError(
                "ppo.channels needs an observation that is one Box of height × width × channels; "
                f"got the shape {' and '.join(map(str, shapes))}. Leave ppo.channels empty."
            )
        height, width, input_channels = (*shapes[0], 1)[:3]
        if height < width == input_channels:
            raise UsageError(
                f"The observation's shape {shapes[0]} seems to have its channels first. Move them "
                "to the last axis with gymnasium.wrappers.TransformObservation."
            )
        if min(height, width) <= (KERNEL_SIZE - 1) * len(channels):
            raise UsageError(
                f"A {height} × {width} grid is too small for {len(channels)} convolutions of "
                f"{KERNEL_SIZE} × {KERNEL_SIZE}. Shorten ppo.channels={list(channels)}."
            )
        return ConvFactory((height, width, input_channels), channels, hidden_sizes)

    @property
    def feature_map_shape(self) -> tuple[int, ...]:
        """The output shape of the last convolution."""
        border = 0 if self.patch_sizes else (KERNEL_SIZE - 1) * len(self.channels)
        stride = math.prod(self.patch_sizes)
        rows, columns = (math.ceil((extent - border) / stride) for extent in self.shape[:2])
        return rows, columns, self.channels[-1]

    def __call__(self, input_size: int, output_size: int, key: PRNGKeyArray) -> ConvNet:
        """Initialise a network. `input_size` counts the grid and any features before it."""
        rng = create_numpy_rng(key).spawn(1)[0]
        kernel_sizes = self.patch_sizes or (KERNEL_SIZE,) * len(self.channels)
        layers = zip(kernel_sizes, pairwise([self.shape[2], *self.channels]), strict=True)
        kernels = [
            2**0.5
            * sample_orthogonal(rng, (size**2 * inputs, outputs)).reshape(size, size, -1, outputs)
            for size, (inputs, outputs) in layers
        ]
        biases = [np.zeros(channel_count, np.float32) for channel_count in self.channels]
        dense_inputs = input_size - math.prod(self.shape) + math.prod(self.feature_map_shape)
        dense = MlpFactory(self.hidden_sizes, relu=True)(dense_inputs, output_size, key)
        strided = bool(self.patch_sizes)
        return ConvNet(jax.device_put(kernels), jax.device_put(biases), dense, self.shape, strided)
