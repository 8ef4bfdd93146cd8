"""Presents a simulator in the columns of the table on which an agent was trained."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np

from endorl.adapters.factory import EnvSource, make_gymnasium
from endorl.core.actions import ActionLayout
from endorl.core.errors import UsageError, suggest_closest_name
from endorl.core.observations import ObservationLayout
from endorl.offline.table_interface import TableInterface


class TableInterfaceWrapper(gym.Wrapper):
    """Gives `env` the observation and action spaces of a table.

    Signals are matched by name. A Box without names is matched by position, if it has as many
    entries as the table has signals. A signal that the agent does not read may be absent.

    Args:
        env: The simulator.
        interface: The table's columns.
        names: Names for the entries of the simulator's Box observation.

    Raises:
        UsageError: `env` lacks a signal that the agent reads, or has other action dimensions.
    """

    def __init__(self, env: gym.Env, interface: TableInterface, names: Sequence[str]) -> None:
        if not isinstance(env, gym.Env):
            raise UsageError(
                "An agent that was trained on a table requires a Gymnasium id, an Env or a "
                f"factory of an Env; got a {type(env).__name__}."
            )
        super().__init__(env)
        self._interface, self._actions = interface, ActionLayout.from_space(env.action_space)
        self._layout = ObservationLayout.from_space(env.observation_space, entry_names=names)
        expected, actual = interface.observations.names, self._layout.names
        if (
            actual[0].startswith("obs[")
            and len(actual) == len(expected)
            and actual[0] not in expected
        ):
            actual = expected
        if missing := [
            name for name in (x.name for x in interface.read_columns) if name not in actual
        ]:
            raise UsageError(
                f"The environment has no signal '{missing[0]}', which the agent reads."
                f"{suggest_closest_name(missing[0], actual)} Name the entries of a Box with "
                f"--names, or give it the table's {len(expected)} signals in their order."
            )
        if self._actions.size != interface.actions.size:
            raise UsageError(
                f"The agent has {interface.actions.size} action dimensions, and the environment's "
                f"{env.action_space} has {self._actions.size}."
            )
        self._indices = np.array([actual.index(x) if x in actual else -1 for x in expected])
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (len(expected),), np.float64)
        self.action_space = interface.actions.to_space()

    def reset(self, **keywords: Any) -> tuple[np.ndarray, dict[str, Any]]:
        """Reset the simulator."""
        obs, info = self.env.reset(**keywords)
        return self._convert_observation(obs), info

    def step(self, action: Any) -> tuple[np.ndarray, SupportsFloat, bool, bool, dict[str, Any]]:
        """Apply `action`, which is in the table's units, within the simulator's own bounds."""
        normalized = self._actions.from_env_batch(self._interface.decode_action(np.ravel(action)))
        env_action = self._actions.unflatten(self._actions.to_env(normalized))
        obs, reward, terminated, truncated, info = self.env.step(env_action)
        return self._convert_observation(obs), reward, terminated, truncated, info

    def _convert_observation(self, obs: Any) -> np.ndarray:
        values = self._layout.flatten(obs, ())[self._indices]
        return np.where(self._indices < 0, self._interface.observations.origin, values)


def wrap_source(
    source: EnvSource, interface: TableInterface, names: Sequence[str], keywords: Mapping[str, Any]
) -> EnvSource:
    """Return `source`, an id, a factory or an environment, with the spaces of a table.

    Raises:
        UsageError: `keywords` is not empty, and `source` is not an id.
    """
    if isinstance(source, str):
        source = partial(make_gymnasium, source, **keywords)
    elif keywords:
        raise UsageError(f"env_kwargs={dict(keywords)} requires an environment id, not an object.")
    if callable(source) and not isinstance(source, gym.Env):
        return lambda: TableInterfaceWrapper(source(), interface, names)
    return TableInterfaceWrapper(source, interface, names)
