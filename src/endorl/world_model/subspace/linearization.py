"""Jacobians of a fitted, unmasked VAE with respect to its whitened latent coordinates."""

from functools import cached_property
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy

from endorl.core.trajectory import Array
from endorl.maths.least_squares import Matrix, Vector
from endorl.world_model.initialization import fit_affine
from endorl.world_model.optimization import infer_posterior
from endorl.world_model.sequences import SequenceBatch, SequenceSplit
from endorl.world_model.subspace.basis import LatentBasis, fit_latent_basis
from endorl.world_model.subspace.closure import Basis, JacobianStatistics
from endorl.world_model.vae import Vae

SAMPLE_SIZE = 2_048
# The latent's estimation error, as a fraction of its variance. It limits every prediction.
LATENT_ERROR_VARIANCE = 0.1
MIN_VARIANCE = 5e-3
MIN_REWARD_R2 = 0.1
MIN_TERMINATIONS = 10
# Small, so that a sensor's rate of change becomes a coordinate only after all the sensors.
SENSOR_RATE_WEIGHT = 0.1
# Small, so that the estimation error of an impulse response stays below the tolerance.
IMPULSE_WEIGHT = 0.2
IMPULSE_LAGS = (0, 4)
# Relative to the state's noise. Any larger impulse response has full weight.
IMPULSE_SATURATION = 0.1
TERMINATION_WEIGHT = 0.5


class Prediction(NamedTuple):
    """The outputs of the VAE for one step, or their Jacobians."""

    next_state: Array
    reward: Array
    termination_logit: Array
    observation: Array


class _TransitionSample(NamedTuple):
    steps: SequenceBatch
    states: Matrix
    next_states: Matrix
    has_successor: np.ndarray
    """Where `next_states` is meaningful."""


def _sample_transitions(sequence: SequenceBatch, states: Matrix) -> _TransitionSample:
    indices = sequence.subsample_steps(SAMPLE_SIZE)
    steps, next_states = sequence.take_rows(indices), np.roll(states, -1, axis=0)[indices]
    return _TransitionSample(steps, states[indices], next_states, sequence.has_successor[indices])


@eqx.filter_jit
def _predict_step(vae: Vae, basis: LatentBasis, coordinates: Array, actions: Array) -> Prediction:
    states = basis.mean + coordinates @ basis.reconstruction
    return Prediction(
        basis.project_states(vae.predict_transition(states, actions).expectation),
        vae.predict_reward(states, actions),
        vae.predict_termination(states, actions),
        vae.predict_observation(states),
    )


@eqx.filter_jit
def _compute_jacobians(
    vae: Vae, basis: LatentBasis, coordinates: Array, actions: Array
) -> Prediction:
    """Return the Jacobians, with the input axis last. The observation's is the mean over rows."""

    def compute_jvp(direction: Array) -> Prediction:
        # Rows are independent, so one tangent serves them all.
        tangent = jnp.broadcast_to(direction, coordinates.shape)
        return jax.jvp(lambda x: _predict_step(vae, basis, x, actions), [coordinates], [tangent])[1]

    jacobians = jax.lax.map(compute_jvp, jnp.eye(coordinates.shape[1]))
    jacobians = jacobians._replace(observation=jacobians.observation.mean(axis=1))
    return jax.tree.map(lambda x: jnp.moveaxis(x, 0, -1), jacobians)


def scale_by_noise(gradients: Matrix, variance: float) -> Matrix:
    """Divide a target's gradients by its noise: `variance` plus the propagated latent error."""
    squared_norms = np.sum(gradients**2, 1, keepdims=True)
    return gradients / np.sqrt(variance + LATENT_ERROR_VARIANCE * squared_norms)


class ModelLinearization:
    """The statistics of a fitted VAE from which its subspaces are identified.

    Attributes:
        vae: The model, with dense masks.
        train: The training set.
        states: The posterior mean at each row of `train`.
        posterior_variance: The median posterior variance of each coordinate.
        latent_basis: The whitened coordinates that every method's arguments and results are in.
    """

    def __init__(self, vae: Vae, delta_std: Array, split: SequenceSplit) -> None:
        encoder, train, validation = vae.networks.encoder, split.train, split.validation
        self.vae, self.train, self._delta_std = vae, train, np.asarray(delta_std)
        posterior = infer_posterior(encoder, delta_std, train)
        self.states = posterior.mean
        self.posterior_variance = np.median(np.exp(2 * posterior.log_std), axis=0)
        basis = fit_latent_basis(self.states, self.posterior_variance, train, self._delta_std)
        self.latent_basis = basis
        means = infer_posterior(encoder, delta_std, validation).mean
        self._validation_sample = _sample_transitions(validation, basis.project_states(means))
        self._train_sample = _sample_transitions(train, basis.project_states(self.states))

    @cached_property
    def _jacobians(self) -> Prediction:
        sample = self._train_sample
        jacobians = _compute_jacobians(
            self.vae, self.latent_basis, sample.states, sample.steps.action
        )
        return Prediction(*(np.asarray(jacobian, float) for jacobian in jacobians))

    def _predict_outputs(self, states: Matrix, actions: Matrix) -> Prediction:
        return jax.device_get(_predict_step(self.vae, self.latent_basis, states, actions))

    @cached_property
    def _reward_noise_variance(self) -> float:
        sample = self._validation_sample
        prediction = self._predict_outputs(sample.states, sample.steps.action)
        return MIN_VARIANCE + float(np.mean((prediction.reward - sample.steps.reward) ** 2))

    @cached_property
    def statistics(self) -> JacobianStatistics:
        """The Jacobians of the dynamics, with the reward and any termination as targets."""
        sample, jacobians, basis = self._train_sample, self._jacobians, self.latent_basis
        prediction = self._predict_outputs(sample.states, sample.steps.action)
        targets = [scale_by_noise(jacobians.reward, self._reward_noise_variance)]
        if (terminal_steps := np.flatnonzero(self.train.terminated)).size:
            # Terminations may be rare and still decide the return, so they are oversampled.
            indices = np.resize(terminal_steps, SAMPLE_SIZE)
            states, actions = basis.project_states(self.states[indices]), self.train.action[indices]
            gradients = _compute_jacobians(self.vae, basis, states, actions).termination_logit
            targets.append(TERMINATION_WEIGHT * scale_by_noise(np.asarray(gradients, float), 1.0))
        residual = (sample.next_states - prediction.next_state)[sample.has_successor]
        noise = residual.T @ residual / max(1, len(residual))
        noise += MIN_VARIANCE * np.eye(len(noise))
        return JacobianStatistics(
            target_gradients=targets,
            jacobians=jacobians.next_state,
            noise_covariance=noise,
            posterior_covariance=basis.projection.T * self.posterior_variance @ basis.projection,
            step_count=self.train.valid.sum(),
        )

    @property
    def is_identifiable(self) -> bool:
        """Whether the reward is predicted well enough, and any terminations are frequent enough."""
        reward = self._validation_sample.steps.reward
        if np.ptp(reward) and not self._reward_noise_variance < (1 - MIN_REWARD_R2) * reward.var():
            return False
        return not 0 < self.train.terminated.sum() < MIN_TERMINATIONS

    def confirm_direction(self, basis: Basis, direction: Vector) -> bool:
        """Return True if removing `direction` does not lower the validation loss.

        The loss covers the reward, termination and the next value of the subspace `basis`.
        """
        steps, states, next_states, has_successor = self._validation_sample
        whitening = self.statistics.invert_noise_factor(basis) @ basis.T

        def compute_loss(states: Matrix) -> float:
            prediction = self._predict_outputs(states, steps.action)
            residual = (prediction.next_state - next_states) @ whitening.T
            errors = np.sum(residual**2, axis=1) * has_successor
            errors += (prediction.reward - steps.reward) ** 2 / self._reward_noise_variance
            logits = prediction.termination_logit
            signed_logits = np.where(steps.terminated, -logits, logits)
            return float(np.mean(errors / 2 + np.logaddexp(0, signed_logits)))

        ablated = states - np.outer(states @ direction, direction)
        return compute_loss(states) <= compute_loss(ablated)

    def compute_impulse_responses(self, basis: Basis) -> list[Matrix]:
        """Return the response of a subspace to each action at `IMPULSE_LAGS`, as targets."""
        actions, has_successor = self.train.action, self.train.has_successor
        states = self.latent_basis.project_states(self.states) @ basis
        design = np.column_stack([actions, states])[has_successor]
        dynamics = fit_affine(design, np.roll(states, -1, axis=0)[has_successor])
        input_matrix, state_matrix = np.split(dynamics.weights, [actions.shape[1]])
        responses = np.vstack(
            [input_matrix @ np.linalg.matrix_power(state_matrix, lag) for lag in IMPULSE_LAGS]
        )
        responses /= np.mean(dynamics.residual_std + MIN_VARIANCE)
        return list(IMPULSE_WEIGHT * scale_by_noise(responses, IMPULSE_SATURATION**2)[:, None])

    def find_sensor_axes(self) -> Matrix:
        """Return linearly independent unit axes, each one sensor or one sensor's rate of change."""
        loadings, size = self._jacobians.observation, len(self.latent_basis.reconstruction)
        delta_jacobian = self.statistics.jacobians.mean(axis=0) - np.eye(size)
        rates = SENSOR_RATE_WEIGHT * loadings @ delta_jacobian / self._delta_std[:, None]
        candidates = np.vstack([loadings, rates]).T
        triangular, pivots = scipy.linalg.qr(candidates, mode="r", pivoting=True)
        rank = max(1, np.sum(abs(triangular.diagonal()) > 0.2 * SENSOR_RATE_WEIGHT))
        axes = candidates[:, np.sort(pivots[:rank])]
        return axes / np.linalg.norm(axes, axis=0)
