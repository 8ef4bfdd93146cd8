"""Fit the magnitude of an affine function: a tracking error, a saturation or a contact.

Splines and their products follow such a kink only roughly. The fit alternates between the side
of the kink that each step is on and the coefficients.
"""

from collections.abc import Callable

import numpy as np

from endorl.discovery.design_matrix import Input
from endorl.discovery.regression.stepwise import ReadColumn, Regression

ITERATION_COUNT = 6
# The coefficients are few, so a sample of the steps fixes them.
SAMPLE_SIZE = 2_048


def fit_hinge(model: Regression, inputs: list[Input]) -> Callable[[ReadColumn], np.ndarray] | None:
    """Return the hinge of `inputs` that best improves `model`, or None if they do not allow one."""
    columns = model.matrix.get_linear_columns(inputs).astype(float)
    if len(columns) != len(inputs):
        return None
    stride = 1 + columns.shape[1] // SAMPLE_SIZE
    target = model.target[::stride]
    sample = np.vstack([columns[:, ::stride], np.ones(len(target))])
    others = np.vstack([sample, *(term.column[::stride] for term in model.terms)])
    inverse = np.linalg.inv(others @ others.T + 1e-9 * len(target) * np.eye(len(others)))
    target = target - target @ others.T @ inverse @ others
    best, best_gain = None, 0.0
    for sign in (1, -1):
        # One input starts on either side of its mean, and two along either diagonal.
        weights = np.array([1, sign / 2] if len(inputs) == 1 else [1, sign, 0])
        for _ in range(ITERATION_COUNT):
            signed = np.sign(weights @ sample) * sample
            signed -= signed @ others.T @ inverse @ others
            weights = np.linalg.lstsq(signed @ signed.T, signed @ target)[0]
        if (gain := weights @ signed @ target) > best_gain:
            best, best_gain = weights, gain
    if best is None:
        return None
    functions = [(int(model.matrix.get_linear_functions(v)[0]), lag) for v, lag in inputs]
    *slopes, intercept = best.tolist()

    def evaluate_hinge(read: ReadColumn) -> np.ndarray:
        columns = np.array([read(*function) for function in functions], float)
        return abs(np.dot(slopes, columns) + intercept)

    return evaluate_hinge
