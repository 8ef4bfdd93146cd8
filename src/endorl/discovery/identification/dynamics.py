"""The graph test for a plant: edges from ARX models, and controllability from instruments."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from endorl.discovery.design_matrix import Input
from endorl.discovery.graph.causal_graph import CausalGraph, InstrumentTests, Model, Status
from endorl.discovery.graph.controllability import estimate_action_edges
from endorl.discovery.graph.equivalence import AbsentEdges
from endorl.discovery.graph.structure_learning import DynamicsLearner, Structure
from endorl.discovery.identification.arx import ArxDesign, ArxFit
from endorl.discovery.identification.controllers import Controller
from endorl.discovery.identification.edges import compute_status, mark_causal_edges
from endorl.discovery.identification.instruments import (
    find_moving_actions,
    mark_independent_signals,
)
from endorl.discovery.identification.mediators import find_mediators
from endorl.discovery.regression.screening import normalize_rows
from endorl.discovery.regression.search import grow_model
from endorl.discovery.regression.significance import compute_z_score, estimate_effect
from endorl.discovery.regression.stepwise import Regression, Term
from endorl.discovery.regression.term_library import SearchSpace
from endorl.maths.graph import find_descendants


class _Edge(NamedTuple):
    status: Status
    effect: float
    error: float


class ArxDynamics(DynamicsLearner):
    """Learns each signal's parents from its history and theirs.

    Args:
        design: The histories.
        controllers: By action.
        setpoints: The signals that are no parent of any other.
    """

    def __init__(
        self, design: ArxDesign, controllers: dict[int, Controller], setpoints: Sequence[int]
    ) -> None:
        self._design, self._controllers, matrix = design, controllers, design.matrix
        self._actions = [key for key, x in controllers.items() if x.instrument is not None]
        self._is_setpoint = matrix.build_mask(setpoints)
        self._is_source = matrix.varies & ~matrix.is_action & ~self._is_setpoint
        self._is_responsive = matrix.is_action.copy()
        self._fits: dict[int, ArxFit] = {}
        self._edges: dict[tuple[int, int], _Edge] = {}
        self._strengths = np.zeros((matrix.variable_count,) * 2)
        self._transient_edges: set[tuple[int, int]] = set()
        self._innovations: dict[int, np.ndarray] = {}
        self._added_edges: dict[tuple[int, int], _Edge] = {}
        self._written: dict[tuple[int, int], _Edge] = {}
        self._is_searched = np.zeros(matrix.signal_count, bool)

    def find_controllable(self, graph: CausalGraph) -> AbsentEdges:
        """Test every signal against the instruments, then against the signals that respond."""
        design, matrix = self._design, self._design.matrix
        signals = np.flatnonzero(matrix.varies & ~matrix.is_action).tolist()
        own_fits = {x: design.fit_target(x, [x]) for x in signals}
        is_moved = np.zeros_like(self._is_responsive)
        for signal, own in own_fits.items():
            for action, is_clear in find_moving_actions(
                graph, design, self._controllers, own
            ).items():
                self._is_responsive[signal] = True
                is_moved[[signal, action]] |= is_clear
        screened = np.zeros_like(self._is_responsive)
        graph.endogenous |= self._is_responsive
        while (frontier := graph.endogenous & ~screened & matrix.varies).any():
            screened |= frontier
            sources = np.flatnonzero(frontier).tolist()
            dependent = [
                x
                for x, own in own_fits.items()
                if x not in self._fits
                and (
                    self._is_responsive[x]
                    or max(design.test_candidates(own, sources)).z >= graph.library.linear_z
                )
            ]
            self.learn_parents(graph, dependent)
        fits = [self._fits.get(x, own) for x, own in own_fits.items() if not graph.endogenous[x]]
        is_independent = mark_independent_signals(graph, design, fits, self._is_setpoint)
        # An instrument that shows nothing has no proven power.
        graph.instrument_tests = InstrumentTests(is_moved, is_independent & is_moved.any())
        return estimate_action_edges(graph)

    def learn_parents(
        self, graph: CausalGraph, signals: Sequence[int], *, is_additive: bool = False
    ) -> None:
        """Fit `signals` and all that helps to predict them, and update the edges of `graph`."""
        pending = list(signals)
        while pending:
            if (signal := pending.pop()) not in graph.models:
                graph.models[signal] = []
                if self._design.matrix.varies[signal]:
                    self._fit_signal(graph, signal)
                    pending += [x for x in self._fits[signal].sources if self._is_source[x]]
        self._update_edges(graph)

    def _fit_signal(self, graph: CausalGraph, signal: int) -> None:
        design, matrix = self._design, self._design.matrix
        actions, candidates = self._actions, np.flatnonzero(self._is_source).tolist()
        # What a controller reads would otherwise stand in for its action.
        start = design.fit_target(signal, [signal, *actions * bool(self._is_responsive[signal])])
        fit, tests, parts = design.select_sources(
            start, [*candidates, *actions], graph.library.linear_z
        )
        self._fits[signal], residual = fit, design.compute_residual(fit)
        following, current = design.get_columns(signal)[:2].astype(float)
        contributions, change = design.sum_columns(fit.sources, fit.weights), following - current
        contributions[0] -= current
        for source, test, part in zip(fit.sources[1:], tests[1:], parts[1:], strict=True):
            if status := compute_status(graph, design, test, part, residual):
                estimate = estimate_effect(part, residual + part, change, matrix.cluster_starts)
                self._edges[source, signal] = _Edge(status, *estimate)
                self._strengths[source, signal] = test.strength
                if test.steady_z < graph.library.linear_z:
                    self._transient_edges.add((source, signal))
        self._innovations[signal] = normalize_rows(residual)
        terms = [
            Term.from_column(matrix, column, [Input(source, 0)])
            for source, column in zip(fit.sources, contributions, strict=True)
        ]
        space = SearchSpace(matrix.varies, matrix.varies, matrix.build_mask([]), matrix.is_action)
        graph.models[signal] = [Model(Regression(matrix, change, terms), change, space)]

    def _update_edges(self, graph: CausalGraph) -> None:
        """Replace the edges between signals with those that no noise filtering explains."""
        is_unconfirmed = np.outer(self._is_responsive, ~self._is_responsive)
        is_causal = mark_causal_edges(
            self._strengths,
            self._compute_shared_strengths(),
            self._transient_edges,
            self._is_responsive,
        )
        edges = {
            pair: edge._replace(status=Status.POSSIBLE) if is_unconfirmed[pair] else edge
            for pair, edge in self._edges.items()
            if is_causal[pair]
        } | self._added_edges
        # Later tests add and demote edges too, so only what has changed is written.
        for pair, _ in self._written.items() - edges.items():
            graph.status[pair] = graph.effect[pair] = 0
        for pair, edge in edges.items() - self._written.items():
            graph.add_edge(pair[0], pair[1], *edge)
        self._written = edges
        graph.endogenous |= graph.find_descendants(graph.possible, graph.endogenous)

    def _compute_shared_strengths(self) -> np.ndarray:
        """Return the strength between each two disturbances within a row, from a common cause."""
        signals = [x for x in self._innovations if not self._is_responsive[x]]
        strengths = np.zeros_like(self._strengths)
        if signals:
            innovations = np.array([self._innovations[x] for x in signals])
            squares = np.square(innovations @ innovations.T).clip(max=1 - 1e-6)
            strengths[np.ix_(signals, signals)] = squares / (1 - squares)
        return strengths

    def refine_edges(self, structure: Structure) -> None:
        """Add the mediators and the nonlinear or very late causes of each retained signal."""
        graph = structure.graph
        while (is_pending := structure.find_retained() & ~self._is_searched).any():
            self._is_searched |= is_pending
            targets = np.flatnonzero(is_pending).tolist()
            self.learn_parents(graph, targets)
            for target in (x for x in targets if x in self._fits):
                self._add_mediators(structure, target)
                self._add_nonlinear_edges(graph, target)
            self._update_edges(graph)

    def _add_mediators(self, structure: Structure, target: int) -> None:
        graph, design = structure.graph, self._design
        change = graph.models[target][0].reference
        for mediator, cause, fit in find_mediators(graph, design, self._fits, target):
            tests, parts = design.test_sources(fit)
            part, residual = parts[-1], design.compute_residual(fit)
            status = compute_status(graph, design, tests[-1], part, residual)
            # It tells a policy without memory what its earlier actions will still do.
            limit = Status.ESTABLISHED if graph.endogenous[cause] else Status.POSSIBLE
            estimate = estimate_effect(part, residual + part, change, design.matrix.cluster_starts)
            edge, pair = _Edge(min(status, limit), *estimate), (mediator, target)
            if status:
                self._added_edges[pair] = max(edge, self._added_edges.get(pair, edge))

    def _add_nonlinear_edges(self, graph: CausalGraph, target: int) -> None:
        (model,) = graph.models[target]
        regression, matrix = model.regression, self._design.matrix
        is_known = matrix.build_mask([target, *np.flatnonzero(graph.possible[:, target])])
        # What follows the parents would only absorb the error of their approximation.
        is_excluded = find_descendants(self._strengths > 0, is_known)
        is_excluded |= graph.endogenous
        is_new = self._is_source & ~is_excluded
        is_known[self._actions] = True
        grow_model(graph.library, regression, model.space.restrict_to(is_known | is_new))
        for (source, _), terms in graph.group_terms(target, regression).items():
            if is_new[source] and source not in self._fits[target].sources:
                part = regression.compute_unique_part(terms)
                response, starts = regression.residual + part, matrix.cluster_starts
                z = compute_z_score(part, response, starts)
                status = Status.ESTABLISHED if z >= graph.library.nonlinear_z else Status.POSSIBLE
                estimate = estimate_effect(part, response, model.reference, starts)
                self._added_edges[source, target] = _Edge(status, *estimate)
