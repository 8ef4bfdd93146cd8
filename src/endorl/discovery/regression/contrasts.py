"""Differences of collinear signals, such as the gap between two odometers.

A contrast has little of either signal's variance, so no function of one signal, and no product of
two, has the power to show its effect.
"""

from typing import NamedTuple

import numpy as np

from endorl.discovery.config import EXACT_FIT, MIN_PERSISTENCE, SHORTLIST_SIZE
from endorl.discovery.design_matrix import DesignMatrix, Input
from endorl.discovery.regression.screening import normalize_rows
from endorl.discovery.regression.stepwise import ReadColumn


class Contrast(NamedTuple):
    """The residual of one basis function, given a linear fit on another."""

    function: int
    partner: int
    slope: float
    intercept: float
    inputs: frozenset[Input]
    values: np.ndarray
    """At every row of the design matrix."""

    def evaluate_column(self, read: ReadColumn) -> np.ndarray:
        """Return the contrast at each step."""
        return read(self.function, 0) - self.slope * read(self.partner, 0) - self.intercept


def find_contrasts(matrix: DesignMatrix) -> list[Contrast]:
    """Return the contrasts of the signals that share over half of their variance.

    Each signal's closest partner comes before any signal's second closest, up to a fixed count.
    """
    functions = matrix.get_linear_functions(~matrix.is_action & (matrix.category_counts == 0))
    if len(functions) < 2 or matrix.step_count < 2:
        return []
    columns = matrix.get_columns(functions)
    normalized = normalize_rows(columns)
    shared = np.square(normalized @ normalized.T)
    np.fill_diagonal(shared, 0)
    paired = np.flatnonzero(shared.max(axis=1) > MIN_PERSISTENCE)
    functions, columns, shared = functions[paired], columns[paired], shared[np.ix_(paired, paired)]
    ranks = np.argsort(-shared, axis=1, kind="stable").argsort(axis=1)
    first, second = np.nonzero(np.triu(shared > MIN_PERSISTENCE))
    order = np.lexsort((-shared[first, second], np.minimum(ranks, ranks.T)[first, second]))
    contrasts = []
    for index in order[: 2 * SHORTLIST_SIZE]:
        pair = [first[index], second[index]]
        values, partner = columns[pair].astype(float)
        slope, intercept = np.polyfit(partner, values, 1).tolist()
        if np.var(values - slope * partner) > EXACT_FIT:
            function, other = functions[pair].tolist()
            inputs = frozenset(Input(int(matrix.owner[x]), 0) for x in (function, other))
            rows = matrix.basis[function] - slope * matrix.basis[other] - intercept
            contrasts.append(Contrast(function, other, slope, intercept, inputs, rows))
    return contrasts
