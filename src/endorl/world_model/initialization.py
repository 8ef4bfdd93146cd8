"""Initialization of the VAE by reduced-rank regression, which saves thousands of gradient steps."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from endorl.maths.least_squares import Matrix, solve_ridge
from endorl.maths.whitening import compute_covariance
from endorl.world_model.config import MAX_LATENT, ModelConfig
from endorl.world_model.encoder import build_encoder_inputs
from endorl.world_model.sequences import SequenceBatch
from endorl.world_model.transition import Transition
from endorl.world_model.vae import LikelihoodLogStds, VaeNetworks

# A direction gets a latent coordinate if it predicts this fraction of one signal's variance.
MIN_EXPLAINED_VARIANCE = 0.05
EXTRA_COORDINATES = 2
INITIAL_POSTERIOR_STD = 0.1
RIDGE_PENALTY = 1e-3
# Relative to the standard deviation of a feature's one-step difference.
MAX_LINEAR_ERROR = 0.1
MIN_SAMPLES_PER_INPUT = 10


class AffineFit(NamedTuple):
    """A ridge regression with an intercept."""

    weights: Matrix
    offset: Float[np.ndarray, " outputs"]
    residual_std: Float[np.ndarray, " outputs"]


def fit_affine(inputs: Matrix, outputs: Matrix) -> AffineFit:
    """Fit `outputs = inputs @ weights + offset` in double precision."""
    inputs, outputs = inputs.astype(float), outputs.astype(float)
    weights = solve_ridge(inputs - inputs.mean(axis=0), outputs, RIDGE_PENALTY)
    residual = outputs - inputs @ weights
    return AffineFit(weights, residual.mean(axis=0), residual.std(axis=0))


def _build_inputs(sequence: SequenceBatch, delta_std: np.ndarray) -> Matrix:
    previous = sequence.take_rows(np.arange(len(sequence.first)) - 1)
    inputs = build_encoder_inputs(
        previous.features, previous.action, sequence.features, sequence.first, delta_std
    )
    return np.asarray(inputs, float)


def is_nearly_linear(sequence: SequenceBatch, delta_std: np.ndarray) -> bool:
    """Return True if a regression on the last two steps predicts each feature's next difference."""
    usable = sequence.has_successor & ~sequence.first
    design = np.column_stack([_build_inputs(sequence, delta_std), sequence.action])[usable]
    deltas = (np.roll(sequence.features, -1, axis=0) - sequence.features)[usable] / delta_std
    if len(design) <= MIN_SAMPLES_PER_INPUT * design.shape[1]:
        return False
    return bool(fit_affine(design, deltas).residual_std.max() < MAX_LINEAR_ERROR)


def initialize_networks(
    config: ModelConfig, sequence: SequenceBatch, delta_std: np.ndarray, rng: np.random.Generator
) -> VaeNetworks:
    """Return linear networks whose latent is the part of the past that best predicts the future.

    Args:
        config: If its `latent` is 0, the rank of the regression sets the latent dimension.
        sequence: The training set.
        delta_std: The standard deviation of each feature's one-step difference.
        rng: Samples the remaining weights.
    """
    successors = sequence.take_rows(np.arange(len(sequence.first)) + 1)
    inputs, has_successor = _build_inputs(sequence, delta_std), sequence.has_successor
    valid, is_observed = sequence.valid, sequence.is_observed
    # The difference after next, since the next one is correlated with the current sensor noise.
    deltas = (np.roll(successors.features, -1, axis=0) - successors.features) / delta_std
    deltas *= np.roll(has_successor, -1)[:, None]
    next_features = successors.features * has_successor[:, None]
    targets = np.column_stack([next_features, deltas, sequence.reward])[valid]
    design = np.column_stack([inputs, sequence.action, successors.action])[valid]
    weights = fit_affine(design, targets).weights[: inputs.shape[1]]
    variances, directions = np.linalg.eigh(weights.T @ compute_covariance(inputs[valid]) @ weights)
    max_rank = config.latent or MAX_LATENT - EXTRA_COORDINATES
    rank = min(int((variances > MIN_EXPLAINED_VARIANCE).sum()), max_rank)
    latent_size = config.latent or rank + EXTRA_COORDINATES
    extra_weights = rng.normal(size=(len(weights), latent_size - rank))
    weights = np.column_stack([weights @ directions[:, ::-1][:, :rank], extra_weights])
    states = inputs @ weights
    scale = np.maximum(states[is_observed].std(axis=0), 1e-6)
    offset = -states[is_observed].mean(axis=0) / scale
    states = states / scale + offset

    feature_count, action_size = sequence.features.shape[1], sequence.action.shape[1]
    networks = VaeNetworks.create(config, feature_count, action_size, latent_size, rng)
    encoder = networks.encoder
    encoder.mean.weights[0][: len(weights)] = weights / scale
    encoder.mean.biases[0][:] = offset
    encoder.log_std.biases[0][:] = np.log(INITIAL_POSTERIOR_STD)
    states += INITIAL_POSTERIOR_STD * rng.standard_normal(states.shape)
    state_actions = np.column_stack([states, sequence.action])
    obs_fit = fit_affine(states[is_observed], sequence.features[is_observed])
    reward_fit = fit_affine(state_actions[valid], sequence.reward[valid, None])
    next_obs_fit = fit_affine(state_actions[has_successor], successors.features[has_successor])
    termination_count = sequence.terminated.sum()
    odds = (termination_count + 0.01) / (valid.sum() - termination_count + 0.01)
    networks.termination.network.biases[-1][:] = np.log(odds)
    for decoder, affine in (networks.observation, obs_fit), (networks.reward, reward_fit):
        decoder.linear[:], decoder.network.biases[-1][:] = affine.weights, affine.offset
    (reward_std,) = reward_fit.residual_std
    stds = obs_fit.residual_std, reward_std, next_obs_fit.residual_std, reward_std
    return networks._replace(
        transition=fit_linear_transition(config, sequence, states, 1.0, rng),
        log_stds=LikelihoodLogStds(*(np.log(std + 1e-2).astype(np.float32) for std in stds)),
    )


def fit_linear_transition(
    config: ModelConfig,
    sequence: SequenceBatch,
    states: Matrix,
    mask: Matrix | float,
    rng: np.random.Generator,
) -> Transition:
    """Initialize a transition by regressing each coordinate's next value on its allowed inputs.

    `mask` has a row for each state and action feature, and a column for each coordinate.
    """
    has_successor = sequence.has_successor
    inputs = np.column_stack([states, sequence.action])[has_successor]
    next_states = np.roll(states, -1, axis=0)[has_successor]
    masks = np.broadcast_to(mask, (inputs.shape[1], states.shape[1])).T
    weights, offset, std = np.zeros(masks.T.shape), *np.zeros((2, len(masks)))
    for input_mask in np.unique(masks, axis=0):
        group = (masks == input_mask).all(axis=1)
        weights[:, group], offset[group], std[group] = fit_affine(
            inputs * input_mask, next_states[:, group]
        )
    return Transition.create(weights, offset, std + 1e-2, config.components, rng)
