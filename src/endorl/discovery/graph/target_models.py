"""The models of one target: its mean, its mean within strata, and its dispersion."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import attrgetter

import numpy as np

from endorl.discovery.config import MAX_OUTLIER_FRACTION
from endorl.discovery.design_matrix import DesignMatrix
from endorl.discovery.graph.causal_graph import CausalGraph, Model, ModelKind
from endorl.discovery.regression.search import fit_model, grow_model
from endorl.discovery.regression.significance import count_effective_events
from endorl.discovery.regression.stepwise import Regression, Term
from endorl.discovery.regression.term_library import SearchSpace

# From a fitted regression, the values whose standard deviation its effects are fractions of.
GetReference = Callable[[Regression], np.ndarray]


def fit_mean_models(
    graph: CausalGraph,
    matrix: DesignMatrix,
    target: np.ndarray,
    start: Sequence[Term],
    space: SearchSpace,
    get_reference: GetReference = attrgetter("target"),
) -> list[Model]:
    """Return the model of the mean of `target`, then the memoryless one if that differs."""
    memoryless, full = fit_model(graph.library, matrix, target, start, space)
    models = [Model(full, reference := get_reference(full), space)]
    if any(term.lag > 0 for term in full.terms):
        models.append(Model(memoryless, reference, space, ModelKind.MEMORYLESS))
    return models


def fit_strata(
    graph: CausalGraph,
    model: Model,
    values: np.ndarray,
    quantile_ranges: Sequence[tuple[float, float]],
    get_reference: GetReference = attrgetter("target"),
) -> list[Model]:
    """Search again within ranges of the target that are too narrow for `model` to resolve.

    A variable that is independent of the target, given its parents, remains so in any such range.

    Args:
        graph: The graph that the models are for.
        model: The model of all steps.
        values: The target at the steps of `model`.
        quantile_ranges: The lower and upper quantile of each stratum, the widest first.
        get_reference: Gives the reference of each new model.
    """
    matrix, models, latest = model.regression.matrix, [], model
    for quantiles in quantile_ranges:
        low, high = np.quantile(values, quantiles)
        inside = (low <= values) & (values <= high)
        effect = latest.compute_detectable_effect(graph.library.nonlinear_z)
        if low < high and effect * latest.reference.std() > graph.min_effect * values[inside].std():
            stratum = matrix.select_steps(inside)
            _, regression = fit_model(graph.library, stratum, values[inside], [], model.space)
            models.append(latest := Model(regression, get_reference(regression), model.space))
    return models


def fit_outliers(graph: CausalGraph, model: Model) -> list[Model]:
    """Search again among the steps that hold the residual, if they are few and it is large.

    An effect that is confined to a region which few steps reached is diluted by all the others.
    """
    regression = model.regression
    count = round(count_effective_events(regression.residual))
    is_sparse = graph.min_event_count <= count <= MAX_OUTLIER_FRACTION * len(regression.target)
    if not (is_sparse and model.is_noisy(graph.min_effect)):
        return []
    magnitude = np.abs(regression.residual)
    selected = magnitude >= np.sort(magnitude)[-count]
    stratum = regression.matrix.select_steps(selected)
    _, outliers = fit_model(graph.library, stratum, regression.residual[selected], [], model.space)
    return [Model(outliers, outliers.target, model.space, ModelKind.OUTLIERS)]


def fit_dispersion(graph: CausalGraph, model: Model, candidates: np.ndarray) -> list[Model]:
    """Return a model of the residual's magnitude, if that is large enough to hide an effect.

    A variable that scales the noise, or acts jointly with an unobserved one, shows in no mean.
    """
    regression = model.regression
    if not model.is_noisy(graph.min_effect):
        return []
    nothing = np.zeros_like(candidates)
    space = replace(model.space, lagged=nothing, successors=nothing, has_products=False)
    space = space.restrict_to(candidates)
    dispersion = Regression(regression.matrix, np.abs(regression.residual), [])
    # The parents come first, since the error of their approximation depends on them.
    grow_model(graph.library, dispersion, space.restrict_to(regression.mark_variables()))
    grow_model(graph.library, dispersion, space)
    return (
        [Model(dispersion, model.reference, space, ModelKind.DISPERSION)]
        if dispersion.terms
        else []
    )
