"""Edges to a target whose variation lies in too few steps for a regression to test."""

import numpy as np
import scipy

from endorl.discovery.config import MIN_EVENT_PRECISION
from endorl.discovery.graph.causal_graph import CausalGraph, Status
from endorl.discovery.regression.significance import count_effective_events, estimate_effect


def add_rare_event_edges(graph: CausalGraph, target: int, values: np.ndarray) -> bool:
    """Add an edge from each signal that was extreme at the outliers of `values`.

    A signal's rank at an unrelated event is uniform, so the test is exact even for one event.

    Args:
        graph: The graph to add to.
        target: The outcome.
        values: The outcome at each step of `graph.matrix`.

    Returns:
        Whether one signal's extreme values account for the events.
    """
    matrix, significance = graph.matrix, graph.significance
    deviation = np.abs(values - np.median(values))
    threshold = np.sort(deviation)[-max(1, round(count_effective_events(values)))] / 2
    events = np.flatnonzero(deviation > threshold)
    # Events in one cluster may be one occurrence.
    clusters = np.searchsorted(matrix.cluster_starts, events, "right")
    independent = events[np.unique(clusters, return_index=True)[1]]
    is_explained = False
    for function in matrix.get_linear_functions(~matrix.is_action):
        column = matrix.get_column(function)
        ordered = np.sort(column)
        below = np.searchsorted(ordered, column, "right")
        above = len(column) - np.searchsorted(ordered, column, "left")
        for ranks in (below, above, 2 * np.minimum(below, above)):
            # Fisher's combination, for the lower tail, the upper tail and both.
            fractions = ranks[independent].clip(max=len(column)) / len(column)
            p_value = 3 * scipy.special.gammaincc(len(fractions), -np.log(fractions).sum())
            if p_value < significance * graph.screen_level_factor:
                status = Status(1 + (p_value < significance / matrix.signal_count))
                is_extreme = ranks <= ranks[independent].max()
                exposed_count = _count_exposed_steps(graph, is_extreme, events)
                is_explained |= len(events) >= MIN_EVENT_PRECISION * exposed_count
                centred = is_extreme - is_extreme.mean(), values - values.mean()
                estimate = estimate_effect(*centred, values, matrix.cluster_starts)
                graph.add_edge(int(matrix.owner[function]), target, status, *estimate)
    return is_explained


def _count_exposed_steps(graph: CausalGraph, is_extreme: np.ndarray, events: np.ndarray) -> int:
    """Count the extreme steps whose action was also as high, or as low, as at the events."""
    actions = graph.matrix.get_columns(graph.matrix.action_functions)
    counts = [np.count_nonzero(is_extreme & (x >= x[events].min())) for x in (*actions, *-actions)]
    # One event is as high as some action by chance, so it narrows nothing.
    return int(min(counts) if len(events) > 1 and counts else is_extreme.sum())
