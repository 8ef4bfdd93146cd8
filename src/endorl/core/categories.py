"""Validation of categorical signals against their declared space."""

from collections.abc import Sequence

import numpy as np

from endorl.core.observations import ObservationLayout


def describe_invalid_category(
    layout: ObservationLayout, rows: np.ndarray, ignored: np.ndarray | Sequence[str] = ()
) -> str | None:
    """Return a message that names the first category outside its space, or None if none is.

    One-hot encoding would otherwise turn such a value into all zeros.

    Args:
        layout: The signals and their numbers of categories.
        rows: Observations from `layout.to_rows`, with any leading axes.
        ignored: Signals that may hold any value, as a boolean mask or as names.
    """
    indices, category_counts = layout.categorical_signals
    if not indices.size:
        return None
    codes = rows[..., indices]
    is_invalid = np.minimum(np.abs(np.rint(codes)), category_counts - 1) != codes
    if not is_invalid.any():
        return None
    ignored_mask = ignored if isinstance(ignored, np.ndarray) else layout.get_signal_mask(ignored)
    invalid_entries = np.argwhere(is_invalid & ~ignored_mask[indices])
    if not invalid_entries.size:
        return None
    entry = tuple(invalid_entries[0])
    signal = indices[entry[-1]]
    start = layout.origin[signal]
    return (
        f"{layout.names[signal]} is {float(codes[entry]) + start:.10g}, but its space declares "
        f"the categories {start:.0f} to {start + layout.levels[signal] - 1:.0f}."
    )
