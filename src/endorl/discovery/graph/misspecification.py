"""Tell a parent from a signal that only absorbs a model's approximation error.

A descendant of the state is a function of the state or of its history, so it can improve any
imperfect model of the true parents. That gain vanishes once the parents are held fixed by
matching, which needs no model, or once their history is adjusted for. A parent's gain does not.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import scipy

from endorl.discovery.config import (
    MATCHED_DIMENSIONS,
    MIN_PERSISTENCE,
    MIN_UNIQUE_VARIANCE,
    NEIGHBOUR_COUNT,
    SETTLING_STEPS,
)
from endorl.discovery.design_matrix import DesignMatrix, Input, centre_rows
from endorl.discovery.graph.causal_graph import CausalGraph, Model, ModelKind
from endorl.discovery.graph.edge_tests import set_models
from endorl.discovery.graph.signal_statistics import compute_unique_variances
from endorl.discovery.regression.search import grow_model
from endorl.discovery.regression.significance import compute_z_score
from endorl.discovery.regression.stepwise import Regression, Term
from endorl.discovery.verdicts.return_test import estimate_cumulative_effects


class _MatchedEffect(NamedTuple):
    slope: float
    z: float
    std: float
    """What the candidate adds to the target, in the target's units."""


def remove_proxy(graph: CausalGraph, signal: int, targets: list[int], retained: np.ndarray) -> None:
    """Take `signal` out of the models of `targets`, unless one of its edges to them persists.

    Args:
        graph: The graph to change.
        signal: The signal to test.
        targets: The targets that matter, among which it has edges.
        retained: A mask of the variables that may take its place.
    """
    allowed, replacements = retained.copy(), dict[int, list[Model]]()
    allowed[signal] = False
    for target in sorted(targets, key=lambda target: -graph.effect[signal, target]):
        models = replacements[target] = []
        for model in graph.models.get(target, []):
            if (replacement := _replace_signal(graph, target, model, signal, allowed)) is None:
                return
            models.append(replacement)
    for target, models in replacements.items():
        set_models(graph, target, models)


def _replace_signal(
    graph: CausalGraph, target: int, model: Model, signal: int, allowed: np.ndarray
) -> Model | None:
    """Return `model` without `signal`, or None if its edge persists."""
    if (is_own := graph.group_terms(target, model.regression).get((signal, target))) is None:
        return model
    if not (graph.endogenous[signal] or (graph.established[:, signal] & allowed).any()):
        reduced = _remove_root(graph, target, model, is_own)
    elif model.kind is ModelKind.MEMORYLESS and not _may_mediate(graph, target, signal):
        reduced = model.regression.select_terms(~is_own)
    else:
        reduced = _remove_descendant(graph, target, model, signal, is_own, allowed)
    return None if reduced is None else replace(model, regression=reduced)


def _may_mediate(graph: CausalGraph, target: int, signal: int) -> bool:
    """Return whether a full model of `target` reads `signal`, or the history of its causes.

    Otherwise the signal only reveals, after the fact, something that reached the target itself.
    """
    edges = graph.possible
    if target >= 0:
        edges[:, target] = False
    is_signal = np.arange(graph.matrix.signal_count) == signal
    ancestors = graph.find_ancestors(edges, [], is_signal)
    causes = edges[:, : len(ancestors)][:, ancestors].any(axis=1)
    return any(
        variable == signal or (lag > 0 and causes[variable])
        for model in graph.get_mean_models(target)
        for variable, lag in model.regression.inputs
    )


def _remove_root(
    graph: CausalGraph, target: int, model: Model, is_own: np.ndarray
) -> Regression | None:
    """It descends from nothing retained, so a real effect survives however close the match."""
    unique = model.regression.compute_unique_part(is_own)
    rest = model.regression.select_terms(~is_own)
    matched = _match_steps(graph, target, rest, unique)
    is_small = unique.std() < graph.min_effect * model.reference.std()
    has_shrunk = is_small and matched.std < MIN_PERSISTENCE * unique.std()
    is_bias = matched.z < graph.library.linear_z and (has_shrunk or matched.slope < MIN_PERSISTENCE)
    return rest if is_bias else None


def _remove_descendant(
    graph: CausalGraph,
    target: int,
    model: Model,
    signal: int,
    is_own: np.ndarray,
    allowed: np.ndarray,
) -> Regression | None:
    """Search again without the signal, and test what it would still add."""
    full, min_effect = model.regression, graph.min_effect
    rest, min_std = full.select_terms(~is_own), min_effect * model.reference.std()
    own_terms = [term for term in full.terms if term not in rest.terms]
    history = [x for x in rest.terms if x.lag > 0 and x.reads_any(graph.endogenous)]
    memoryless = rest.select_terms([term not in history for term in rest.terms])
    space = replace(model.space.restrict_to(allowed), lagged=np.zeros_like(allowed))
    # Only products can replace a delayed copy. A state variable is first tested without them.
    is_state_variable = graph.measure_memory(signal) > MIN_PERSISTENCE
    for stage in (replace(space, has_products=False), space) if is_state_variable else (space,):
        grow_model(graph.library, memoryless, stage)
        augmented = Regression(full.matrix, full.target, [*memoryless.terms, *own_terms])
        gain = memoryless.residual - augmented.residual
        matched = _match_steps(graph, target, memoryless, gain)
        # If matching removes little of the gain, products of the other inputs would not either.
        if matched.std >= max(min_std, MIN_PERSISTENCE * gain.std()):
            return None
    if matched.std >= min_std:
        return None
    reduced = Regression(full.matrix, full.target, [*memoryless.terms, *history])
    if model.kind is ModelKind.DISPERSION:
        return reduced

    # A policy without memory needs even a mere summary of the history, if its effect is large.
    effects = estimate_cumulative_effects(memoryless, signal)
    if target >= 0 and effects[1:].max(initial=0) >= min_effect:
        return None
    has_shrunk = matched.std < MIN_PERSISTENCE * full.compute_unique_part(is_own).std()
    # Any other function of the actions' history can take over much of a state variable's gain.
    if (has_shrunk and not is_state_variable) or matched.z < graph.library.nonlinear_z:
        return reduced
    # Matching is coarse at a sharp feature, which a function of the state can partly mend.
    is_partial = gain.var() < MIN_PERSISTENCE * memoryless.residual.var()
    if is_partial and not is_state_variable and _is_determined(graph, signal, allowed):
        return reduced
    if _adds_to_history(graph, target, rest, full.sum_terms(is_own), effects):
        return None
    return reduced


def _match_steps(
    graph: CausalGraph, target: int, rest: Regression, candidate: np.ndarray
) -> _MatchedEffect:
    """Regress the residual of `rest` on `candidate`, between steps that agree on its inputs."""
    # What only adds to the reward would use up the dimensions.
    parents = {source for source, column in graph.group_terms(target, rest) if column == target}
    inputs = [entry for entry in rest.inputs if entry.variable in {*parents, target}]
    columns = np.array([candidate, rest.residual])
    column, response = _subtract_neighbours(rest.matrix, inputs, columns)
    slope = float(column @ response / (column @ column + 1e-300))
    z = compute_z_score(column, response, rest.matrix.cluster_starts)
    return _MatchedEffect(slope, z * (slope > 0), max(slope, 0) * column.std())


def _subtract_neighbours(
    matrix: DesignMatrix, inputs: list[Input], columns: np.ndarray
) -> np.ndarray:
    """Return the part of each column that `inputs` do not determine, with its variance unbiased."""
    coordinates = matrix.get_linear_columns(inputs[:MATCHED_DIMENSIONS])[: 2 * MATCHED_DIMENSIONS].T
    if coordinates.size and matrix.step_count > 8 * NEIGHBOUR_COUNT:
        # Ties are broken at random, or all steps in one discrete state would share neighbours.
        points = coordinates + 1e-4 * np.random.default_rng(0).standard_normal(coordinates.shape)
        # Neighbours come from other periods, since adjacent steps agree on everything.
        fold = np.arange(matrix.step_count) * 8 // matrix.step_count % 2 == 0
        expected = np.zeros(columns.shape)
        for queries in (fold, ~fold):
            tree = scipy.spatial.KDTree(points[~queries], balanced_tree=False)
            neighbours = tree.query(points[queries], NEIGHBOUR_COUNT, eps=1)[1]
            expected[:, queries] = columns[:, ~queries][:, neighbours].mean(axis=-1)
        columns = (columns - expected) / np.sqrt(1 + 1 / NEIGHBOUR_COUNT)
    return centre_rows(columns)


def _is_determined(graph: CausalGraph, signal: int, allowed: np.ndarray) -> bool:
    """Return whether the current values of the `allowed` signals give that of `signal`."""
    matrix, others = graph.matrix, np.flatnonzero(allowed & ~graph.matrix.is_action)
    errors = compute_unique_variances(matrix, others, np.array([signal]))[:, 0]
    ranked = others[np.argsort(errors, kind="stable")]
    columns = matrix.get_linear_columns([Input(signal, 0)])
    unique = _subtract_neighbours(matrix, [Input(int(x), 0) for x in ranked], columns)
    return bool(unique.var() < MIN_UNIQUE_VARIANCE * columns.var())


def _adds_to_history(
    graph: CausalGraph, target: int, rest: Regression, contribution: np.ndarray, effects: np.ndarray
) -> bool:
    """Return whether a signal's `contribution` does more than average out a sensor's noise."""
    variables = dict.fromkeys([target, *(entry.variable for entry in rest.inputs)])
    is_action = graph.matrix.is_action
    signals = graph.matrix.build_mask(list(variables)[:MATCHED_DIMENSIONS]) & ~is_action
    if _compute_slope_given_history(rest, contribution, signals) < MIN_PERSISTENCE:
        return False
    # The actions' history can replace a mediator too, but a mediator's effect accumulates.
    return (
        effects[0] < MIN_PERSISTENCE * effects.max()
        or _compute_slope_given_history(rest, contribution, signals | is_action) >= MIN_PERSISTENCE
    )


def _compute_slope_given_history(
    rest: Regression, contribution: np.ndarray, variables: np.ndarray
) -> float:
    """Return the slope on `contribution`, given `rest` and moving averages of `variables`."""
    matrix = rest.matrix
    history = [
        Term.from_column(matrix, average)
        for function in matrix.get_linear_functions(variables)
        for average in _compute_moving_averages(matrix, function)
    ]
    adjusted = Regression(matrix, rest.target, [*rest.terms, *history])
    column = adjusted.residualize(centre_rows(contribution))
    return float(column @ adjusted.residual / (column @ column + 1e-300))


def _compute_moving_averages(matrix: DesignMatrix, function: int) -> list[np.ndarray]:
    """Return exponential averages of earlier values, with time constants that double."""
    values, starts, averages = matrix.basis[function].astype(float), matrix.start_rows, []
    for decay in 1 - 0.5 ** np.arange(SETTLING_STEPS.bit_length()):
        filtered = scipy.signal.lfilter([0, 1 - decay], [1, -decay], values)
        # Each sequence starts from its own first value, not from the sequence before it.
        averages.append(filtered[matrix.steps] + decay**matrix.age * (values - filtered)[starts])
    return averages
