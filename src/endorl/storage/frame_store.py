"""Frames as uint8 rows in a file, so that they need not fit in memory."""

import os
import tempfile
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from endorl.core.errors import StorageError
from endorl.storage.files import make_write_error


class FrameStore:
    """A file of fixed-size frames, addressed by index.

    Args:
        path: The file, or None for a temporary one that the OS removes even after a kill.
        frame_size: Bytes per frame.
    """

    def __init__(self, path: Path | None, frame_size: int) -> None:
        self._path, self._frame_size = path, frame_size
        self._stack = ExitStack()

    @cached_property
    def _file(self) -> Any:
        """The file, opened lazily so that the run directory is locked first."""
        if self._path is None:
            return self._stack.enter_context(tempfile.TemporaryFile())
        self._path.touch()
        return self._stack.enter_context(self._path.open("r+b"))

    def write_frames(self, start_index: int, frames: np.ndarray) -> None:
        """Write consecutive `frames` from `start_index` on, and sync them to disk."""
        try:
            self._file.seek(start_index * self._frame_size)
            self._file.write(frames.astype(np.uint8).tobytes())
            self._file.flush()
            # A checkpoint may refer to these frames from now on.
            os.fsync(self._file.fileno())
        except OSError as error:
            raise make_write_error(self._path or Path(tempfile.gettempdir()), error) from error

    def read_frames(self, indices: np.ndarray) -> np.ndarray:
        """Return the frames at `indices`, one per row.

        Raises:
            StorageError: The file ends before one of the frames does.
        """
        frames = np.empty((len(indices), self._frame_size), np.uint8)
        for index, frame in zip(indices.tolist(), frames, strict=True):
            self._file.seek(index * self._frame_size)
            if self._file.readinto(frame.data) < self._frame_size:
                raise StorageError(
                    f"{self._path} is truncated at frame {index}. Restore it from a backup."
                )
        return frames

    def close(self) -> None:
        """Close the file."""
        # After a failed write, which has been reported, flushing the buffer would fail again.
        with suppress(OSError):
            self._stack.close()
