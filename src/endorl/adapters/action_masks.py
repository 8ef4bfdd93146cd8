"""Reading of action masks that an environment provides outside its observation."""

from typing import Any

import gymnasium as gym
import numpy as np

from endorl.core.action_masks import flatten_mask
from endorl.core.actions import ActionLayout
from endorl.core.errors import SimulatorError
from endorl.core.observations import MASK_KEY

MASK_METHOD = "action_masks"


def get_mask(env: gym.Env, info: dict[str, Any], *, has_method: bool) -> Any:
    """Return the result of the mask method of `env`, or else the mask in `info`, or None."""
    return env.get_wrapper_attr(MASK_METHOD)() if has_method else info.get(MASK_KEY)


def convert_mask(mask: Any, actions: ActionLayout, *, is_final: bool) -> np.ndarray:
    """Return an environment's mask in flat form. A final observation without one allows all.

    Raises:
        SimulatorError: `mask` has the wrong size, or is None before the end of the episode.
    """
    if mask is not None:
        return flatten_mask(mask, actions, SimulatorError)
    if not is_final:
        raise SimulatorError(
            f"The environment returned no action mask: it has no {MASK_METHOD}() result, and info "
            f"has no '{MASK_KEY}'. Provide the mask after reset() and after every step()."
        )
    return np.ones(actions.mask_size, np.float32)
