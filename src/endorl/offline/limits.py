"""The range and the largest rate of each action: the user's, or else those in the log."""

from typing import NamedTuple

import numpy as np

from endorl.core.errors import UsageError
from endorl.datasets.dataset import OfflineDataset
from endorl.networks.controller import ActionLimits
from endorl.offline.config import OfflineConfig
from endorl.representations.history_features import HistoryEncoder


class LoggedLimits(NamedTuple):
    """The limits of each action dimension, in the log's units."""

    low: np.ndarray
    high: np.ndarray
    max_rate: np.ndarray

    def encode_limits(self, dataset: OfflineDataset, encoder: HistoryEncoder) -> ActionLimits:
        """Return the same limits on the encoded actions."""
        points = np.array([self.low, self.high, self.low + self.max_rate])
        low, high, step = np.asarray(
            encoder.actions.encode_row(dataset.actions.from_env_batch(points))
        )
        return ActionLimits(*np.array([low, high, step - low], np.float32))


def compute_action_limits(dataset: OfflineDataset, config: OfflineConfig) -> LoggedLimits:
    """Return the limits that `config` sets, with the extremes of `dataset` as their defaults.

    Raises:
        UsageError: A setting does not have one value for each continuous action, or a range is
            empty.
    """
    is_continuous = np.array(dataset.actions.levels) == 0
    values = dataset.actions.to_logged_values(np.nan_to_num(dataset.action).astype(float))
    values[np.isnan(dataset.action)] = np.nan
    changes = np.abs(np.diff(values, axis=0))[~dataset.first[1:]]
    limits = LoggedLimits(
        np.nanmin(values, axis=0), np.nanmax(values, axis=0), np.nanmax(changes, axis=0, initial=0)
    )
    names = np.array(dataset.action_names)
    for setting, defaults in limits._asdict().items():
        if given := getattr(config, setting):
            if len(given) != is_continuous.sum():
                raise UsageError(
                    f"offline.{setting} needs one value for each continuous action "
                    f"({', '.join(names[is_continuous]) or 'there is none'}); got {list(given)}."
                )
            defaults[is_continuous] = given
    if (is_empty := limits.low > limits.high).any():
        index = is_empty.argmax()
        raise UsageError(
            f"offline.low must not exceed offline.high; got {limits.low[index]:g} and "
            f"{limits.high[index]:g} for {names[index]}."
        )
    return limits
