"""The names and settings of the experiments. This module does not import JAX."""

import math
from typing import Annotated, ClassVar, Literal, get_args

from msgspec import Meta

from endorl.advantages.config import EncoderConfig, Objective
from endorl.core.errors import UsageError, check_choice
from endorl.core.validation import (
    BaseConfig,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)
from endorl.envs.toy import Mixing, ToyConfig
from endorl.world_model.config import ModelConfig

RunCount = Annotated[int, Meta(ge=1, le=10_000)]
StepCount = Annotated[int, Meta(ge=1, le=2**31 - 1)]
ControlAlgorithm = Literal["ppo", "ddpg", "cmaes"]
RecoveryTask = Literal["mixed", "exogenous", "direct"]
Ablation = Literal[
    "full", "no-rotation", "no-sparsity", "no-sufficiency", "no-minimality", "no-prediction"
]
ControlTask = Literal["survive", "regulate"]
ControlVariant = Literal[
    "raw",
    "unstructured",
    "latent",
    "asr",
    "decision",
    "joint",
    "asr-imagined",
    "unstructured-imagined",
]
PixelVariant = Literal[
    "ppo",
    "ppo-world-models",
    "ppo-pixels",
    "replay",
    "replay-imagined",
    "cmaes",
    "cmaes-world-models",
]


class ExperimentConfig(BaseConfig):
    """Settings of every experiment."""

    runs: RunCount = 5
    """Number of runs. Each samples its own system."""
    steps: StepCount = 25_000
    """Environment steps per run."""
    seed: NonNegativeInt = 0
    """Equal seeds give equal results."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, values in self._grid_axes.items():
            if not values or len(set(values)) < len(values):
                raise UsageError(f"{name} must be non-empty, without duplicates; got {values}.")

    @property
    def _grid_axes(self) -> dict[str, tuple[str, ...]]:
        return {name: value for name, value in vars(self).items() if isinstance(value, tuple)}

    @property
    def trial_count(self) -> int:
        """The number of runs, times the number of combinations of the tuple settings."""
        return self.runs * math.prod(map(len, self._grid_axes.values()))


class RecoveryConfig(ExperimentConfig):
    """Settings of asr-recovery."""

    tasks: tuple[RecoveryTask, ...] = get_args(RecoveryTask)
    """Mixed sensors; the same with an exogenous reward; one sensor per state."""
    variants: tuple[Ablation, ...] = get_args(Ablation)
    """The default model, and an ablation of each of its components."""
    updates: PositiveInt = ModelConfig.updates
    """Maximum number of gradient steps per fit."""


class ControlConfig(ExperimentConfig):
    """Settings of asr-control."""

    steps: StepCount = 20_000
    """Environment steps per run, exploration included."""
    explore_steps: PositiveInt = 4_096
    """Random steps before the first fit."""
    tasks: tuple[ControlTask, ...] = get_args(ControlTask)
    """Keep an unstable system within limits, or hold a stable one near zero."""
    variants: tuple[ControlVariant, ...] = get_args(ControlVariant)
    """The policy's input representation, and its training method."""
    algo: ControlAlgorithm = "ppo"
    """The RL algorithm."""
    updates: PositiveInt = ModelConfig.updates
    """Maximum number of gradient steps per fit."""


class EndogenousConfig(ExperimentConfig):
    """Settings of endogenous-representation."""

    runs: RunCount = 25
    """Number of runs. Each samples its own system, initial weights and episodes."""
    steps: StepCount = 15_625
    """Gradient steps per run, on 64 new episodes each."""
    mixings: tuple[Mixing, ...] = get_args(Mixing)
    """The maps from the state to the observation."""
    objectives: tuple[Objective, ...] = get_args(Objective)
    """q and dae are the paper's, and effects is the improved one."""
    mixing_gain: PositiveFloat = ToyConfig.mixing_gain
    """The nonlinear mixing's weights have variance gain² / fan-in."""
    effects_weight: NonNegativeFloat = EncoderConfig.effects_weight
    """Weight of the effects objective's penalty. At 0, only its whitening and optimiser remain."""
    crowding_weight: NonNegativeFloat = EncoderConfig.crowding_weight
    """Weight of the term in that penalty that distributes the variance over many directions."""


class PixelConfig(ExperimentConfig):
    """Settings of the image benchmarks."""

    runs: RunCount = 2
    """Number of seeds."""
    steps: StepCount = 1_000_000
    """Real frames per run, exploration included."""
    variants: tuple[PixelVariant, ...] = get_args(PixelVariant)
    """replay is DDPG on CarRacing, and DQN on take cover."""
    episodes: PositiveInt = 100
    """Evaluation episodes per run and condition: no, seen and unseen distractors."""
    env: ClassVar[str]
    preset: ClassVar[str]


class CarRacingConfig(PixelConfig):
    """Settings of carracing."""

    env = "CarRacing-v3"
    preset = "carracing"


class TakeCoverConfig(PixelConfig):
    """Settings of take-cover."""

    env = "VizdoomTakeCover-v1"
    preset = "take-cover"


EXPERIMENTS: dict[str, type[ExperimentConfig]] = {
    "endogenous-representation": EndogenousConfig,
    "asr-recovery": RecoveryConfig,
    "asr-control": ControlConfig,
    "carracing": CarRacingConfig,
    "take-cover": TakeCoverConfig,
}


def get_default_config(name: str) -> ExperimentConfig:
    """Return the default config of the experiment `name`, or raise `UsageError` if unknown."""
    check_choice("experiment", name, EXPERIMENTS)
    return EXPERIMENTS[name]()
