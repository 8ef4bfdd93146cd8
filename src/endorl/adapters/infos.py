"""Access to the `info` of a batched step, in either of the forms that libraries use."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from endorl.core.errors import UsageError

SUCCESS_KEYS = ("is_success", "success")


def get_info_value(info: Any, key: str, index: int) -> Any:
    """Return one environment's entry, or None, from a list of dicts or a dict of batches."""
    if isinstance(info, Sequence):
        return info[index].get(key)
    return _index_batch(info[key], index) if key in info else None


def read_info_numbers(info: Any, key: str, is_selected: np.ndarray, *, strict: bool) -> np.ndarray:
    """Return each environment's number under `key`, or NaN where there is no finite one.

    Args:
        info: A list of dicts, or a dict of batches.
        key: The key to read.
        is_selected: Mask of the environments to read.
        strict: Reject a value that is not a number, instead of returning NaN for it.

    Raises:
        UsageError: With `strict`, a value is neither a number, a Boolean nor an array of one.
    """
    numbers = np.full(len(is_selected), np.nan)
    for index in np.flatnonzero(is_selected).tolist():
        value = _get_transition_value(info, key, index)
        if isinstance(value, np.ndarray | np.generic) and value.size == 1:
            value = value.item()
        if isinstance(value, Real):
            numbers[index] = value
        elif strict and value is not None:
            raise UsageError(f"info_keys requires numbers; info['{key}'] is {value!r:.80}.")
    return np.where(np.isfinite(numbers), numbers, np.nan)


def _get_transition_value(info: Any, key: str, index: int) -> Any:
    """Return the entry from before any same-step reset, or None if Gymnasium has masked it."""
    if isinstance(info, Sequence):
        return info[index].get(key)
    if get_info_value(info, "_final_info", index):
        info = info["final_info"]
    is_masked = f"_{key}" in info and not info[f"_{key}"][index]
    return None if is_masked else get_info_value(info, key, index)


def _index_batch(batch: Any, index: int) -> Any:
    if isinstance(batch, Mapping):
        return {key: _index_batch(value, index) for key, value in batch.items()}
    return batch[index]
