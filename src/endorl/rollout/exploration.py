"""A temporally correlated random policy, since white noise covers little of the state space."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from endorl.maths.distributions import Categorical, Distribution

# An action is held for n steps with a probability proportional to n ** -HOLD_EXPONENT.
HOLD_EXPONENT = 1.7
MAX_HOLD_STEPS = 64


def sample_hold_indices(rng: np.random.Generator, shape: tuple[int, int]) -> np.ndarray:
    """Return the index of the sample that each step repeats, in `shape` (step_count, num_envs)."""
    step_count, num_envs = shape
    lengths = np.arange(1, MAX_HOLD_STEPS + 1)
    weights = lengths**-HOLD_EXPONENT
    durations = rng.choice(lengths, (num_envs, step_count), p=weights / weights.sum())
    return np.array([np.repeat(np.arange(step_count), row)[:step_count] for row in durations]).T


class RandomPolicy(eqx.Module):
    """A policy that reads only the action mask, so that actions are a randomised experiment."""

    distribution: Distribution = eqx.field(static=True)

    @property
    def noise_size(self) -> int:
        """The number of noise values per action."""
        return self.distribution.noise_size

    def sample_noise(self, rng: np.random.Generator, shape: tuple[int, int]) -> np.ndarray:
        """Sample noise for `shape` (step_count, num_envs), held for random durations."""
        indices = sample_hold_indices(rng, shape)
        return self.distribution.sample_noise(rng, shape)[indices, np.arange(shape[1])]

    def __call__(self, features: Array, noise: Array) -> Array:
        """Return the action that `noise` selects."""
        parameters = jnp.zeros(self.distribution.size)
        if isinstance(self.distribution, Categorical):
            parameters = self.distribution.apply_mask(parameters, features)
        return self.distribution.sample(parameters, noise)
