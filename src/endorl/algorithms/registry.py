"""The algorithms that `--algo` can select. This module must not import JAX, to keep `--help` fast.

An entry in `ALGORITHMS` adds a choice to `--algo`, and a group of settings with the same name.
"""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from enum import Flag, auto

import numpy as np

from endorl.algorithms.config import CmaesConfig, DdpgConfig, DqnConfig, PpoConfig, SacConfig
from endorl.core.actions import UNBOUNDED_THRESHOLD, ActionLayout
from endorl.core.errors import UsageError
from endorl.core.protocols import Algorithm
from endorl.core.validation import BaseConfig


class ActionSpace(Flag):
    """Kinds of action space, which combine with `|`."""

    DISCRETE = auto()
    BOUNDED_BOX = auto()
    UNBOUNDED_BOX = auto()
    ANY = DISCRETE | BOUNDED_BOX | UNBOUNDED_BOX


_ACTION_SPACE_DESCRIPTIONS = {
    ActionSpace.DISCRETE: "discrete actions",
    ActionSpace.BOUNDED_BOX: "Box actions with finite bounds",
    ActionSpace.UNBOUNDED_BOX: "Box actions with infinite bounds",
}


@dataclass(frozen=True)
class AlgorithmSpec:
    """What the rest of the library needs to know to build an algorithm.

    Attributes:
        config_class: The type of the `TrainConfig` field that has the algorithm's name.
        entry_point: The builder, as `module:name` within `endorl.algorithms`. It takes the config,
            the action distribution and a `NetworkFactory`, and returns an `Algorithm`.
        action_spaces: The supported action spaces.
        relu: Whether the default MLP has ReLU activations instead of tanh.
        extra_settings: Other `TrainConfig` fields that the builder takes, as keywords.
    """

    config_class: type[BaseConfig]
    entry_point: str
    action_spaces: ActionSpace
    relu: bool = False
    extra_settings: tuple[str, ...] = ()

    def load_builder(self) -> Callable[..., Algorithm]:
        """Import the algorithm's module, and return its builder."""
        return pkgutil.resolve_name(f"endorl.algorithms.{self.entry_point}")


ALGORITHMS: dict[str, AlgorithmSpec] = {
    "ppo": AlgorithmSpec(
        PpoConfig, "ppo:build_ppo", ActionSpace.ANY, extra_settings=("advantage",)
    ),
    "sac": AlgorithmSpec(SacConfig, "sac:build_sac", ActionSpace.BOUNDED_BOX),
    "dqn": AlgorithmSpec(DqnConfig, "dqn:build_dqn", ActionSpace.DISCRETE, relu=True),
    "ddpg": AlgorithmSpec(DdpgConfig, "ddpg:build_ddpg", ActionSpace.BOUNDED_BOX, relu=True),
    "cmaes": AlgorithmSpec(CmaesConfig, "cma_es:CmaEs", ActionSpace.ANY),
}


def check_action_space(name: str, actions: ActionLayout) -> None:
    """Check that the algorithm `name` supports `actions`.

    Raises:
        UsageError: If it does not. The message lists the algorithms that do.
    """
    actual, supported = classify_action_space(actions), ALGORITHMS[name].action_spaces
    if actual in supported:
        return
    expected = " or ".join(_ACTION_SPACE_DESCRIPTIONS[space] for space in supported)
    alternatives = [other for other, spec in ALGORITHMS.items() if actual in spec.action_spaces]
    raise UsageError(
        f"--algo {name} requires {expected}; got {_ACTION_SPACE_DESCRIPTIONS[actual]}. "
        f"Use --algo with one of {', '.join(alternatives)}."
    )


def classify_action_space(actions: ActionLayout) -> ActionSpace:
    """Return the kind of the action space that `actions` describes."""
    if actions.discrete:
        return ActionSpace.DISCRETE
    if np.abs([actions.low, actions.high]).max() >= UNBOUNDED_THRESHOLD:
        return ActionSpace.UNBOUNDED_BOX
    return ActionSpace.BOUNDED_BOX
