"""The Jacobian of the advantage with respect to a latent state, estimated by DAE."""

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float

from endorl.advantages.critic import CriticFitter, build_random_policy_experience
from endorl.advantages.estimators import Dae
from endorl.advantages.optimization import StagedAdamW
from endorl.core.trajectory import Trajectory
from endorl.maths.distributions import Gaussian

OPTIMIZER = StagedAdamW(stage_count=20, update_count=4_000, learning_rate=5e-3, weight_decay=0.1)
SCORE_SCALE = 0.1
MAX_JACOBIAN_STATES = 1_024


def estimate_advantage_jacobians(
    trajectory: Trajectory, rng: np.random.Generator
) -> Float[np.ndarray, "states scores latent"]:
    """Fit a critic to `trajectory`, and differentiate its advantage scores.

    Args:
        trajectory: Its observations are latent states. Each action dimension must be independent
            of the state, with mean zero and unit variance.
        rng: Source of the initial weights and of the minibatch indices.

    Returns:
        The Jacobian at the initial state of each of the first `MAX_JACOBIAN_STATES` sequences.
    """
    distribution = Gaussian(trajectory.action.shape[-1])
    dae = Dae(distribution=distribution, gamma=0.9, lam=0.9, segment_steps=4, max_cross_terms=0)
    fitter = CriticFitter(dae, OPTIMIZER, trajectory.obs[:-1], rng)
    return np.asarray(_fit_and_differentiate(fitter, trajectory), float)


@eqx.filter_jit
def _fit_and_differentiate(fitter: CriticFitter, trajectory: Trajectory) -> Array:
    experience = build_random_policy_experience(trajectory, fitter.dae)
    critic = fitter.fit_critic(experience, trajectory.obs[-1], 0.0, SCORE_SCALE)
    return jax.vmap(jax.jacfwd(critic.score_network))(trajectory.obs[0, :MAX_JACOBIAN_STATES])
