"""Settings of the advantage-based fits. This module must not import JAX, to keep `--help` fast."""

from typing import Literal

from endorl.core.validation import BaseConfig, LayerSize, NonNegativeFloat, PositiveInt

DEFAULT_MAX_CROSS_TERMS = 256

Objective = Literal["q", "dae", "effects"]


class EncoderConfig(BaseConfig):
    """Hyperparameters of the endogenous encoder."""

    objective: Objective = "effects"
    """effects is DAE plus a controllability penalty. dae and q are the paper's objectives."""
    hidden: tuple[LayerSize, ...] = (128, 128)
    """Hidden layer sizes. The last hidden layer is the representation."""
    updates: PositiveInt = 1_500
    """Gradient steps on the exploration data."""
    minibatch: PositiveInt = 256
    """Minibatch size in transitions."""
    learning_rate: NonNegativeFloat = 3e-3
    """AdamW's initial learning rate. It decays linearly to zero."""
    weight_decay: NonNegativeFloat = 0.03
    """AdamW's weight decay."""
    effects_weight: NonNegativeFloat = 3.0
    """Weight of the penalty, relative to the DAE loss divided by the return's variance."""
    crowding_weight: NonNegativeFloat = 0.5
    """Weight, within the penalty, of the term against rank collapse of the representation."""
