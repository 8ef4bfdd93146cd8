"""Options that every adapter takes."""

import re
from dataclasses import dataclass, field

import gymnasium as gym

from endorl.adapters.action_repeat import EnvWrapperConfig, apply_action_repeat
from endorl.adapters.visual_distractors import VisuallyDistracted
from endorl.adapters.vizdoom import truncate_at_timeout
from endorl.core.actions import ActionLayout
from endorl.core.errors import UsageError
from endorl.core.image_preprocessing import ImageConfig
from endorl.core.observations import MASK_KEY, ObservationLayout


@dataclass(frozen=True, kw_only=True)
class EnvOptions:
    """The seed, preprocessing and wrappers of an adapted environment."""

    seed: int
    scoring: bool = False
    """The environment is for evaluation, so its steps include the ground-truth `clean_reward`."""
    image: ImageConfig | None = None
    control: EnvWrapperConfig = field(default_factory=EnvWrapperConfig)
    distraction: tuple[str, ...] = ()
    """Kinds of visual distraction."""
    drop: tuple[str, ...] = ()
    """Names that the user dropped. Their spaces and their categories are not validated."""
    names: tuple[str, ...] = ()
    """Names for the entries of a Box observation."""
    action_masks: bool = True
    """Read the environment's action masks, if it has any."""

    def add_action_mask(
        self, layout: ObservationLayout, actions: ActionLayout
    ) -> ObservationLayout:
        """Return `layout` with a mask of `actions` as its last signals.

        Raises:
            UsageError: An option would let a masked action reach the environment.
        """
        if self.control.repeat > 1:
            raise UsageError(
                f"Action masks require control.repeat=1, since a repeated action may be masked; "
                f"got control.repeat={self.control.repeat}."
            )
        if dropped := [x for x in self.drop if re.match(rf"{MASK_KEY}($|[.\[])", x)]:
            raise UsageError(
                f"--drop {dropped[0]} names the action mask, which the agent needs. To ignore the "
                "masks, pass --no-action-masks."
            )
        return layout.with_action_mask(actions)

    def wrap(self, env: gym.Env) -> gym.Env:
        """Apply action repeat and visual distraction to one environment."""
        env = apply_action_repeat(truncate_at_timeout(env), self.control.repeat)
        if not self.distraction:
            return env
        channels = self.image.channels if self.image else "auto"
        return VisuallyDistracted(env, self.distraction, channels=channels)

    def check_no_distraction(self) -> None:
        """Raise `UsageError` if `distraction` is set."""
        if self.distraction:
            raise UsageError(
                f"distraction={list(self.distraction)} requires the gymnasium backend, and an id, "
                "an Env or a factory. Or wrap each environment in endorl.VisuallyDistracted."
            )

    def check_no_wrappers(self) -> None:
        """Raise `UsageError` if an option requires access to individual environments of a batch."""
        self.check_no_distraction()
        if (control := self.control).requires_individual_stepping:
            raise UsageError(
                f"control.repeat={control.repeat}, control.patience={control.patience} and "
                f"control.time_limit={control.time_limit} require a Gymnasium id, an Env, a "
                "factory of an Env, or EnvPool."
            )
