"""Allow for confounders that a log does not record.

Two sensors of one drift predict each other, but their own quick changes are unrelated.
"""

from dataclasses import replace

import numpy as np

from endorl.discovery.config import DIFFERENCE_STEPS, MIN_PERSISTENCE
from endorl.discovery.graph.causal_graph import Status
from endorl.discovery.graph.structure_learning import Structure
from endorl.discovery.regression.stepwise import Regression
from endorl.discovery.result import Relevance
from endorl.discovery.study_design import InconclusiveReason

CONFOUNDING_WARNING = (
    "That actions move a signal rests on the assumption that they follow nothing unrecorded, which "
    "no log can test. If they were randomised, say so with --randomized."
)


def demote_slow_edges(structure: Structure) -> None:
    """Make an established edge merely possible if its slope fails between differences."""
    graph = structure.graph
    for target in graph.models:
        slopes: dict[tuple[int, int], float] = {}
        for model in graph.get_mean_models(target):
            for edge, terms in graph.group_terms(target, model.regression).items():
                slope = _compute_differenced_slope(model.regression, terms)
                slopes[edge] = max(slope, slopes.get(edge, slope))
        for edge, slope in slopes.items():
            if slope < MIN_PERSISTENCE and graph.status[edge] == Status.ESTABLISHED:
                graph.status[edge] = Status.POSSIBLE
                structure.demoted_edges[edge] = InconclusiveReason(
                    f"Only its slow changes go with {structure.target_names[edge[1]]}, as they "
                    "would if both followed a drift that is not recorded.",
                    "A column for the drift, or rows in which this signal is changed abruptly.",
                )


def state_confounding_assumption(relevance: Relevance) -> Relevance:
    """Return `relevance`, with the assumption behind each claim that actions move a signal."""
    caveat = " That actions move it assumes that they follow nothing unrecorded."
    signals = [
        replace(x, reason=x.reason + caveat) if x.controllable else x for x in relevance.signals
    ]
    warnings = [CONFOUNDING_WARNING] if any(x.controllable for x in signals) else []
    return replace(relevance, signals=tuple(signals), notes=relevance.notes.add_warnings(*warnings))


def _compute_differenced_slope(regression: Regression, terms: np.ndarray) -> float:
    """Return the slope on the sum of `terms`, which is 1 between levels."""
    sequence = regression.matrix.start_rows
    earlier = np.flatnonzero(sequence[DIFFERENCE_STEPS:] == sequence[:-DIFFERENCE_STEPS])
    part, residual = (
        values[earlier + DIFFERENCE_STEPS] - values[earlier]
        for values in (regression.sum_terms(terms), regression.residual)
    )
    return float(1 + part @ residual / (part @ part)) if part.any() else 1.0
