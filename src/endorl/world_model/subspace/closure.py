"""The smallest subspace of a whitened latent that predicts some targets and its own next value.

This is the graph criterion in coordinate-free form. A learnt latent is the true state up to a
rotation and a slight nonlinear distortion. The distortion averages out of a mean Jacobian, so that
is trusted down to `tolerance`. The part of a Jacobian that varies between steps counts only above
the floor that the distortion leaves in every direction.

The gain of a direction is the log-likelihood, in nats per step, that knowing it adds.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy
from jaxtyping import Float

from endorl.maths.least_squares import Matrix, Vector

# A varying effect is significant above this gain, or this multiple of the median direction's.
SIGNIFICANT_GAIN = 0.05
SIGNIFICANT_GAIN_RATIO = 25
# Keeps the subspace fixed where the Gauss-Newton objective is flat.
DAMPING = 0.002
GAUSS_NEWTON_STEPS = 3
# An unconfirmed direction is uncertain if its gain exceeds this fraction of the tolerance.
UNCERTAIN_FRACTION = 0.1
MAX_UNCERTAIN_DIRECTIONS = 2
# Down-weights directions with high posterior variance, where the distortion is largest.
POSTERIOR_VARIANCE_PENALTY = 100

Basis = Float[np.ndarray, "latent size"]
"""Orthonormal columns."""
DirectionTest = Callable[[Basis, Vector], bool]
"""Whether a direction helps to predict the targets and the next value of a subspace."""


@dataclass(frozen=True)
class JacobianStatistics:
    """Derivatives with respect to the latent state, at a sample of steps."""

    target_gradients: list[Float[np.ndarray, "steps latent"]]
    """In units of each target's noise."""
    jacobians: Float[np.ndarray, "steps next latent"]
    noise_covariance: Float[np.ndarray, "latent latent"]
    """The covariance of the next state about its prediction."""
    posterior_covariance: Float[np.ndarray, "latent latent"]
    step_count: int
    """The size of the training set."""

    def compute_null_gain(self, basis: Basis) -> float:
        """Return the largest gain that estimation error alone would give (Marchenko and Pastur)."""
        rank = basis.shape[1]
        return (rank**0.5 + (len(basis) - rank) ** 0.5) ** 2 / (2 * self.step_count)

    def restrict_to(self, basis: Basis, target_gradients: list[np.ndarray]) -> JacobianStatistics:
        """Return the statistics in the coordinates of `basis`, with new targets."""
        matrices = self.jacobians, self.noise_covariance, self.posterior_covariance
        jacobians, noise, posterior = (basis.T @ matrix @ basis for matrix in matrices)
        return JacobianStatistics(target_gradients, jacobians, noise, posterior, self.step_count)

    def invert_noise_factor(self, basis: Basis) -> Matrix:
        """Return the inverse Cholesky factor of the noise of the subspace's next value.

        It is triangular, so no axis is mixed with a later one.
        """
        return np.linalg.inv(np.linalg.cholesky(basis.T @ self.noise_covariance @ basis))

    def compute_effects(self, basis: Basis) -> list[Float[np.ndarray, "steps outputs latent"]]:
        """Return the Jacobians of each target and of the subspace's next value, in noise units."""
        dynamics = self.invert_noise_factor(basis) @ basis.T @ self.jacobians
        return [*(gradient[:, None] for gradient in self.target_gradients), dynamics]


def _compute_gramian(effect: np.ndarray) -> Matrix:
    """Return the matrix G for which v G v is the gain of the direction v."""
    rows = effect.reshape(-1, effect.shape[-1])
    return rows.T @ rows / (2 * len(effect))


def _compute_varying_gramian(effect: np.ndarray, basis: Basis) -> Matrix:
    """Return the significant part, within `basis`, of the Gramian of the centred `effect`."""
    gramian = _compute_gramian(effect - effect.mean(axis=0))
    gains, directions = np.linalg.eigh(basis.T @ gramian @ basis)
    is_significant = gains > min(SIGNIFICANT_GAIN, SIGNIFICANT_GAIN_RATIO * np.median(gains))
    directions = basis @ directions[:, is_significant]
    return directions * gains[is_significant] @ directions.T


def _compute_gain_matrix(statistics: JacobianStatistics, basis: Basis) -> Matrix:
    """Return the Gramian of the mean effects, plus that of varying effects outside `basis`."""
    complement = _compute_complement(basis)
    gramians = [
        _compute_gramian(effect.mean(axis=0, keepdims=True))
        + _compute_varying_gramian(effect, complement)
        for effect in statistics.compute_effects(basis)
    ]
    return np.sum(gramians, axis=0)


def _compute_complement(basis: Basis) -> Basis:
    return scipy.linalg.null_space(basis.T) if basis.size else np.eye(len(basis))


def find_closed_subspace(
    statistics: JacobianStatistics,
    tolerance: float,
    confirm: DirectionTest,
    *,
    keep_uncertain: bool,
) -> Basis:
    """Grow a subspace greedily, until no direction outside it gains more than `tolerance`.

    Args:
        statistics: The Jacobians of the targets and of the dynamics.
        tolerance: The gain that may be lost, in nats per step.
        confirm: Must accept a direction before it is added.
        keep_uncertain: Also add up to `MAX_UNCERTAIN_DIRECTIONS` weak or unconfirmed directions.
    """
    size = len(statistics.noise_covariance)
    basis, uncertain_count = np.zeros((size, 0)), 0
    while uncertain_count < MAX_UNCERTAIN_DIRECTIONS and basis.shape[1] < size:
        complement = _compute_complement(basis)
        gain_matrix = _compute_gain_matrix(statistics, basis)
        gains, directions = np.linalg.eigh(complement.T @ gain_matrix @ complement)
        directions = (complement @ directions).T
        variances = np.sum(directions @ statistics.posterior_covariance * directions, axis=1)
        gains /= 1 + POSTERIOR_VARIANCE_PENALTY * variances
        gains, directions = np.sort(gains)[::-1], directions[np.argsort(-gains)]
        # One at a time, since the weaker ones may be only estimation errors of the strongest.
        null_gain = statistics.compute_null_gain(basis)
        candidates = directions[gains > tolerance + null_gain]
        direction = next((v for v in candidates if confirm(basis, v)), None)
        if direction is None and not (keep_uncertain and gains[0] > UNCERTAIN_FRACTION * tolerance):
            break
        # After an uncertain direction even a confirmed one is uncertain, since it may only be a
        # cause of the former. The search continues only after a gain above the null gain.
        if direction is None or uncertain_count:
            is_above_null = gains[0] > max(null_gain, tolerance / 4)
            uncertain_count += 1 if is_above_null else MAX_UNCERTAIN_DIRECTIONS
        direction = directions[0] if direction is None else direction
        basis = np.column_stack([basis, direction])
        for _ in range(GAUSS_NEWTON_STEPS):
            basis = _refine_basis(statistics, basis)
    return basis


def _compute_residual_gain(statistics: JacobianStatistics, basis: Basis) -> float:
    """Return the gain of the best direction outside `basis`."""
    complement = _compute_complement(basis)
    if not complement.size:
        return 0.0
    gain_matrix = _compute_gain_matrix(statistics, basis)
    return float(np.linalg.eigvalsh(complement.T @ gain_matrix @ complement)[-1])


def _refine_basis(statistics: JacobianStatistics, basis: Basis) -> Basis:
    """Rotate `basis` by one Gauss-Newton step, to reduce the gain that remains outside it."""
    complement, jacobian = _compute_complement(basis), statistics.jacobians.mean(axis=0)
    if not complement.size:
        return basis
    effects = statistics.compute_effects(basis)
    varying = sum(_compute_varying_gramian(effect, np.eye(len(basis))) for effect in effects)
    gains, directions = np.linalg.eigh(2 * varying)
    means = [gradient.mean(axis=0) for gradient in statistics.target_gradients]
    fixed_rows = np.vstack([(directions * np.sqrt(gains.clip(0))).T, *means])
    whitening, identity = statistics.invert_noise_factor(basis), np.eye(complement.shape[1])
    rows = np.vstack([fixed_rows, whitening @ basis.T @ jacobian])
    design = np.kron(rows @ basis, identity)
    complement_jacobian = complement.T @ jacobian @ complement
    design[len(fixed_rows) * len(identity) :] -= np.kron(whitening, complement_jacobian.T)
    gram = design.T @ design + DAMPING * np.eye(design.shape[1])
    step = np.linalg.solve(gram, design.T @ (rows @ complement).ravel()).reshape(-1, len(identity))
    return np.linalg.qr(basis + complement @ step.T)[0]


def find_closed_axes(
    statistics: JacobianStatistics, axes: Matrix, tolerance: float
) -> np.ndarray | None:
    """Return the mask of the columns of `axes` that span a closed subspace, or None if none do."""
    # A row of the inverse is the direction that changes only one coordinate.
    duals = np.linalg.inv(axes)
    duals /= np.linalg.norm(duals, axis=1, keepdims=True)
    selected = np.zeros(len(axes), bool)
    while not selected.all():
        basis = np.linalg.qr(axes[:, selected])[0]
        gains = np.sum(duals @ _compute_gain_matrix(statistics, basis) * duals, axis=1) * ~selected
        if gains.max() <= (threshold := tolerance + statistics.compute_null_gain(basis)):
            return selected if _compute_residual_gain(statistics, basis) < 2 * threshold else None
        selected[gains.argmax()] = True
    return selected
