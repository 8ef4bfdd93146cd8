"""Ridge regression, and a Levenberg-Marquardt fit of one tanh layer."""

import numpy as np
from jaxtyping import Float

from endorl.maths.splits import compute_validation_mask

MAX_ROWS = 6_000
MAX_ITERATIONS = 60
MAX_ITERATIONS_WITHOUT_IMPROVEMENT = 8
# Adjacent rows are correlated, so one block of rows in every FOLD_COUNT is the validation set.
BLOCK_LENGTH = 50
FOLD_COUNT = 5

Matrix = Float[np.ndarray, "rows columns"]
Vector = Float[np.ndarray, " entries"]


def solve_ridge(design: Matrix, target: Vector, penalty: float) -> Vector:
    """Return the weights w that minimise the mean squared error plus `penalty` * |w|^2."""
    return _solve_damped(design.T @ design, design.T @ target, penalty * len(design))


def _solve_damped(gram: Matrix, right_side: Vector, damping: float) -> Vector:
    # With duplicate columns, the system stays singular if the damping is lost in rounding.
    damping = max(damping, 1e-14 * gram.diagonal().max(initial=0))
    return np.linalg.solve(gram + damping * np.eye(len(gram)), right_side)


def fit_tanh_layer(x: Matrix, linear: Matrix, target: Vector, units: int) -> tuple[Matrix, float]:
    """Fit target = tanh(x W + b) u + linear v, with early stopping.

    It uses Levenberg-Marquardt, because the exogenous reward can be a hundred times as large as
    the rest of the reward, and first-order methods reach that precision too slowly.

    Args:
        x: The inputs of the tanh layer.
        linear: The regressors that enter linearly.
        target: The regression target.
        units: The number of tanh units. With 0, the model is linear.

    Returns:
        W with b as its last row, and the mean squared validation error.
    """
    layer = np.random.default_rng(0).normal(0, x.shape[1] ** -0.5, (x.shape[1] + 1, units))
    rows = np.arange(0, len(x), -(-len(x) // MAX_ROWS))
    is_train = ~compute_validation_mask(rows, BLOCK_LENGTH, FOLD_COUNT)
    x = np.column_stack([x, np.ones(len(x))])[rows]
    linear, target = linear[rows], target[rows]

    def fit_output_weights(layer: Matrix) -> tuple[Matrix, Vector, Vector]:
        """Return the design matrix of the training rows, u, and the residual of all rows."""
        design = np.column_stack([np.tanh(x @ layer), linear])
        weights = solve_ridge(design[is_train], target[is_train], 1e-6)
        return design[is_train], weights[:units], target - design @ weights

    design, output_weights, residual = fit_output_weights(layer)
    best_layer, best_error = layer, np.mean(residual[~is_train] ** 2)
    stalled_iterations, damping = 0, 1e-2
    for _ in range(MAX_ITERATIONS if units else 0):
        slopes = (1 - design[:, :units] ** 2) * output_weights
        layer_jacobian = (x[is_train, :, None] * slopes[:, None]).reshape(len(design), -1)
        jacobian = np.column_stack([layer_jacobian, design])
        gram, right_side = jacobian.T @ jacobian, jacobian.T @ residual[is_train]
        while damping < 1e3:
            step = _solve_damped(gram, right_side, damping * len(design))[: layer.size]
            trial_layer = layer + step.reshape(layer.shape)
            trial_design, trial_weights, trial_residual = fit_output_weights(trial_layer)
            if np.sum(trial_residual[is_train] ** 2) < np.sum(residual[is_train] ** 2):
                layer, design, output_weights = trial_layer, trial_design, trial_weights
                residual, damping = trial_residual, damping / 4
                break
            damping *= 4
        error = np.mean(residual[~is_train] ** 2)
        stalled_iterations = 0 if error < 0.97 * best_error else stalled_iterations + 1
        if error < best_error:
            best_layer, best_error = layer, error
        if stalled_iterations >= MAX_ITERATIONS_WITHOUT_IMPROVEMENT:
            break
    return best_layer, float(best_error)
