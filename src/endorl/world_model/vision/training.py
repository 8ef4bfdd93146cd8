"""Training of a denoising autoencoder, with pixel errors weighted by the rarity of an intensity."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Scalar

from endorl.core.errors import DivergedError
from endorl.core.image_preprocessing import ImageConfig, ImagePreprocessor
from endorl.core.protocols import PyTree
from endorl.core.trajectory import Array
from endorl.networks.image_autoencoder import PIXEL_SCALE, ImageAutoencoder
from endorl.world_model.optimization import compute_learning_rate_scales
from endorl.world_model.vision.augmentation import apply_corruption, sample_corruptions

BATCH_SIZE = 32
LEARNING_RATE = 1.5e-3
# Relative to an embedding of unit scale. The noise gives similar frames similar embeddings.
EMBEDDING_NOISE_STD = 0.2
STATISTICS_SAMPLE_SIZE = 512
MAX_EPOCHS, MIN_UPDATES = 12, 300
INTENSITY_BINS = 16
# An intensity bin of at least this frequency has weight 1, and rarer ones have more.
REFERENCE_FREQUENCY, MAX_WEIGHT = 0.05, 30.0
UPDATES_PER_ITERATION = 50
OPTIMIZER = optax.scale_by_adam(b2=0.99)

FrameLoader = Callable[[np.ndarray], np.ndarray]
"""Returns the uint8 frames at the given indices."""


class _Batch(NamedTuple):
    frames: Array
    corruptions: Array | None
    embedding_noise: Array
    learning_rate: Array


class AutoencoderState(NamedTuple):
    """An autoencoder in training."""

    model: ImageAutoencoder
    optimizer_state: optax.ScaleByAdamState

    @staticmethod
    def create(model: ImageAutoencoder) -> AutoencoderState:
        """Move `model` to the device and initialize the optimizer."""
        return AutoencoderState(jax.device_put(model), OPTIMIZER.init(model))


class AutoencoderTrainer:
    """Trains an autoencoder to reconstruct frames from a noisy embedding, in resumable increments.

    Args:
        load_frames: Returns preprocessed frames.
        frame_count: The number of frames available.
        preprocessor: The crop and mask of the frames, which corruptions get too.
        config: The embedding size, the maximum number of updates and the corruption strength.
        rng: Samples the initial weights, the batches and the noise. Only the constructor draws
            from it, so a checkpoint needs no generator.
        initial: An autoencoder to continue training, instead of a new one.
    """

    def __init__(
        self,
        load_frames: FrameLoader,
        frame_count: int,
        preprocessor: ImagePreprocessor,
        config: ImageConfig,
        rng: np.random.Generator,
        initial: ImageAutoencoder | None = None,
    ) -> None:
        sample = load_frames(rng.integers(frame_count, size=STATISTICS_SAMPLE_SIZE))
        model = initial or ImageAutoencoder.create(sample.mean(axis=0), config.code, rng)
        updates = min(config.updates, max(MIN_UPDATES, MAX_EPOCHS * frame_count // BATCH_SIZE))
        pool = sample_corruptions(preprocessor, config, updates, rng) if config.denoise else None
        self.initial_model, self._load_frames, self._corruptions = model, load_frames, pool
        self._intensity_weights = jax.device_put(_compute_intensity_weights(sample))
        progress = np.arange(1, updates + 1) / updates
        # With indices in place of the frames and the corruptions.
        self._batches = [
            _Batch(
                rng.integers(frame_count, size=BATCH_SIZE),
                None if pool is None else rng.integers(len(pool), size=BATCH_SIZE),
                rng.standard_normal((BATCH_SIZE, model.size), np.float32),
                np.float32(LEARNING_RATE * scale),
            )
            for scale in compute_learning_rate_scales(progress)
        ]

    def is_finished(self, state: AutoencoderState) -> bool:
        """Return whether `state` has had all its updates."""
        return int(state.optimizer_state.count) >= len(self._batches)

    def run_iteration(self, state: AutoencoderState) -> tuple[AutoencoderState, float]:
        """Take up to `UPDATES_PER_ITERATION` updates. Return the state and their mean loss.

        The optimizer's buffers in `state` are donated.

        Raises:
            DivergedError: That loss is not finite.
        """
        start, losses = int(state.optimizer_state.count), []
        for batch in self._batches[start : start + UPDATES_PER_ITERATION]:
            pool, frames = self._corruptions, self._load_frames(batch.frames)
            corruptions = None if pool is None else pool[batch.corruptions]
            loaded = batch._replace(frames=frames, corruptions=corruptions)
            state, loss = _update_autoencoder(*state, loaded, self._intensity_weights)
            losses.append(float(loss))
        if not np.isfinite(mean_loss := float(np.mean(losses))):
            raise DivergedError(
                f"The image autoencoder diverged: its loss is {mean_loss}. Try another --seed."
            )
        return state, mean_loss

    def train_model(self) -> ImageAutoencoder:
        """Take all the updates, and return the trained autoencoder."""
        state = AutoencoderState.create(self.initial_model)
        while not self.is_finished(state):
            state, _ = self.run_iteration(state)
        return state.model


def _compute_intensity_weights(frames: np.ndarray) -> np.ndarray:
    """Return a weight per channel and intensity bin. An unweighted loss ignores small objects."""
    bins = (frames // (256 // INTENSITY_BINS)).reshape(-1, frames.shape[-1])
    frequencies = np.array([np.bincount(x, minlength=INTENSITY_BINS) for x in bins.T]) / len(bins)
    weights = np.sqrt(REFERENCE_FREQUENCY / (frequencies + 1e-9))
    return weights.clip(1, MAX_WEIGHT).astype(np.float32)


def _compute_loss(model: ImageAutoencoder, batch: _Batch, intensity_weights: Array) -> Scalar:
    frames = batch.frames.astype(float)
    inputs = frames if batch.corruptions is None else apply_corruption(batch.corruptions, frames)
    embeddings = jax.vmap(model.encode)(inputs)
    noisy_embeddings = embeddings + EMBEDDING_NOISE_STD * batch.embedding_noise
    errors = (jax.vmap(model.decode)(noisy_embeddings) - frames) / PIXEL_SCALE
    channels, bins = jnp.arange(len(intensity_weights)), batch.frames // (256 // INTENSITY_BINS)
    pixel_weights = intensity_weights[channels, bins].max(axis=-1, keepdims=True)
    return jnp.mean(pixel_weights * errors**2) + 0.01 * (jnp.mean(embeddings**2) - 1) ** 2


@partial(jax.jit, donate_argnums=1)
def _update_autoencoder(
    model: ImageAutoencoder, optimizer_state: PyTree, batch: _Batch, intensity_weights: Array
) -> tuple[AutoencoderState, Scalar]:
    loss, gradient = jax.value_and_grad(_compute_loss)(model, batch, intensity_weights)
    directions, optimizer_state = OPTIMIZER.update(gradient, optimizer_state)
    updates = jax.tree.map(lambda direction: -batch.learning_rate * direction, directions)
    return AutoencoderState(eqx.apply_updates(model, updates), optimizer_state), loss
