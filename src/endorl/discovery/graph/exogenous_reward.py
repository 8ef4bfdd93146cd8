"""Fit the exogenous reward: the part that is a function of uncontrollable signals alone.

The error of this fit costs a learner some noise. It decides no verdict.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from endorl.discovery.design_matrix import NEXT, DesignMatrix, Input
from endorl.maths.least_squares import fit_tanh_layer, solve_ridge
from endorl.networks.exogenous_reward import MAX_HIDDEN_UNITS, ExogenousReward

# Levenberg-Marquardt's cost is quadratic in the number of parameters.
MAX_PARAMETERS = 400
MAX_UNTESTED_INPUTS = 64
# A larger model must cut the validation error to these fractions.
LAYER_ERROR_RATIO, INPUTS_ERROR_RATIO = 0.9, 0.5
# Of the largest slope.
MIN_SLOPE = 0.01


class _RewardFit(NamedTuple):
    inputs: list[Input]
    layer: np.ndarray
    error: float


def fit_exogenous_reward(
    matrix: DesignMatrix,
    tested: Collection[Input],
    candidates: Collection[Input],
    other_terms: Sequence[np.ndarray],
    *,
    tolerance: float,
) -> ExogenousReward:
    """Return the simplest model whose mean squared error is within `tolerance`, or else the best.

    Args:
        matrix: The steps, with their rewards.
        tested: The inputs that showed an additive effect.
        candidates: Further inputs to try, since a function of many signals shows in few alone.
        other_terms: The reward's remaining terms, which are fitted alongside and then left out.
        tolerance: A mean squared error that needs no larger model.
    """
    inputs = sorted(entry for entry in tested if entry.lag <= 0)
    if not inputs:
        return ExogenousReward.zero(matrix.signal_count)
    fitter = _RewardFitter(matrix, other_terms)
    best = fitter.fit_inputs(inputs, has_layer=False)
    if best.error > tolerance:
        layered = fitter.fit_inputs(inputs, has_layer=True)
        best = layered if layered.error < LAYER_ERROR_RATIO * best.error else best
    all_inputs = sorted({*inputs, *candidates})
    if best.error > tolerance and len(inputs) < len(all_inputs) <= MAX_UNTESTED_INPUTS:
        wide = fitter.fit_inputs(all_inputs, has_layer=True)
        best = fitter.prune_inputs(wide) if wide.error < INPUTS_ERROR_RATIO * best.error else best
    return fitter.build_model(best)


class _RewardFitter:
    def __init__(self, matrix: DesignMatrix, other_terms: Sequence[np.ndarray]) -> None:
        self._matrix = matrix
        self._std = matrix.reward.std()
        self._target = matrix.reward / self._std
        self._others = np.column_stack([np.ones(matrix.step_count), *other_terms])

    def _standardize_inputs(self, inputs: list[Input]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        matrix = self._matrix
        raw = np.array([matrix.values[v][matrix.get_rows(lag)] for v, lag in inputs], float).T
        mean, scale = raw.mean(axis=0), np.where(np.ptp(raw, axis=0) > 0, raw.std(axis=0), np.inf)
        return (raw - mean) / scale, mean, scale

    def fit_inputs(self, inputs: list[Input], *, has_layer: bool) -> _RewardFit:
        x = self._standardize_inputs(inputs)[0]
        units = min(MAX_HIDDEN_UNITS, MAX_PARAMETERS // (len(inputs) + 2)) if has_layer else 0
        layer, error = fit_tanh_layer(x, np.hstack([x, self._others]), self._target, units)
        return _RewardFit(inputs, layer, error * self._std**2)

    def _solve_outputs(self, fit: _RewardFit) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the units' values, their weights, and the inputs' own slopes."""
        x, units = self._standardize_inputs(fit.inputs)[0], fit.layer.shape[1]
        hidden = np.tanh(x @ fit.layer[:-1] + fit.layer[-1])
        weights = self._std * solve_ridge(np.hstack([hidden, x, self._others]), self._target, 1e-8)
        return hidden, weights[:units], weights[units : units + len(fit.inputs)]

    def prune_inputs(self, fit: _RewardFit) -> _RewardFit:
        hidden, outputs, slopes = self._solve_outputs(fit)
        gradients = slopes + ((1 - hidden**2) * outputs) @ fit.layer[:-1].T
        magnitudes = np.sqrt(np.mean(gradients**2, axis=0))
        kept = np.flatnonzero(magnitudes > MIN_SLOPE * magnitudes.max())
        return _RewardFit([fit.inputs[index] for index in kept], fit.layer[[*kept, -1]], fit.error)

    def build_model(self, fit: _RewardFit) -> ExogenousReward:
        signal_count, units = self._matrix.signal_count, fit.layer.shape[1]
        _, mean, scale = self._standardize_inputs(fit.inputs)
        hidden, outputs, slopes = self._solve_outputs(fit)
        slots = [variable + signal_count * (lag == NEXT) for variable, lag in fit.inputs]
        model = ExogenousReward.zero(signal_count)
        model.mean[slots] = mean
        model.linear[slots] = slopes / scale
        model.weights[slots, :units] = fit.layer[:-1] / scale[:, None]
        model.biases[:units] = fit.layer[-1]
        model.outputs[:units] = outputs
        # With a mean of zero, the net return stays comparable with the raw one.
        model.offset[()] = -np.mean(hidden @ outputs)
        return model
