"""The base class of adapters for environments that are stepped from Python."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space
from numpy.typing import ArrayLike

from endorl.adapters.infos import get_info_value
from endorl.adapters.options import EnvOptions
from endorl.core.action_masks import describe_invalid_mask
from endorl.core.actions import ActionLayout
from endorl.core.categories import describe_invalid_category
from endorl.core.errors import SimulatorError, wrap_simulator_errors
from endorl.core.observations import MASK_KEY, ObservationLayout
from endorl.core.protocols import Arrays, Env
from endorl.core.trajectory import TimeStep


class StepResult(NamedTuple):
    """The result of one batched step, with observations flattened but at full precision."""

    values: np.ndarray
    reward: ArrayLike
    terminated: ArrayLike
    truncated: ArrayLike
    final_values: np.ndarray | None = None
    """With same-step autoreset, the observations before any reset. Otherwise None."""
    clean_reward: np.ndarray | None = None


def check_finite(
    names: tuple[str, ...], obs: np.ndarray, reward: np.ndarray, steps: np.ndarray
) -> None:
    """Raise `SimulatorError` if an observation or reward of one batched step is NaN or infinite."""
    if np.isfinite(obs).all() and np.isfinite(reward).all():
        return
    values = np.column_stack([obs, reward])
    env_index, column = np.argwhere(~np.isfinite(values))[0]
    raise SimulatorError(
        f"{(*names, 'The reward')[column]} is {values[env_index, column]} at step "
        f"{steps[env_index]} of environment {env_index}. Observations and rewards must be finite."
    )


def check_categories(env: Env, rows: np.ndarray) -> None:
    """Raise `SimulatorError` if a categorical signal in `rows` is outside its declared space."""
    if message := describe_invalid_category(env.observations, rows, env.dropped):
        raise SimulatorError(f"{message} Correct the environment's observation_space.")


def check_masks(env: Env, rows: np.ndarray, is_final: np.ndarray | bool = False) -> None:
    """Raise `SimulatorError` if an action mask in `rows` is invalid, or empty but not final."""
    if env.observations.mask_size and (text := describe_invalid_mask(rows, env.actions, is_final)):
        raise SimulatorError(text)


class HostEnv(ABC):
    """An `Env` whose state lives in the simulator.

    Subclasses supply `_reset_envs` and `_step_envs`. They call the simulator through `_call_reset`
    and `_call_step`, which distinguish its exceptions from a failure to read its results.
    One that supports action masks calls `_detect_masks` at the end of its constructor.
    """

    is_jittable = False

    def __init__(
        self, num_envs: int, obs_space: Space, action_space: Space, options: EnvOptions
    ) -> None:
        self.num_envs, self.options, self.dropped = num_envs, options, options.drop
        self.observations = ObservationLayout.from_space(
            obs_space, options.image, options.drop, options.names
        )
        self.actions = ActionLayout.from_space(action_space).with_reach(options.control.reach)
        self._elapsed_steps = np.zeros((2, num_envs), np.int64)
        """Each environment's steps since its reset (row 0) and its last positive reward (row 1)."""
        self.steps = np.zeros(num_envs, np.int64)
        self.ended = np.zeros(num_envs, bool)
        """Mask of the environments whose next step is a reset."""
        self.infos: Any = {}
        """The `info` of the latest step, in a form that `get_info_value` reads."""
        self.step_callback: Callable[[Any, TimeStep], None] | None = None
        """Receives `infos` and the result of each step."""
        self._uses_mask_method = self._lacks_reset_mask = False

    def _detect_masks(self, has_method: Callable[[], bool], reset: Callable[[], Any]) -> None:
        """Add the environment's action mask, if it has one, to `observations`.

        Args:
            has_method: Returns whether the environment has an `action_masks` method.
            reset: Resets it, and returns the `info` in a form that `get_info_value` reads.
        """
        if not (self.options.action_masks and self.actions.discrete):
            return
        if not self.observations.has_mask_key:
            self._uses_mask_method = has_method()
            with wrap_simulator_errors(partial(self._describe_read_error, "reset")):
                if not self._uses_mask_method and get_info_value(reset(), MASK_KEY, 0) is None:
                    self._lacks_reset_mask = True
                    return
        self.observations = self.options.add_action_mask(self.observations, self.actions)

    def _check_no_step_mask(self) -> None:
        """Raise `SimulatorError` if the first step has a mask in `info` and the reset had none."""
        self._lacks_reset_mask = False
        if get_info_value(self.infos, MASK_KEY, 0) is not None:
            raise SimulatorError(
                f"step() returns info['{MASK_KEY}'], but reset() does not. Return it from reset() "
                "too, or ignore the masks with --no-action-masks."
            )

    def _unbatch_actions(self, actions: np.ndarray) -> list[Any]:
        """Split a result of `to_env` into each environment's action."""
        if self.actions.parts:
            return list(map(self.actions.unflatten, actions))
        # Python ints pass a simulator's validation fastest. Arrays are copied against mutation.
        is_scalar_discrete = self.actions.discrete and not self.actions.shape
        return actions.tolist() if is_scalar_discrete else list(actions.copy())

    @abstractmethod
    def _reset_envs(self) -> np.ndarray:
        """Reset every environment, and return the flattened observations."""

    @abstractmethod
    def _step_envs(self, actions: np.ndarray) -> StepResult:
        """Step every environment, given `actions` in the environment's units."""

    @abstractmethod
    def close(self) -> None:
        """Close the environments, unless the user passed them in."""

    def _call_reset(self, reset: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        with wrap_simulator_errors(lambda error: f"Resetting the environment failed: {error!r}"):
            return reset(*arguments, **keywords)

    def _call_step(self, step: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return step(*arguments)
        except Exception as error:
            message = f"The environment failed at step {self.steps.max()}: {error!r}"
            raise SimulatorError(message) from error

    def _describe_read_error(self, method_name: str, error: Exception) -> str:
        return (
            f"endorl's adapter cannot read the result of {method_name}() at step "
            f"{self.steps.max()}: {error!r}. The environment raised no exception. Check the result "
            "against its observation_space and its library's API."
        )

    def reset(self) -> tuple[None, TimeStep]:
        with wrap_simulator_errors(partial(self._describe_read_error, "reset")):
            values = self._reset_envs()
        reward, ended = np.zeros(self.num_envs, np.float32), np.zeros(self.num_envs, bool)
        check_finite(self.observations.names, values, reward, self.steps)
        self.observations = self.observations.with_origin(values[0])
        self.ended, self._elapsed_steps = ended, np.zeros_like(self._elapsed_steps)
        obs = self.observations.to_rows(values)
        check_masks(self, obs)
        check_categories(self, obs)
        return None, TimeStep(obs, ~ended, reward, ended, ended)

    def step(self, state: None, action: np.ndarray) -> tuple[None, TimeStep]:
        is_resetting = self.ended
        self.steps += ~is_resetting
        with wrap_simulator_errors(partial(self._describe_read_error, "step")):
            result = self._step_envs(self.actions.to_env(action))
            obs = self.observations.to_rows(result.values)
            reward = np.array(result.reward, np.float32)
            terminated = np.array(result.terminated, bool)
            truncated = np.array(result.truncated, bool)
            if self._lacks_reset_mask:
                self._check_no_step_mask()
        check_finite(self.observations.names, obs, reward, self.steps)
        if self.observations.mask_size:
            check_masks(self, obs, (terminated | truncated) & (result.final_values is None))
        check_categories(self, obs)
        if (control := self.options.control).patience or control.time_limit:
            self._elapsed_steps = (self._elapsed_steps + control.repeat) * ~is_resetting
            self._elapsed_steps[1, reward > 0] = 0
            truncated |= self._elapsed_steps[0] >= (control.time_limit or np.inf)
            terminated |= self._elapsed_steps[1] >= (control.patience or np.inf)
        if result.final_values is None:
            first, final_obs, self.ended = is_resetting, None, terminated | truncated
        else:
            first = terminated | truncated
            final_obs = self.observations.to_rows(result.final_values)
            check_finite(self.observations.names, final_obs, reward, self.steps)
            check_categories(self, final_obs)
        step = TimeStep(obs, first, reward, terminated, truncated, final_obs, result.clean_reward)
        if self.step_callback is not None:
            self.step_callback(self.infos, step)
        return None, step

    def rewind_seeds(self) -> None:  # noqa: B027
        """Do nothing: a batch that seeds its own episodes cannot repeat them."""

    def snapshot(self, state: None) -> Arrays:
        return {"steps": self.steps, "elapsed_steps": self._elapsed_steps}

    def restore(self, snapshot: Arrays) -> tuple[None, bool]:
        self.steps, self._elapsed_steps = snapshot["steps"].copy(), snapshot["elapsed_steps"]
        return None, False
