"""Versioned JSON and safetensors files, written atomically. Nothing is pickled."""

import json
import os
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from endorl.core.errors import EndorlError, StorageError
from endorl.core.protocols import Arrays
from endorl.storage.migrations import CHECKSUM_REQUIRED_VERSION, FORMAT_VERSION, migrate_in_place

PARTIAL_SUFFIX = ".partial"
# Seconds between attempts to replace a file that another process has open.
REPLACE_RETRY_DELAYS = (0.01, 0.03, 0.1, 0.3, 1.0)
# The exceptions that reading or interpreting a corrupt file can raise.
READ_ERRORS = (
    OSError,
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    ArithmeticError,
    RecursionError,
    MemoryError,
    SafetensorError,
)


def make_write_error(path: Path, error: OSError) -> StorageError:
    """Return the error to raise when writing `path` failed with `error`."""
    return StorageError(
        f"Cannot write {path}: {error.strerror}. Files already saved are intact. Free some space "
        "or fix the permissions, and run again (with --resume, to continue a run or an experiment)."
    )


def write_bytes(path: Path, content: bytes) -> None:
    """Write `content` to `path` atomically, creating its parent directories.

    Raises:
        StorageError: The write failed.
    """
    partial_path = path.with_name(path.name + PARTIAL_SUFFIX)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial_path.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        replace_file(partial_path, path)
    except OSError as error:
        raise make_write_error(path, error) from error
    finally:
        with suppress(OSError):
            partial_path.unlink()


def replace_file(source: Path, target: Path) -> None:
    """Move `source` over `target`, atomically unless another process keeps `target` open.

    Windows refuses to replace an open file. Most readers close it within the retries. Otherwise
    `target` is overwritten in place, which is allowed unless the reader has locked it.

    Raises:
        OSError: `target` can be neither replaced nor overwritten.
    """
    for delay in REPLACE_RETRY_DELAYS:
        with suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(delay)
    if not target.is_file():
        source.replace(target)
        return
    _overwrite_file(target, source.read_bytes())
    with suppress(OSError):
        source.unlink()


def _overwrite_file(path: Path, content: bytes) -> None:
    with path.open("r+b") as file:
        # Resize first: on Windows, a full disk then fails before any content is overwritten.
        file.truncate(len(content))
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def write_json(path: Path, fields: dict[str, Any]) -> None:
    """Write `fields` and the format version to `path` as JSON."""
    text = json.dumps({"format_version": FORMAT_VERSION, **fields}, indent=2, allow_nan=False)
    write_bytes(path, f"{text}\n".encode())


def read_json(path: Path) -> dict[str, Any]:
    """Return the fields that `write_json` wrote to `path`, upgraded to the current format.

    Raises:
        StorageError: The file is missing, corrupt or of an unsupported format version.
    """
    with wrap_read_errors(path):
        version, fields = _parse_versioned_json(path, path.read_bytes())
        migrate_in_place(version, path.name, fields, {})
        return fields


def write_arrays(path: Path, arrays: Arrays, fields: dict[str, Any]) -> None:
    """Write `arrays` as safetensors, with `fields` and a checksum in the header."""
    # safetensors writes an array's buffer and ignores its strides.
    contiguous = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    header = json.dumps({"format_version": FORMAT_VERSION, **fields})
    metadata = {"endorl": header, "checksum": _compute_checksum(header, contiguous)}
    write_bytes(path, save(contiguous, metadata))


def read_arrays(path: Path) -> tuple[Arrays, dict[str, Any]]:
    """Return the arrays and the fields that `write_arrays` wrote to `path`, in the current format.

    Raises:
        StorageError: The file is missing, corrupt or of an unsupported format version.
    """
    with wrap_read_errors(path), safe_open(path, "numpy") as file:
        metadata = file.metadata() or {}
        header = metadata.get("endorl", "{}")
        version, fields = _parse_versioned_json(path, header)
        arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        must_verify = "checksum" in metadata or version >= CHECKSUM_REQUIRED_VERSION
        if must_verify and metadata["checksum"] != _compute_checksum(header, arrays):
            raise ValueError("checksum mismatch")
        migrate_in_place(version, path.name, fields, arrays)
        return arrays, fields


def _compute_checksum(header: str, arrays: Arrays) -> str:
    checksum = zlib.crc32(header.encode())
    for name, array in sorted(arrays.items()):
        checksum = zlib.crc32(f"{name} {array.dtype} {array.shape}".encode(), checksum)
        checksum = zlib.crc32(array.reshape(-1).view(np.uint8).data, checksum)
    return str(checksum)


@contextmanager
def wrap_read_errors(path: Path) -> Iterator[None]:
    """Convert a failure to read or interpret `path` into a `StorageError` that names it."""
    try:
        yield
    except EndorlError:
        raise
    except READ_ERRORS as error:
        if not path.exists():
            raise StorageError(
                f"{path} does not exist. Pass the directory of a run that wrote it."
            ) from error
        raise StorageError(
            f"{path} is truncated or corrupt ({error!r}). Restore it from a backup."
        ) from error


def _parse_versioned_json(path: Path, text: str | bytes) -> tuple[int, dict[str, Any]]:
    """Return the `format_version` in `text`, which must be supported, and the other fields."""
    fields = json.loads(text)
    version = fields.pop("format_version", None) if isinstance(fields, dict) else None
    if not isinstance(version, int) or version < 1:
        raise StorageError(f"{path} was not written by endorl: it has no format version.")
    if version > FORMAT_VERSION:
        raise StorageError(
            f"{path} has format version {version}, and this endorl reads up to "
            f"{FORMAT_VERSION}. Upgrade endorl."
        )
    return version, fields
