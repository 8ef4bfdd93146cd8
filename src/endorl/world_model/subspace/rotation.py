"""A change of latent basis into three blocks: the decision subspace, the other ASRs, and the rest.

Gates alone stay in a local optimum, because no single edge can be removed while blocks are mixed.
"""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np
import scipy

from endorl.maths.least_squares import Matrix
from endorl.networks.mlp import Mlp
from endorl.world_model.config import ModelConfig
from endorl.world_model.initialization import fit_linear_transition
from endorl.world_model.subspace.basis import LatentBasis
from endorl.world_model.subspace.closure import (
    Basis,
    JacobianStatistics,
    find_closed_axes,
    find_closed_subspace,
)
from endorl.world_model.subspace.linearization import ModelLinearization
from endorl.world_model.vae import Decoder, Vae, VaeNetworks, create_dense_masks

# ADDITIVE coordinates are ASRs that add to the reward but do not affect the advantage.
DECISION, ADDITIVE, IRRELEVANT = range(3)

DecisionTargets = Callable[[Basis], list[np.ndarray] | None]
"""Returns the target gradients that decisions depend on, along a basis, or None to keep it all."""


class Blocks(NamedTuple):
    """New latent axes, as columns in whitened coordinates, and the block of each."""

    axes: Matrix
    labels: np.ndarray
    """DECISION, ADDITIVE or IRRELEVANT, in ascending order."""


def find_blocks(
    linearization: ModelLinearization, tolerance: float, compute_targets: DecisionTargets
) -> Blocks:
    """Identify the ASRs and, within them, the decision subspace.

    Args:
        linearization: The Jacobians of the dense model.
        tolerance: The log-likelihood, in nats per step, that an excluded direction may cost.
        compute_targets: Defines the decision subspace.
    """
    statistics = linearization.statistics
    asr_basis = find_closed_subspace(
        statistics, tolerance, linearization.confirm_direction, keep_uncertain=True
    )
    if not linearization.is_identifiable or not asr_basis.size:
        # Finding no cause is weak evidence that there is none.
        size = len(asr_basis)
        return Blocks(np.eye(size), np.full(size, DECISION))
    sensor_axes = linearization.find_sensor_axes()
    axes = np.column_stack([sensor_axes, scipy.linalg.null_space(sensor_axes.T)])
    is_asr = find_closed_axes(statistics, axes, tolerance)
    # Sensors are more interpretable than mixtures, so they are preferred unless more are needed.
    if is_asr is not None and 0 < is_asr.sum() <= asr_basis.shape[1] + 1:
        kept = is_asr | (np.arange(len(axes)) < sensor_axes.shape[1])
        return _label_axes(statistics, axes[:, kept], is_asr[kept], tolerance, compute_targets)
    decision_basis = np.eye(asr_basis.shape[1])
    if (targets := compute_targets(asr_basis)) is not None:
        restricted = statistics.restrict_to(asr_basis, targets)
        closure = find_closed_subspace(
            restricted, 2 * tolerance, lambda *_: True, keep_uncertain=False
        )
        decision_basis = closure if closure.size else decision_basis
    additive_basis = asr_basis @ scipy.linalg.null_space(decision_basis.T)
    bases = asr_basis @ decision_basis, additive_basis, scipy.linalg.null_space(asr_basis.T)
    # The transition assumes independent noise, so each axis is decorrelated from the earlier ones.
    ordered = np.column_stack(bases)
    axes = ordered @ statistics.invert_noise_factor(ordered).T
    labels = np.repeat([DECISION, ADDITIVE, IRRELEVANT], [basis.shape[1] for basis in bases])
    return Blocks(axes / np.linalg.norm(axes, axis=0), labels)


def _label_axes(
    statistics: JacobianStatistics,
    axes: Matrix,
    is_asr: np.ndarray,
    tolerance: float,
    compute_targets: DecisionTargets,
) -> Blocks:
    """Assign the given `axes` to blocks without mixing them, and sort them by block."""
    basis, asr_axes = np.linalg.qr(axes[:, is_asr])
    labels = np.where(is_asr, DECISION, IRRELEVANT)
    if (targets := compute_targets(basis)) is not None:
        restricted = statistics.restrict_to(basis, targets)
        is_decision = find_closed_axes(restricted, asr_axes, 2 * tolerance)
        if is_decision is not None and is_decision.any():
            labels[is_asr] = np.where(is_decision, DECISION, ADDITIVE)
    order = np.argsort(labels, kind="stable")
    return Blocks(axes[:, order], labels[order])


def rotate_vae(
    linearization: ModelLinearization, blocks: Blocks, config: ModelConfig, rng: np.random.Generator
) -> Vae:
    """Return the VAE in the coordinates of `blocks`, with a newly initialized transition.

    Its masks allow no edge from a later block to an earlier one.
    """
    vae, labels = linearization.vae, blocks.labels
    basis = linearization.latent_basis.change_axes(blocks.axes)
    old: VaeNetworks = jax.device_get(vae.networks)
    masks = create_dense_masks(len(labels), len(vae.masks.action_to_reward))._replace(
        state_to_state=(labels[:, None] <= labels).astype(np.float32),
        state_to_reward=(labels < IRRELEVANT).astype(np.float32),
    )
    (weights,), (bias,) = old.encoder.mean.weights, old.encoder.mean.biases
    std = np.sqrt(linearization.posterior_variance @ basis.projection**2)
    heads = (
        Mlp([weights @ basis.projection], [basis.project_states(bias)]),
        Mlp([np.zeros((len(weights), len(labels)))], [np.log(std)]),
    )
    states = basis.project_states(linearization.states)
    states += std * rng.standard_normal(states.shape)
    input_mask = np.asarray(vae._replace(masks=masks).transition_mask)
    networks = old._replace(
        encoder=eqx.tree_at(lambda encoder: (encoder.mean, encoder.log_std), old.encoder, heads),
        observation=_rotate_decoder(basis, old.observation),
        reward=_rotate_decoder(basis, old.reward),
        termination=_rotate_decoder(basis, old.termination),
        transition=fit_linear_transition(config, linearization.train, states, input_mask, rng),
    )
    return Vae(jax.tree.map(np.float32, networks), masks, vae.action_entries)


def _rotate_decoder(basis: LatentBasis, decoder: Decoder) -> Decoder:
    """Return the same function of the coordinates of `basis`. Any further inputs are actions."""
    size, weights, biases = len(basis.mean), decoder.network.weights, [*decoder.network.biases]
    biases[0] = biases[0] + basis.mean @ weights[0][:size]
    biases[-1] = biases[-1] + basis.mean @ decoder.linear[:size]
    linear, first_layer = (
        np.vstack([basis.reconstruction @ matrix[:size], matrix[size:]])
        for matrix in (decoder.linear, weights[0])
    )
    return Decoder(linear, Mlp([first_layer, *weights[1:]], biases))
