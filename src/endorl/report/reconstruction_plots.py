"""Reconstructions, latent traversals and predictions of a world model's first image."""

from io import BytesIO

import equinox as eqx
import jax
import numpy as np
from PIL import Image

from endorl.core.trajectory import Array
from endorl.report.figures import create_figure, render_png
from endorl.storage.run_directory import IMAGE_FILES
from endorl.world_model.world_model import WorldModel

COLUMN_COUNT = 7
TRAVERSAL_VALUES = np.linspace(-2, 2, COLUMN_COUNT)
PREDICTION_HORIZON = 12
GIF_WIDTH, GIF_FRAME_MS = 480, 80


def plot_reconstructions(model: WorldModel) -> dict[str, bytes]:
    """Plot reconstructions, latent traversals and open-loop predictions of the stored episode.

    Args:
        model: A world model, with the episode segment that it stored.

    Returns:
        Three PNGs and one GIF by file name, or nothing for a model without images.
    """
    encoder, segment = model.image_encoder, model.segment
    if not (encoder and encoder.autoencoders and segment and len(segment.obs)):
        return {}
    (rows, actions), is_asr = segment, model.get_view_mask("asr")
    frames = _to_rgb(np.array([encoder.extract_images(row)[0] for row in rows]))
    states = model.infer_episode_states(rows, actions)
    asr_frames = _decode_frames(model, states * is_asr)
    steps = np.linspace(0, len(rows) - 1, COLUMN_COUNT).round().astype(int)
    reconstructions = {
        "frame": frames[steps],
        "from the ASRs": asr_frames[steps],
        "from the rest": _decode_frames(model, states * ~is_asr)[steps],
    }
    middle = len(rows) // 2
    traversals = {}
    for index in np.flatnonzero(is_asr):
        is_varied = np.arange(len(is_asr)) == index
        varied_states = np.where(is_varied, TRAVERSAL_VALUES[:, None], states[middle])
        traversals[f"s{index}"] = _decode_frames(model, varied_states)
    horizon = min(PREDICTION_HORIZON, len(rows) - 1 - middle)
    offsets = np.linspace(0, horizon, COLUMN_COUNT).round().astype(int)
    predicted_states = _predict_states(model, states[middle], actions[middle:])[offsets]
    predicted_frames = _decode_frames(model, predicted_states)
    predictions = {"real": frames[middle + offsets], "imagined": predicted_frames}
    is_wide = frames.shape[2] >= 2 * frames.shape[1]
    images = (
        _plot_image_grid(reconstructions, [f"step {step}" for step in steps]),
        _plot_image_grid(traversals, [f"{value:+.1f}" for value in TRAVERSAL_VALUES]),
        _plot_image_grid(predictions, [f"+{offset}" for offset in offsets]),
        _encode_gif(np.concatenate([frames, asr_frames], axis=1 if is_wide else 2)),
    )
    return dict(zip(IMAGE_FILES, images, strict=True))


def _decode_frames(model: WorldModel, states: np.ndarray) -> np.ndarray:
    assert model.image_encoder is not None
    autoencoder, moments = model.image_encoder.autoencoders[0], model.normalizer.signals.moments
    start = len(model.image_encoder.non_pixel_indices) - len(moments.mean)
    features = np.asarray(_decode_states(model.vae, states.astype(np.float32)))[:, start:]
    embeddings = features * np.asarray(moments.scale)[start:] + np.asarray(moments.mean)[start:]
    return _to_rgb(np.asarray(_decode_embeddings(autoencoder, embeddings[:, : autoencoder.size])))


_decode_states = eqx.filter_jit(lambda vae, states: vae.predict_observation(states))
_decode_embeddings = eqx.filter_jit(lambda autoencoder, x: jax.vmap(autoencoder.decode)(x))


def _predict_states(model: WorldModel, state: Array, actions: np.ndarray) -> np.ndarray:
    """Roll out the mean dynamics from `state` under the recorded `actions`."""

    def advance_state(state: Array, action: Array) -> tuple[Array, Array]:
        transition = model.vae.predict_transition(state, model.normalizer.normalize_action(action))
        return transition.expectation, state[0]

    _, states = jax.lax.scan(advance_state, state[None], actions[: PREDICTION_HORIZON + 1, None])
    return np.asarray(states)


def _to_rgb(frames: np.ndarray) -> np.ndarray:
    """Return the newest frame of each frame stack as uint8 RGB."""
    newest = frames[..., -3:] if frames.shape[-1] % 3 == 0 else frames[..., -1:].repeat(3, axis=-1)
    return newest.clip(0, 255).astype(np.uint8)


def _plot_image_grid(rows: dict[str, np.ndarray], column_labels: list[str]) -> bytes:
    padding = [(0, 0), (0, 0), (1, 1), (1, 1), (0, 0)]
    tiles = np.pad(np.array(list(rows.values())), padding, constant_values=255)
    height, width = tiles.shape[2:4]
    grid_inches = min(11.0, 1.2 * COLUMN_COUNT * width / height)
    size = grid_inches + 1.3, 0.4 + grid_inches * len(rows) * height / (COLUMN_COUNT * width)
    figure, axes = create_figure(*size)
    grid, extent = np.vstack([np.hstack(row) for row in tiles]), (0, COLUMN_COUNT, len(rows), 0)
    axes.imshow(grid, extent=extent, aspect="auto", interpolation="nearest")
    axes.set_xticks(np.arange(COLUMN_COUNT) + 0.5, column_labels)
    axes.set_yticks(np.arange(len(rows)) + 0.5, list(rows))
    axes.tick_params(length=0, labeltop=True, labelbottom=False)
    axes.set_frame_on(False)
    return render_png(figure)


def _encode_gif(frames: np.ndarray) -> bytes:
    zoom, gif = max(1, GIF_WIDTH // frames.shape[2]), BytesIO()
    first, *rest = (Image.fromarray(x.repeat(zoom, 0).repeat(zoom, 1)).quantize(64) for x in frames)
    first.save(gif, "GIF", save_all=True, append_images=rest, duration=GIF_FRAME_MS, loop=0)
    return gif.getvalue()
