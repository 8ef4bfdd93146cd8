"""Trajectories whose frames are on disk.

In such a compact trajectory, an observation holds its non-pixel signals and then a frame index.
"""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from endorl.core.image_preprocessing import ImageConfig
from endorl.core.observations import ObservationLayout
from endorl.core.trajectory import Trajectory, merge_rollouts
from endorl.maths.chunks import CHUNK_SIZE
from endorl.networks.image_autoencoder import ImageAutoencoder
from endorl.storage.frame_store import FrameStore
from endorl.storage.run_directory import FRAMES_FILE
from endorl.world_model.vision.image_encoder import ImageObservationEncoder, get_pixel_mask
from endorl.world_model.vision.training import AutoencoderTrainer
from endorl.world_model.world_model import EpisodeSegment

MAX_SEGMENT_STEPS = 100
"""The maximum length of the episode segment that a report reconstructs."""


class FrameBuffer:
    """Moves the frames of trajectories to a file. Without images, trajectories stay unchanged.

    Args:
        layout: The layout of the flat observations.
        directory: The run directory, or None for a temporary file.
    """

    def __init__(self, layout: ObservationLayout, directory: Path | None) -> None:
        self._layout, self._is_pixel = layout, get_pixel_mask(layout)
        path, frame_size = directory and directory / FRAMES_FILE, int(self._is_pixel.sum())
        self._file = FrameStore(path, frame_size) if layout.images else None

    def store_rollout(self, trajectory: Trajectory, retained: Sequence[Trajectory]) -> Trajectory:
        """Write the frames of `trajectory`, and return its compact form.

        They go after the frames of the compact trajectories `retained`, which a checkpoint may
        refer to. Any later frames are overwritten.
        """
        if self._file is None:
            return trajectory
        start = max((int(other.obs[..., -1].max()) + 1 for other in retained), default=0)
        obs, first = trajectory.obs, trajectory.first
        self._file.write_frames(start, obs.compress(self._is_pixel, axis=-1))
        indices = start + np.arange(first.size, dtype=np.float32).reshape(first.shape)
        return trajectory._replace(obs=np.dstack([obs[..., ~self._is_pixel], indices]))

    def load_rollout(self, compact: Trajectory) -> Trajectory:
        """Return the trajectory `compact` with its frames read back."""
        return compact._replace(obs=self._load_observations(compact.obs))

    def _load_observations(self, compact_obs: np.ndarray) -> np.ndarray:
        if self._file is None:
            return compact_obs
        flat = compact_obs.reshape(-1, compact_obs.shape[-1])
        obs = np.hstack([flat[:, :-1], self._file.read_frames(flat[:, -1].astype(int))])
        layout_order = np.argsort(np.argsort(self._is_pixel, kind="stable"))
        return obs.take(layout_order, axis=1).reshape(*compact_obs.shape[:-1], -1)

    def extract_segment(self, rollouts: Sequence[Trajectory]) -> EpisodeSegment | None:
        """Return the end of the longest episode in compact `rollouts`, or None without images."""
        if self._file is None:
            return None
        compact = merge_rollouts(rollouts)
        boundaries = np.append(np.flatnonzero(compact.first[:, 0]), len(compact.first))
        longest = np.diff(boundaries).argmax()
        end = boundaries[longest + 1] - 1
        steps = slice(max(boundaries[longest], end - MAX_SEGMENT_STEPS), end)
        obs = self._load_observations(compact.obs[steps, 0])
        return EpisodeSegment(obs, compact.action[steps, 0].astype(np.float32))

    def embed_frames(
        self, compact: Trajectory, encoder: ImageObservationEncoder | None
    ) -> Trajectory:
        """Replace the frame indices by embeddings, in a trajectory with a batch size of one."""
        if encoder is None:
            return compact
        chunks = np.split(compact.obs[:, 0], range(CHUNK_SIZE, len(compact.obs), CHUNK_SIZE))
        outputs = [encoder.encode_batch(self._load_observations(chunk)) for chunk in chunks]
        return compact._replace(obs=np.concatenate(outputs)[:, None])

    def create_autoencoder_trainers(
        self,
        compact: Trajectory,
        gains: np.ndarray,
        config: ImageConfig,
        rng: np.random.Generator,
        initial: ImageObservationEncoder | None = None,
    ) -> dict[int, AutoencoderTrainer]:
        """Return a trainer for each image whose gain is not zero, by the image's start index.

        Args:
            compact: The trajectory whose frames are the training set.
            gains: The multiplier of each signal.
            config: The settings of each autoencoder.
            rng: Samples the initial weights, the batches and the noise.
            initial: An encoder to continue training, instead of a new one.
        """
        if (file := self._file) is None:
            return {}
        frame_indices, trainers = compact.obs[:-1, :, -1][compact.valid].astype(int), {}

        def load_frames(span: slice, shape: tuple[int, ...], indices: np.ndarray) -> np.ndarray:
            start, stop = (self._is_pixel[:index].sum() for index in (span.start, span.stop))
            return file.read_frames(frame_indices[indices])[:, start:stop].reshape(-1, *shape)

        images = [(image, span) for image, span in self._layout.images if gains[span.start]]
        for index, (preprocessor, span) in enumerate(images):
            loader = partial(load_frames, span, preprocessor.output_shape)
            previous = initial.autoencoders[index] if initial else None
            trainers[span.start] = AutoencoderTrainer(
                loader, len(frame_indices), preprocessor, config, rng, previous
            )
        return trainers

    def create_image_encoder(
        self, autoencoders: dict[int, ImageAutoencoder]
    ) -> ImageObservationEncoder | None:
        """Return the encoder with `autoencoders`, by start index, or None without images."""
        if self._file is None:
            return None
        return ImageObservationEncoder.create(self._layout, autoencoders)

    def close(self) -> None:
        """Close the frame file."""
        if self._file is not None:
            self._file.close()
