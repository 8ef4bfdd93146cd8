"""Load a table or a Minari dataset, and run discovery on it."""

from typing import Any

from endorl.config import DiscoverConfig, SourceConfig
from endorl.core.errors import UsageError
from endorl.datasets.dataset import OfflineDataset
from endorl.datasets.load import is_minari_dataset
from endorl.datasets.minari import read_minari_dataset
from endorl.datasets.table.config import match_columns
from endorl.discovery.config import DiscoveryConfig
from endorl.discovery.observational.pipeline import discover_logged_signals
from endorl.discovery.observational.reward_alignment import check_reward_row
from endorl.discovery.observational.row_layout import check_row_layout
from endorl.discovery.result import Relevance


def load_offline_dataset(source: Any, config: SourceConfig) -> OfflineDataset:
    """Load a data frame, a table's file or a Minari dataset, and validate a table's row layout.

    Raises:
        UsageError: A setting does not apply to `source`, or a table fails a check.
    """
    if config.save_dataset is not None:
        raise UsageError(
            f"--save-dataset {config.save_dataset} requires an environment; the source is a log."
        )
    if config.names:
        raise UsageError(
            f"--names {' '.join(config.names)} requires an environment; the source is a log."
        )
    if is_minari_dataset(source):
        config.check_no_table_settings("a Minari dataset")
        return read_minari_dataset(source)
    # Imported lazily, since Polars takes a fifth of a second to import.
    from endorl.datasets.table.builder import read_table

    dataset = read_table(source, config)
    if config.check_order:
        # `FitConfig` has no statistical settings of its own.
        thresholds = config if isinstance(config, DiscoveryConfig) else DiscoveryConfig()
        dataset = check_row_layout(dataset, thresholds, is_post_step=config.post_step)
    if config.check_reward and any(column.role == "reward" for column in dataset.notes.columns):
        check_reward_row(dataset, late=config.late_reward)
    return dataset


def discover_from_dataset(dataset: OfflineDataset, config: DiscoverConfig) -> Relevance:
    """Return a verdict on each signal of `dataset`, with the user's overrides applied."""
    names, overrides = dataset.observations.names, {}
    for verdict, patterns in (("keep", config.keep), ("drop", config.drop)):
        overrides[verdict] = [name for x in patterns for name in match_columns(x, names) or [x]]
    prior = Relevance.create_unexamined(dataset.observations).apply_overrides(**overrides)
    relevance = discover_logged_signals(
        dataset,
        prior,
        config,
        max_delay=config.max_delay,
        max_rows=config.max_rows,
        is_randomized=config.randomized,
    )
    return relevance.apply_overrides(**overrides)
