"""Find the signals that matter in a log. This one is simulated, and saved as a European CSV."""

import sys
from pathlib import Path

import numpy as np
import polars as pl

import endorl


def write_log(path, row_count=6_000):
    """Write the log of a tank with random heating. The tank warms a casing, which has no effect."""
    rng = np.random.default_rng(0)
    heater = rng.uniform(0, 100, row_count // 5).repeat(5)
    inflow, tank, casing, tariff = np.zeros((4, row_count))
    for t in range(row_count - 1):
        noise = rng.normal(0, [1, 0.05, 0.5, 1])
        inflow[t + 1] = 0.9 * inflow[t] + noise[0]
        tank[t + 1] = 0.8 * tank[t] + 0.2 * heater[max(t - 3, 0)] - 0.5 * inflow[t] + noise[1]
        casing[t + 1] = 0.5 * casing[t] + 0.1 * tank[t] + noise[2]
        tariff[t + 1] = 0.9 * tariff[t] + noise[3]
    columns = {"Heater": heater, "Tank °C": tank, "Inflow": inflow, "Casing °C": casing}
    table = pl.DataFrame({"Time": np.arange(row_count) * 10.0, **columns, "Tariff": tariff})
    text = table.write_csv(separator=";", decimal_comma=True, float_precision=3)
    path.write_text(f"Line 3\n{text}", encoding="cp1252")


if __name__ == "__main__":
    output_directory = Path(sys.argv[1] if len(sys.argv) > 1 else "runs/tank")
    output_directory.mkdir(parents=True, exist_ok=True)
    log_path = output_directory / "tank.csv"
    write_log(log_path)

    reward = '-abs("Tank °C" - 50) - 2 * Tariff'
    relevance = endorl.discover(log_path, action="heater", reward=reward, out=output_directory)
    print(relevance.notes.summary)
    for signal in relevance.signals:
        print(f"{signal.name}: {signal.verdict}. {signal.reason}")
    print(f"Open {output_directory / 'report.html'} for the evidence.")
