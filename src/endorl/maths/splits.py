"""The blocked train/validation split of a time series."""

import numpy as np


def compute_validation_mask(
    indices: np.ndarray, block_size: int, period: int, offset: int = 0
) -> np.ndarray:
    """Return True for the time indices that belong to the validation set.

    Neighbouring steps are correlated, so whole blocks are held out.

    Args:
        indices: Time indices.
        block_size: Number of consecutive indices in a block.
        period: One block in this many is held out.
        offset: Index of the first block that is held out, below `period`.
    """
    return indices // block_size % period == offset
