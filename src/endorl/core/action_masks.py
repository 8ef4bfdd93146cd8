"""Conversion and validation of action masks.

A flat mask has one entry for each category of each action dimension, in order: 1 if the category
is allowed, and 0 if it is masked. `ObservationLayout` stores it as the last signals of a row.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from endorl.core.actions import ActionLayout
from endorl.core.errors import EndorlError
from endorl.core.nested_spaces import get_leaf


def flatten_mask(mask: Any, actions: ActionLayout, error_type: type[EndorlError]) -> np.ndarray:
    """Return the flat form of one mask.

    Args:
        mask: An array, or tuples and dicts of arrays in the structure of the action space.
        actions: The layout of the action space.
        error_type: The exception to raise if `mask` has the wrong size.
    """
    try:
        if isinstance(mask, Mapping) and actions.parts:
            mask = tuple(get_leaf(mask, part.path) for part in actions.parts)
        flat = _concatenate_arrays(mask)
    except (LookupError, TypeError, ValueError) as error:
        raise error_type(f"Cannot read the action mask {mask!r}: {error!r}") from error
    check_mask_size(flat.size, actions, error_type)
    return flat


def _concatenate_arrays(mask: Any) -> np.ndarray:
    if isinstance(mask, tuple | list) and not np.isscalar(mask[0]):
        return np.concatenate([_concatenate_arrays(child) for child in mask])
    return np.asarray(mask, np.float32).ravel()


def check_mask_size(size: int, actions: ActionLayout, error_type: type[EndorlError]) -> None:
    """Raise `error_type` unless a flat mask of `actions` has `size` entries."""
    if size != actions.mask_size:
        raise error_type(
            f"The action mask has {size} entries; expected shape ({actions.mask_size},), with one "
            f"entry for each category of each dimension of {actions.to_space()}."
        )


def describe_invalid_mask(
    rows: np.ndarray, actions: ActionLayout, is_final: np.ndarray | bool = False
) -> str | None:
    """Return a message about the first invalid mask, or None if all are valid.

    Args:
        rows: Observation rows that end with a flat mask, with axes (row, signal).
        actions: The layout of the action space.
        is_final: Marks final observations, whose mask may allow nothing.
    """
    masks = rows[:, -actions.mask_size :]
    if (is_invalid := (masks != 0) & (masks != 1)).any():
        return f"The action mask holds {masks[is_invalid][0]:g}; expected only 0 and 1."
    is_empty = np.add.reduceat(masks, actions.mask_offsets, axis=1) == 0
    is_empty &= ~np.reshape(is_final, (-1, 1))
    if not is_empty.any():
        return None
    name = actions.names[np.argwhere(is_empty)[0, 1]]
    subject = f"no value of {name}" if actions.size > 1 else "no action"
    return f"The action mask allows {subject}. Only a final observation may have such a mask."


def replace_masked_actions(
    action: np.ndarray, rows: np.ndarray, actions: ActionLayout, rng: np.random.Generator
) -> np.ndarray:
    """Return `action` with each masked category replaced by a uniformly sampled allowed one.

    Args:
        action: Category indices, with axes (env, dimension).
        rows: Observation rows that end with a flat mask, with axes (env, signal).
        actions: The layout of the action space.
        rng: Samples the replacements.
    """
    masks = rows[:, -actions.mask_size :]
    scores = masks * (1 + rng.random(masks.shape))
    scores[np.arange(len(masks))[:, None], action.astype(int) + actions.mask_offsets] *= 2
    by_dimension = np.split(scores, actions.mask_offsets[1:], axis=1)
    return np.column_stack([x.argmax(axis=1) for x in by_dimension]).astype(action.dtype)
