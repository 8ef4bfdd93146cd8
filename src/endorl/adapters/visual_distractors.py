"""Visual distraction for any Gymnasium environment whose observation contains images."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import gymnasium as gym
import numpy as np

from endorl.adapters.image_perturbations import DEFAULT_KINDS, PERTURBATION_SAMPLERS, Perturbation
from endorl.core.errors import UsageError, check_choice
from endorl.core.image_shapes import (
    ChannelOrder,
    get_spatial_axes,
    is_image_shape,
    view_channels_last,
)
from endorl.core.nested_spaces import iterate_leaf_spaces
from endorl.core.observations import ObservationPart


class VisuallyDistracted(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Perturbs every uint8 image in the observation. Spaces, rewards and dynamics are unchanged.

    Args:
        env: The environment to wrap.
        kinds: Any of "colours", "background", "border", "shapes", "bars" and "noise", in the
            order in which to apply them.
        strength: From 0, which changes nothing, to 1.
        channels: Position of the channel axis: "first", "last" or "auto".

    Raises:
        UsageError: An argument is invalid, or the observation contains no uint8 image.
    """

    def __init__(
        self,
        env: gym.Env,
        kinds: Sequence[str] = DEFAULT_KINDS,
        strength: float = 0.5,
        channels: ChannelOrder = "auto",
    ) -> None:
        kinds = (kinds,) if isinstance(kinds, str) else tuple(kinds)
        gym.utils.RecordConstructorArgs.__init__(
            self, kinds=kinds, strength=strength, channels=channels
        )
        gym.Wrapper.__init__(self, env)
        for kind in kinds:
            check_choice("distraction kind", kind, PERTURBATION_SAMPLERS)
        if not 0 <= strength <= 1:
            raise UsageError(f"strength must be between 0 and 1, not {strength}.")
        self._image_axes = {
            ObservationPart(path, leaf.shape): get_spatial_axes(leaf.shape, channels)
            for path, leaf in iterate_leaf_spaces(env.observation_space)
            if leaf.dtype == np.uint8 and leaf.shape and is_image_shape(leaf.shape)
        }
        if not self._image_axes:
            raise UsageError(f"The observation space {env.observation_space} has no uint8 image.")
        self._samplers = [PERTURBATION_SAMPLERS[kind] for kind in kinds]
        self._strength, self._time_step = strength, 0
        self._perturbations: dict[ObservationPart, list[Perturbation]] = {}
        # Separate from the wrapped environment's generator, so that its episodes are unchanged.
        self._rng = np.random.default_rng()

    def _perturb_observation(self, obs: Any) -> Any:
        obs = deepcopy(obs)
        for part, axes in self._image_axes.items():
            frames = view_channels_last(part.get_leaf(obs), axes)
            if part not in self._perturbations:
                shape: Any = frames.shape[-3:]
                self._perturbations[part] = [
                    sample(shape, self._strength, self._rng) for sample in self._samplers
                ]
            for perturb in self._perturbations[part]:
                perturb(frames, self._time_step)
        return obs

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(seed=seed, options=options)
        if seed is not None:
            self._rng = np.random.default_rng([seed, 1])
        self._perturbations, self._time_step = {}, 0
        return self._perturb_observation(obs), info

    def step(self, action: Any) -> tuple[Any, ...]:
        obs, *results = self.env.step(action)
        self._time_step += 1
        return self._perturb_observation(obs), *results
