"""Value normalization, which makes a critic independent of the reward's scale and offset."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Scalar

from endorl.core.trajectory import Trajectory
from endorl.maths.moments import Moments
from endorl.maths.returns import compute_lambda_returns

MAX_VALUE = 5.0
"""`RangeNormalizer` keeps normalized values within ± this."""
VALUE_HEADROOM = 1.25
"""The factor by which a value may exceed the largest return so far."""
TRACKED_ENV_COUNT = 16


class ValueNormalizer(NamedTuple):
    """Running statistics that map a critic's output to a value: offset + returns.scale * output."""

    steps: Moments
    """Moments of each step's reward and termination flag."""
    returns: Moments
    """Moments of the discounted returns of the shifted rewards."""
    offset: Scalar

    @staticmethod
    def empty() -> ValueNormalizer:
        """Create a normalizer with no samples."""
        return ValueNormalizer(Moments.empty(2), Moments.empty(), jax.device_put(np.zeros(())))

    @property
    def value_scale(self) -> Scalar:
        """The value of one unit of a critic's output."""
        return self.returns.scale

    def denormalize(self, output: Array) -> Array:
        """Convert a critic's `output` to the reward's units."""
        return self.offset + self.returns.scale * output

    def update_and_normalize(
        self, trajectory: Trajectory, gamma: float
    ) -> tuple[ValueNormalizer, Array]:
        """Return the normalizer updated with `trajectory`, and the normalized rewards."""
        reward, terminated, valid = trajectory.reward, trajectory.terminated, trajectory.valid
        step_moments, shift, offset = _update_reward_shift(self.steps, trajectory, gamma)
        shifted_reward = reward - shift
        next_value = jnp.zeros_like(reward)
        returns = compute_lambda_returns(
            shifted_reward, next_value, terminated, valid, gamma=gamma, lam=1.0
        )
        return_moments = self.returns.update(returns, valid)
        normalizer = ValueNormalizer(step_moments, return_moments, offset)
        return normalizer, shifted_reward / return_moments.scale


class RangeNormalizer(NamedTuple):
    """A value normalizer that bounds the values: the largest return so far sets the scale."""

    steps: Moments
    """Moments of each step's reward and termination flag."""
    running_returns: Array
    """The discounted sum of shifted rewards since termination, in the first environments."""
    max_return: Scalar
    offset: Scalar

    @staticmethod
    def empty() -> RangeNormalizer:
        """Create a normalizer with no samples."""
        zeros = [np.zeros(shape, np.float32) for shape in (TRACKED_ENV_COUNT, (), ())]
        return RangeNormalizer(Moments.empty(2), *jax.device_put(zeros))

    @property
    def value_scale(self) -> Scalar:
        """The value of one unit of a critic's output."""
        return jnp.where(self.max_return > 0, self.max_return * VALUE_HEADROOM / MAX_VALUE, 1.0)

    def denormalize(self, output: Array) -> Array:
        """Convert a critic's `output` to the reward's units."""
        return self.offset + self.value_scale * output

    def update_and_normalize(
        self, trajectory: Trajectory, gamma: float
    ) -> tuple[RangeNormalizer, Array]:
        """Return the normalizer updated with `trajectory`, and the normalized rewards."""
        step_moments, shift, offset = _update_reward_shift(self.steps, trajectory, gamma)
        reward = jnp.where(trajectory.valid, trajectory.reward - shift, 0).astype(np.float32)
        env_count = min(reward.shape[1], TRACKED_ENV_COUNT)

        def add_reward(running: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
            row_reward, terminated = row
            running = gamma * running + row_reward
            # A value is bootstrapped past a time limit, so the sum continues there too.
            return running * ~terminated, running

        rows = reward[:, :env_count], trajectory.terminated[:, :env_count]
        running, returns = jax.lax.scan(add_reward, self.running_returns[:env_count], rows)
        # A rare reward may occur only in an environment that is not tracked.
        max_return = jnp.stack([self.max_return, abs(returns).max(), abs(reward).max()]).max()
        running_returns = self.running_returns.at[:env_count].set(running)
        normalizer = RangeNormalizer(step_moments, running_returns, max_return, offset)
        return normalizer, reward / normalizer.value_scale


Normalizer = ValueNormalizer | RangeNormalizer


def _update_reward_shift(
    moments: Moments, trajectory: Trajectory, gamma: float
) -> tuple[Moments, Scalar, Scalar]:
    """Return the updated moments, the constant to subtract from each reward, and its value.

    The mean reward is subtracted only while no episode has terminated, since until then that
    changes no advantage. A constant reward is not shifted: if it is negative, it drives
    exploration towards a terminal state.
    """
    steps = jnp.stack([trajectory.reward, trajectory.terminated], axis=-1)
    moments = moments.update(steps, trajectory.valid)
    mean_reward, termination_rate = moments.mean
    reward_varies = moments.variance[0] > 0
    shift = jnp.where((termination_rate == 0) & reward_varies & (gamma < 1), mean_reward, 0.0)
    # With gamma = 1 the shift is zero, and so is its value.
    return moments, shift, shift / (1 - gamma if gamma < 1 else 1)
