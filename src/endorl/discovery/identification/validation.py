"""Simulate held-out stretches of a log many rows ahead, beside a naive forecast."""

import numpy as np

from endorl.discovery.identification.arx import ArxDesign
from endorl.discovery.identification.linear_model import LinearModel
from endorl.discovery.identification.log_columns import LogColumns
from endorl.discovery.identification.results import Validation, round_significant

MAX_POINT_COUNT = 96


def validate_model(
    design: ArxDesign, model: LinearModel, columns: LogColumns, signals: list[int], horizon: int
) -> dict[int, Validation]:
    """Simulate the states `signals` together for `horizon` rows, or at most a whole block."""
    if not signals:
        return {}
    horizon = min(horizon, design.matrix.step_count // len(model.start_rows))
    rows = model.start_rows[:, None] + np.arange(horizon)
    # A stretch ends at a gap.
    is_valid = np.cumsum(design.matrix.transitions.first[rows], axis=1) == 0
    all_errors, validations = model.simulate_errors(design, signals, horizon), {}
    for index, signal in enumerate(signals):
        errors = columns.compute_scale(signal, design.series[signal]) * all_errors[:, index]
        logged = columns.values[signal, rows]
        naive_errors = logged - columns.values[signal, rows[:, :1] - 1]
        error, naive_error = (np.mean(x**2, where=is_valid) ** 0.5 for x in (errors, naive_errors))
        block = np.argsort(np.mean(errors**2, axis=1, where=is_valid))[len(errors) // 2]
        shown = np.flatnonzero(is_valid[block])[:: -(-horizon // MAX_POINT_COUNT)]
        validations[signal] = Validation(
            columns.names[signal],
            horizon,
            float(f"{error:.3g}"),
            float(f"{naive_error:.3g}"),
            tuple(rows[block, shown].tolist()),
            round_significant(logged[block, shown], naive_error),
            round_significant((logged - errors)[block, shown], naive_error),
        )
    return validations
