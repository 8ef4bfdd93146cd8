"""A log's signals and actions in its own units."""

from typing import NamedTuple

import numpy as np

from endorl.datasets.dataset import OfflineDataset
from endorl.discovery.design_matrix import DesignMatrix

MIN_HELD_FRACTION = 0.9


class LogColumns(NamedTuple):
    """The variables of a `DesignMatrix`: the signals, then the actions."""

    names: tuple[str, ...]
    values: np.ndarray
    """With axes (variable, row). Missing values are imputed."""
    signal_count: int
    setpoints: tuple[int, ...]
    """The signals that reach the plant only through the actions."""

    @staticmethod
    def from_log(log: OfflineDataset, matrix: DesignMatrix) -> LogColumns:
        """Undo the normalisation of `matrix`, which was built from `log`."""
        names, transitions = log.observations.names, matrix.transitions
        signals = transitions.obs + np.array(log.observations.origin or 0.0)
        values = np.hstack([signals, log.actions.to_logged_values(transitions.action)]).T
        setpoints = tuple(index for index, name in enumerate(names) if name in log.setpoints)
        return LogColumns((*names, *log.action_names), values, len(names), setpoints)

    def is_held(self, variable: int) -> bool:
        """Return whether `variable` is unchanged in most rows."""
        return bool(np.mean(np.diff(self.values[variable]) == 0) > MIN_HELD_FRACTION)

    def compute_scale(self, variable: int, series: np.ndarray) -> float:
        """Return the change of `variable` for one unit of `series`, its standardised form."""
        return float(np.polyfit(series, self.values[variable], 1)[0])
