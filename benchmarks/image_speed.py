"""Frames per second in training the image autoencoder, against PyTorch. Needs `.[peers]`."""

import time
from functools import partial
from itertools import pairwise

import numpy as np
from harness import compare_throughput

from endorl.core.image_preprocessing import ImageConfig, ImagePreprocessor
from endorl.networks.image_autoencoder import CONV_CHANNELS, DENSE_UNITS, PATCH_SIZES
from endorl.training.jax_setup import configure_jax
from endorl.world_model.vision.training import BATCH_SIZE, EMBEDDING_NOISE_STD, AutoencoderTrainer

IMAGE_SIZE, EMBEDDING_SIZE, UPDATES, WARMUP_UPDATES = 64, 32, 200, 20


def generate_frames(seed):
    """Return uniformly random RGB frames."""
    shape = 2_048, IMAGE_SIZE, IMAGE_SIZE, 3
    return np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)


def compute_frame_rate(timestamps):
    """Return the frames per second after the warm-up, from one timestamp for each batch."""
    timestamps = timestamps[WARMUP_UPDATES:]
    return BATCH_SIZE * (len(timestamps) - 1) / (timestamps[-1] - timestamps[0])


def measure_endorl(seed):
    """Return the frame rate of `AutoencoderTrainer`."""
    configure_jax()
    frames, timestamps = generate_frames(seed), []
    config = ImageConfig(code=EMBEDDING_SIZE, updates=UPDATES)

    def load_frames(indices):
        timestamps.append(time.perf_counter())
        return frames[indices]

    preprocessor = ImagePreprocessor.from_config("obs", frames.shape[1:], 255, config)
    AutoencoderTrainer(
        load_frames, len(frames), preprocessor, config, np.random.default_rng(seed)
    ).train_model()
    return compute_frame_rate(timestamps)


def build_endorl_layers(nn):
    """Return the encoder and decoder layers of endorl's autoencoder, in PyTorch."""
    feature_shape = CONV_CHANNELS[-1], *[IMAGE_SIZE // int(np.prod(PATCH_SIZES))] * 2
    feature_count = int(np.prod(feature_shape))
    layers = list(zip(PATCH_SIZES, pairwise((3, *CONV_CHANNELS)), strict=True))
    convolutions, deconvolutions = [], []
    for size, (inputs, outputs) in layers:
        convolutions += [nn.Conv2d(inputs, outputs, size, size), nn.ReLU()]
    for size, (outputs, inputs) in reversed(layers):
        deconvolutions += [nn.ReLU(), nn.ConvTranspose2d(inputs, outputs, size, size)]
    encoder = [
        *convolutions,
        nn.Flatten(),
        nn.Linear(feature_count, DENSE_UNITS),
        nn.ReLU(),
        nn.Linear(DENSE_UNITS, EMBEDDING_SIZE),
    ]
    decoder = [
        nn.Linear(EMBEDDING_SIZE, DENSE_UNITS),
        nn.ReLU(),
        nn.Linear(DENSE_UNITS, feature_count),
        nn.Unflatten(1, feature_shape),
        *deconvolutions,
    ]
    return encoder, decoder


def build_world_models_layers(nn):
    """Return the layers of Ha and Schmidhuber (2018), without their head for the variance."""
    convolutions, deconvolutions = [], []
    for channels in pairwise((3, 32, 64, 128, 256)):
        convolutions += [nn.Conv2d(*channels, 4, 2), nn.ReLU()]
    for channels, size in zip(pairwise((1024, 128, 64, 32, 3)), (5, 5, 6, 6), strict=True):
        deconvolutions += [nn.ConvTranspose2d(*channels, size, 2), nn.ReLU()]
    encoder = [*convolutions, nn.Flatten(), nn.Linear(1024, EMBEDDING_SIZE)]
    decoder = [nn.Linear(EMBEDDING_SIZE, 1024), nn.Unflatten(1, (1024, 1, 1)), *deconvolutions[:-1]]
    return encoder, decoder


def measure_pytorch(build_layers, updates, format_name, seed):
    """Return PyTorch's frame rate. Its loss is unweighted, which costs less than endorl's."""
    import torch

    memory_format = getattr(torch, format_name)
    encoder, decoder = (torch.nn.Sequential(*layers) for layers in build_layers(torch.nn))
    model = torch.nn.ModuleList([encoder, decoder]).to(memory_format=memory_format)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    frames, timestamps = torch.from_numpy(generate_frames(seed)), []
    for _ in range(updates):
        timestamps.append(time.perf_counter())
        batch = frames[torch.randint(len(frames), (BATCH_SIZE,))].permute(0, 3, 1, 2) / 255
        batch = batch.contiguous(memory_format=memory_format)
        embeddings = encoder(batch)
        reconstructions = decoder(embeddings + EMBEDDING_NOISE_STD * torch.randn_like(embeddings))
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(reconstructions, batch).backward()
        optimizer.step()
    return compute_frame_rate(timestamps)


PEER_BENCHMARKS = {
    f"PyTorch, {name}, {format_name}": partial(measure_pytorch, build_layers, updates, format_name)
    for name, build_layers, updates in [
        ("the same layers", build_endorl_layers, UPDATES),
        ("the World Models VAE", build_world_models_layers, 2 * WARMUP_UPDATES),
    ]
    for format_name in ("contiguous_format", "channels_last")
}

if __name__ == "__main__":
    compare_throughput(PEER_BENCHMARKS, {"endorl": measure_endorl})
