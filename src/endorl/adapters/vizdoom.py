"""ViZDoom, with timeouts as truncations, and with no leftover file or orphaned engine."""

import math
import subprocess
import sys
import tempfile
from contextlib import chdir
from copy import deepcopy
from pathlib import Path
from typing import Any

import gymnasium as gym

from endorl.core.errors import import_extra

ID_PREFIX = "Vizdoom"
WATCHDOG_SCRIPT = Path(__file__).with_name("vizdoom_watchdog.py")


def register_vizdoom_envs() -> None:
    """Register ViZDoom's ids with Gymnasium."""
    import_extra("vizdoom.gymnasium_wrapper", extra="vizdoom", feature="ViZDoom")


def resolve_config_path(keywords: dict[str, Any]) -> dict[str, Any]:
    """Return `keywords` with `scenario_config_file` absolute, if it is in the working directory.

    ViZDoom resolves a relative one only against its bundled scenarios.
    """
    path = Path(keywords.get("scenario_config_file", ""))
    return keywords | {"scenario_config_file": str(path.absolute())} if path.is_file() else keywords


def truncate_at_timeout(env: gym.Env) -> gym.Env:
    """Wrap a ViZDoom environment once in `VizdoomTimeoutWrapper`. Return any other unchanged."""
    is_vizdoom = hasattr(getattr(env.unwrapped, "game", None), "is_episode_timeout_reached")
    needs_wrapper = is_vizdoom and not env.has_wrapper_attr("is_timed_out")
    return VizdoomTimeoutWrapper(env) if needs_wrapper else env


class VizdoomTimeoutWrapper(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Reports `episode_timeout` as a truncation only, with the last rendered observation.

    ViZDoom also sets `terminated` there, and returns zeros because it has no game state.
    """

    def __init__(self, env: gym.Env) -> None:
        gym.utils.RecordConstructorArgs.__init__(self)
        gym.Wrapper.__init__(self, env)
        self._last_obs: Any = None

    def is_timed_out(self) -> bool:
        """Return True if the episode reached `episode_timeout` with the player alive."""
        game = self.env.get_wrapper_attr("game")
        return game.is_episode_timeout_reached() and not game.is_player_dead()

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self._last_obs, info = self.env.reset(seed=seed, options=options)
        return self._last_obs, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        if truncated and self.is_timed_out():
            obs, terminated = deepcopy(self._last_obs), False
        self._last_obs = obs
        return obs, reward, terminated, truncated, info


class VizdoomCleanupWrapper(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Runs the engine in a temporary directory, with a watchdog process that cleans up after it.

    It also enforces `max_episode_steps` in frames, since `TimeLimit` does not count skipped ones.
    """

    def __init__(self, env: gym.Env) -> None:
        gym.utils.RecordConstructorArgs.__init__(self)
        gym.Wrapper.__init__(self, env)
        self._watchdog: subprocess.Popen | None = None
        self._repeat, self._frame_count = 1, 0
        self._max_frames = (env.spec and env.spec.max_episode_steps) or math.inf

    def skip_frames(self, repeat: int) -> None:
        """Repeat each action inside the engine, which then renders only the last frame."""
        self._repeat = repeat
        self.env.set_wrapper_attr("frame_skip", repeat * self.env.get_wrapper_attr("frame_skip"))

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        self._frame_count += self._repeat
        return obs, reward, terminated, truncated or self._frame_count >= self._max_frames, info

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self._frame_count = 0
        if self._watchdog is not None:
            return self.env.reset(seed=seed, options=options)
        engine_directory = tempfile.mkdtemp(prefix="endorl-doom-")
        # `start_new_session` makes it survive a signal to this whole process group.
        self._watchdog = subprocess.Popen(
            [sys.executable, "-P", WATCHDOG_SCRIPT, engine_directory],
            stdin=subprocess.PIPE,
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),  # For Windows.
        )
        self._resolve_game_paths()
        # The first reset starts the engine, which writes to its initial working directory.
        with chdir(engine_directory):
            return self.env.reset(seed=seed, options=options)

    def _resolve_game_paths(self) -> None:
        """Make relative paths absolute, since the engine starts in another directory."""
        game = self.env.get_wrapper_attr("game")
        for name in ("doom_scenario_path", "doom_game_path", "doom_config_path", "vizdoom_path"):
            path = Path(getattr(game, f"get_{name}")())
            if path.is_file():
                getattr(game, f"set_{name}")(str(path.absolute()))

    def close(self) -> None:
        try:
            self.env.close()
        finally:
            if self._watchdog is not None:
                self._watchdog.communicate(b"closed")
                self._watchdog = None
