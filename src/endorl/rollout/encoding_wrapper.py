"""A representation as a Gymnasium observation wrapper."""

from functools import partial
from typing import Any

import gymnasium as gym
import jax
import numpy as np

from endorl.adapters.wrappers import EncodeObservation, to_gymnasium_env
from endorl.core.actions import ActionLayout
from endorl.core.observations import ObservationLayout
from endorl.core.protocols import PyTree


def wrap_with_representation(
    env: gym.Env | str,
    observations: ObservationLayout,
    actions: ActionLayout,
    representation: Any,
    is_kept: np.ndarray,
) -> gym.Env:
    """Wrap `env` so that its observations are the features of `representation`.

    Args:
        env: A Gymnasium environment or its id.
        observations: The observation layout that `representation` was trained on.
        actions: The action layout that it was trained on.
        representation: A `Representation` with a `size`.
        is_kept: Mask of the signals that it reads.

    Returns:
        The wrapped environment.
    """
    encode = partial(_encode_step, jax.device_put(representation))
    env = to_gymnasium_env(env)
    return EncodeObservation(env, observations, actions, encode, representation.size, is_kept)


def _encode_step(*arguments: Any) -> tuple[Any, PyTree]:
    # A plain function, which pickle can refer to by name.
    return _encode_step_compiled(*arguments)


@jax.jit
def _encode_step_compiled(
    representation: Any, obs: np.ndarray, action: np.ndarray | None, memory: PyTree
) -> tuple[Any, PyTree]:
    if action is None:
        memory = representation.init_memory(obs)
    else:
        memory = representation.update_memory(memory, action, obs)
    return representation.features(memory), memory
