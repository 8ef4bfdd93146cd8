"""The toy ExoMDP of Pan and Schölkopf (2023). Its dynamics run on NumPy and JAX arrays alike."""

from typing import Annotated, Any, Literal, NamedTuple, Self

import gymnasium as gym
import numpy as np
from msgspec import Meta

from endorl.core.trajectory import Array
from endorl.core.validation import BaseConfig, NonNegativeInt, PositiveFloat, apply_overrides
from endorl.envs.latent_env import LatentEnv, apply_mixing

BLOCK_SIZE = 16
"""Size of the endogenous state, which comes first, and of the exogenous state."""
STATE_SIZE = 2 * BLOCK_SIZE
ACTION_COUNT = 4
HORIZON = 16
MIXING_WIDTH = 128

Mixing = Literal["identity", "linear", "nonlinear"]


class ToyConfig(BaseConfig):
    """Settings of the toy ExoMDP."""

    mixing: Mixing = "identity"
    """The map from the state to the observation."""
    mixing_gain: PositiveFloat = 3**-0.5
    """The nonlinear mixing's weights have variance gain² / fan-in."""
    system_seed: NonNegativeInt = 0
    """Seed of every matrix. The three mixings of one seed share their dynamics and rewards."""
    exogenous_seed: NonNegativeInt = 0
    """Seed of the exogenous transition matrix only."""
    exogenous_growth: Annotated[float, Meta(ge=0, le=2)] = 1.0
    """The exogenous state's norm is multiplied by this at each step."""


class ToySystem(NamedTuple):
    """The toy ExoMDP's parameters and dynamics. States are row vectors, with any leading axes."""

    endogenous: Array
    """An orthogonal transition matrix per action, with axes (action, state, next state)."""
    exogenous: Array
    endogenous_reward: Array
    """Weights with axes (state, action)."""
    exogenous_reward: Array
    mixing: tuple[Array, ...]
    """Weight matrices of the observation network, with a tanh between consecutive ones."""

    @classmethod
    def from_config(cls, config: ToyConfig) -> Self:
        """Sample every matrix from the seeds in `config`."""
        rng = np.random.default_rng([config.system_seed, 0])
        exogenous_rng = np.random.default_rng([config.system_seed, 1, config.exogenous_seed])

        def sample_weights(*shape: int, gain: float = 1.0) -> np.ndarray:
            return rng.normal(0, gain / shape[0] ** 0.5, shape).astype(np.float32)

        endogenous = np.stack([_sample_orthogonal(rng) for _ in range(ACTION_COUNT)])
        reward_weights = sample_weights(BLOCK_SIZE, ACTION_COUNT), sample_weights(BLOCK_SIZE)
        mixings = {
            "identity": (),
            "linear": (sample_weights(STATE_SIZE, STATE_SIZE),),
            "nonlinear": (
                sample_weights(STATE_SIZE, MIXING_WIDTH, gain=config.mixing_gain),
                sample_weights(MIXING_WIDTH, STATE_SIZE, gain=config.mixing_gain),
            ),
        }
        exogenous = config.exogenous_growth * _sample_orthogonal(exogenous_rng)
        return cls(endogenous, exogenous, *reward_weights, mixings[config.mixing])

    def compute_initial_state(self, noise: Array) -> Array:
        """Return an episode's first state, which is the standard normal `noise`."""
        return noise

    def compute_observation(self, state: Array, noise: Any = None) -> Array:
        """Return the observation of `state`. It does not depend on `noise`."""
        return apply_mixing(state, self.mixing)

    def step(self, state: Array, action: Array, noise: Array) -> tuple[Array, Array, Array, bool]:
        """Return the next state, the clean reward, the exogenous reward and `terminated`."""
        one_hot_action = action == np.arange(ACTION_COUNT)
        next_state = self.compute_next_state(state, one_hot_action)
        return next_state, *self.compute_rewards(state, one_hot_action), False

    def compute_next_state(self, state: Array, one_hot_action: Array) -> Array:
        """Return the next state."""
        xp = state.__array_namespace__()
        outer_product = one_hot_action[..., None] * state[..., None, :BLOCK_SIZE]
        flat_product = outer_product.reshape(*state.shape[:-1], -1)
        endogenous = flat_product @ self.endogenous.reshape(-1, BLOCK_SIZE)
        return xp.concat([endogenous, state[..., BLOCK_SIZE:] @ self.exogenous], axis=-1)

    def compute_rewards(self, state: Array, one_hot_action: Array) -> tuple[Array, Array]:
        """Return the endogenous reward and the exogenous reward."""
        action_rewards = state[..., :BLOCK_SIZE] @ self.endogenous_reward * one_hot_action
        return action_rewards.sum(axis=-1), state[..., BLOCK_SIZE:] @ self.exogenous_reward

    def compute_advantage_weights(self) -> np.ndarray:
        """Return W such that the uniform policy's A(s, ·) at step t is endogenous(s) @ W[t]."""
        value, weights = np.zeros(BLOCK_SIZE), []
        for _ in range(HORIZON):
            q = np.asarray(self.endogenous_reward) + (np.asarray(self.endogenous) @ value).T
            value = q.mean(axis=1)
            weights.append(q - value[:, None])
        return np.array(weights[::-1], np.float32)


def _sample_orthogonal(rng: np.random.Generator) -> np.ndarray:
    q, r = np.linalg.qr(rng.standard_normal((BLOCK_SIZE, BLOCK_SIZE)))
    # Without the signs, QR's convention would bias the distribution.
    return (q * np.sign(r.diagonal())).astype(np.float32)


class ToyEnv(LatentEnv[ToySystem]):
    """The toy ExoMDP. `info[TRUTH_KEY]` holds the state and clean reward, for evaluation only.

    Args:
        **settings: Fields of `ToyConfig`.
    """

    horizon, reset_noise_size, step_noise_size = HORIZON, STATE_SIZE, 0

    def __init__(self, **settings: Any) -> None:
        self.system = ToySystem.from_config(apply_overrides(ToyConfig(), settings))
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (STATE_SIZE,), np.float32)
        self.action_space = gym.spaces.Discrete(ACTION_COUNT)
