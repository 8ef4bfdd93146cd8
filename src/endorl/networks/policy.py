"""A network that parameterises an action distribution."""

import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from endorl.maths.distributions import Categorical, Distribution, Gaussian
from endorl.networks.mlp import NetworkFactory


class NetworkPolicy(eqx.Module):
    """A `Policy` whose network outputs the logits or the means of the action distribution."""

    network: Any
    log_std: Float[Array, " continuous_actions"]
    """Trainable and state-independent. Empty for discrete actions."""
    distribution: Distribution = eqx.field(static=True)

    @staticmethod
    def create(
        network_factory: NetworkFactory,
        input_size: int,
        distribution: Distribution,
        key: PRNGKeyArray,
        initial_std: float = 1.0,
    ) -> NetworkPolicy:
        """Initialise a policy on `input_size` features. `initial_std` applies to a `Gaussian`."""
        log_std_count = distribution.dimensions if isinstance(distribution, Gaussian) else 0
        log_std = jax.device_put(np.full(log_std_count, math.log(initial_std), np.float32))
        network = network_factory(input_size, distribution.size - log_std_count, key)
        return NetworkPolicy(network, log_std, distribution)

    def compute_distribution_parameters(
        self, features: Float[Array, " features"]
    ) -> Float[Array, " parameters"]:
        """Return the parameters of the action distribution for one feature vector."""
        outputs = self.network(features)
        if isinstance(self.distribution, Categorical):
            outputs = self.distribution.apply_mask(outputs, features)
        return jnp.concatenate([outputs, self.log_std])

    @property
    def noise_size(self) -> int:
        """The length of the noise vector of one action."""
        return self.distribution.noise_size

    def __call__(self, features: Float[Array, " features"], noise: Array) -> Array:
        """Return the action that `noise` selects. Zero noise gives the deterministic action."""
        return self.distribution.sample(self.compute_distribution_parameters(features), noise)


class ActorCritic(NamedTuple):
    """The networks that an agent stores."""

    policy: NetworkPolicy
    critic: Any
