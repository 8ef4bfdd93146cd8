"""Signals that may lie between a cause and its effect, although the cause's history suffices.

A flow that only follows its valve adds nothing to the valve's history, whether or not the valve
acts through it. Only its timing can rule that out.
"""

from collections.abc import Iterator

import numpy as np
import scipy

from endorl.discovery.graph.causal_graph import CausalGraph
from endorl.discovery.identification.arx import ArxDesign, ArxFit


def find_mediators(
    graph: CausalGraph, design: ArxDesign, fits: dict[int, ArxFit], target: int
) -> Iterator[tuple[int, int, ArxFit]]:
    """Yield each signal that responds to a parent of `target` sooner than `target` does.

    Args:
        graph: The edges so far.
        design: The histories.
        fits: The model of each signal that has one.
        target: A retained signal.

    Yields:
        The signal, that parent, and a fit of `target` whose last source replaces the parent.
    """
    matrix, edges, sources = design.matrix, graph.possible, fits[target].sources
    parents = [x for x in sources if edges[x, target]]
    is_later = graph.find_descendants(edges, matrix.build_mask(target))
    rise_times = np.zeros((matrix.variable_count,) * 2)
    for signal, fit in fits.items():
        # What the actions move cannot lead to what they do not.
        if signal != target and graph.endogenous[signal] <= graph.endogenous[target]:
            for source in (x for x in fit.sources if edges[x, signal]):
                rise_times[source, signal] = _compute_rise_time(design, fit, source)
    for cause in parents:
        arrival_times = scipy.sparse.csgraph.dijkstra(rise_times, indices=cause)
        is_sooner = arrival_times <= _compute_rise_time(design, fits[target], cause)
        for signal in np.flatnonzero(
            is_sooner & ~graph.established[:, target] & (arrival_times > 0)
        ).tolist():
            # The output of a controller that is no action both follows `target` and moves it.
            is_exempt = signal in sources or is_later[signal]
            if is_exempt or not _has_own_variation(graph, design, fits[signal]):
                others = [x for x in parents if x not in (cause, signal)]
                yield signal, cause, design.fit_target(target, [target, *others, signal])


def _has_own_variation(graph: CausalGraph, design: ArxDesign, fit: ArxFit) -> bool:
    """Return whether it varies, beyond its parents and its sensor, enough to show its effect."""
    parents = fit.sources[1:]
    return design.fit_target(fit.target, parents).variance - fit.variance > graph.min_effect**2


def _compute_rise_time(design: ArxDesign, fit: ArxFit, source: int) -> int:
    """Return the first lag at which the step response has half of its median magnitude."""
    magnitude = np.abs(design.compute_step_response(fit, source))
    return int(np.argmax(magnitude > np.median(magnitude) / 2))
