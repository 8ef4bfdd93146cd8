"""Statistics of the numbers in `info`, over training rollouts and over evaluation episodes."""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np

from endorl.adapters.infos import SUCCESS_KEYS, read_info_numbers
from endorl.core.errors import UsageError
from endorl.core.protocols import Env
from endorl.core.trajectory import TimeStep


def check_info_available(env: Env, keys: Sequence[str]) -> None:
    """Raise `UsageError` if `keys` are requested of a compiled environment, which has no `info`."""
    if keys and env.is_jittable:
        raise UsageError(f"info_keys={list(keys)} is not supported with a JAX environment.")


class RolloutInfoRecorder:
    """Records the numbers under `keys` during one rollout at a time, so it needs no checkpoint."""

    def __init__(self, keys: Sequence[str]) -> None:
        self._keys, self._unseen_keys = keys, set(keys)
        self._values: defaultdict[str, list[float]] = defaultdict(list)

    def record_step(self, infos: Any, step: TimeStep) -> None:
        """Record the `infos` of `step`. Warn once of a key that no step of an episode had."""
        has_ended = step.terminated | step.truncated
        for key in self._keys:
            numbers = read_info_numbers(infos, key, step.valid, strict=True)
            is_present = ~np.isnan(numbers)
            self._values[f"info/{key}/mean"] += numbers[is_present].tolist()
            self._values[f"info/{key}/last"] += numbers[is_present & has_ended].tolist()
            if key in self._unseen_keys and (is_present | has_ended).any():
                self._unseen_keys.remove(key)
                if not is_present.any():
                    message = f"info_keys names '{key}', but an episode ended without it in info."
                    warnings.warn(message, stacklevel=2)

    def pop_metrics(self) -> dict[str, float]:
        """Return the means since the last call, over steps and over the episodes that ended."""
        metrics = {name: fmean(values) for name, values in self._values.items() if values}
        self._values.clear()
        return metrics


class EpisodeInfoRecorder:
    """Records the numbers under `keys`, and the success, of one episode in each environment."""

    def __init__(self, keys: Sequence[str], num_envs: int) -> None:
        self._keys = keys
        self._sums, self._counts = np.zeros((2, len(keys), num_envs))
        self._last = np.full((len(keys), num_envs), np.nan)
        self._success = np.full(num_envs, np.nan)

    def record_step(self, infos: Any, is_active: np.ndarray, is_last: np.ndarray) -> None:
        """Record `infos` where `is_active`. `is_last` marks the episodes that end at this step."""
        for index, key in enumerate(self._keys):
            numbers = read_info_numbers(infos, key, is_active, strict=True)
            self._sums[index] += np.nan_to_num(numbers)
            self._counts[index] += ~np.isnan(numbers)
            self._last[index, is_last] = numbers[is_last]
        for key in SUCCESS_KEYS if is_last.any() else ():
            numbers = read_info_numbers(infos, key, is_last, strict=False)
            self._success = np.where(np.isnan(self._success), numbers, self._success)

    def compute_rows(self) -> np.ndarray:
        """Return the success, each key's last value and each key's mean, with NaN where absent."""
        counts = np.where(self._counts > 0, self._counts, np.nan)
        return np.vstack([self._success, self._last, self._sums / counts])
