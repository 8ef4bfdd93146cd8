"""A replay buffer of n-step transitions, in host or device memory."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from endorl.core.trajectory import Array, Trajectory
from endorl.maths.returns import compute_lambda_returns

# A row ends with `reward`, `discounted_steps` and `discount`.
SCALAR_COLUMN_COUNT = 3


class Transitions(NamedTuple):
    """n-step transitions. The return from `obs` is reward + discount * V(next_obs)."""

    obs: Array
    next_obs: Array
    action: Array
    reward: Array
    discounted_steps: Array
    """The sum of gamma^k over the steps that `reward` includes."""
    discount: Array


@partial(jax.jit, static_argnums=(1, 2))
def _pack_transitions(
    trajectory: Trajectory, n_step: int, gamma: float, step_limit: Array
) -> Array:
    """Return one row for each step, truncated at the end of its episode or of `trajectory`."""
    obs, step_count = trajectory.obs, len(trajectory.reward)
    window = np.arange(n_step)[:, None] + np.arange(step_count)
    reward, terminated, valid = (
        jnp.pad(x, ((0, n_step), (0, 0)))[window]
        for x in (trajectory.reward, trajectory.terminated, trajectory.valid)
    )
    valid &= (np.arange(n_step) < step_limit)[:, None, None]
    zeros, ones = jnp.zeros_like(reward), jnp.ones_like(reward)
    scalars = [
        compute_lambda_returns(summand, next_value, terminated, valid, gamma=gamma, lam=1.0)[0]
        for summand, next_value in ((reward, zeros), (ones, zeros), (zeros, ones))
    ]
    next_index = np.arange(step_count)[:, None] + jnp.cumprod(valid, axis=0).sum(axis=0)
    next_obs = jnp.take_along_axis(obs, next_index[..., None], axis=0)
    rows = jnp.concatenate([obs[:-1], next_obs, trajectory.action, jnp.stack(scalars, -1)], axis=-1)
    return rows.reshape(-1, rows.shape[-1]).astype(np.float32)


def unpack_transitions(rows: Array, action_size: int) -> Transitions:
    """Split rows of a `ReplayBuffer`, whose actions have `action_size` dimensions, into fields."""
    action_start = -SCALAR_COLUMN_COUNT - action_size
    obs, next_obs = jnp.split(rows[..., :action_start], 2, axis=-1)
    action = rows[..., action_start:-SCALAR_COLUMN_COUNT]
    return Transitions(obs, next_obs, action, rows[..., -3], rows[..., -2], rows[..., -1])


class ReplayBuffer(NamedTuple):
    """A ring buffer with one packed transition in each row.

    On the host it grows up to its capacity. On the device its shape is fixed.
    """

    rows: Array
    inserted_count: Array
    """Total number of rows inserted, including those that have been overwritten."""

    @staticmethod
    def empty() -> ReplayBuffer:
        """Create a buffer on the host, with no rows."""
        return ReplayBuffer(np.zeros((0, 0), np.float32), np.array(0))

    @property
    def is_on_host(self) -> bool:
        """Whether the rows are a NumPy array."""
        return isinstance(self.rows, np.ndarray)

    @property
    def has_termination(self) -> Array:
        """Whether any row ends its episode by termination."""
        # A row that was never written has no discounted steps.
        return ((self.rows[:, -1:] == 0) & (self.rows[:, -2:-1] > 0)).any()

    def to_device(self, capacity: int, obs_size: int, action_size: int) -> ReplayBuffer:
        """Return the buffer with `capacity` rows on the device, for a compiled training step."""
        if not self.is_on_host:
            return self
        rows = self._pad_rows(capacity, 2 * obs_size + action_size + SCALAR_COLUMN_COUNT)
        return jax.device_put(ReplayBuffer(rows, self.inserted_count))

    def _pad_rows(self, row_count: int, column_count: int) -> np.ndarray:
        rows = np.zeros((row_count, column_count), np.float32)
        rows[: len(self.rows), : self.rows.shape[1]] = self.rows
        return rows

    def insert(
        self,
        trajectory: Trajectory,
        n_step: int,
        gamma: float,
        capacity: int,
        *,
        step_limit: Array = None,
    ) -> ReplayBuffer:
        """Return the buffer with the transitions of `trajectory` added.

        On the host the rows are modified in place, so `self` must not be read afterwards.
        `step_limit`, which may be traced, shortens the returns to fewer than `n_step` steps.
        """
        limit = n_step if step_limit is None else step_limit
        packed = _pack_transitions(trajectory, n_step, gamma, limit)
        valid = trajectory.valid.ravel()
        if not self.is_on_host:
            # An index of `capacity` is out of bounds, so the invalid rows are dropped.
            indices = jnp.where(
                valid, (self.inserted_count + valid.cumsum() - 1) % capacity, capacity
            )
            rows = self.rows.at[indices].set(packed, mode="drop")
            return ReplayBuffer(rows, self.inserted_count + valid.sum())
        packed = np.asarray(packed)[np.asarray(valid)]
        rows, end = self.rows, int(self.inserted_count) + len(packed)
        if len(rows) < min(end, capacity):
            rows = self._pad_rows(min(2 * end, capacity), packed.shape[1])
        if len(packed):
            rows[np.arange(int(self.inserted_count), end) % capacity] = packed
        return ReplayBuffer(rows, np.array(end))

    def sample(
        self, shape: tuple[int, ...], rng: np.random.Generator, *, prefer_recent: bool = False
    ) -> Array:
        """Sample rows with replacement, into an array of shape (*shape, columns).

        The probability of a row is uniform, or with `prefer_recent` falls linearly with its age.
        """
        row_count = self.inserted_count.clip(max=len(self.rows))
        if not prefer_recent:
            return self.rows[rng.integers(row_count, size=shape)]
        ages = rng.integers(row_count, size=(2, *shape)).min(axis=0)
        return self.rows[(self.inserted_count - 1 - ages) % len(self.rows)]
