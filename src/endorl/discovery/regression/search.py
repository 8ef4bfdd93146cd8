"""Find what one target depends on: grow a regression until its residual depends on nothing."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from endorl.discovery.config import (
    MAX_JOINT_VARIABLES,
    MIN_UNIQUE_VARIANCE,
    SHORTLIST_SIZE,
    WORKING_SET_SIZE,
)
from endorl.discovery.design_matrix import DesignMatrix
from endorl.discovery.regression import proposals
from endorl.discovery.regression.screening import select_strongest_variables
from endorl.discovery.regression.stepwise import Regression, Term
from endorl.discovery.regression.term_library import SearchSpace, TermLibrary

PROPOSERS = (
    proposals.propose_contrasts,
    proposals.propose_products,
    proposals.propose_lags,
    proposals.propose_interactions,
    proposals.propose_pairs,
)
"""In the order in which they are tried. The search starts over after any improvement."""


def fit_model(
    library: TermLibrary,
    matrix: DesignMatrix,
    target: np.ndarray,
    start: Iterable[Term],
    space: SearchSpace,
) -> tuple[Regression, Regression]:
    """Search for the model of `target`.

    Args:
        library: The terms and their thresholds.
        matrix: The steps.
        target: One value for each step.
        start: The terms of the initial model. If there is one, it is the target's own value.
        space: The variables that may enter.

    Returns:
        A model without the target's or the actions' history, and the full model.
    """
    model = Regression(matrix, target, start)
    own = model.mark_variables() & (len(model.terms) == 1)
    grow_model(library, model, replace(space, lagged=np.zeros_like(space.lagged)))
    has_lags = model.admit_terms(proposals.propose_lags(library, model, space))
    # A mediator enters before the actions' history can replace it.
    is_history = [x.lag > 0 and x.reads_any(own | matrix.is_action) for x in model.terms]
    memoryless = model.select_terms(np.logical_not(is_history))
    if has_lags:
        grow_model(library, model, space)
    return memoryless, model


def grow_model(library: TermLibrary, model: Regression, space: SearchSpace) -> None:
    """Add terms to `model` until none passes its test, then remove those that became redundant."""
    model.prune_terms()
    working_set = None
    if space.current.sum() > MAX_JOINT_VARIABLES:
        working_set = space.modifiers | select_strongest_variables(
            model.matrix, model.residual[None], space.current, WORKING_SET_SIZE
        )
    for _ in range(SHORTLIST_SIZE):
        stages = [(propose, space) for propose in PROPOSERS]
        if working_set is not None:
            working_space = space.restrict_to(working_set | model.mark_variables())
            stages = [(propose, working_space) for propose in PROPOSERS] + stages
        # The model's own variables are few, so they are exhausted before all are screened.
        own_space = space.restrict_to(model.mark_variables() | space.modifiers)
        if 4 * own_space.current.sum() < space.current.sum():
            stages.insert(0, (proposals.propose_products, own_space))
        if not any(_improve_model(library, model, *stage) for stage in stages):
            break
    model.prune_terms()


def _improve_model(
    library: TermLibrary, model: Regression, propose: Callable, space: SearchSpace
) -> bool:
    """Admit terms. True if that found a new variable, or cut the error enough to search again."""
    variance, known = model.residual.var(), model.mark_variables()
    if model.is_exact or not model.admit_terms(propose(library, model, space)):
        return False
    if model.residual.var() < (1 - MIN_UNIQUE_VARIANCE) * variance:
        if model.admit_terms(proposals.propose_hinges(library, model, space)):
            model.prune_terms()
        return True
    return bool((model.mark_variables() & ~known).any())
