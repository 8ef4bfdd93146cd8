"""Whether each verdict holds in the first and in the second half of a log, taken alone."""

from dataclasses import replace

import numpy as np

from endorl.discovery.design_matrix import centre_rows, split_into_blocks
from endorl.discovery.graph.causal_graph import REWARD, CausalGraph
from endorl.discovery.graph.structure_learning import Structure
from endorl.discovery.regression.screening import normalize_rows
from endorl.discovery.regression.significance import compute_z_score, compute_z_threshold
from endorl.discovery.regression.stepwise import Regression
from endorl.discovery.result import Relevance


def compare_halves(relevance: Relevance, structure: Structure) -> Relevance:
    """Return `relevance` with `holds_in_halves` set for each `keep` and `drop`.

    A `keep` holds if its path to an outcome is significant in each half. A `drop` holds if in
    neither half it predicts the residual of a kept signal or of termination.
    """
    graph = structure.graph
    if structure.action_edges is None:
        return relevance
    kept, dropped = (relevance.get_verdict_mask(x) for x in ("keep", "drop"))
    holds = np.ones(len(kept), bool)
    for half in (0, 1):
        edges = graph.established
        for target in structure.list_tested_targets(kept):
            for model in graph.get_mean_models(target)[:1]:
                _remove_absent_edges(graph, edges, target, model.regression, half)
                if target != REWARD:
                    holds &= ~_mark_predictors(graph, model.regression, dropped, half)
        holds &= ~kept | graph.find_ancestors(edges, structure.outcomes, structure.required)
    signals = tuple(
        signal if signal.verdict == "unsure" else replace(signal, holds_in_halves=bool(value))
        for signal, value in zip(relevance.signals, holds, strict=True)
    )
    return replace(relevance, signals=signals)


def _select_half(regression: Regression, half: int) -> tuple[slice, np.ndarray]:
    """Return the steps of one half, and the starts of its clusters among them."""
    bounds = np.append(regression.matrix.cluster_starts, regression.matrix.step_count)
    middle = len(bounds) // 2
    bounds = bounds[middle:] if half else bounds[: middle + 1]
    return np.s_[bounds[0] : bounds[-1]], bounds[:-1] - bounds[0]


def _remove_absent_edges(
    graph: CausalGraph, edges: np.ndarray, target: int, regression: Regression, half: int
) -> None:
    steps, starts = _select_half(regression, half)
    for edge, terms in graph.group_terms(target, regression).items():
        part = regression.compute_unique_part(terms)[steps]
        response = regression.residual[steps] + part
        z = compute_z_score(part, response, starts) * np.sign(part @ response)
        edges[edge] &= z >= compute_z_threshold(graph.significance, 1)


def _mark_predictors(
    graph: CausalGraph, regression: Regression, signals: np.ndarray, half: int
) -> np.ndarray:
    matrix, (steps, starts) = regression.matrix, _select_half(regression, half)
    residual, is_predictor = regression.residual[steps], np.zeros_like(signals)
    functions = matrix.get_linear_functions(matrix.build_mask(np.flatnonzero(signals).tolist()))
    threshold = graph.library.nonlinear_z
    for block in split_into_blocks(functions):
        columns = centre_rows(regression.residualize(matrix.get_centred_columns(block))[:, steps])
        z = np.abs(normalize_rows(columns) @ normalize_rows(residual)) * np.sqrt(len(residual))
        for index in np.flatnonzero(z > threshold):
            is_significant = compute_z_score(columns[index], residual, starts) > threshold
            is_predictor[matrix.owner[block[index]]] |= is_significant
    return is_predictor
