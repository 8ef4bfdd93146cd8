"""What identification adds to the verdicts, in the log's own units and rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Response:
    """How `target` follows a unit step in `source`, with the actions held. Intervals are 95%."""

    source: str
    target: str
    gain: float | None
    """The steady-state change. None, like its bounds, if the response does not settle."""
    gain_low: float | None
    gain_high: float | None
    dead_time: int
    """The rows without any response, after the row that follows the step."""
    dead_time_low: int
    dead_time_high: int
    rows: tuple[int, ...]
    """The rows since the step at which the next three fields are given."""
    step: tuple[float, ...]
    step_low: tuple[float, ...]
    step_high: tuple[float, ...]

    @property
    def is_gain_significant(self) -> bool:
        """The gain's interval excludes zero."""
        return (self.gain_low or 0) * (self.gain_high or 0) > 0


@dataclass(frozen=True)
class Validation:
    """Simulations of `signal` in held-out stretches, from the logged actions and disturbances."""

    signal: str
    horizon: int
    """The length of each stretch in rows."""
    error: float
    """The root mean square over all stretches."""
    naive_error: float
    """That of holding the last value before each stretch."""
    rows: tuple[int, ...]
    """The rows of the stretch with the median error at which the next two fields are given."""
    logged: tuple[float, ...]
    simulated: tuple[float, ...]


@dataclass(frozen=True)
class Trend:
    """The range of one column in each of several equal intervals of the log."""

    name: str
    rows: tuple[int, ...]
    low: tuple[float, ...]
    high: tuple[float, ...]


@dataclass(frozen=True)
class PlannedTest:
    """Add ±`amplitude` to `action` for `row_count` rows, with a new sign every `hold_rows`."""

    action: str
    amplitude: float
    hold_rows: int
    row_count: int


def create_test_sequence(plan: Sequence[PlannedTest]) -> dict[str, np.ndarray]:
    """Return the offset of each action in each row. The signs are balanced, and independent."""
    offsets = {}
    for index, test in enumerate(plan):
        signs = np.resize([-1, 1], -(-test.row_count // test.hold_rows))
        signs = np.random.default_rng(index).permutation(signs)
        offsets[test.action] = test.amplitude * signs.repeat(test.hold_rows)[: test.row_count]
    return offsets


def round_significant(values: np.ndarray, scale: float | None = None) -> tuple[float, ...]:
    """Round `values` to four digits of `scale`, by default of their range, to keep files small."""
    scale = scale or np.ptp(values) or np.abs(values).max() or 1
    return tuple(np.round(values, 3 - int(np.floor(np.log10(scale)))).tolist())
