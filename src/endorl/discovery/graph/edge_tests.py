"""Turn a target's models into edges: test each parent, and estimate its effect."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from endorl.discovery.config import MIN_PERSISTENCE
from endorl.discovery.graph.causal_graph import (
    EXOGENOUS_REWARD,
    REWARD,
    CausalGraph,
    Model,
    ModelKind,
    Status,
)
from endorl.discovery.graph.signal_statistics import order_by_replay
from endorl.discovery.regression.significance import (
    compute_z_score,
    compute_z_threshold,
    estimate_effect,
)
from endorl.discovery.regression.stepwise import Regression


def set_models(graph: CausalGraph, target: int, models: Sequence[Model]) -> None:
    """Replace the models of `target`, and its edges with theirs.

    Edges to the exogenous reward accumulate, since a later model may hold it as one term.
    """
    for array in (graph.status, graph.effect, graph.error):
        array[:, target] = 0
    graph.is_timing[:, target] = True
    graph.models[target] = [_record_edges(graph, target, model) for model in models]
    graph.is_timing[:, target] &= graph.status[:, target] > Status.ABSENT
    if target == REWARD:
        graph.add_known_edges()


def _record_edges(graph: CausalGraph, target: int, model: Model) -> Model:
    regression, starts = model.regression, model.regression.matrix.cluster_starts
    # One at a time, since each of two collinear parents can fail given the other.
    while True:
        groups = graph.group_terms(target, regression)
        parts = {edge: regression.compute_unique_part(x) for edge, x in groups.items()}
        z = {edge: _test_edge(graph, regression, edge[0], x) for edge, x in parts.items()}
        if not z or z[weakest := min(z, key=z.__getitem__)] >= graph.library.linear_z:
            break
        regression = regression.select_terms(~groups[weakest])
    for edge, part in parts.items():
        source, column = edge
        response = regression.residual + part
        if model.kind is ModelKind.DISPERSION:
            column = target
        reference = regression.target if column == EXOGENOUS_REWARD else model.reference
        effect, error = estimate_effect(part, response, reference, starts)
        status = Status.POSSIBLE
        if model.kind is ModelKind.MEAN:
            status = Status(1 + (z[edge] >= graph.library.nonlinear_z))
        elif effect < graph.min_effect and not _allows_small_edge(graph, model, source, z[edge]):
            continue
        is_timing = _is_explained_by_clock(regression, groups[edge], source, part)
        is_action = graph.matrix.is_action[source]
        is_scheduled = not is_action and graph.statistics.is_scheduled[source]
        if is_scheduled or not is_timing or graph.endogenous[source]:
            graph.add_edge(source, column, status, effect, error)
            # Without its history, a target seems to follow whatever reveals its hidden part.
            is_causal = is_action or effect >= graph.min_effect or model.kind is ModelKind.MEAN
            graph.is_timing[source, column] &= is_timing or not is_causal
    if model.kind is ModelKind.MEAN:
        _record_unresolved_terms(graph, target, model, regression)
    return replace(model, regression=regression)


def _allows_small_edge(graph: CausalGraph, model: Model, source: int, z: float) -> bool:
    """Return whether a model that is not of the mean shows an edge, however small."""
    if model.kind is ModelKind.MEMORYLESS:
        # It may be a mediator that the history of its causes replaces.
        return bool(graph.endogenous[source])
    # The approximation error depends on the state, and on no exogenous signal.
    return not graph.endogenous[source] and z >= graph.library.nonlinear_z


def _test_edge(graph: CausalGraph, regression: Regression, source: int, part: np.ndarray) -> float:
    """Return the z score of `part`, which is what only `source` explains."""
    matrix, response = regression.matrix, regression.residual + part
    z = compute_z_score(part, response, matrix.cluster_starts)
    if graph.is_invariant[source]:
        order = order_by_replay(matrix, source)
        z = min(z, compute_z_score(part[order], response[order], matrix.cluster_starts))
    if graph.endogenous[source] or not graph.statistics.is_scheduled[source]:
        return z
    # Every episode repeats its values, so only steps of different ages are independent.
    order = np.argsort(matrix.age, kind="stable")
    ages = matrix.age[order]
    starts = np.unique(ages.searchsorted(ages[matrix.cluster_starts]))
    return min(z, compute_z_score(part[order], response[order], starts))


def _record_unresolved_terms(
    graph: CausalGraph, target: int, model: Model, regression: Regression
) -> None:
    """A large effect that lies in too few clusters for the search's threshold is possible."""
    removed = [term for term in model.regression.terms if term not in regression.terms]
    terms = [*regression.unresolved.values(), *removed]
    starts = regression.matrix.cluster_starts
    reference = max(model.reference, regression.residual, key=np.std)
    threshold = compute_z_threshold(graph.significance, 1)
    for term in terms:
        is_exogenous = target == REWARD and not term.reads_any(graph.endogenous)
        sources = [x for x in term.variables if x != target and not graph.status[x, target]]
        if is_exogenous or not sources or regression.is_exact:
            continue
        column = regression.residualize(term.column)
        estimate = estimate_effect(column, regression.residual, reference, starts)
        is_large = estimate.effect >= graph.min_effect
        if is_large and regression.compute_term_z_score(term) >= threshold:
            for source in sources:
                graph.add_edge(source, target, Status.POSSIBLE, *estimate)
                graph.is_timing[source, target] = False


def _is_explained_by_clock(
    regression: Regression, terms: np.ndarray, source: int, part: np.ndarray
) -> bool:
    """Return whether another episode's `source`, at the same age, explains as much as its own.

    Args:
        regression: The model.
        terms: A mask of the terms that read `source`.
        source: The variable.
        part: What only those terms explain.
    """
    matrix = regression.matrix
    if 2 * matrix.has_peers.sum() < matrix.step_count:
        return False
    placebo = regression.sum_terms_with_swap(terms, source, matrix.peers)
    gain, difference = part @ part, regression.sum_terms(terms) - placebo
    response = regression.residual + part
    # A real effect keeps its slope on the difference, and the placebo gains little.
    return bool(
        difference @ response <= MIN_PERSISTENCE * (difference @ part)
        and placebo @ response >= MIN_PERSISTENCE * gain
    )
