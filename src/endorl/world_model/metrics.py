"""The coefficients of determination of a world model's predictions."""

import equinox as eqx
import numpy as np
import scipy
from jaxtyping import Array

from endorl.world_model.sequences import SequenceBatch
from endorl.world_model.vae import Vae

SAMPLE_SIZE = 4_096


@eqx.filter_jit
def _predict_targets(vae: Vae, states: Array, actions: Array) -> tuple[Array, ...]:
    next_obs = vae.predict_observation(vae.predict_transition(states, actions).expectation)
    reward, logits = vae.predict_reward(states, actions), vae.predict_termination(states, actions)
    return vae.predict_observation(states), next_obs, reward, logits


def compute_r2_scores(vae: Vae, sequence: SequenceBatch, states: np.ndarray) -> dict[str, float]:
    """Return the R² of each prediction, and McFadden's pseudo-R² for termination.

    `states` holds the latent state at each row of `sequence`. A constant target has no score.
    """
    indices = sequence.subsample_steps(SAMPLE_SIZE)
    sample, has_successor = sequence.take_rows(indices), sequence.has_successor[indices]
    next_features = sequence.take_rows(indices + 1).features[has_successor]
    predictions = _predict_targets(vae, states[indices], sample.action)
    obs, next_obs, reward, logits = map(np.asarray, predictions)
    pairs = {
        "observation": (obs, sample.features),
        "next_observation": (next_obs[has_successor], next_features),
        "next_observation_if_unchanged": (sample.features[has_successor], next_features),
        "reward": (reward, sample.reward),
    }
    scores = {
        name: 1 - np.mean((prediction - target) ** 2) / np.mean(target.var(axis=0))
        for name, (prediction, target) in pairs.items()
        if len(target) and np.ptp(target, axis=0).any()
    }
    if 0 < (rate := sample.terminated.mean()) < 1:
        loss = np.logaddexp(0, np.where(sample.terminated, -logits, logits)).mean()
        scores["termination"] = 1 - loss / scipy.special.entr([rate, 1 - rate]).sum()
    return {name: float(score) for name, score in scores.items()}
