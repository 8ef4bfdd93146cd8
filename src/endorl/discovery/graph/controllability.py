"""Which signals the actions may move, directly or through other signals."""

import numpy as np
import scipy

from endorl.discovery.config import (
    EXACT_FIT,
    MAX_JOINT_VARIABLES,
    MIN_PERSISTENCE,
    MIN_UNIQUE_VARIANCE,
)
from endorl.discovery.design_matrix import NEXT
from endorl.discovery.graph.causal_graph import CausalGraph, ModelKind
from endorl.discovery.graph.dynamics import learn_dynamics, mark_observed_changes
from endorl.discovery.graph.edge_tests import set_models
from endorl.discovery.graph.equivalence import AbsentEdges, estimate_slopes
from endorl.discovery.graph.signal_statistics import mark_first_occurrences
from endorl.discovery.regression.screening import normalize_rows, screen_functions
from endorl.discovery.regression.significance import compute_z_threshold


def find_controllable(graph: CausalGraph) -> AbsentEdges:
    """Grow `graph.endogenous` from the actions, and fit the dynamics of the signals reached.

    A signal stays outside only if the tests had the power to put it inside.

    Returns:
        Each action's effect on each signal, given that signal's own value and the clock.
    """
    matrix, count = graph.matrix, graph.matrix.signal_count
    screen, action_invariant = _InnovationScreen(graph), graph.design.action_invariant
    action_edges = screen.estimate_action_edges()
    candidates = matrix.varies[:count] & ~graph.statistics.is_clock_function
    is_open = action_edges.bounds.max(axis=0) > graph.min_effect
    # Too few changes cannot show what causes them.
    changes = matrix.values[:count, matrix.get_rows(NEXT)] != matrix.values[:count, matrix.steps]
    is_open |= changes.any(axis=1) & (changes.sum(axis=1) < graph.min_event_count)
    if action_invariant is not None:
        candidates &= ~action_invariant
        # If some signal is reproduced, the actions do not just shift the random numbers.
        is_open |= action_invariant.any()
    graph.endogenous[:count] = is_open & candidates
    learn_dynamics(graph, np.flatnonzero(is_open & candidates).tolist())
    screened = np.zeros_like(graph.endogenous)
    while (frontier := graph.endogenous & ~screened).any():
        screened |= frontier
        remaining = candidates & ~matrix.build_mask(list(graph.models))[:count]
        dependent = np.flatnonzero(screen.find_dependent_signals(frontier, remaining)).tolist()
        learn_dynamics(graph, dependent)
        graph.endogenous[[x for x in dependent if _may_hide_action(graph, x)]] = True
        graph.endogenous |= graph.find_descendants(graph.possible, graph.endogenous)
    is_repeated = graph.statistics.clock_fraction > 1 - MIN_UNIQUE_VARIANCE
    for signal in np.flatnonzero(candidates & ~graph.endogenous[:count]).tolist():
        is_new = mark_first_occurrences(matrix, signal, by_clock=False)
        graph.is_replayed[signal] = is_repeated[signal] or not is_new.all()
    # Which edges of a memoryless model count depends on what is endogenous.
    for signal, models in graph.models.items():
        if any(model.kind is ModelKind.MEMORYLESS for model in models):
            set_models(graph, signal, models)
    return action_edges


def estimate_action_edges(graph: CausalGraph) -> AbsentEdges:
    """Return each action's effect on each signal, given that signal's own value and the clock."""
    return _InnovationScreen(graph).estimate_action_edges()


def _may_hide_action(graph: CausalGraph, signal: int) -> bool:
    """Return whether too few clusters, or collinear parents, leave an action's effect open."""
    threshold = compute_z_threshold(graph.significance, 1)
    for model in graph.get_mean_models(signal):
        regression, matrix = model.regression, model.regression.matrix
        terms = [x for x in regression.unresolved.values() if x.reads_any(graph.endogenous)]
        if any(regression.compute_term_z_score(term) >= threshold for term in terms):
            return True
        columns = matrix.get_columns(matrix.action_functions).astype(float)
        # An action that ends the episode takes no other value among the recorded changes.
        columns = normalize_rows(columns[np.ptp(columns, axis=1) > 0]).astype(float)
        unique = np.linalg.norm(regression.residualize(columns), axis=1).min(initial=1)
        detectable = model.compute_detectable_effect(graph.library.linear_z)
        if unique**2 < MIN_PERSISTENCE and detectable > graph.min_effect * unique:
            return True
    return False


class _InnovationScreen:
    """Tests every signal at once, so that only those that react need a model.

    It adjusts a change for the signal's value and the clock, but not for its earlier values, which
    would hide a smooth cause.
    """

    def __init__(self, graph: CausalGraph) -> None:
        self._graph, matrix = graph, graph.matrix
        functions = matrix.get_linear_functions(~matrix.is_action)
        self._owners, self._change_stds = matrix.owner[functions], np.zeros(len(functions))
        self._innovations = np.zeros((len(functions), matrix.step_count), np.float32)
        self._is_observed = np.zeros(self._innovations.shape, bool)
        for index, function in enumerate(functions):
            is_observed = mark_observed_changes(matrix, self._owners[index])
            self._is_observed[index] = is_observed
            current = matrix.get_column(function).astype(float)
            change = (matrix.get_column(function, NEXT) - current) * is_observed
            self._change_stds[index] = change.std()
            current, change = (matrix.subtract_clock(x) * is_observed for x in (current, change))
            innovation = change - current * (current @ change) / (current @ current or 1)
            self._innovations[index] = innovation * (innovation.var() > EXACT_FIT)

    def estimate_action_edges(self) -> AbsentEdges:
        """Return each action's effect on each signal's innovation."""
        matrix = self._graph.matrix
        edges = AbsentEdges(
            range(matrix.signal_count, matrix.variable_count), range(matrix.signal_count)
        )
        columns = matrix.get_centred_columns(matrix.action_functions)
        actions = matrix.owner[matrix.action_functions]
        responses = zip(self._owners, self._innovations, self._change_stds, strict=True)
        for signal, innovation, std in responses:
            estimates = estimate_slopes(self._graph, columns, innovation, matrix.cluster_starts)
            edges.store_estimates(actions, signal, estimates, std)
        return edges

    def find_dependent_signals(self, sources: np.ndarray, candidates: np.ndarray) -> np.ndarray:
        """Mark the `candidates` whose innovations depend on `sources`, in mean or in magnitude."""
        matrix, library = self._graph.matrix, self._graph.library
        selected = candidates[self._owners]
        tails = scipy.special.ndtr(
            -np.array([library.linear_z, library.nonlinear_z, library.lag_z])
        )
        linear_z, nonlinear_z, lag_z = -scipy.special.ndtri(tails * self._graph.screen_level_factor)
        responses = normalize_rows(self._innovations[selected])
        functions = np.flatnonzero(sources[matrix.owner])
        thresholds = np.where(matrix.is_linear[functions], linear_z, nonlinear_z)
        found = (screen_functions(matrix, responses, functions) > thresholds).any(axis=1)
        # Steps without a recorded change are zeros, which say nothing about its magnitude.
        magnitudes, is_observed = np.abs(responses), self._is_observed[selected]
        means = magnitudes.sum(axis=1) / is_observed.sum(axis=1).clip(1)
        magnitudes = normalize_rows((magnitudes - means[:, None]) * is_observed)
        found |= (screen_functions(matrix, magnitudes, functions) > nonlinear_z).any(axis=1)
        # Where pairs are too many, an action's product with another signal shows in the magnitude.
        is_wide = matrix.signal_count > MAX_JOINT_VARIABLES
        partners = matrix.get_linear_functions(self._graph.endogenous) if is_wide else matrix.linear
        for function in matrix.get_linear_functions(sources & matrix.is_action):
            products = normalize_rows(responses * matrix.get_column(function))
            found |= screen_functions(matrix, products, partners).max(1) > nonlinear_z
        for index in np.flatnonzero(~found):
            z = library.lag_screen.find_peaks(matrix, responses[index], sources)[2]
            found[index] = z.max(initial=0) > lag_z
        return np.isin(np.arange(matrix.signal_count), self._owners[selected][found])
