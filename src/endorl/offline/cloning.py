"""The logged controller of a plant, as a linear law."""

import numpy as np
import scipy

from endorl.core.trajectory import Array
from endorl.networks.controller import LinearLaw
from endorl.offline.encoded_log import EncodedLog

RIDGE = 1e-9
"""For each row. A deterministic law is then recovered to the precision of the log."""
LOGISTIC_RIDGE = 1e-6
TRIMMING_ROUNDS, OUTLIER_DEVIATIONS = 3, 6.0


def clone_controller(log: EncodedLog) -> LinearLaw:
    """Regress each action on the features of the training rows."""
    encoder, rows = log.encoder, log.training_rows
    depth, column_count = encoder.band_scale.shape
    # At the start of a sequence, the memory holds an estimate of the earlier actions.
    is_start = np.convolve(log.steps.first, np.ones(depth))[rows] > 0
    rows = rows if is_start.mean() > 0.5 else rows[~is_start]
    inputs = np.c_[log.features[rows, encoder.action_size :], np.ones(len(rows))]
    groups = np.append(np.tile(np.arange(column_count), depth), -1)
    dimensions, weights = np.asarray(encoder.actions.signal), []
    for dimension, category_count in enumerate(log.dataset.actions.levels):
        targets = log.steps.action[rows][:, dimensions == dimension].astype(float)
        if category_count:
            is_used = _select_groups(inputs, targets, groups)
            weights.append(_fit_logistic(inputs * is_used, targets))
        else:
            weights.append(_fit_trimmed(inputs, targets, groups))
    stacked = np.hstack(weights, dtype=np.float32)
    return LinearLaw(np.pad(stacked[:-1], ((encoder.action_size, 0), (0, 0))), stacked[-1])


def _fit_trimmed(inputs: np.ndarray, targets: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Fit a linear law without the rows at a limit, and without manual moves and other outliers."""
    is_inside = np.isin(targets[:, 0], [targets.min(), targets.max()], invert=True)
    candidates = selected = is_inside if is_inside.mean() > 0.1 else np.ones(len(targets), bool)
    for _ in range(TRIMMING_ROUNDS):
        is_used = _select_groups(inputs[selected], targets[selected], groups)
        design, weights = inputs[selected][:, is_used], np.zeros((len(groups), 1))
        gram = design.T @ design + RIDGE * len(design) * np.eye(is_used.sum())
        weights[is_used] = np.linalg.solve(gram, design.T @ targets[selected])
        errors = np.abs(targets - inputs @ weights)[:, 0]
        selected = np.where(
            errors <= OUTLIER_DEVIATIONS * errors[selected].mean(), candidates, False
        )
    return weights


def _select_groups(inputs: np.ndarray, targets: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Mark the groups of `inputs` that backward elimination by Schwarz's criterion retains."""
    gram = inputs.T @ inputs + RIDGE * len(inputs) * np.eye(len(groups))
    products, is_used = inputs.T @ targets, np.ones(len(groups), bool)
    while True:
        inverse, used_groups = np.linalg.inv(gram[np.ix_(is_used, is_used)]), groups[is_used]
        weights = inverse @ products[is_used]
        variance = np.mean((targets - inputs[:, is_used] @ weights) ** 2) + RIDGE
        scores = {}
        for group in np.unique(used_groups[used_groups >= 0]):
            own: Array = used_groups == group
            covariance: Array = inverse[own][:, own]
            explained = weights[own] * np.linalg.solve(covariance, weights[own])
            scores[group] = explained.mean() / variance
        if not scores or min(scores.values()) > np.log(len(inputs)):
            return is_used
        is_used &= groups != min(scores, key=scores.__getitem__)


def _fit_logistic(inputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    def compute_loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
        log_probs = scipy.special.log_softmax(inputs @ flat.reshape(shape), axis=1)
        gradient = inputs.T @ (np.exp(log_probs) - targets) / len(inputs)
        loss = -np.sum(targets * log_probs) / len(inputs) + LOGISTIC_RIDGE * flat @ flat / 2
        return loss, gradient.ravel() + LOGISTIC_RIDGE * flat

    shape = inputs.shape[1], targets.shape[1]
    start = np.zeros(np.prod(shape))
    options = {"maxiter": 500}
    return scipy.optimize.minimize(
        compute_loss, start, jac=True, method="L-BFGS-B", options=options
    ).x.reshape(shape)
