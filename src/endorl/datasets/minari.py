"""Read and write Minari datasets."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

import numpy as np

from endorl.core.actions import ActionLayout
from endorl.core.errors import StorageError, UsageError, import_extra
from endorl.core.memory import check_memory_limit
from endorl.core.observations import ObservationLayout
from endorl.core.trajectory import Trajectory
from endorl.datasets.dataset import OfflineDataset
from endorl.datasets.load import MINARI_METADATA_FILE, find_minari_directory, get_minari_root
from endorl.datasets.metadata import DatasetMetadata
from endorl.storage.files import make_write_error

DATASET_ID = re.compile(r"([-\w]{2,}/)*[-\w]+-v\d+")
BYTES_PER_VALUE = 12


def _import_minari(module: str = "minari") -> Any:
    for dependency in ("h5py", "PIL"):
        import_extra(dependency, extra="minari", feature="A Minari dataset")
    return import_extra(module, extra="minari", feature="A Minari dataset")


def read_minari_dataset(source: Any) -> OfflineDataset:
    """Read a Minari dataset, given as an object, an id or a path.

    Raises:
        UsageError: If it is unreadable or empty, has images, or stores no spaces.
    """
    minari, directory = _import_minari(), find_minari_directory(source)
    try:
        if directory is None:
            return _convert_dataset(source)
        metadata = json.loads((directory / MINARI_METADATA_FILE).read_bytes())
        # Without its spaces, Minari would import and run whatever environment the dataset names.
        if not {"observation_space", "action_space"} <= set(metadata):
            raise UsageError(f"{source} stores no spaces. Save it again with a recent Minari.")
        return _convert_dataset(minari.MinariDataset(directory))
    except UsageError:
        raise
    except (OSError, ValueError, KeyError, AssertionError, ImportError) as error:
        raise UsageError(f"Cannot read {source} as a Minari dataset: {error!r}") from error


def _convert_dataset(dataset: Any) -> OfflineDataset:
    layout = ObservationLayout.from_space(dataset.observation_space)
    actions = ActionLayout.from_space(dataset.action_space)
    if layout.has_image or not dataset.total_steps:
        raise UsageError(
            "A Minari dataset must have at least one step and no images; got "
            f"{dataset.total_steps:,} steps of {dataset.observation_space}."
        )
    byte_count = dataset.total_steps * (len(layout.names) + actions.size) * BYTES_PER_VALUE
    subject = f"A dataset of {dataset.total_steps:,} steps"
    check_memory_limit(byte_count, subject, "Pass fewer of its episodes.")
    episodes = []
    for episode in dataset.iterate_episodes():
        step_count = len(episode.rewards)
        values = layout.flatten(episode.observations, (step_count + 1,))
        layout = layout.with_origin(values[0])
        action = actions.from_env_batch(actions.flatten(episode.actions, (step_count,)))
        # The last row holds only the final observation.
        action = np.vstack([action, np.full(actions.size, np.nan)], dtype=np.float32)
        reward = np.append(np.asarray(episode.rewards, float), np.nan)
        terminated = np.append(episode.terminations, False).astype(bool)
        first = np.arange(step_count + 1) == 0
        episodes.append((layout.to_rows(values), first, action, reward, terminated))
    obs, first, action, reward, terminated = map(np.concatenate, zip(*episodes, strict=True))
    for values in (obs, action, reward):
        values[np.isinf(values)] = np.nan
    summary = f"{dataset.total_steps:,} steps in {len(episodes):,} episodes, from Minari."
    metadata = DatasetMetadata(summary)
    if missing_count := np.isnan(obs).sum():
        metadata = metadata.add_warnings(f"{missing_count:,} values of signals are missing.")
    return OfflineDataset(
        layout, actions, actions.names, True, metadata, obs, first, action, reward, terminated
    )


def resolve_minari_output_directory(name: str) -> Path:
    """Return the directory in which to save the dataset with the id or path `name`.

    Raises:
        StorageError: If that path exists and is not an empty directory.
    """
    _import_minari()
    directory = get_minari_root() / name if DATASET_ID.fullmatch(name) else Path(name)
    if directory.exists() and (directory.is_file() or any(directory.iterdir())):
        raise StorageError(f"{directory} is in use. Choose another --save-dataset.")
    return directory


def write_minari_dataset(
    name: str, trajectory: Trajectory, observations: ObservationLayout, actions: ActionLayout
) -> None:
    """Save a trajectory as a Minari dataset.

    Args:
        name: The dataset id, or a path.
        trajectory: The steps, with a batch size of 1. An unfinished episode is saved as truncated.
        observations: The layout of its observations.
        actions: The layout of its actions.

    Raises:
        StorageError: If the directory is in use or cannot be written.
    """
    collector = _import_minari("minari.data_collector")
    storage_module = _import_minari("minari.dataset.minari_storage")
    obs, first, action, reward, terminated, _ = (x[:, 0] for x in trajectory)
    starts = np.flatnonzero(first)
    episodes = [
        collector.EpisodeBuffer(
            observations=observations.unflatten_rows(obs[start : end + 1]),
            actions=actions.unflatten(actions.to_env(action[start:end])),
            rewards=reward[start:end],
            terminations=terminated[start:end],
            truncations=(np.arange(start, end) == end - 1) & ~terminated[start:end],
            infos={},
        )
        for start, end in zip(starts, np.append(starts[1:], len(first)) - 1, strict=True)
    ]
    directory = resolve_minari_output_directory(name)
    staging_directory = directory / "data.partial"
    try:
        directory.mkdir(parents=True, exist_ok=True)
        storage = storage_module.MinariStorage.new(
            staging_directory.resolve(), observations.to_space(), actions.to_space()
        )
        dataset_id = name if DATASET_ID.fullmatch(name) else "endorl/random-v0"
        metadata = {"dataset_id": dataset_id, "minari_version": _import_minari().__version__}
        storage.update_metadata(metadata | {"algorithm_name": "endorl exploration"})
        storage.update_episodes(episodes)
        staging_directory.rename(directory / "data")
    except OSError as error:
        raise make_write_error(directory, error) from error
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)
