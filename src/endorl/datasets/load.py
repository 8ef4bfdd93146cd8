"""Detect the type of a data source, without importing any library that reads it."""

import glob
import os
import re
from os import PathLike
from pathlib import Path
from typing import Any

from endorl.storage.run_directory import CONFIG_FILE

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
HDF5_SUFFIXES = (".h5", ".hdf5")
TABLE_SUFFIXES = (
    *(".csv", ".tsv", ".txt", ".parquet", ".npz"),
    *HDF5_SUFFIXES,
    *JSON_LINES_SUFFIXES,
    *WORKBOOK_SUFFIXES,
)
COMPRESSION_SUFFIXES = (".gz", ".bz2", ".xz", ".zst")
ENVIRONMENT_ID = re.compile(r".*-v\d+")
MINARI_METADATA_FILE = "metadata.json"


def get_minari_root() -> Path:
    """Return the directory in which Minari looks up datasets by id."""
    return Path(os.environ.get("MINARI_DATASETS_PATH", Path.home() / ".minari" / "datasets"))


def find_minari_directory(source: Any) -> Path | None:
    """Return the data directory of the Minari dataset with the id or path `source`, or None."""
    if not isinstance(source, str | PathLike):
        return None
    candidates = Path(source), Path(source) / "data", get_minari_root() / source / "data"
    return next((path for path in candidates if (path / MINARI_METADATA_FILE).is_file()), None)


def is_minari_dataset(source: Any) -> bool:
    """Return whether `source` is a Minari dataset, or the id or path of one."""
    return hasattr(source, "iterate_episodes") or find_minari_directory(source) is not None


def get_suffix(path: Path) -> str:
    """Return the lower-case suffix of `path`, disregarding that of a compression format."""
    if path.suffix.lower() in COMPRESSION_SUFFIXES:
        path = path.with_suffix("")
    return path.suffix.lower()


def list_files(source: Any) -> list[Path]:
    """Return the table files of `source`: a path, a directory, a glob or a list of those."""
    if isinstance(source, list | tuple):
        return [path for entry in source for path in list_files(entry)]
    path = Path(source)
    if path.is_dir():
        # Spreadsheets leave lock files beside the documents that are open.
        paths = [x for x in path.iterdir() if not x.name.startswith((".", "~$"))]
        paths = [x for x in paths if get_suffix(x) in TABLE_SUFFIXES]
        # Beside other tables, a .txt file is documentation.
        paths = [x for x in paths if get_suffix(x) != ".txt"] or paths
    elif path.exists() or glob.escape(str(path)) == str(path):
        return [path]
    else:
        paths = [Path(name) for name in glob.glob(str(path), recursive=True)]  # noqa: PTH207
    return sorted(filter(Path.is_file, paths), key=_get_natural_key)


def _get_natural_key(path: Path) -> list[Any]:
    """Return a key that sorts part2 before part10."""
    parts = re.split(r"([0-9]+)", str(path))
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def is_offline_source(source: Any) -> bool:
    """Return whether `source` is offline data (a table or a Minari dataset)."""
    if isinstance(source, list | tuple):
        is_list_of_paths = source and all(isinstance(x, str | PathLike) for x in source)
        return bool(is_list_of_paths) and all(map(is_offline_source, source))
    if is_minari_dataset(source) or isinstance(source, PathLike):
        return True
    if isinstance(source, str):
        if get_suffix(Path(source)) in TABLE_SUFFIXES or Path(source).is_file():
            return True
        # A run's directory may be named after its environment.
        is_named_path = source and not ENVIRONMENT_ID.fullmatch(source)
        is_named_path = is_named_path and not (Path(source) / CONFIG_FILE).is_file()
        return bool(is_named_path) and any(map(Path.is_file, list_files(source)))
    return hasattr(source, "collect_schema") or hasattr(source, "dtypes")
