"""`endorl discover` on large historian exports of a plant under PID control, as whole commands."""

import json
import os
import subprocess
import sys
import time
from datetime import datetime
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl
from harness import print_header, print_row
from problems.control_loops import ProcessPlant
from scipy.signal import lfilter

PLANT_SEED = 100
# name: (tags, rows of each, is long)
EXPORTS = {"long": (50, 200_000, True), "wide": (200, 20_000, False)}
READ_PROGRAM = """
import sys
from endorl.datasets.table.builder import read_table
from endorl.datasets.table.config import TableConfig
read_table(sys.argv[1], TableConfig(action=tuple(sys.argv[2:])))
"""


def write_export(path, tag_count, row_count, is_long):
    """Write the plant among further drifting tags. In long form, every time has its own jitter."""
    table, rng = ProcessPlant(PLANT_SEED).simulate_log(row_count), np.random.default_rng(0)
    for index in range(tag_count - table.width):
        drift = lfilter([1], [1, -rng.uniform(0.8, 0.995)], rng.standard_normal(row_count))
        table = table.with_columns(pl.Series(f"TI-{index:03}.PV", drift.round(3)))
    time_column = pl.lit(datetime(2026, 1, 1)) + pl.duration(minutes=pl.int_range(pl.len()))
    table = table.select(time_column.alias("timestamp"), pl.all())
    if is_long:
        table = table.unpivot(index="timestamp", variable_name="tag")
        jitter = pl.duration(seconds=pl.Series(rng.integers(5, size=table.height)))
        table = table.with_columns(pl.col("timestamp") + jitter).sort("timestamp")
    table.write_csv(path, datetime_format="%Y-%m-%d %H:%M:%S")


def measure_command(*arguments):
    """Return the seconds, CPU seconds and peak megabytes of Python with `arguments`."""
    start_time = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise subprocess.CalledProcessError(status, arguments)
    seconds, cpu_seconds = time.perf_counter() - start_time, usage.ru_utime + usage.ru_stime
    return [f"{x:,.0f}" for x in (seconds, cpu_seconds, usage.ru_maxrss / 1024)]


def measure_export(name, directory):
    """Print the cost of reading one export, and of the whole discovery."""
    plant, path = ProcessPlant(PLANT_SEED), directory / f"{name}.csv"
    # A child inherits its parent's peak memory, so the parent must not hold the table.
    subprocess.run([sys.executable, __file__, "--write", name, path], check=True)
    print_row(name, "read", *measure_command("-c", READ_PROGRAM, path, *plant.actions), "")
    roles = ["--action", *plant.actions, "--setpoint", *plant.setpoints, f"--reward={plant.reward}"]
    costs = measure_command("-m", "endorl", "discover", path, *roles, "--out", directory / name)
    signals = json.loads((directory / name / "signals.json").read_text())["signals"]
    needed = {name for name, (is_needed, _) in plant.get_truths().items() if is_needed}
    retained = {x["name"] for x in signals if x["verdict"] != "drop"}
    outcome = f"{len(needed - retained)} needed dropped, {len(retained - needed)} needless"
    print_row(name, "discover", *costs, outcome)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--write"]:
        write_export(sys.argv[3], *EXPORTS[sys.argv[2]])
    else:
        print_header("export", "stage", "seconds", "CPU seconds", "peak memory, MB", "outcome")
        with TemporaryDirectory() as temporary_directory:
            for export in EXPORTS:
                measure_export(export, Path(temporary_directory))
