"""World model settings, kept separate so that the command line can list them without JAX."""

from dataclasses import field
from typing import Annotated, Literal

from msgspec import Meta

from endorl.core.validation import (
    BaseConfig,
    LayerSize,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
)

MAX_LATENT = 64


class LossWeights(BaseConfig):
    """The weight of each loss. Losses are in nats per step, and a weight of 0 disables one."""

    observation: NonNegativeFloat = 1.0
    """Weight of the observation reconstruction loss."""
    reward: NonNegativeFloat = 1.0
    """Weight of the reward prediction loss."""
    termination: NonNegativeFloat = 1.0
    """Weight of the termination prediction loss."""
    prediction: NonNegativeFloat = 1.0
    """Weight of the one-step prediction loss of the next observation and reward."""
    dynamics: NonNegativeFloat = 1.0
    """Weight of the KL divergence of the posterior from the transition prior."""
    sufficiency: NonNegativeFloat = 0.1
    """Weight of the ASRs' mutual information with the return, which is maximized."""
    minimality: NonNegativeFloat = 0.1
    """Weight of the other coordinates' mutual information with the return, which is minimized."""
    sparsity: NonNegativeFloat = 0.03
    """Penalty per edge of the graph. Edges to the reward are penalized less."""


class ModelConfig(BaseConfig):
    """Architecture and optimization of the world model."""

    latent: Annotated[int, Meta(ge=0, le=MAX_LATENT)] = 0
    """Initial latent dimension. 0 estimates it from the data. Unused coordinates are removed."""
    hidden: LayerSize = 128
    """Hidden layer size of the encoder and the observation decoder."""
    memory: LayerSize = 16
    """Size of the encoder's recurrent state."""
    components: LayerSize = 2
    """Number of Gaussian mixture components in each coordinate's transition."""
    updates: PositiveInt = 5_000
    """Maximum number of gradient steps. A small dataset gets fewer."""
    learning_rate: NonNegativeFloat = 3e-3
    """Peak learning rate of the SOAP optimizer."""
    structured: bool = True
    """Identify the ASRs and learn the masks. If False, fit a plain sequential VAE."""
    rotate: bool = True
    """Rotate the ASRs onto the first coordinates before the masks are learnt."""
    tolerance: NonNegativeFloat = 0.002
    """Log-likelihood, in nats per step, that excluding a coordinate from the ASRs may cost."""
    losses: LossWeights = field(default_factory=LossWeights)


class AsrConfig(BaseConfig):
    """How a policy is trained on the world model's latent state."""

    view: Literal["asr", "decision", "latent"] = "asr"
    """Policy input: the ASRs, the ASRs without purely additive reward terms, or the full latent."""
    imagined: NonNegativeInt = 0
    """Model rollouts per real rollout. If positive, PPO and CMA-ES train on model rollouts only."""
    horizon: Annotated[int, Meta(ge=2, le=10_000)] | None = None
    """Episode length in model rollouts. By default 16, or 100 for CMA-ES."""
    refit_growth: Annotated[float, Meta(ge=1.1)] = 4.0
    """Refit the model from scratch whenever the step count has grown by this factor."""
    refit_until: int | None = None
    """Last step at which a refit can be scheduled. By default, 80% of the step budget."""
    frozen: bool = True
    """If False, also update the world model after every iteration."""
