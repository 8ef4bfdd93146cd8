"""The trainer of `fit`, whose budget is in gradient steps."""

from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from endorl.adapters.factory import apply_stored_layout
from endorl.config import FitConfig
from endorl.core.errors import UsageError
from endorl.core.protocols import Arrays, Env, IterationResult
from endorl.core.trajectory import Trajectory, merge_rollouts
from endorl.datasets.dataset import OfflineDataset
from endorl.datasets.load import is_offline_source
from endorl.discovery.observational.pipeline import find_excitation_warnings
from endorl.storage.files import read_arrays
from endorl.storage.run_directory import CHECKPOINT_FILE
from endorl.storage.serialization import select_by_prefix, to_arrays
from endorl.training.exploration import record_exploration
from endorl.training.frame_buffer import FrameBuffer
from endorl.training.log_discovery import load_offline_dataset
from endorl.world_model.fitting import DatasetSpec, FitState, WorldModelFitter
from endorl.world_model.world_model import WorldModel

MAX_DATASET_VALUES = 16_000_000
"""Without `max_rows`, a larger dataset is subsampled to this many input values."""


def create_world_model_fitter(
    source: Any,
    config: FitConfig,
    output_directory: Path | None,
    report_progress: Callable[[IterationResult], None],
) -> WorldModelFitter:
    """Return a fitter on an offline dataset, on a checkpoint's steps or on new random steps.

    Args:
        source: An environment, a data frame, a table's file or a Minari dataset.
        config: The fit's settings.
        output_directory: Where to look for a checkpoint, or None.
        report_progress: Called after each rollout of random actions.
    """
    stored_model = None
    if output_directory is not None and (output_directory / CHECKPOINT_FILE).exists():
        arrays, fields = read_arrays(output_directory / CHECKPOINT_FILE)
        stored_model = WorldModel.restore(arrays, fields["model"])
    if is_offline_source(source):
        if stored_model is None or stored_model.notes.summary:
            return _create_dataset_fitter(load_offline_dataset(source, config), config)
        # Without a summary, the table was read by other rules, so continue with the stored rows.
        layouts = stored_model.observations, stored_model.actions, stored_model.action_names
        spec = DatasetSpec(*layouts, stored_model.normalizer.signals.get_signal_gains())
        return WorldModelFitter(config.model, spec, _restore_recording(arrays), config.seed)
    config.check_no_table_settings(str(source))
    with closing(config.open_env(source)) as env:
        DatasetSpec.from_env(env).check_size(config.steps)
        if stored_model is None:
            return _create_exploration_fitter(env, config, report_progress)
        apply_stored_layout(env, stored_model.observations, "The checkpoint")
        spec = DatasetSpec.from_env(env)._replace(
            image_encoder=stored_model.image_encoder, segment=stored_model.segment
        )
        return WorldModelFitter(config.model, spec, _restore_recording(arrays), config.seed)


def _create_exploration_fitter(
    env: Env, config: FitConfig, report_progress: Callable[[IterationResult], None]
) -> WorldModelFitter:
    with closing(FrameBuffer(env.observations, None)) as frame_buffer:
        rollouts = record_exploration(env, config, report_progress, frame_buffer)
        recording, spec = merge_rollouts(rollouts), DatasetSpec.from_env(env)
        rng = np.random.default_rng(config.seed)
        trainers = frame_buffer.create_autoencoder_trainers(
            recording, spec.gains, config.image, rng
        )
        autoencoders = {start: trainer.train_model() for start, trainer in trainers.items()}
        image_encoder = frame_buffer.create_image_encoder(autoencoders)
        segment = frame_buffer.extract_segment(rollouts)
        spec = spec._replace(image_encoder=image_encoder, segment=segment)
        recording = frame_buffer.embed_frames(recording, image_encoder)
        return WorldModelFitter(config.model, spec, recording, config.seed)


def _create_dataset_fitter(dataset: OfflineDataset, config: FitConfig) -> WorldModelFitter:
    dataset = dataset.subsample_rows(
        config.max_rows or MAX_DATASET_VALUES // dataset.observations.feature_count
    )
    recording = dataset.to_trajectory()
    recording = recording._replace(reward=recording.reward.astype(np.float32))
    metadata = dataset.notes.add_warnings(*find_excitation_warnings(dataset))
    gains = np.ones(len(dataset.observations.names))
    spec = DatasetSpec(dataset.observations, dataset.actions, dataset.action_names, gains, metadata)
    return WorldModelFitter(config.model, spec, recording, config.seed)


def _restore_recording(arrays: Arrays) -> Trajectory:
    return Trajectory(**select_by_prefix("recording", arrays))


class WorldModelTrainer:
    """The `Trainer` that runs a `WorldModelFitter`.

    Raises:
        UsageError: The fitter's data has a constant reward and no termination.
    """

    def __init__(self, fitter: WorldModelFitter) -> None:
        self._fitter, recording = fitter, fitter.recording
        self._step_count = int(recording.valid.sum())
        fitter.spec.check_size(self._step_count)
        if not (np.ptp(recording.reward[recording.valid]) or recording.terminated.any()):
            raise UsageError(
                f"There is nothing to learn from: in {self._step_count:,} steps the reward never "
                "varied and no episode terminated, so no state can be shown to matter. Check "
                "--reward and --terminated, or record steps that reach the goal."
            )

    def init(self) -> FitState:
        """Return the state before the first gradient step."""
        return self._fitter.init()

    def run_iteration(self, state: FitState) -> tuple[FitState, IterationResult]:
        """Take one batch of gradient steps."""
        state, losses = self._fitter.run_iteration(state)
        metrics = {"step": self._step_count, "update": state.updates} | losses
        return state, self._build_result(state, metrics)

    def get_result(self, state: FitState) -> WorldModel:
        """Return the world model as fitted so far."""
        return state.model

    def snapshot(self, state: FitState) -> tuple[Arrays, dict[str, Any]]:
        """Return the arrays and the JSON fields of a checkpoint, which includes the data."""
        arrays, fields = state.snapshot()
        return arrays | to_arrays("recording", self._fitter.recording), fields

    def restore(self, arrays: Arrays, fields: dict[str, Any]) -> tuple[FitState, IterationResult]:
        """Return the state that `snapshot` stored, and its progress.

        Raises:
            UsageError: The checkpoint's data differs from the fitter's.
        """
        pairs = zip(_restore_recording(arrays), self._fitter.recording, strict=True)
        if not all(np.array_equal(*pair, equal_nan=True) for pair in pairs):
            raise UsageError(
                "Cannot resume: this fit was started on other rows than those of this dataset. "
                "Use the original dataset or a new --out."
            )
        state = FitState.restore(arrays, fields)
        return state, self._build_result(state, {})

    def _build_result(self, state: FitState, metrics: dict[str, float]) -> IterationResult:
        return IterationResult(state.updates, metrics, state.updates >= self._fitter.total_updates)
