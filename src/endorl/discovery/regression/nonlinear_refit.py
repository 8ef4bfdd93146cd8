"""A small network on top of a regression, for what its splines and products cannot follow."""

import numpy as np

from endorl.discovery.config import SHORTLIST_SIZE
from endorl.discovery.regression.stepwise import Regression
from endorl.maths.least_squares import fit_tanh_layer, solve_ridge

HIDDEN_UNITS = 10


def predict_with_network(model: Regression) -> np.ndarray:
    """Return the fitted values of `model` with one tanh layer of its inputs added."""
    inputs = model.matrix.get_linear_columns(model.inputs)[:SHORTLIST_SIZE].T.astype(float)
    if not inputs.size:
        return model.target - model.residual
    linear = np.column_stack([np.ones(len(inputs)), *(term.column for term in model.terms)])
    layer, _ = fit_tanh_layer(inputs, linear, model.target, HIDDEN_UNITS)
    design = np.column_stack([np.tanh(inputs @ layer[:-1] + layer[-1]), linear])
    return design @ solve_ridge(design, model.target, 1e-8)
