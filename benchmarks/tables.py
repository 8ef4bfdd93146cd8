"""Wall time of `endorl discover` on tables: a large one, a European CSV, and the public logs.

The optional argument is the directory of the public logs that docs/results.md names.
"""

import json
import sys
import tempfile
from collections import Counter
from multiprocessing import get_context
from pathlib import Path

import polars as pl
from commands import ENDORL_COMMAND, measure_process
from harness import print_header, print_row
from plants import ROLE_ANSWERS, generate_plant_log

PLANT_LOG_FLAGS = ["--action", "valve", "pump", "--reward", "profit", "--episode", "batch"]
PUBLIC_LOG_FLAGS = {
    "industrial_benchmark/ib_random_policy.csv": [
        *("--action", "a_v", "a_g", "a_h", "--reward", "reward"),
        *("--episode", "episode", "--ignore", "saturated"),
    ],
    "tennessee_eastman/tep_d00_te.csv": ["--action", *(f"XMV{n}" for n in range(1, 12))],
    "tclab/tclab_mimo.csv": ["--action", "Heater 1 (%)", "Heater 2 (%)"],
}


def write_european_csv(table, path):
    """Write `table` in cp1252, with a title line, padded names, semicolons and decimal commas."""
    text = table.rename(lambda name: f" {name.upper()} ").write_csv(
        separator=";", decimal_comma=True, float_precision=5, line_terminator="\r\n"
    )
    path.write_text(f"Kühlanlage, März\r\n{text}", encoding="cp1252", newline="")


def write_tables(directory):
    """Write the generated tables, and their signals' roles by the first word of the file name."""
    small_table, small_roles = generate_plant_log(21)
    large_table, large_roles = generate_plant_log(22, signal_count=196, row_count=1_000_000)
    small_table.write_csv(directory / "33 signals.csv", float_precision=5)
    write_european_csv(small_table, directory / "33 signals, European.csv")
    small_table.with_columns(pl.col(float).round(5)).write_excel(directory / "33 signals.xlsx")
    large_table.write_csv(directory / "200 columns.csv")
    large_table.write_parquet(directory / "200 columns.parquet")
    (directory / "roles.json").write_text(json.dumps({"33": small_roles, "200": large_roles}))


def measure_discovery(path, flags, out):
    """Run `endorl discover` on `path`, and return the verdicts by name and the table cells."""
    command = [*ENDORL_COMMAND, "discover", str(path), *flags, "--out", str(out)]
    measurement = measure_process(command, out)
    signals = json.loads((out / "signals.json").read_text())["signals"]
    verdicts = {signal["name"].lower(): signal["verdict"] for signal in signals}
    counts = Counter(verdicts.values())
    return verdicts, [
        path.name,
        f"{path.stat().st_size / 1e6:,.1f}",
        f"{measurement.seconds:.1f}",
        f"{measurement.peak_megabytes:,.0f}",
        f"{counts['keep']}, {counts['unsure']}, {counts['drop']}",
    ]


if __name__ == "__main__":
    print_header("table", "MB", "seconds", "peak memory, MB", "keep, unsure, drop", "outcome")
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        # In a separate process, because a child's peak memory starts at its parent's.
        with get_context("spawn").Pool(1) as pool:
            pool.apply(write_tables, (directory,))
        roles_by_prefix = json.loads((directory / "roles.json").read_text())
        for path in sorted(directory.glob("[0-9]*"), reverse=True):
            out = directory / "runs" / path.name
            verdicts, cells = measure_discovery(path, PLANT_LOG_FLAGS, out)
            roles = roles_by_prefix[path.name.split()[0]]
            needed = {name for name, role in roles.items() if ROLE_ANSWERS[role].affects_decision}
            kept = {name for name, verdict in verdicts.items() if verdict != "drop"}
            print_row(*cells, f"{len(needed - kept)} needed dropped, {len(kept - needed)} needless")
        if len(sys.argv) > 1:
            for relative_path, flags in PUBLIC_LOG_FLAGS.items():
                out = directory / "runs" / relative_path
                verdicts, cells = measure_discovery(Path(sys.argv[1], relative_path), flags, out)
                dropped = [name for name, verdict in verdicts.items() if verdict == "drop"]
                print_row(*cells, f"dropped {', '.join(dropped) or 'none'}")
