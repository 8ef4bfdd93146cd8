"""Truncated backpropagation through time on the VAE, with masks sampled from binary gates."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Float, Scalar

from endorl.core.errors import DivergedError
from endorl.core.protocols import PyTree
from endorl.core.trajectory import Array
from endorl.maths.chunks import CHUNK_SIZE
from endorl.maths.graph import StructuralMatrices
from endorl.maths.soap import Shapes, SoapState
from endorl.world_model.encoder import GaussianPosterior, RecurrentEncoder, build_encoder_inputs
from endorl.world_model.information_losses import ReturnPredictors, compute_information_losses
from endorl.world_model.losses import Losses, compute_likelihood_losses
from endorl.world_model.sequences import SequenceBatch
from endorl.world_model.vae import Vae, VaeNetworks

WINDOW_LENGTH = 8
BATCH_SIZE = 32
UPDATES_PER_CALL = 100
"""The number of gradient steps in one compiled call."""
# Gate logits must change by several units in the time that weights change by a fraction of one.
GATE_LEARNING_RATE = 0.02
MAX_GATE_LOGIT = 6.0
MAX_GRADIENT_NORM = 30.0
LEARNING_RATE_SCHEDULE = optax.join_schedules(
    [optax.warmup_constant_schedule(0, 1, 5), optax.linear_schedule(1, 0, 50)], boundaries=[50]
)
"""By percentage of a stage, so that a stage's length is not part of any compiled function."""


class Parameters(NamedTuple):
    """The trainable parameters. The dense stage has only `networks`."""

    networks: VaeNetworks
    gates: StructuralMatrices | None = None
    """The logit of each edge, flattened so that SOAP does not precondition them jointly."""
    predictors: ReturnPredictors | None = None


class OptimizationState(NamedTuple):
    """The parameters and the state of their optimizer."""

    parameters: Parameters
    soap: SoapState

    @staticmethod
    def create(parameters: Parameters) -> OptimizationState:
        """Move `parameters` to the device and initialize the optimizer."""
        soap = SoapState.create(_get_shapes(parameters))
        return OptimizationState(jax.device_put(parameters), soap)


class LossContext(NamedTuple):
    """The inputs of the loss that are constant during one call of `run_gradient_steps`."""

    allowed_edges: StructuralMatrices
    """The masks before gating."""
    asr_mask: Float[Array, " latent"]
    action_entries: Array
    delta_std: Array
    weights: dict[str, Array]
    reward_edge_cost: Array
    """The sparsity penalty of an edge to the reward, relative to that of any other edge."""
    sample_gates: Array
    """1 samples and trains the gates. 0 freezes each at its mode."""


class Batch(NamedTuple):
    """The inputs of one gradient step, or of several along a leading axis."""

    windows: SequenceBatch
    """Each starts with one extra row, which only the encoder's first difference needs."""
    posterior_noise: Array
    gate_noise: StructuralMatrices
    """Logistic noise. An edge is present if its logit exceeds this."""
    learning_rate: Array


def compute_learning_rate_scales(progress: np.ndarray) -> np.ndarray:
    """Return the learning rate, relative to its peak, at each fraction `progress` of a stage."""
    # In double precision, so that a learning rate is rounded only once.
    with jax.enable_x64():
        return np.asarray(jax.jit(LEARNING_RATE_SCHEDULE)(100 * progress))


def sample_batches(
    sequence: SequenceBatch,
    masks: StructuralMatrices,
    learning_rates: np.ndarray,
    rng: np.random.Generator,
) -> Batch:
    """Sample one batch for each of `learning_rates`, with gate noise in the shapes of `masks`.

    Each batch element starts at a random row and continues in the next batch, so that the
    recurrent state carries over from window to window.
    """
    count, latent_size = len(learning_rates), len(masks.state_to_state)
    offsets = WINDOW_LENGTH * np.arange(count)[:, None, None]
    starts = rng.integers(len(sequence.first), size=BATCH_SIZE) + offsets
    noise = rng.standard_normal((count, WINDOW_LENGTH + 1, BATCH_SIZE, latent_size), np.float32)
    gate_noise = (rng.logistic(size=(count, *np.shape(mask))).astype(np.float32) for mask in masks)
    windows = sequence.take_rows(starts + np.arange(-1, WINDOW_LENGTH + 1)[:, None])
    return Batch(windows, noise, StructuralMatrices(*gate_noise), learning_rates.astype(np.float32))


def _encode_window(
    encoder: RecurrentEncoder, delta_std: Array, memory: Array, window: SequenceBatch
) -> tuple[Array, GaussianPosterior]:
    """Return the recurrent state and the posterior at rows 1 onwards, given `memory` at row 0."""
    first, features = window.first[1:], window.features
    inputs = build_encoder_inputs(features[:-1], window.action[:-1], features[1:], first, delta_std)
    return encoder(memory, inputs, first)


_encode_window_jit = eqx.filter_jit(_encode_window)


def infer_posterior(
    encoder: RecurrentEncoder, delta_std: Array, sequence: SequenceBatch
) -> GaussianPosterior:
    """Return the posterior at every row. Chunks have a fixed size, so that it compiles once."""
    memory, posteriors = np.zeros(len(encoder.recurrent_weights), np.float32), []
    for start in range(0, len(sequence.first), CHUNK_SIZE):
        window = sequence.take_rows(start + np.arange(-1, CHUNK_SIZE))
        memories, posterior = _encode_window_jit(encoder, delta_std, memory, window)
        memory = np.asarray(memories)[-1]
        posteriors.append(posterior)
    return jax.tree.map(lambda *chunks: np.concatenate(chunks)[: len(sequence.first)], *posteriors)


def _sample_masks(
    gates: StructuralMatrices, gate_noise: StructuralMatrices, context: LossContext
) -> StructuralMatrices:
    def sample_mask(logit: Array, noise: Array, allowed: Array) -> Array:
        # A straight-through estimator: a real-valued mask would only shrink, and stay nonzero.
        logit = logit.reshape(allowed.shape)
        probability = jax.nn.sigmoid(logit)
        is_present = logit > context.sample_gates * noise
        return allowed * (is_present + probability - jax.lax.stop_gradient(probability))

    return jax.tree.map(sample_mask, gates, gate_noise, context.allowed_edges)


def _compute_loss(
    parameters: Parameters, memory: Array, batch: Batch, context: LossContext
) -> tuple[Scalar, tuple[Array, Losses]]:
    networks, gates, predictors = parameters
    memories, posterior = _encode_window(networks.encoder, context.delta_std, memory, batch.windows)
    window = SequenceBatch(*(x[1:] for x in batch.windows))
    states = posterior.mean + jnp.exp(posterior.log_std) * batch.posterior_noise
    masks = context.allowed_edges
    if gates is not None:
        masks = _sample_masks(gates, batch.gate_noise, context)
    vae = Vae(networks, masks, context.action_entries)
    losses = compute_likelihood_losses(vae, window, posterior, states)
    if gates is not None:
        reward_edge_count = masks.state_to_reward.sum() + masks.action_to_reward.sum()
        edge_count = sum(mask.sum() for mask in masks)
        losses["sparsity"] = edge_count - (1 - context.reward_edge_cost) * reward_edge_count
    if predictors is not None:
        losses |= compute_information_losses(predictors, window, states, context.asr_mask)
    total = sum(context.weights.get(name, 1.0) * loss for name, loss in losses.items())
    # Consecutive windows overlap, and the next one's row 0 is this one's last but one.
    return jnp.asarray(total), (memories[-2], losses)


def _get_shapes(parameters: Parameters) -> Shapes:
    return [np.shape(leaf) for leaf in jax.tree.leaves(parameters)]


def run_gradient_steps(
    state: OptimizationState, batches: Batch, context: LossContext
) -> tuple[OptimizationState, dict[str, float]]:
    """Take one gradient step per batch. Return the new state and the mean of each loss.

    Raises:
        DivergedError: A gradient is not finite.
    """
    (parameters, soap), gradients, losses = _scan_gradient_steps(state, batches, context)
    if not np.isfinite(gradients := np.asarray(gradients)).all():
        raise DivergedError(
            "The world model's fit diverged: a gradient is not finite. Lower --model.learning-rate."
        )
    means = {name: float(np.mean(loss)) for name, loss in jax.device_get(losses).items()}
    soap = soap.update_bases(gradients, _get_shapes(parameters))
    return OptimizationState(parameters, soap), means


@eqx.filter_jit
def _scan_gradient_steps(
    state: OptimizationState, batches: Batch, context: LossContext
) -> tuple[OptimizationState, Array, Losses]:
    parameters, shapes = state.parameters, _get_shapes(state.parameters)
    weights, unflatten = ravel_pytree(parameters)
    sizes = [sum(leaf.size for leaf in jax.tree.leaves(part)) for part in parameters]
    is_gate = np.repeat([name == "gates" for name in Parameters._fields], sizes)

    def apply_batch(carry: tuple[Array, SoapState, Array], batch: Batch) -> tuple[PyTree, PyTree]:
        weights, soap, memory = carry
        gradient, (memory, losses) = jax.grad(
            lambda weights: _compute_loss(unflatten(weights), memory, batch, context), has_aux=True
        )(weights)
        gradient /= jnp.maximum(1, jnp.linalg.norm(gradient) / MAX_GRADIENT_NORM)
        soap, direction = soap.compute_update(gradient, shapes)
        gates = weights - context.sample_gates * GATE_LEARNING_RATE * direction
        gates = gates.clip(-MAX_GATE_LOGIT, MAX_GATE_LOGIT)
        weights = jnp.where(is_gate, gates, weights - batch.learning_rate * direction)
        return (weights, soap, memory), (gradient, losses)

    memory = jnp.zeros((BATCH_SIZE, len(parameters.networks.encoder.recurrent_weights)))
    carry = weights, state.soap, memory
    (weights, soap, _), (gradients, losses) = jax.lax.scan(apply_batch, carry, batches)
    return OptimizationState(unflatten(weights), soap), gradients, losses
