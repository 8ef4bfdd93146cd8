"""Minibatches made of whole segments of consecutive steps."""

from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import Array, Float, Int

MinibatchIndices = Int[np.ndarray, "minibatches segment_steps segments"]

# The im2col patches of a convolution over a whole rollout would take gigabytes.
MAX_BATCH_ROWS = 8_192


def sample_minibatch_indices(
    shape: tuple[int, int], rng: np.random.Generator, *, length: int, minibatch: int, epochs: int
) -> MinibatchIndices:
    """Shuffle the segments of a rollout into minibatches, for all epochs.

    Args:
        shape: The rollout's (time, env) shape.
        rng: Draws one permutation per epoch.
        length: The number of consecutive steps in a segment.
        minibatch: The approximate number of steps in a minibatch.
        epochs: The number of passes over the rollout.

    Returns:
        Indices into the flattened (time, env) axes. Out-of-range indices are padding.
    """
    step_count, num_envs = shape
    length = min(length, step_count)
    segment_count = -(-step_count // length) * num_envs
    minibatch_count = max(1, round(segment_count * length / minibatch))
    segments_per_minibatch = -(-segment_count // minibatch_count)
    segment_ids = np.arange(minibatch_count * segments_per_minibatch, dtype=np.int32)
    shuffled = rng.permuted(np.tile(segment_ids, (epochs, 1)), axis=1)
    time_block, env_index = divmod(shuffled.reshape(-1, 1, segments_per_minibatch), num_envs)
    return (time_block * length + np.arange(length, dtype=np.int32)[:, None]) * num_envs + env_index


def gather_steps(steps: Array, indices: MinibatchIndices | Array) -> Array:
    """Index the flattened (time, env) axes of `steps`. Padding indices give zeros."""
    return steps.reshape(-1, *steps.shape[2:]).at[indices].get(mode="fill", fill_value=0)


def map_over_steps(function: Callable, features: Float[Array, "time batch features"]) -> Array:
    """Apply `function` to the feature vector of every step, in batches of bounded size."""
    rows = features.reshape(-1, features.shape[-1])
    if len(rows) <= MAX_BATCH_ROWS:
        outputs = jax.vmap(function)(rows)
    else:
        outputs = jax.lax.map(lambda row: function(row), rows, batch_size=MAX_BATCH_ROWS)
    return outputs.reshape(*features.shape[:2], -1)
