"""GAE and DAE, the implementations of `AdvantageEstimator`."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Scalar

from endorl.advantages.config import DEFAULT_MAX_CROSS_TERMS
from endorl.core.protocols import Experience
from endorl.maths.distributions import Distribution
from endorl.maths.moments import compute_masked_mean
from endorl.maths.returns import compute_lambda_returns

PerStep = Float[Array, "time batch"]
CriticOutputs = Float[Array, "time batch outputs"]


def _compute_returns(
    reward: PerStep, next_value: PerStep, experience: Experience, estimator: Gae | Dae
) -> PerStep:
    terminated, valid = experience.terminated, experience.valid
    return compute_lambda_returns(
        reward, next_value, terminated, valid, gamma=estimator.gamma, lam=estimator.lam
    )


def _standardize_advantages(
    advantages: PerStep, valid: Bool[Array, "time batch"]
) -> tuple[PerStep, Scalar]:
    """Return `advantages` with mean zero and unit variance, and their inverse std."""
    deviations = advantages - compute_masked_mean(advantages, valid)
    inverse_std = jax.lax.rsqrt(compute_masked_mean(deviations**2, valid) + 1e-12)
    return deviations * inverse_std, inverse_std


@dataclass(frozen=True, kw_only=True)
class Gae:
    """Generalized advantage estimation (Schulman et al., 2016).

    A = G(lam) - V, computed once per rollout.
    """

    gamma: float
    lam: float
    segment_steps: int = 1
    critic_output_count: int = 1

    def compute_targets(
        self, outputs: CriticOutputs, experience: Experience
    ) -> tuple[PerStep, PerStep]:
        """Return the standardized advantages and the λ-returns, from T + 1 critic outputs."""
        values = outputs[..., 0]
        returns = _compute_returns(experience.reward, values[1:], experience, self)
        return _standardize_advantages(returns - values[:-1], experience.valid)[0], returns

    def compute_advantages_and_loss(
        self, outputs: CriticOutputs, batch: Experience, targets: tuple[PerStep, PerStep]
    ) -> tuple[PerStep, Scalar]:
        """Return a minibatch's advantages and the mean squared error of its values."""
        advantages, returns = targets
        return advantages, compute_masked_mean((outputs[..., 0] - returns) ** 2, batch.valid)


class DaeTargets(NamedTuple):
    """Per-step quantities that DAE computes once per rollout, from the critic before the update."""

    action_features: Float[Array, "time batch action_features"]
    next_value: PerStep
    bootstrap_value: PerStep
    """Replaces `next_value` at a segment's last step, so that the λ-return continues past it."""
    sampled_advantage: PerStep
    """A plus the return residual, standardized: noisy, but free of the errors in A."""
    inverse_std: PerStep
    """The factor that standardized `sampled_advantage`. It is equal at every step."""


@dataclass(frozen=True, kw_only=True)
class Dae:
    """Direct advantage estimation (Pan et al., 2022).

    A(s, a) = f(s) . c(a), where the action features c have mean zero under the behaviour policy,
    and the loss is the mean of (G_t - V(s_t))^2 with G_t = r_t - A(s_t, a_t) + gamma * G_t+1.
    For Gaussian actions, with u = (a - mean) / std, A = g . u + (u H u - tr H) / 2.

    Attributes:
        distribution: The action distribution.
        gamma: Discount factor.
        lam: The λ of the returns.
        segment_steps: Number of consecutive steps whose advantages are fitted jointly.
        max_cross_terms: Interactions of action dimensions are omitted if there would be more.
        residual_weight: Weight of the return residual in the advantages that `evaluate` returns.
    """

    distribution: Distribution
    gamma: float
    lam: float
    segment_steps: int
    max_cross_terms: int = DEFAULT_MAX_CROSS_TERMS
    residual_weight: float = 0.0

    @cached_property
    def _cross_term_indices(self) -> tuple[np.ndarray, ...]:
        """Index pairs of the features that belong to different action dimensions.

        The dimensions are sampled independently, so the product of a pair has mean zero too.
        """
        dimensions = self.distribution.linear_feature_dimensions
        counts = np.bincount(dimensions[dimensions >= 0])
        cross_term_count = (counts.sum() ** 2 - counts @ counts) // 2
        if cross_term_count > self.max_cross_terms or len(counts) == 1:
            dimensions = dimensions[:0]
        return np.nonzero((dimensions[:, None] >= 0) & (dimensions[:, None] < dimensions))

    @property
    def critic_output_count(self) -> int:
        """Number of critic outputs: the value, and one score for each action feature."""
        return 1 + self.distribution.size + len(self._cross_term_indices[0])

    def compute_action_features(self, behavior_params: Array, action: Array) -> Array:
        """Return c(action), which has mean zero under the distribution parameters `behaviour`."""
        main_terms = self.distribution.compute_centred_features(behavior_params, action)
        left, right = self._cross_term_indices
        cross_terms = main_terms[..., left] * main_terms[..., right]
        return jnp.concatenate([main_terms, cross_terms], axis=-1)

    def compute_targets(self, outputs: CriticOutputs, experience: Experience) -> DaeTargets:
        """Compute the targets of a rollout, from T + 1 critic outputs."""
        action_features = self.compute_action_features(
            experience.behavior_params, experience.action
        )
        values = outputs[..., 0]
        advantages = compute_action_advantages(outputs[:-1, :, 1:], action_features)
        returns = _compute_returns(experience.reward - advantages, values[1:], experience, self)
        residual = jnp.where(experience.valid, returns - values[:-1], 0.0)
        next_residual = jnp.concatenate([residual[1:], jnp.zeros_like(residual[:1])])
        # If A alone were standardized, an A that is pure estimation error would still give
        # full-size policy updates, and the policy would soon stop exploring.
        sampled, inverse_std = _standardize_advantages(advantages + residual, experience.valid)
        bootstrap_value = values[1:] + self.lam * next_residual
        inverse_std = jnp.full_like(bootstrap_value, inverse_std)
        return DaeTargets(action_features, values[1:], bootstrap_value, sampled, inverse_std)

    def compute_advantages_and_loss(
        self, outputs: CriticOutputs, batch: Experience, targets: DaeTargets
    ) -> tuple[PerStep, Scalar]:
        """Return a minibatch's scaled advantages and its DAE loss."""
        advantages = compute_action_advantages(outputs[..., 1:], targets.action_features)
        next_value = jnp.concatenate([targets.next_value[:-1], targets.bootstrap_value[-1:]])
        # No stop_gradient: the advantage head is trained through this return.
        returns = _compute_returns(batch.reward - advantages, next_value, batch, self)
        loss = compute_masked_mean((returns - outputs[..., 0]) ** 2, batch.valid)
        scaled = jax.lax.stop_gradient(advantages) * targets.inverse_std
        return scaled + self.residual_weight * (targets.sampled_advantage - scaled), loss


def compute_action_advantages(scores: Array, action_features: Array) -> Array:
    """Return A(s, a) = f(s) . c(a) for the actions taken.

    Args:
        scores: The critic's scores f(s).
        action_features: The centred features c(a). Without centring, any function of the state
            could move between A and V.
    """
    return jnp.sum(scores * action_features, axis=-1)
