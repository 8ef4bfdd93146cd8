"""Hyperparameters of the algorithms. This module must not import JAX, to keep `--help` fast."""

from typing import Annotated

from msgspec import Meta

from endorl.advantages.config import DEFAULT_MAX_CROSS_TERMS
from endorl.core.validation import (
    BaseConfig,
    LayerSize,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    PositiveUnitFloat,
    UnitFloat,
)


class PpoConfig(BaseConfig):
    """Hyperparameters of PPO."""

    round_steps: PositiveInt = 1024
    """Rollout size in environment steps, over all parallel environments."""
    minibatch: PositiveInt = 128
    """Minibatch size in transitions."""
    epochs: PositiveInt = 10
    """Passes over each rollout."""
    learning_rate: NonNegativeFloat = 1e-3
    """Adam's initial learning rate."""
    anneal: bool = True
    """Decay the learning rate linearly to zero over the step budget."""
    gamma: UnitFloat = 0.999
    """Discount factor."""
    lam: UnitFloat = 0.95
    """The lambda of GAE and of the critic's lambda-returns."""
    clip: PositiveFloat = 0.2
    """Clip range of the probability ratio."""
    entropy: NonNegativeFloat = 0.01
    """Weight of the entropy bonus."""
    max_gradient_norm: PositiveFloat = 0.5
    """Gradient clipping threshold, applied to the actor and the critic separately."""
    initial_std: PositiveFloat = 0.6
    """Initial standard deviation of continuous actions, as a fraction of half their range."""
    hidden: tuple[LayerSize, ...] = (64, 64)
    """Hidden layer sizes of the actor, and of the critic."""
    channels: tuple[LayerSize, ...] = ()
    """Channel counts of 3 × 3 convolutions before the hidden layers, for a channels-last grid."""
    segment_steps: PositiveInt = 1
    """Consecutive steps whose advantages DAE fits jointly. Later steps use the previous critic."""
    residual_weight: UnitFloat = 0.5
    """Weight of DAE's return residual in the actor's advantages. The paper uses 0."""
    max_cross_terms: NonNegativeInt = DEFAULT_MAX_CROSS_TERMS
    """DAE models pairwise interactions of action dimensions, unless that needs more terms."""


class ReplayConfig(BaseConfig):
    """Hyperparameters that the off-policy algorithms share."""

    round_steps: PositiveInt = 256
    """Rollout size in environment steps, over all parallel environments."""
    updates: PositiveInt = 128
    """Gradient steps after each rollout."""
    minibatch: PositiveInt = 128
    """Minibatch size in transitions."""
    capacity: PositiveInt = 100_000
    """Capacity of the replay buffer in transitions."""
    prefer_recent: bool = False
    """Sample transitions with a probability that falls linearly with their age."""
    warm_up: NonNegativeInt = 1_000
    """Transitions collected before the first update."""
    learning_rate: NonNegativeFloat = 1e-3
    """Adam's initial learning rate."""
    anneal: bool = True
    """Decay the learning rate linearly to zero over the step budget."""
    gamma: UnitFloat = 0.99
    """Discount factor."""
    n_step: Annotated[int, Meta(ge=1, le=100)] = 3
    """Number of rewards in a TD target before bootstrapping."""
    target_rate: UnitFloat = 0.02
    """Polyak averaging coefficient (tau) of the target networks."""
    hidden: tuple[LayerSize, ...] = (64, 64)
    """Hidden layer sizes of the ReLU networks."""

    @property
    def max_n_step(self) -> int:
        """The value that replaces `n_step` while the replay buffer holds a termination."""
        return self.n_step


class DqnConfig(ReplayConfig):
    """Hyperparameters of DQN."""

    epsilon: PositiveUnitFloat = 0.05
    """Final probability of a random action. The initial one is 1."""
    epsilon_share: PositiveUnitFloat = 0.15
    """Fraction of the step budget over which epsilon decays."""


class DdpgConfig(ReplayConfig):
    """Hyperparameters of DDPG. The defaults enable TD3's changes."""

    updates: PositiveInt = 256
    """Gradient steps of the critics after each rollout."""
    noise: PositiveFloat = 0.2
    """Standard deviation of the exploration noise, as a fraction of half the action range."""
    critics: Annotated[int, Meta(ge=1, le=16)] = 2
    """Number of critics. TD targets use their minimum. Plain DDPG has 1."""
    actor_delay: Annotated[int, Meta(ge=1, le=16)] = 2
    """Critic updates for each update of the actor and the target networks. Plain DDPG has 1."""
    target_noise: NonNegativeFloat = 0.2
    """Standard deviation of the target policy smoothing noise. Plain DDPG has 0."""


class SacConfig(ReplayConfig):
    """Hyperparameters of SAC."""

    round_steps: PositiveInt = 128
    """Rollout size in environment steps, over all parallel environments."""
    updates: PositiveInt = 192
    """Gradient steps of the critics after each rollout."""
    capacity: PositiveInt = 300_000
    """Capacity of the replay buffer in transitions."""
    prefer_recent: bool = True
    """Sample transitions with a probability that falls linearly with their age."""
    learning_rate: NonNegativeFloat = 1.5e-3
    """Adam's initial learning rate."""
    n_step: Annotated[int, Meta(ge=1, le=100)] = 1
    """Number of rewards in a TD target before bootstrapping."""
    terminal_n_step: Annotated[int, Meta(ge=1, le=100)] = 3
    """The minimum of n_step while the replay buffer holds a termination. Longer returns carry its
    cost back sooner, and target_rate then falls in proportion."""
    target_rate: UnitFloat = 0.06
    """Polyak averaging coefficient (tau) of the target networks, for each update of the actor."""
    hidden: tuple[LayerSize, ...] = (128, 128)
    """Hidden layer sizes of the actor, and of each critic."""
    critics: Annotated[int, Meta(ge=1, le=16)] = 2
    """Number of critics. TD targets and the actor use the one with the lowest Q-value."""
    bins: Annotated[int, Meta(ge=1, le=256)] = 1
    """Number of atoms in each critic's distribution of returns. With 1, it predicts the mean."""
    actor_delay: Annotated[int, Meta(ge=1, le=16)] = 2
    """Critic updates for each update of the actor and the target networks."""
    target_entropy: Annotated[float, Meta(ge=-10, le=0.6)] = -0.5
    """The policy's entropy for each action dimension, which the temperature is tuned to reach."""

    @property
    def max_n_step(self) -> int:
        """The value that replaces `n_step` while the replay buffer holds a termination."""
        return max(self.n_step, self.terminal_n_step)


class CmaesConfig(BaseConfig):
    """Hyperparameters of CMA-ES."""

    round_steps: PositiveInt = 256
    """Rollout size in environment steps. Episode completion is checked after each rollout."""
    population: Annotated[int, Meta(ge=4, le=4_096)] = 16
    """Candidates in a generation."""
    episodes: PositiveInt = 2
    """Minimum number of episodes for each candidate."""
    max_steps: PositiveInt = 1_000
    """Episode length at which an unfinished episode is truncated and scored."""
    sigma: PositiveFloat = 0.5
    """Initial standard deviation of the candidates' weights."""
    hidden: tuple[LayerSize, ...] = ()
    """Hidden layer sizes of the tanh policy. With no sizes, the policy is linear."""
