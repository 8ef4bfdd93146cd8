"""A whitened basis of the active latent directions."""

from typing import NamedTuple

import numpy as np
import scipy
from jaxtyping import Float

from endorl.maths.least_squares import Matrix, Vector, solve_ridge
from endorl.maths.whitening import compute_covariance
from endorl.world_model.initialization import fit_affine
from endorl.world_model.sequences import SequenceBatch

# A direction is active if its variance is this many times the posterior variance in it.
MIN_SIGNAL_TO_NOISE = 4.0
# A direction is redundant if it explains less than MAX_LOADING of one feature's variance or
# difference, and random features of the other directions predict it with MIN_REDUNDANT_R2.
MAX_LOADING, MIN_REDUNDANT_R2 = 0.35, 0.15
RANDOM_FEATURE_COUNT = 300
MAX_SAMPLES = 16_000


class LatentBasis(NamedTuple):
    """Coordinates c = (z - mean) @ projection of the latent z ≈ mean + c @ reconstruction."""

    mean: Float[np.ndarray, " latent"]
    projection: Float[np.ndarray, "latent size"]
    reconstruction: Float[np.ndarray, "size latent"]

    def project_states(self, states: Matrix) -> Matrix:
        """Return the coordinates of `states`."""
        return (states - self.mean) @ self.projection

    def change_axes(self, axes: Matrix) -> LatentBasis:
        """Return the basis whose coordinates are this one's times `axes`."""
        reconstruction = np.linalg.pinv(axes) @ self.reconstruction
        return LatentBasis(self.mean, self.projection @ axes, reconstruction)


def fit_latent_basis(
    states: Matrix, posterior_variance: Vector, sequence: SequenceBatch, delta_std: Vector
) -> LatentBasis:
    """Whiten `states`, without the directions that are inactive or functions of the others.

    A surplus coordinate tends to learn a function such as a state's square. That depends on much of
    the state and helps to predict the reward, so it would make every direction appear necessary.

    Args:
        states: The posterior mean at each row of `sequence`.
        posterior_variance: The typical posterior variance of each coordinate.
        sequence: The training set.
        delta_std: The standard deviation of each feature's one-step difference.
    """
    observed = states[sequence.is_observed]
    covariance = compute_covariance(observed)
    ratios, directions = scipy.linalg.eigh(covariance, np.diag(posterior_variance))
    is_active = ratios >= min(MIN_SIGNAL_TO_NOISE, ratios.max())
    projection = directions[:, is_active] / np.sqrt(ratios[is_active])
    basis = LatentBasis(observed.mean(axis=0), projection, projection.T @ covariance)

    steps = np.flatnonzero(sequence.has_successor)
    steps = steps[:: -(-len(steps) // MAX_SAMPLES)]
    features, whitened = sequence.features[steps], basis.project_states(states[steps])
    targets = np.column_stack([features, (sequence.features[steps + 1] - features) / delta_std / 2])
    design = np.column_stack([whitened, sequence.action[steps]])
    weights = fit_affine(design, targets).weights[: is_active.sum()]
    loadings, directions = np.linalg.eigh(weights @ weights.T)
    rotated, is_kept = whitened @ directions, np.ones(len(loadings), bool)
    for index in np.flatnonzero(loadings[:-1] < MAX_LOADING):
        others = rotated[:, is_kept & (np.arange(len(is_kept)) != index)]
        is_kept[index] = _compute_random_feature_r2(others, rotated[:, index]) < MIN_REDUNDANT_R2
    return basis.change_axes(directions[:, is_kept])


def _compute_random_feature_r2(inputs: Matrix, target: Vector) -> float:
    """Fit random tanh features on the first half of the rows, and return R² on the second."""
    rng, size, half = np.random.default_rng(0), inputs.shape[1], len(target) // 2
    weights = rng.normal(0, size**-0.5, (size, RANDOM_FEATURE_COUNT))
    hidden = np.tanh(inputs @ weights + rng.normal(0, 0.5, RANDOM_FEATURE_COUNT))
    errors = hidden[half:] @ solve_ridge(hidden[:half], target[:half], 1e-5) - target[half:]
    return float(1 - np.mean(errors**2) / max(target[half:].var(), 1e-12))
