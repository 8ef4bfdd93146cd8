"""Propose terms that may improve a model. Each function covers one kind of term.

A screen multiplies the residual by the terms found so far, and correlates each product with every
basis function. Only the terms that stand out are returned, for the exact test.

Every `propose_` function takes the term library, the model and the variables that may enter it.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from endorl.discovery.config import MAX_JOINT_VARIABLES, MAX_TERMS, SHORTLIST_SIZE
from endorl.discovery.design_matrix import NEXT, Input, centre_rows, split_into_blocks
from endorl.discovery.regression.contrasts import Contrast
from endorl.discovery.regression.hinges import fit_hinge
from endorl.discovery.regression.screening import (
    normalize_rows,
    screen_functions,
    select_strongest_variables,
)
from endorl.discovery.regression.significance import compute_z_threshold
from endorl.discovery.regression.stepwise import ReadColumn, Regression, Term
from endorl.discovery.regression.term_library import SearchSpace, TermLibrary


class _Candidate(NamedTuple):
    z: float
    factor: Term | None
    function: int
    lag: int


def propose_hinges(library: TermLibrary, model: Regression, space: SearchSpace) -> list[Term]:
    """Return a kink in the inputs of each of the strongest nonlinear terms."""
    if model.is_exact or not space.has_products:
        return []
    groups = [x.inputs for x in model.ranked_terms if not x.is_linear and 0 < len(x.inputs) < 3]
    tried = list(dict.fromkeys(groups))[: SHORTLIST_SIZE // 8]
    return [term for inputs in tried for term in _build_hinge_terms(library, model, inputs)]


def _build_hinge_terms(
    library: TermLibrary, model: Regression, inputs: frozenset[Input]
) -> list[Term]:
    """Return the best hinge of `inputs`, and the linear terms that make it one-sided."""
    if inputs in model.hinged or (hinge := fit_hinge(model, sorted(inputs))) is None:
        return []
    model.hinged = model.hinged | {inputs}
    linear = [t for x in sorted(inputs) for t in library.build_linear_terms(model.matrix, *x)]
    return [Term(inputs, hinge, model.matrix, library.nonlinear_z), *linear]


def propose_products(library: TermLibrary, model: Regression, space: SearchSpace) -> list[Term]:
    """Return functions of one variable, alone or times one of the model's terms."""
    matrix, factors = model.matrix, _select_factors(library, model, space)
    residual = normalize_rows(model.residual)
    weighted = [residual if x is None else residual * x.column for x in factors]
    products = normalize_rows(np.array(weighted, np.float32))
    screens = [(space.current[matrix.owner], 0), (space.successors[matrix.owner], NEXT)]
    delayed = [entry for entry in model.inputs if entry.lag > 0]
    for lag in list(dict.fromkeys(entry.lag for entry in delayed))[: SHORTLIST_SIZE // 8]:
        # What shared a dead time with a known cause may act jointly with it.
        is_known = np.isin(matrix.owner, [x.variable for x in delayed if x.lag == lag])
        screens.append((space.lagged[matrix.owner] & (is_known | matrix.is_linear), lag))
    candidates = _screen_linear_terms(library, model, space)
    for selected, lag in screens:
        if len(functions := np.flatnonzero(selected)):
            z = screen_functions(matrix, products, functions, lag)
            # The screen ignores the model's other terms, so it can understate a z score.
            rows, columns = np.nonzero(z > library.linear_z)
            # A function's best factors suffice, and there may be thousands of either.
            variables = matrix.owner[functions[columns]]
            for index in _select_top_scores(z[rows, columns], variables, rows):
                row, column = rows[index], columns[index]
                function = int(functions[column])
                candidates.append(_Candidate(z[row, column], factors[row], function, lag))
    return _shortlist_candidates(library, model, space, candidates)


def _screen_linear_terms(
    library: TermLibrary, model: Regression, space: SearchSpace
) -> list[_Candidate]:
    """A variable that is collinear with the model's terms shows in no marginal screen."""
    matrix, candidates = model.matrix, []
    for block in split_into_blocks(matrix.get_linear_functions(space.current)):
        z = model.compute_partial_z_scores(centre_rows(matrix.get_columns(block)))
        passed = np.flatnonzero(z > library.linear_z)
        candidates += [_Candidate(z[index], None, block[index], 0) for index in passed]
    return candidates


def _select_factors(
    library: TermLibrary, model: Regression, space: SearchSpace
) -> list[Term | None]:
    if not space.has_products:
        return [None]
    ranked = [term for term in model.ranked_terms if term.threshold > 0]
    # Ranked apart, so that a large exogenous reward leaves room for the task's own terms.
    modified = [term for term in ranked if term.reads_any(space.modifiers)]
    others = [term for term in ranked if not term.reads_any(space.modifiers)]
    modified = [term for term in modified if term.lag > 0 or not term.is_linear]
    modifiers = library.build_linear_terms(model.matrix, space.modifiers)
    return [None, *modifiers, *modified[: SHORTLIST_SIZE // 2], *others[: SHORTLIST_SIZE // 2]]


def propose_lags(library: TermLibrary, model: Regression, space: SearchSpace) -> list[Term]:
    """Return earlier values of variables, alone or times an action."""
    if model.is_exact:
        return []
    # A late cause may also scale what an action does now.
    factors, candidates = _build_action_terms(library, model, space), []
    for factor in [None, *factors[: SHORTLIST_SIZE**2 // len(library.lag_screen.functions) // 4]]:
        response = model.residual if factor is None else model.residual * factor.column
        peaks = library.lag_screen.find_peaks(model.matrix, normalize_rows(response), space.lagged)
        candidates += [
            _Candidate(z, factor, function, int(lag))
            for function, lag, z in zip(*peaks, strict=True)
            if z > (library.linear_z if factor is None else library.lag_z)
        ]
    return _shortlist_candidates(library, model, space, candidates)


def propose_interactions(library: TermLibrary, model: Regression, space: SearchSpace) -> list[Term]:
    """Return products of an additive input and an action of its own step, given the model.

    Where a policy reads that input, the product is collinear with the input's spline, and so
    shows in no marginal screen.
    """
    matrix, interacts = model.matrix, model.mark_interacting(space.modifiers)
    actions = matrix.get_linear_functions(space.modifiers & matrix.is_action & space.has_products)
    pairs = [
        (function, action, lag)
        for variable, lag in model.inputs[: SHORTLIST_SIZE * 2]
        if not interacts[variable]
        for function in matrix.get_linear_functions(variable).tolist()
        for action in actions.tolist()
    ]
    if not pairs:
        return []
    columns = [matrix.get_column(f, lag) * matrix.get_column(a, max(lag, 0)) for f, a, lag in pairs]
    z = model.compute_partial_z_scores(normalize_rows(np.array(columns)))
    candidates = [
        _Candidate(score, library.build_term(matrix, action, max(lag, 0)), function, lag)
        for score, (function, action, lag) in zip(z, pairs, strict=True)
        if score > library.linear_z
    ]
    return _shortlist_candidates(library, model, space, candidates)


def propose_contrasts(library: TermLibrary, model: Regression, space: SearchSpace) -> list[Term]:
    """Return the best magnitude of a contrast, and its best product with each action."""
    matrix = model.matrix
    contrasts = [x for x in library.contrasts if all(space.current[v] for v, _ in x.inputs)]
    if not (contrasts and space.has_products):
        return []
    actions = _build_action_terms(library, model, space)
    values = np.array([x.values.take(matrix.steps) for x in contrasts])
    terms = []
    for factor in [None, *actions[: SHORTLIST_SIZE // 4]]:
        columns = np.abs(values) if factor is None else values * factor.column.astype("f")
        z = model.compute_partial_z_scores(normalize_rows(columns))
        if z.max() > library.nonlinear_z:
            contrast = contrasts[z.argmax()]
            inputs = contrast.inputs | (factor.inputs if factor else frozenset())
            evaluate = partial(_evaluate_contrast, contrast, factor)
            terms.append(Term(inputs, evaluate, matrix, library.nonlinear_z))
    return terms


def propose_pairs(library: TermLibrary, model: Regression, space: SearchSpace) -> list[Term]:
    """Return products of two variables, whose joint effect no screen of one variable shows."""
    matrix = model.matrix
    functions = matrix.get_linear_functions(space.current)
    if not space.has_products or len(functions) < 2:
        return []
    actions = _build_action_terms(library, model, space)
    # Each factor costs a product of all pairs, so wide observations get fewer.
    factors = [None, *actions][: max(2, SHORTLIST_SIZE**2 // len(functions))]
    threshold = compute_z_threshold(library.family_significance, len(factors) * len(functions) ** 2)
    threshold, terms = max(threshold, library.nonlinear_z), []
    # The residual's magnitude grows with either variable of a product that it holds.
    magnitude = np.abs(model.residual)[None]
    variables = select_strongest_variables(matrix, magnitude, space.current, MAX_JOINT_VARIABLES)
    variables = variables | (space.current & (space.modifiers | model.mark_variables()))
    functions = matrix.get_linear_functions(variables)
    bounded = matrix.get_bounded_columns(functions)
    for factor in factors:
        weights = 1 if factor is None else np.tanh(factor.column)
        response = normalize_rows(model.residual * weights)
        scores = np.triu(np.abs((bounded * response) @ bounded.T), 1)
        pair = list(np.unravel_index(scores.argmax(), scores.shape))
        inputs = frozenset(Input(int(v), 0) for v in matrix.owner[functions[pair]])
        if factor is not None:
            inputs |= factor.inputs
        product = partial(_multiply_bounded, functions[pair].tolist(), factor)
        terms.append(Term(inputs, product, matrix, threshold))
        if factor is None and scores.max() > library.linear_z:
            terms += _build_hinge_terms(library, model, inputs)
    is_full = sum(not term.is_linear for term in model.terms) >= MAX_TERMS
    known = model.mark_variables()
    return [term for term in terms if not (is_full and known[term.variables].all())]


def _shortlist_candidates(
    library: TermLibrary, model: Regression, space: SearchSpace, candidates: Sequence[_Candidate]
) -> list[Term]:
    """Return the best candidates, and the best one of each variable in a role that is new."""
    matrix = model.matrix
    roles = {(v, term.reads_any(space.modifiers)) for term in model.terms for v in term.variables}
    room = SHORTLIST_SIZE * (sum(x.lag > 0 or not x.is_linear for x in model.terms) < MAX_TERMS)
    terms = []
    for rank, (_, factor, function, lag) in enumerate(sorted(candidates, key=lambda x: -x.z)):
        variable = int(matrix.owner[function])
        variables = [variable, *(factor.variables if factor else ())]
        role = variable, bool(space.modifiers[variables].any())
        is_linear = factor is None and lag == 0 and matrix.is_linear[function]
        if rank < room or role not in roles or is_linear:
            roles.add(role)
            terms.append(library.build_term(matrix, function, lag, factor))
    return terms


def _build_action_terms(library: TermLibrary, model: Regression, space: SearchSpace) -> list[Term]:
    actions = space.modifiers & model.matrix.is_action & space.has_products
    return library.build_linear_terms(model.matrix, actions)


def _evaluate_contrast(contrast: Contrast, factor: Term | None, read: ReadColumn) -> np.ndarray:
    values = contrast.evaluate_column(read)
    return np.abs(values) if factor is None else values * factor.evaluate_column(read)


def _multiply_bounded(functions: list[int], factor: Term | None, read: ReadColumn) -> np.ndarray:
    columns = [read(function, 0) for function in functions]
    return np.tanh(columns + ([factor.evaluate_column(read)] if factor else [])).prod(axis=0)


def _select_top_scores(z: np.ndarray, variables: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """Return the indices of the largest scores, and of each variable's, alone and in a product."""
    order = np.argsort(-z, kind="stable")
    groups = 2 * variables[order] + (factors[order] > 0)
    first_of_group = np.unique(groups, return_index=True)[1]
    return np.union1d(order[:SHORTLIST_SIZE], order.take(first_of_group))
