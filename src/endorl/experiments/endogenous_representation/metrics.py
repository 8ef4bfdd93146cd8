"""Metrics of an encoder φ on the toy ExoMDP. Only these read the true state."""

import jax
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from endorl.envs.toy import BLOCK_SIZE, STATE_SIZE, ToySystem
from endorl.envs.toy_jax import sample_uniform_episodes
from endorl.maths.least_squares import solve_ridge
from endorl.maths.sensitivity import compute_mean_absolute_jacobian
from endorl.representations.endogenous_encoder import EndogenousEncoder

JACOBIAN_EPISODES = 64
PROBE_EPISODES = 1_024
# Relative to the RMS standard deviation of φ's units. Without noise, a probe decodes a strongly
# attenuated block as accurately as an unattenuated one.
PROBE_NOISE_SCALE = 0.1

BLOCKS = {"endogenous": slice(BLOCK_SIZE), "exogenous": slice(BLOCK_SIZE, STATE_SIZE)}


def compute_jacobian(
    system: ToySystem, encoder: EndogenousEncoder, key: PRNGKeyArray
) -> Float[Array, "units state"]:
    """Return the mean |Dφ| with respect to the true state, through the mixing.

    Args:
        system: The ExoMDP.
        encoder: The encoder φ.
        key: Samples the episodes of the uniform policy.
    """

    def encode(state: Array) -> Array:
        return encoder(system.compute_observation(state))

    _, states = sample_uniform_episodes(system, key, JACOBIAN_EPISODES)
    by_step = jax.lax.map(lambda x: compute_mean_absolute_jacobian(encode, x, jax.jacfwd), states)
    return by_step.mean(axis=0)


@jax.jit
def _sample_encodings(
    system: ToySystem, encoder: EndogenousEncoder, key: PRNGKeyArray
) -> tuple[Array, ...]:
    episodes, states = sample_uniform_episodes(system, key, PROBE_EPISODES)
    phi = encoder(episodes.obs)
    scores = encoder.network.head(phi)
    return tuple(x.swapaxes(0, 1).reshape(-1, x.shape[-1]) for x in (states, phi, scores))


def compute_final_metrics(
    system: ToySystem, encoder: EndogenousEncoder, key: PRNGKeyArray
) -> dict[str, float]:
    """Return the relative advantage error, and each block's clean and noisy probe R².

    Args:
        system: The ExoMDP.
        encoder: The encoder φ.
        key: Samples the episodes of the uniform policy.
    """
    states, phi, scores = (np.asarray(x, float) for x in _sample_encodings(system, encoder, key))
    # The state's distribution is the same at every step, so no learner can infer the time step.
    true_advantages = states[:, :BLOCK_SIZE] @ system.compute_advantage_weights().mean(axis=0)
    advantages = scores - scores.mean(axis=1, keepdims=True)
    squared_error = np.mean((advantages - true_advantages) ** 2)
    metrics = {"advantage_error": float(squared_error / np.mean(true_advantages**2))}
    noise = np.random.default_rng(0).standard_normal(phi.shape)
    noisy_phi = phi + PROBE_NOISE_SCALE * np.sqrt(phi.var(axis=0).mean()) * noise
    for probe, features in {"probe": phi, "noisy_probe": noisy_phi}.items():
        r2 = compute_probe_r2(features, states)
        metrics |= {f"{name}_{probe}": float(r2[block].mean()) for name, block in BLOCKS.items()}
    return metrics


def compute_probe_r2(features: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Fit a linear probe on the first half of the rows, and return each target's R² on the rest.

    Args:
        features: The probe's inputs, with the axes (row, feature).
        targets: Its targets, with the axes (row, target).
    """
    design, half = np.column_stack([features, np.ones(len(features))]), len(features) // 2
    weights = solve_ridge(design[:half], targets[:half], 1e-9 * features.var(axis=0).mean())
    errors = targets[half:] - design[half:] @ weights
    return 1 - np.mean(errors**2, axis=0) / targets[half:].var(axis=0)
