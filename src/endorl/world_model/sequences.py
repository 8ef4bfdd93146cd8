"""A trajectory as one normalized sequence, with its windows and its train/validation split."""

from typing import NamedTuple

import jax
import numpy as np

from endorl.core.trajectory import Array, Trajectory
from endorl.maths.chunks import apply_in_chunks
from endorl.maths.returns import compute_lambda_returns
from endorl.maths.splits import compute_validation_mask
from endorl.representations.signal_selection import SelectedSignals
from endorl.world_model.normalization import InputNormalizer

MAX_BLOCK_SIZE = 128
MIN_BLOCK_COUNT = 24
VALIDATION_PERIOD = 6
RETURN_DISCOUNT = 0.9


class SequenceBatch(NamedTuple):
    """Normalized steps. A row's action, reward and termination follow its observation."""

    features: Array
    first: Array
    """Whether the row starts an episode."""
    is_observed: Array
    """False for a missing observation, such as the last one of each episode in a table."""
    action: Array
    reward: Array
    terminated: Array
    valid: Array
    """Whether a step was taken from this row."""
    returns: Array
    """The standardized discounted sums of the rewards and of the terminations."""

    @staticmethod
    def from_trajectory(trajectory: Trajectory, normalizer: InputNormalizer) -> SequenceBatch:
        """Normalize a trajectory with a batch size of one. NaN marks a missing observation."""
        obs = trajectory.obs[:, 0]
        per_step = trajectory.action, trajectory.reward, trajectory.terminated, trajectory.valid
        # The last observation has no step, so the per-step arrays are padded.
        action, reward, terminated, valid = (np.insert(x[:, 0], len(x), 0, 0) for x in per_step)
        is_observed = np.isfinite(obs).all(axis=-1)
        obs = np.where(is_observed[:, None], obs, np.roll(obs, 1, axis=0))
        reward = valid * (reward - float(normalizer.reward.mean)) / float(normalizer.reward.scale)
        return SequenceBatch.from_episode(obs, action, normalizer)._replace(
            first=trajectory.first[:, 0],
            is_observed=is_observed,
            reward=reward.astype(np.float32),
            terminated=terminated,
            valid=valid,
            returns=_compute_standardized_returns(np.column_stack([reward, terminated]), valid),
        )

    @staticmethod
    def from_episode(
        obs: np.ndarray, action: np.ndarray, normalizer: InputNormalizer
    ) -> SequenceBatch:
        """Normalize one episode. Fields that the encoder does not read are placeholders."""
        obs, action = obs.astype(np.float32), action.astype(np.float32)
        features = apply_in_chunks(SelectedSignals.features, normalizer.signals, obs)
        action = apply_in_chunks(InputNormalizer.normalize_action, normalizer, action)
        first, zeros = np.arange(len(obs)) == 0, np.zeros(len(obs), bool)
        return SequenceBatch(features, first, ~zeros, action, zeros, zeros, zeros, zeros)

    @property
    def has_successor(self) -> np.ndarray:
        """Whether the next row holds the observation that this row's step led to."""
        return self.valid & np.roll(self.is_observed & ~self.first, -1, axis=0)

    def take_rows(self, indices: np.ndarray) -> SequenceBatch:
        """Return the rows at `indices`, which wrap around."""
        return SequenceBatch(*(x[indices % len(x)] for x in self))

    def subsample_steps(self, count: int) -> np.ndarray:
        """Return the indices of `count` evenly spaced valid rows, repeated if there are fewer."""
        steps = np.flatnonzero(self.valid)
        return steps[np.linspace(0, len(steps) - 1, count).round().astype(int)]

    def split_validation(self) -> SequenceSplit:
        """Hold out blocks of rows for validation. Each boundary starts a new episode."""
        indices = np.arange(len(self.first))
        block_size = min(MAX_BLOCK_SIZE, len(indices) // MIN_BLOCK_COUNT)
        held_out = compute_validation_mask(
            indices, block_size, VALIDATION_PERIOD, VALIDATION_PERIOD // 2
        )
        segmented = self._replace(first=self.first | (held_out != np.roll(held_out, 1)))
        train = segmented.take_rows(indices[~held_out])
        return SequenceSplit(train, segmented.take_rows(indices[held_out]))


class SequenceSplit(NamedTuple):
    """The training set and the validation set of a sequence."""

    train: SequenceBatch
    validation: SequenceBatch


_lambda_returns_jit = jax.jit(compute_lambda_returns)


def _compute_standardized_returns(cumulants: np.ndarray, valid: np.ndarray) -> np.ndarray:
    # Centred, so that truncation at an episode's end does not bias a sum.
    mask = valid[:, None]
    cumulants = mask * (cumulants - cumulants[valid].mean(axis=0))
    returns = np.asarray(
        _lambda_returns_jit(cumulants, 0 * cumulants, ~mask, mask, gamma=RETURN_DISCOUNT, lam=1.0)
    )
    return returns / np.maximum(returns[valid].std(axis=0), 1e-6)
