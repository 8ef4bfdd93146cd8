"""The plant test that would settle what a log cannot."""

from collections.abc import Sequence

import numpy as np
import scipy

from endorl.discovery.config import MIN_INDEPENDENT_VALUES, MIN_STEPS, TEST_POWER
from endorl.discovery.graph.causal_graph import CausalGraph
from endorl.discovery.identification.log_columns import LogColumns
from endorl.discovery.identification.results import PlannedTest

HOLDS_PER_CORRELATION_TIME = 8
AMPLITUDE_IN_DEVIATIONS = 4
MAX_RANGE_FRACTION = 0.2
CONSTANT_ACTION_FRACTION = 0.05


def plan_tests(
    graph: CausalGraph, columns: LogColumns, actions: Sequence[int], unsure: np.ndarray
) -> tuple[PlannedTest, ...]:
    """Return a binary test signal for each continuous one of the variables `actions`.

    The plant's gain is unknown, so an action's own variation over one hold stands for the noise
    against which its effect must show. Each hold is one independent experiment.

    Args:
        graph: Gives the thresholds.
        columns: The log.
        actions: The variables to move. They are moved together, with independent signs.
        unsure: A mask of the signals to settle.
    """
    z = graph.library.nonlinear_z + scipy.special.ndtri(TEST_POWER)
    sample_size = (z / graph.min_effect) ** 2
    # A slow signal must also take enough values for its effect to be ruled out.
    counts = graph.statistics.independent_values[unsure]
    slowest = counts[counts >= MIN_INDEPENDENT_VALUES].min(initial=np.inf)
    slow_rows = graph.matrix.step_count * min(1, 2 * MIN_INDEPENDENT_VALUES / slowest)
    tests, row_count = [], max(2 * MIN_STEPS, 2 * sample_size, slow_rows)
    for action in (x for x in actions if not graph.matrix.category_counts[x]):
        values = columns.values[action]
        hold_rows = max(2, _compute_correlation_time(values) // HOLDS_PER_CORRELATION_TIME)
        noise = np.std(values[hold_rows:] - values[:-hold_rows]) / np.sqrt(2)
        amplitude = min(AMPLITUDE_IN_DEVIATIONS * noise, MAX_RANGE_FRACTION * np.ptp(values))
        amplitude = amplitude or CONSTANT_ACTION_FRACTION * abs(values[0]) or 1
        row_count = max(row_count, hold_rows * sample_size * (noise / amplitude) ** 2)
        tests.append((columns.names[action], float(f"{amplitude:.2g}"), hold_rows))
    return tuple(PlannedTest(*test, int(round(row_count, -2))) for test in tests)


def _compute_correlation_time(values: np.ndarray) -> int:
    """Return the lag at which the autocorrelation falls to 1/e, disregarding white noise."""
    centred = values - values.mean()
    covariances = scipy.signal.correlate(centred, centred, method="fft")[len(values) :]
    return int(np.argmax(covariances <= covariances[0] / np.e))
