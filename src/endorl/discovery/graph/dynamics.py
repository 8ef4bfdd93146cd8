"""The parents of each signal's change."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from threadpoolctl import threadpool_info, threadpool_limits

from endorl.discovery.config import EXACT_FIT, STRATUM_QUANTILES
from endorl.discovery.design_matrix import NEXT, DesignMatrix
from endorl.discovery.graph.causal_graph import CausalGraph, Model, Status
from endorl.discovery.graph.edge_tests import set_models
from endorl.discovery.graph.signal_statistics import mark_first_occurrences
from endorl.discovery.graph.target_models import fit_dispersion, fit_mean_models, fit_strata
from endorl.discovery.regression.term_library import SearchSpace

MAX_THREADS = 8


def learn_dynamics(
    graph: CausalGraph, signals: Sequence[int], *, is_additive: bool = False
) -> None:
    """Fit the models of `signals`, and record their edges in `graph`.

    Args:
        graph: The graph to add to.
        signals: The signals whose parents to find.
        is_additive: Leave out products, for signals on which no verdict depends.
    """

    def learn_signal(signal: int) -> None:
        set_models(graph, signal, _fit_signal(graph, signal, is_additive=is_additive))
        if graph.is_replayed[signal]:
            # It has no cause but the clock, though another series may lead it.
            graph.status[:, signal] = np.minimum(graph.status[:, signal], Status.POSSIBLE)
            graph.status[graph.endogenous, signal] = Status.ABSENT

    core_count = max((pool["num_threads"] for pool in threadpool_info()), default=1)
    # The products are small, so a core for each signal beats all cores on each product.
    with threadpool_limits(1), ThreadPoolExecutor(min(core_count, MAX_THREADS)) as executor:
        list(executor.map(learn_signal, signals))


def mark_observed_changes(matrix: DesignMatrix, signal: int) -> np.ndarray:
    """Mark the steps at which `signal` was recorded both before and after."""
    is_missing = matrix.transitions.is_missing[:, signal]
    return matrix.has_next & ~is_missing[matrix.steps] & ~is_missing[matrix.get_rows(NEXT)]


def _fit_signal(graph: CausalGraph, signal: int, *, is_additive: bool) -> list[Model]:
    matrix, library = graph.matrix, graph.library
    by_clock = bool(graph.is_replayed[signal] and graph.statistics.is_scheduled[signal])
    selected = mark_observed_changes(matrix, signal)
    is_new = mark_first_occurrences(matrix, signal, by_clock=by_clock)
    if not (selected & is_new).any():
        return []
    matrix, varies = matrix.select_steps(selected & is_new), matrix.varies
    space = SearchSpace(varies, varies, np.zeros_like(varies), matrix.is_action, not is_additive)
    start = library.build_linear_terms(matrix, signal)
    if by_clock or graph.statistics.is_timer[signal]:
        # Its own past comes first, or any other smooth signal would seem to drive it.
        start += library.build_linear_terms(matrix, signal, lag=1)
        space = space.restrict_to(~graph.endogenous) if by_clock else space
    models = []
    for function in matrix.get_linear_functions(signal):
        change = matrix.get_column(function, NEXT).astype(float) - matrix.get_column(function)
        if change.var() <= EXACT_FIT:
            continue
        models += (means := fit_mean_models(graph, matrix, change, start, space))
        if not is_additive and is_new.all():
            models += fit_strata(graph, means[0], change, [STRATUM_QUANTILES[::2]])
            models += fit_dispersion(graph, means[0], varies)
    return models
