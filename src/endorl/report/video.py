"""Video recording of one episode."""

import warnings
from collections.abc import Iterator
from contextlib import closing
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

import gymnasium as gym
import numpy as np

from endorl.adapters.action_masks import MASK_METHOD, get_mask
from endorl.agent import Agent
from endorl.core.errors import UsageError, import_extra, make_missing_extra_error
from endorl.storage.files import make_write_error, replace_file

CODECS = {
    ".mp4": {"codec": "libx264"},
    ".webm": {"codec": "libvpx-vp9"},
    ".gif": {"codec": "gif", "pix_fmt_out": "rgb8"},
}


def record_video(agent: Agent, env: gym.Env, path: Path, seed: int, max_steps: int) -> None:
    """Record one episode of an agent's deterministic actions.

    Args:
        agent: The agent.
        env: An environment with `render_mode="rgb_array"`.
        path: The file to write. Its suffix selects the codec.
        seed: The episode's seed.
        max_steps: The maximum number of frames.

    Raises:
        UsageError: If the suffix is unsupported, or `env` does not render RGB arrays.
    """
    ffmpeg = import_extra("imageio_ffmpeg", extra="video", feature="Recording a video")
    suffix = path.suffix.lower()
    if suffix not in CODECS:
        raise UsageError(f"video must end in {', '.join(CODECS)}; got '{path.name}'.")
    options = {"fps": env.metadata.get("render_fps", 30), "macro_block_size": 2, **CODECS[suffix]}
    frames = _render_episode(agent, env, seed, max_steps)
    first = next(frames)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=path.parent) as directory, warnings.catch_warnings():
            # The child process only starts FFmpeg, so JAX's threads cannot deadlock it.
            warnings.filterwarnings("ignore", r"os\.fork\(\)")
            temporary_path = Path(directory).absolute() / f"video{suffix}"
            writer = ffmpeg.write_frames(str(temporary_path), first.shape[1::-1], **options)
            with closing(writer):
                for frame in chain([None, first], frames):
                    writer.send(frame)
            replace_file(temporary_path, path)
    except OSError as error:
        raise make_write_error(path, error) from error


def _render_episode(agent: Agent, env: gym.Env, seed: int, max_steps: int) -> Iterator[np.ndarray]:
    (obs, info), state = env.reset(seed=seed), None
    for _ in range(max_steps):
        try:
            frame = env.render() if env.render_mode == "rgb_array" else None
        except gym.error.DependencyNotInstalled as error:
            raise make_missing_extra_error("Drawing this environment", "video") from error
        if frame is None:
            raise UsageError(
                "video requires an environment made with render_mode='rgb_array'; got no frame "
                f"with render_mode={env.render_mode!r}."
            )
        yield np.ascontiguousarray(frame, np.uint8)
        mask = None
        if agent.relevance.observations.has_separate_mask:
            mask = get_mask(env, info, has_method=env.has_wrapper_attr(MASK_METHOD))
        action, state = agent.predict(obs, state, action_masks=mask)
        obs, _, terminated, truncated, info = env.step(action)
        if terminated or truncated:
            return
