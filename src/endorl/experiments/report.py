"""The public `write_report`, which adds the experiments' defaults to `endorl.report`.

It is outside `endorl.api` because importing that package loads JAX.
"""

from pathlib import Path

from endorl.experiments.config import get_default_config
from endorl.report import html
from endorl.storage.run_directory import StrPath


def write_report(*directories: StrPath, out: StrPath | None = None) -> Path:
    """Write the HTML report of one run, or a comparison of several.

    Args:
        *directories: Run directories. Runs that differ only in their seed are pooled.
        out: The output file. By default, `report.html` in a single run's directory, or
            `comparison.html` in the working directory.

    Returns:
        The path of the report.

    Raises:
        EndorlError: If a directory contains no run, or `out` exists and is not an endorl report.
    """
    return html.write_report(*directories, out=out, get_defaults=get_default_config)
