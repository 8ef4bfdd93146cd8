"""A penalty on the part of a representation's variance that the actions do not cause."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Scalar

PROJECTION_RANK = 32


class ControllabilityHead(eqx.Module):
    """Predicts φ(s_t+1) by a function of φ(s_t) and a_t that has mean zero over the actions.

    This is DAE's centring, applied to φ instead of the reward. An exogenous component of φ is
    uncorrelated with any such prediction, however predictable it is otherwise.
    """

    projection: Float[Array, "units rank"]
    output_weights: Float[Array, "action_features*rank units"]

    @staticmethod
    def create(
        unit_count: int, action_feature_count: int, rng: np.random.Generator
    ) -> ControllabilityHead:
        """Return a head whose initial prediction is zero.

        Args:
            unit_count: The size of φ.
            action_feature_count: The number of centred action features.
            rng: Source of the projection.
        """
        projection = rng.normal(0, unit_count**-0.5, (unit_count, PROJECTION_RANK))
        output_weights = np.zeros((action_feature_count * PROJECTION_RANK, unit_count), np.float32)
        return ControllabilityHead(jnp.asarray(projection, "float32"), jnp.asarray(output_weights))

    def compute_penalty(
        self,
        phi: Float[Array, "time batch units"],
        action_features: Float[Array, "time batch action_features"],
        valid: Bool[Array, "time batch"],
        crowding_weight: float,
    ) -> Scalar:
        """Return the unexplained fraction of φ's variance, plus a term against rank collapse.

        Both terms are invariant to the scale of φ. Without the second, nearly all of φ's variance
        would collapse onto the most controllable direction.

        Args:
            phi: The representation at each step.
            action_features: Features of each action, with mean zero under the behaviour policy.
            valid: Mask of the steps that are transitions.
            crowding_weight: Weight of the second term, the inverse of φ's participation ratio.
        """
        projected = phi[:-1] @ self.projection
        products = action_features[:-1, :, :, None] * projected[:, :, None]
        prediction = products.reshape(*projected.shape[:2], -1) @ self.output_weights
        mask = valid[:-1] & valid[1:]
        mean = jnp.sum(phi[1:] * mask[..., None], axis=(0, 1)) / jnp.maximum(mask.sum(), 1)
        deviation, prediction = (
            jnp.where(mask[..., None], x, 0.0).reshape(mask.size, -1)
            for x in (phi[1:] - mean, prediction)
        )
        sum_of_squares = jnp.sum(deviation**2) + 1e-3
        inverse_participation = jnp.sum((deviation.T @ deviation / sum_of_squares) ** 2)
        unexplained_fraction = jnp.sum((deviation - prediction) ** 2) / sum_of_squares
        return unexplained_fraction + crowding_weight * inverse_participation
