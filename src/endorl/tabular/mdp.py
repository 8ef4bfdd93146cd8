"""Tabular MDPs and ExoMDPs."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from jaxtyping import Float

from endorl.core.errors import UsageError
from endorl.core.memory import check_memory_limit

# Large enough for probabilities that were computed in float32.
SUM_TOLERANCE = 1e-6


def to_finite_array(name: str, values: Any, *shapes: tuple[int, ...]) -> np.ndarray:
    """Return a read-only float copy of `values`, the argument called `name`.

    Raises:
        UsageError: An entry is not a finite number, or `shapes` is given and lacks the shape.
    """
    try:
        array = np.array(values, float)
    except (TypeError, ValueError) as error:
        raise UsageError(f"{name} must be an array of numbers: {error}") from error
    if shapes and array.shape not in shapes:
        expected = " or ".join(map(str, shapes))
        raise UsageError(f"{name} must have the shape {expected}, not {array.shape}.")
    _check_entries(name, ~np.isfinite(array), array, "is", "It must be finite.")
    array.flags.writeable = False
    return array


def to_probabilities(name: str, values: Any, *shapes: tuple[int, ...]) -> np.ndarray:
    """Validate `values` as distributions over the last axis, and return them renormalized."""
    array = to_finite_array(name, values, *shapes)
    _check_entries(name, array < 0, array, "is", "A probability cannot be negative.")
    sums = array.sum(axis=-1)
    is_unnormalized = abs(sums - 1) > SUM_TOLERANCE
    _check_entries(name, is_unnormalized, sums, "sums to", "Probabilities must sum to 1.")
    return to_finite_array(name, array / sums[..., None])


def _check_entries(
    name: str, is_invalid: np.ndarray, values: np.ndarray, verb: str, rule: str
) -> None:
    if is_invalid.any():
        index = np.argwhere(is_invalid)[0].tolist()
        raise UsageError(f"{name}{index or ''} {verb} {values[tuple(index)]:.8g}. {rule}")


@dataclass(frozen=True, eq=False)
class Mdp:
    """A finite MDP. Its arrays are validated, copied and read-only."""

    transitions: Float[np.ndarray, "states actions next_states"]
    rewards: Float[np.ndarray, "states actions"]
    start: Float[np.ndarray, " states"]
    """The initial state distribution."""
    ends: Any = 0.0
    """Termination probability per step: a scalar, or one per state and action."""

    def __post_init__(self) -> None:
        rewards = to_finite_array("rewards", self.rewards)
        if rewards.ndim != 2 or not rewards.size:
            raise UsageError(f"rewards must have the shape (states, actions), not {rewards.shape}.")
        state_count, action_count = rewards.shape
        transition_shape = state_count, action_count, state_count
        ends = to_finite_array("ends", self.ends, (), rewards.shape)
        _check_entries("ends", (ends < 0) | (ends > 1), ends, "is", "It must be between 0 and 1.")
        validated = {
            "transitions": to_probabilities("transitions", self.transitions, transition_shape),
            "rewards": rewards,
            "start": to_probabilities("start", self.start, (state_count,)),
            "ends": np.broadcast_to(ends, rewards.shape),
        }
        for name, array in validated.items():
            object.__setattr__(self, name, array)

    @classmethod
    def random(cls, states: int, actions: int, seed: int | np.random.Generator = 0) -> Self:
        """Sample standard normal rewards, and distributions that are uniform on the simplex."""
        if min(states, actions) < 1:
            raise UsageError(f"states and actions must be at least 1, not {states} and {actions}.")
        _check_memory(states, actions)
        rng, concentration = np.random.default_rng(seed), np.ones(states)
        size = states, actions
        transitions, rewards = rng.dirichlet(concentration, size), rng.standard_normal(size)
        return cls(transitions, rewards, rng.dirichlet(concentration))


@dataclass(frozen=True, eq=False)
class ExoMdp:
    """The product of two independent MDPs with summed rewards. `exogenous` has one action."""

    endogenous: Mdp
    exogenous: Mdp

    def __post_init__(self) -> None:
        if (action_count := self.exogenous.rewards.shape[1]) != 1:
            raise UsageError(
                f"exogenous has {action_count} actions. It must have 1, since actions cannot "
                "affect an exogenous state."
            )

    @classmethod
    def random(cls, endogenous: int, exogenous: int, actions: int, seed: int = 0) -> Self:
        """Sample both MDPs. `endogenous` and `exogenous` are their state counts."""
        rng = np.random.default_rng(seed)
        return cls(Mdp.random(endogenous, actions, rng), Mdp.random(exogenous, 1, rng))

    def joint(self) -> Mdp:
        """Return the product MDP, in which the pair (e, x) is state e * exogenous_count + x."""
        endogenous, exogenous = self.endogenous, self.exogenous
        state_count, action_count = endogenous.rewards.shape
        _check_memory(state_count * len(exogenous.start), action_count)
        # With one action on the right, the Kronecker product pairs states and keeps actions.
        return Mdp(
            np.kron(endogenous.transitions, exogenous.transitions),
            self.lift(endogenous.rewards) + np.tile(exogenous.rewards, (state_count, 1)),
            np.kron(endogenous.start, exogenous.start),
            1 - np.kron(1 - endogenous.ends, 1 - exogenous.ends),
        )

    def lift(self, values: np.ndarray) -> np.ndarray:
        """Extend an array with axes (..., endogenous state, action) to the joint states."""
        return np.repeat(values, len(self.exogenous.start), axis=-2)


def _check_memory(state_count: int, action_count: int) -> None:
    # Validation and solving each make one or two copies of the transitions.
    byte_count = 32 * state_count**2 * action_count
    check_memory_limit(byte_count, f"An MDP of {state_count:,} states", "Use fewer states.")
