"""Which signals respond to the actions' excitation. Feedback cannot confound that test."""

from collections.abc import Iterable

import numpy as np

from endorl.discovery.config import MIN_INDEPENDENT_VALUES
from endorl.discovery.graph.causal_graph import CausalGraph, Status
from endorl.discovery.identification.arx import ArxDesign, ArxFit
from endorl.discovery.identification.controllers import Controller
from endorl.discovery.identification.edges import compute_status
from endorl.discovery.regression.screening import normalize_rows


def find_moving_actions(
    graph: CausalGraph, design: ArxDesign, controllers: dict[int, Controller], own: ArxFit
) -> dict[int, bool]:
    """Return the actions whose instruments predict a signal, and whether each clearly moves it.

    Args:
        graph: Gives the thresholds.
        design: The histories.
        controllers: By action.
        own: The fit of the signal on its own history.
    """
    actions = {x.instrument: key for key, x in controllers.items() if x.instrument is not None}
    if max(design.test_candidates(own, list(actions))).z < graph.library.linear_z:
        return {}
    fit, tests, parts = design.select_sources(own, list(actions), graph.library.linear_z)
    residual, is_clear = design.compute_residual(fit), {}
    for instrument, test, part in zip(fit.sources[1:], tests[1:], parts[1:], strict=True):
        # A small response may come from a schedule that both follow.
        action, effect = actions[instrument], np.sqrt(test.strength)
        if controllers[action].is_designed:
            response = design.simulate_source(fit, instrument, design.series[instrument])
            effect = max(effect, response.std())
        is_large = effect >= graph.min_effect or graph.design.is_randomized
        status = compute_status(graph, design, test, part, residual)
        is_clear[action] = bool(is_large and status == Status.ESTABLISHED)
    return is_clear


def mark_independent_signals(
    graph: CausalGraph, design: ArxDesign, fits: Iterable[ArxFit], setpoints: np.ndarray
) -> np.ndarray:
    """Mark the targets of `fits` whose residuals follow nothing endogenous, in mean or magnitude.

    The mask `setpoints` is exempt, since the size of a set point's change depends on the plant.
    """
    matrix, is_independent = design.matrix, np.zeros_like(setpoints)
    functions = np.flatnonzero(graph.endogenous[matrix.owner])
    columns = normalize_rows(matrix.get_bounded_columns(functions))
    for fit in fits:
        residual = design.compute_residual(fit)
        responses = np.array([residual, np.tanh(np.abs(residual) / (residual.std() or 1))])
        # The endogenous signals reflect its own value, on which its next change may depend.
        own = matrix.get_centred_columns(np.flatnonzero(matrix.owner == fit.target))
        responses -= np.linalg.lstsq(own @ own.T, own @ responses.T)[0].T @ own
        z = np.abs(columns @ normalize_rows(responses).T).max() * np.sqrt(matrix.step_count)
        if graph.statistics.independent_values[fit.target] >= MIN_INDEPENDENT_VALUES:
            is_independent[fit.target] = setpoints[fit.target] or z < graph.library.nonlinear_z
    return is_independent
