"""Open named arrays with one row for each step: NumPy's .npz, and HDF5 as in D4RL."""

import zipfile
from collections import Counter
from pathlib import Path

import numpy as np
import polars as pl

from endorl.core.errors import UsageError, import_extra
from endorl.datasets.table.table_reader import TableReader, check_size, wrap_frame


def open_npz(path: Path) -> TableReader:
    """Return the arrays of the archive at `path`. Nothing is unpickled."""
    try:
        with np.load(path, allow_pickle=False) as archive:
            return _wrap_arrays(dict(archive), path, "NumPy arrays")
    except (ValueError, TypeError, zipfile.BadZipFile) as error:
        raise UsageError(f"{path} is not an .npz archive of plain arrays: {error}") from error


def open_hdf5(path: Path) -> TableReader:
    """Return the datasets at the top level of the file at `path`."""
    h5py = import_extra("h5py", extra="minari", feature="Reading HDF5")
    with h5py.File(path, "r") as file:
        arrays = {name: x for name, x in file.items() if isinstance(x, h5py.Dataset)}
        return _wrap_arrays(arrays, path, "HDF5")


def _wrap_arrays(arrays: dict[str, np.ndarray], path: Path, description: str) -> TableReader:
    """An array x of several columns gives x[0], x[1] and so on. Scalars are left out."""
    arrays = {name: x for name, x in arrays.items() if x.shape}
    if not arrays:
        raise UsageError(f"{path} has no array at its top level.")
    ((row_count, _),) = Counter(map(len, arrays.values())).most_common(1)
    if odd := next((name for name, x in arrays.items() if len(x) != row_count), None):
        raise UsageError(
            f"In {path}, '{odd}' has {len(arrays[odd]):,} rows and most arrays have {row_count:,}. "
            "Save one row for each step in every array."
        )
    check_size(row_count, sum(x.size for x in arrays.values()) // max(row_count, 1))
    columns = {
        name if array.ndim == 1 else f"{name}[{index}]": column
        for name, array in arrays.items()
        for index, column in enumerate(np.reshape(array[()], (row_count, -1)).T)
    }
    return wrap_frame(pl.DataFrame(columns).lazy(), description)
