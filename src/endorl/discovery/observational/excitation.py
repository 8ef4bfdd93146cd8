"""How much of each logged action the state leaves unexplained. Only that part shows its effects."""

from collections.abc import Sequence

import numpy as np

from endorl.discovery.config import (
    BOUNDARY_FRACTION,
    MAX_CATEGORIES,
    MIN_STEPS,
    MIN_UNIQUE_VARIANCE,
    DiscoveryConfig,
)
from endorl.discovery.design_matrix import DesignMatrix
from endorl.discovery.regression.nonlinear_refit import predict_with_network
from endorl.discovery.regression.search import fit_model
from endorl.discovery.regression.significance import count_effective_events
from endorl.discovery.regression.stepwise import Regression
from endorl.discovery.regression.term_library import SearchSpace, TermLibrary
from endorl.discovery.result import Excitation


def measure_excitation(
    matrix: DesignMatrix, names: Sequence[str], config: DiscoveryConfig
) -> list[Excitation]:
    """Return each action's excitation, or nothing if the steps are too few to fit a rule to.

    Args:
        matrix: The steps.
        names: Of the signals, then of the actions.
        config: The significance level.
    """
    library = TermLibrary(matrix, config.significance)
    # A sequence's first step has no past.
    has_past = matrix.age > 0
    matrix = matrix.select_steps(has_past) if 2 * has_past.sum() > matrix.step_count else matrix
    if matrix.step_count < MIN_STEPS // 10:
        return []
    actions = range(matrix.signal_count, matrix.variable_count)
    return [_measure_action(library, matrix, action, names) for action in actions]


def _measure_action(
    library: TermLibrary, matrix: DesignMatrix, variable: int, names: Sequence[str]
) -> Excitation:
    has_past, varies, nothing = bool(matrix.age.all()), matrix.varies, np.zeros_like(matrix.varies)
    space = SearchSpace(varies & ~matrix.is_action, varies & has_past, nothing, nothing)
    name, residuals, variation, reads = names[variable], [], 0.0, []
    for function in matrix.get_linear_functions(variable):
        target = matrix.get_column(function).astype(float)
        change = target - matrix.get_column(function, 1) if has_past else target
        if not (scale := min(target.var(), np.mean(change**2))):
            continue
        start = library.build_linear_terms(matrix, variable, 1) if has_past else []
        model = fit_model(library, matrix, target, start, space)[1]
        # Splines leave a switching rule partly unexplained, so a network gets a try too.
        is_suspect = MIN_UNIQUE_VARIANCE / 10 < model.residual.var() / scale < 1 - BOUNDARY_FRACTION
        residuals.append(_refit_rule(model) if is_suspect else model.residual)
        variation += scale
        reads += [names[x.variable] for x in model.inputs if x.variable != variable]
    if not residuals:
        return Excitation(name, 0.0, 0)
    fraction = sum(np.mean(residual**2) for residual in residuals) / variation
    move_count = max(count_effective_events(residual) for residual in residuals)
    return Excitation(
        name,
        round(min(float(fraction), 1.0), 4),
        max(1, round(move_count)),
        reads=tuple(dict.fromkeys(reads)),
    )


def _refit_rule(model: Regression) -> np.ndarray:
    """Return the residual of a network. Real exploration also happens far from any boundary."""
    prediction = predict_with_network(model)
    if len(choices := np.unique(model.target)) > MAX_CATEGORIES:
        return model.target - prediction
    distance = np.abs(prediction[:, None] - choices).min(axis=1)
    return (model.target - prediction)[distance <= np.quantile(distance, 1 - BOUNDARY_FRACTION)]
