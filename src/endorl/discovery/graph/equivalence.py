"""Estimates and upper bounds for the edges that the graph does not have."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy

from endorl.discovery.config import EXACT_FIT
from endorl.discovery.design_matrix import centre_rows, split_into_blocks
from endorl.discovery.graph.causal_graph import REWARD, CausalGraph, Model


class AbsentEdge(NamedTuple):
    """The estimate of an edge that the graph does not have.

    Half of the clusters rank the edges and the other half estimate them, so the interval of the
    highest-ranked edge is not biased by its selection.
    """

    rank: float = 0.0
    effect: float = 0.0
    error: float = 0.0
    bound: float = 0.0
    """The upper confidence bound of the effect, from all clusters."""


class AbsentEdges:
    """An `AbsentEdge` from each of the variables `sources` to each of `targets`."""

    def __init__(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        self._rows = {source: row for row, source in enumerate(sources)}
        self._columns = {target: column for column, target in enumerate(targets)}
        self._values = np.zeros((len(sources), len(targets), len(AbsentEdge._fields)))

    @property
    def bounds(self) -> np.ndarray:
        """The upper confidence bounds, with axes (source, target)."""
        return self._values[..., -1]

    def get_edge(self, source: int, target: int) -> AbsentEdge:
        """Return the estimate of one edge, or zeros if it was not estimated."""
        if source not in self._rows or target not in self._columns:
            return AbsentEdge()
        return AbsentEdge(*self._values[self._rows[source], self._columns[target]].tolist())

    def store_estimates(
        self, sources: np.ndarray, target: int, estimates: np.ndarray, std: float
    ) -> None:
        """Keep each source's highest-ranked column of `estimates`, and its largest bound."""
        scaled = estimates / std if std else np.zeros_like(estimates)
        for source, estimate in zip(sources.tolist(), scaled.T, strict=True):
            stored = self._values[self._rows[source], self._columns[target]]
            if estimate[0] >= stored[0]:
                stored[:-1] = estimate[:-1]
            stored[-1] = max(stored[-1], estimate[-1])


def estimate_absent_edges(graph: CausalGraph, targets: list[int]) -> AbsentEdges:
    """Estimate each variable's effect on each of `targets`, given that target's parents."""
    matrix = graph.matrix
    edges = AbsentEdges(range(matrix.variable_count), targets)
    for target in targets:
        if (model := select_best_model(graph, target)) is None:
            continue
        for block in split_into_blocks(matrix.linear):
            # A stratum shows nothing about a variable that is constant in it, such as a flag.
            varies = np.ptp(model.regression.matrix.get_columns(block), axis=1) > 0
            for fit, functions in (
                (model, block[varies]),
                (graph.models[target][0], block[~varies]),
            ):
                if len(functions):
                    estimates = _estimate_functions(graph, fit, target, functions)
                    sources = matrix.owner[functions]
                    edges.store_estimates(sources, target, estimates, fit.reference.std())
    return edges


def _estimate_functions(
    graph: CausalGraph, model: Model, target: int, functions: np.ndarray
) -> np.ndarray:
    regression, matrix = model.regression, model.regression.matrix
    columns = centre_rows(matrix.get_bounded_columns(functions).astype(float))
    if target == REWARD:
        # A signal changes a decision only through an interaction with the endogenous part.
        sources = matrix.owner[functions]
        standardised = centre_rows(model.reference) / (model.reference.std() or 1)
        columns[~graph.endogenous[sources]] *= np.tanh(standardised)
        columns = centre_rows(columns)
    columns = regression.residualize(columns)
    return estimate_slopes(graph, columns, regression.residual, matrix.cluster_starts)


def select_best_model(graph: CausalGraph, target: int) -> Model | None:
    """Return the model of the mean of `target` that detects the smallest effect, if it has one."""
    models = graph.get_mean_models(target)
    return min(models, key=lambda x: x.compute_detectable_effect(1), default=None)


def estimate_slopes(
    graph: CausalGraph, columns: np.ndarray, residual: np.ndarray, cluster_starts: np.ndarray
) -> np.ndarray:
    """Return the fields of `AbsentEdge` for each column, in the units of `residual`."""
    counts = np.diff(cluster_starts, append=len(residual))
    products = np.add.reduceat(columns * residual, cluster_starts, axis=1)
    squares = np.add.reduceat(columns * columns, cluster_starts, axis=1)

    def fit_slopes(clusters: slice) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        own, total = squares[:, clusters], squares[:, clusters].sum(axis=1, keepdims=True) + 1e-300
        slope = products[:, clusters].sum(axis=1, keepdims=True) / total
        shifts = (products[:, clusters] - slope * own) / np.maximum(total - own, 1e-9 * total)
        std = np.sqrt(total[:, 0] / max(counts[clusters].sum(), 1))
        degrees = 1 / (np.sum((own / total) ** 2, axis=1) + 1e-300) - 1
        return np.abs(slope[:, 0]) * std, np.linalg.norm(shifts, axis=1) * std, degrees

    effect, error, degrees = fit_slopes(slice(None))
    quantile = -scipy.special.stdtrit(degrees.clip(1, len(counts)), graph.significance)
    bound = np.where(degrees < 1, np.inf, effect + quantile * error)
    estimates = np.array(
        [fit_slopes(slice(0, None, 2))[0], *fit_slopes(slice(1, None, 2))[:2], bound]
    )
    # A column that the model's terms already span can add nothing.
    return np.where(squares.sum(axis=1) > EXACT_FIT * len(residual), estimates, 0)
