"""The parents of the reward, split into an endogenous and an exogenous part."""

from dataclasses import replace
from functools import partial

import numpy as np

from endorl.discovery.config import MAX_JOINT_VARIABLES, MIN_PERSISTENCE, STRATUM_QUANTILES
from endorl.discovery.design_matrix import NEXT, Input
from endorl.discovery.graph.causal_graph import EXOGENOUS_REWARD, REWARD, CausalGraph, Model, Status
from endorl.discovery.graph.edge_tests import set_models
from endorl.discovery.graph.exogenous_reward import fit_exogenous_reward
from endorl.discovery.graph.target_models import (
    fit_dispersion,
    fit_mean_models,
    fit_outliers,
    fit_strata,
)
from endorl.discovery.regression.screening import select_strongest_variables
from endorl.discovery.regression.stepwise import Regression, Term
from endorl.discovery.regression.term_library import SearchSpace
from endorl.networks.exogenous_reward import ExogenousReward


def build_outcome_space(graph: CausalGraph) -> SearchSpace:
    """Return the candidates for the reward or for termination.

    An outcome may read an exogenous signal after the step. An endogenous signal's next value
    could be an effect of the outcome, so its parents stand for it.
    """
    varies, endogenous = graph.matrix.varies, graph.endogenous
    # Where a final observation is missing, its absence would reveal the termination.
    successors = varies & ~endogenous & graph.matrix.has_next.all()
    return SearchSpace(varies, varies, successors, endogenous & varies)


def compute_endogenous_part(graph: CausalGraph, regression: Regression) -> np.ndarray:
    """Return the sum of the terms that involve actions or what they move."""
    return regression.sum_terms([x.reads_any(graph.endogenous) for x in regression.terms])


def learn_reward(graph: CausalGraph) -> ExogenousReward:
    """Fit the reward's models, record their edges in `graph`, and return its exogenous part."""
    matrix, library, space = graph.matrix, graph.library, build_outcome_space(graph)
    if graph.design.is_reward_known:
        nothing = np.zeros_like(space.current)
        space = space.restrict_to(matrix.build_mask(graph.design.reward_inputs))
        space = replace(space, lagged=nothing, successors=nothing)
    # All at once: among many signals that each add a little, none would stand out alone.
    start: list[Term] = []
    for variables, lag in ((space.current, 0), (space.successors, NEXT)):
        strongest = select_strongest_variables(
            matrix, matrix.reward[None], variables, MAX_JOINT_VARIABLES, lag
        )
        start += library.build_linear_terms(matrix, strongest | (variables & space.modifiers), lag)
    exogenous_reward, models = _fit_reward_means(graph, start, space)
    if missed := _find_missed_terms(models):
        exogenous_reward, models = _fit_reward_means(graph, start + missed, space)
    models += fit_outliers(graph, models[0])
    # The error of the exogenous fit depends on its inputs, which says nothing about decisions.
    models += fit_dispersion(graph, models[0], matrix.varies & ~graph.possible[:, EXOGENOUS_REWARD])
    set_models(graph, REWARD, models)
    for signal in np.flatnonzero(exogenous_reward.input_mask.reshape(2, -1).any(axis=0)):
        graph.add_edge(int(signal), EXOGENOUS_REWARD, Status.POSSIBLE)
    return exogenous_reward


def _fit_reward_means(
    graph: CausalGraph, start: list[Term], space: SearchSpace
) -> tuple[ExogenousReward, list[Model]]:
    """Return the exogenous reward, and the models of all steps and then of the strata."""
    matrix, get_reference = graph.matrix, partial(_get_reference, graph)
    models = fit_mean_models(graph, matrix, matrix.reward, start, space, get_reference)
    set_models(graph, REWARD, models)

    exogenous_reward = _fit_exogenous_part(graph, graph.models[REWARD][0].regression, space)
    exogenous = matrix.evaluate_on_transitions(exogenous_reward)
    if exogenous_reward.outputs.any():
        # The network leaves less noise than the splines did, which may uncover an interaction.
        start = [Term.from_column(matrix, exogenous)]
        start += graph.library.build_linear_terms(matrix, space.modifiers)
        models = fit_mean_models(graph, matrix, matrix.reward, start, space, get_reference)

    # Where a penalty dominates poor play, a small cost may still decide good play.
    low, middle, high = STRATUM_QUANTILES
    strata = [(low, high), (middle, high)]
    models += fit_strata(graph, models[0], matrix.reward - exogenous, strata, get_reference)
    return exogenous_reward, models


def _find_missed_terms(models: list[Model]) -> list[Term]:
    """Return the terms of the widest stratum, if they explain most of the residual of all steps.

    A heavy-tailed term rests on too few clusters to pass among all steps. Its residual then hides
    whatever acts only at the rare events that the strata leave out.
    """
    full = models[0].regression
    strata = [x.regression for x in models if x.regression.matrix is not full.matrix]
    if not strata:
        return []
    terms = [x.transfer_to(full.matrix) for x in strata[0].terms if x.lag <= 0 and not x.is_linear]
    extended = Regression(full.matrix, full.target, full.terms + terms)
    return terms if extended.residual.var() < MIN_PERSISTENCE * full.residual.var() else []


def _get_reference(graph: CausalGraph, regression: Regression) -> np.ndarray:
    """Effects on decisions are judged against the part of the reward that decisions change."""
    endogenous = compute_endogenous_part(graph, regression)
    floor = graph.min_effect * regression.residual
    return endogenous if endogenous.std() > floor.std() else floor


def _fit_exogenous_part(
    graph: CausalGraph, regression: Regression, space: SearchSpace
) -> ExogenousReward:
    # The main effect of a signal that interacts depends on the policy, so subtracting it would add
    # noise to the rewards of a better one.
    interacts = graph.endogenous | graph.possible[:, REWARD]
    additive = [term for term in regression.terms if not term.reads_any(interacts)]
    tested = {entry for term in additive for entry in term.inputs}
    lag = NEXT if 2 * sum(entry.lag == NEXT for entry in tested) > len(tested) else 0
    return fit_exogenous_reward(
        graph.matrix,
        tested,
        [Input(int(v), lag) for v in np.flatnonzero(space.current & ~interacts)],
        [term.column for term in regression.terms if term not in additive],
        tolerance=(graph.min_effect / 4) ** 2 * _get_reference(graph, regression).var(),
    )


def add_late_reward_edges(graph: CausalGraph) -> None:
    """Where actions reach the reward late, make a late additive effect a possible interaction.

    Both pass through state that is not observed, and are spread over lags at which a test of
    their product has little power.
    """
    model = graph.models[REWARD][0]
    regression = model.regression
    is_late = [term.lag > 0 and term.reads_any(graph.endogenous) for term in regression.terms]
    # A smaller late part only refines a model of the current step, such as a finite difference.
    if regression.sum_terms(is_late).std() < graph.min_effect * model.reference.std():
        return
    for variable in {entry.variable for entry in regression.inputs if entry.lag > 0}:
        edge = variable, EXOGENOUS_REWARD
        if graph.status[edge] == Status.ESTABLISHED:
            graph.add_edge(variable, REWARD, Status.POSSIBLE, *graph.get_estimate(edge))
