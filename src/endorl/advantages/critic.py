"""A critic whose V and A are fitted by DAE to recorded transitions."""

from functools import partial

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from endorl.advantages.estimators import Dae, DaeTargets
from endorl.advantages.normalization import ValueNormalizer
from endorl.advantages.optimization import StagedAdamW, StageIndices
from endorl.core.protocols import Experience
from endorl.core.trajectory import Array, Trajectory
from endorl.maths.minibatches import map_over_steps
from endorl.networks.mlp import Mlp, create_uniform_mlp

HIDDEN_SIZES = (64, 64)


class Critic(eqx.Module):
    """Separate networks for V and A, since an advantage is far smaller than a state's value."""

    value_network: Mlp
    score_network: Mlp

    def __call__(self, value_offset: Array, score_scale: Array, features: Array) -> Array:
        """Return the value followed by the advantage scores, along the last axis."""
        value = value_offset + self.value_network(features)
        scores = score_scale * self.score_network(features)
        return jnp.concatenate([value, scores], axis=-1)


class CriticFitter(eqx.Module):
    """The initial weights and the minibatches of one fit, which are sampled outside `jit`.

    Args:
        dae: The estimator that defines the targets and the loss.
        optimizer: The settings of the fit.
        features: The critic's inputs, of which only the (time, batch, features) shape is read.
        rng: Source of the initial weights and of the minibatch indices.
    """

    dae: Dae
    optimizer: StagedAdamW
    initial_critic: Critic
    indices: StageIndices

    def __init__(
        self, dae: Dae, optimizer: StagedAdamW, features: Array, rng: np.random.Generator
    ) -> None:
        self.dae, self.optimizer, sizes = dae, optimizer, [features.shape[-1], *HIDDEN_SIZES]
        value_network = create_uniform_mlp([*sizes, 1], rng)
        score_network = create_uniform_mlp([*sizes, dae.critic_output_count - 1], rng)
        self.initial_critic = Critic(value_network, score_network)
        self.indices = optimizer.sample_indices(features.shape[:2], dae.segment_steps, rng)

    def fit_critic(
        self, experience: Experience, final_features: Array, value_offset: Array, score_scale: Array
    ) -> Critic:
        """Return the critic that minimizes the DAE loss.

        Args:
            experience: The transitions to fit.
            final_features: Features of the states that follow the last step of `experience`.
            value_offset: A constant that is added to the value network's output.
            score_scale: A constant that multiplies the score network's outputs.
        """
        features = jnp.concatenate([experience.features, final_features[None]])

        def prepare_data(critic: Critic) -> tuple[Experience, DaeTargets]:
            outputs = map_over_steps(partial(critic, value_offset, score_scale), features)
            return experience, self.dae.compute_targets(outputs, experience)

        def compute_loss(critic: Critic, batch: Experience, targets: DaeTargets) -> Array:
            outputs = critic(value_offset, score_scale, batch.features)
            _, loss = self.dae.compute_advantages_and_loss(outputs, batch, targets)
            return loss

        return self.optimizer.minimize_loss(
            self.initial_critic, prepare_data, compute_loss, self.indices
        )


def build_random_policy_experience(trajectory: Trajectory, dae: Dae) -> Experience:
    """Return the transitions of a random policy, with normalized rewards.

    Args:
        trajectory: Its observations are the features. Its actions must be samples of
            `dae.distribution` at zero parameters: uniform, or standard normal.
        dae: Supplies the discount factor and the action distribution.
    """
    _, reward = ValueNormalizer.empty().update_and_normalize(trajectory, dae.gamma)
    features, terminated, valid = trajectory.obs[:-1], trajectory.terminated, trajectory.valid
    behavior_params = jnp.zeros((*reward.shape, dae.distribution.size))
    return Experience(features, trajectory.action, reward, terminated, valid, behavior_params)
