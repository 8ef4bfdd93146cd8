"""What is known about how the steps were collected."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np


class InconclusiveReason(NamedTuple):
    """Why a signal is unsure, and the data that would settle it."""

    reason: str
    remedy: str


@dataclass(frozen=True, eq=False)
class StudyDesign:
    """The defaults describe a randomised experiment on a simulator."""

    action_names: Sequence[str]
    excited_actions: np.ndarray
    """Marks the actions that varied apart from the state."""
    is_randomized: bool = True
    """The actions follow nothing that is unrecorded."""
    flaw: InconclusiveReason | None = None
    """What prevents any drop."""
    max_delay: int = 0
    """After a gap, a drop needs the power to detect an effect that is this many steps late."""
    reward_inputs: Sequence[int] = ()
    """The variables that an expression of the reward reads."""
    is_reward_known: bool = False
    """That expression reads no other column."""
    action_invariant: np.ndarray | None = None
    """Marks the signals that a replay under other actions reproduced exactly."""
    unidentified: Mapping[int, InconclusiveReason] = field(default_factory=dict)
    """The signals whose effects a controller hides."""
    held_actions: Sequence[int] = ()
    """The variables that are actions in open loop, and unchanged in most rows."""
