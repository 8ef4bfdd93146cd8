"""The settings of training on a log. This module must not import JAX, to keep `--help` fast."""

from typing import Annotated, Literal

from msgspec import Meta

from endorl.core.validation import BaseConfig, NonNegativeFloat, PositiveFloat, PositiveInt


class OfflineConfig(BaseConfig):
    """Settings of `train` on a log."""

    method: Literal["auto", "model", "model-free"] = "auto"
    """model optimises the policy inside fitted ARX models, and model-free is ReBRAC. auto takes
    model for a log with set points, or a nearly linear one without episodes."""
    updates: PositiveInt | None = None
    """Gradient steps of the policy. By default 400 inside the models, and 20,000 without them."""
    held_out: Annotated[float, Meta(ge=0.05, le=0.5)] = 0.25
    """The fraction of the rows, at the end of the log, on which the improvement is estimated."""
    low: tuple[float, ...] = ()
    """The lowest value of each continuous action. By default, the lowest in the log."""
    high: tuple[float, ...] = ()
    """The highest value of each continuous action. By default, the highest in the log."""
    max_rate: tuple[PositiveFloat, ...] = ()
    """The largest change of each continuous action in one row. By default, the log's largest."""
    departure: NonNegativeFloat | None = None
    """Without models: the policy's mean squared distance from the logged policy, as a multiple of
    that policy's own variance. By default 1, or 0.15 if episodes terminate."""
    gamma: Annotated[float, Meta(ge=0, le=0.9999)] = 0.99
    """Without models: the discount factor."""
