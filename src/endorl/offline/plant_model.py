"""Ensembles of models of how a plant departs from its log when the actions do."""

from collections.abc import Sequence
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np

from endorl.core.trajectory import Array
from endorl.discovery.config import DENSE_LAG_COUNT
from endorl.discovery.design_matrix import DesignMatrix, Input
from endorl.discovery.identification.arx import ArxDesign
from endorl.discovery.identification.linear_model import LinearModel
from endorl.discovery.transitions import Transitions
from endorl.offline.encoded_log import EncodedLog

MAX_LAG = 128
MAX_RESPONSE = 1e3
"""In standard deviations. The response of an unstable plant would overflow."""
SOURCE_Z, PRODUCT_Z = 3.0, 4.5
"""The z scores at which a column, and a product of two columns, enter an equation."""
MAX_PRODUCTS = 2
"""In one equation."""


class PlantModels(NamedTuple):
    """Linear equations of the deviations from the log, in which some inputs are products.

    A variable is an encoded column: those of the action, then those of the signals. A series is
    one of `inputs`, or a product. Whatever no action moves cancels, and so has no weights.
    """

    weights: Array
    """With axes (member, state, lag, series). Lag 0 is the row before the predicted one."""
    states: Array
    """The signal columns that have an equation."""
    inputs: Array
    """The variables of the actions, and then of `states`."""
    factors: Array
    """The two variables of each product, with axes (2, product)."""

    def append_members(self, other: PlantModels) -> PlantModels:
        """Return these members, then those of `other`, which must have no products."""
        shape = np.maximum(self.weights.shape, other.weights.shape)
        padded = [
            np.pad(x, [(0, 0), *((0, size) for size in shape[1:] - x.shape[1:])])
            for x in (self.weights, other.weights)
        ]
        return self._replace(weights=np.concatenate(padded))

    def compute_step_responses(self, action_size: int, horizon: int) -> np.ndarray:
        """Return the first member's linear responses, with axes (action column, row, state)."""
        weights = np.asarray(self.weights)[0][..., : len(self.inputs)]
        lag_count = weights.shape[1]
        series = np.zeros((action_size, lag_count + horizon, len(self.inputs)))
        series[:, lag_count - 1 :, :action_size] = np.eye(action_size)[:, None]
        for row in range(horizon):
            window = series[:, row : row + lag_count][:, ::-1]
            state = np.einsum("alx,slx->as", window, weights)
            series[:, row + lag_count, action_size:] = state.clip(-MAX_RESPONSE, MAX_RESPONSE)
        return series[:, lag_count:, action_size:]


class PlantStructure:
    """The equations of the endogenous signals, selected on the training rows.

    Attributes:
        parents: The series that each equation reads, beside its own.
        factors: The two variables of each product, by its series.
    """

    def __init__(self, log: EncodedLog) -> None:
        self._log, size = log, log.encoder.action_size
        self.values = np.hstack([log.steps.action, log.steps.signals])
        self.factors: dict[int, tuple[int, int]] = {}
        self.design = design = self.create_design(log.split_row)
        varies = np.ptp(self.values[: log.split_row], axis=0) > 0
        setpoints = size + log.get_columns(log.roles.setpoints)
        candidates = [x for x in np.flatnonzero(varies).tolist() if x not in setpoints]
        endogenous = (size + log.get_columns(log.roles.endogenous)).tolist()
        fits = {
            x: design.select_sources(design.fit_target(x, [x]), candidates, SOURCE_Z)[0]
            for x in endogenous
            if varies[x]
        }
        moved = set(range(size))
        while added := {x for x, fit in fits.items() if moved & {*fit.sources}} - moved:
            moved |= added
        self.parents: dict[int, list[Input]] = {}
        for state in sorted(moved - set(range(size))):
            fit = fits[state]
            pairs = combinations_with_replacement(sorted(fit.sources), 2)
            products = [self._add_product(pair) for pair in pairs if moved & {*pair}]
            for _ in range(MAX_PRODUCTS):
                tests = design.test_candidates(fit, products)
                if not tests or max(tests).z < PRODUCT_Z:
                    break
                best = products.pop(tests.index(max(tests)))
                fit = design.fit_target(state, [*fit.sources, best])
            dead_times = _find_dead_times(fit.weights @ design.kernels)
            self.parents[state] = list(map(Input, fit.sources[1:], dead_times[1:], strict=True))

    def create_design(self, end_row: int) -> ArxDesign:
        """Return the histories of the variables and the products, for the rows before `end_row`."""
        steps, count = self._log.steps, self.values.shape[1]
        is_missing = np.zeros(self.values.shape, bool)
        is_step = steps.is_step & (np.arange(len(self.values)) < end_row)
        transitions = Transitions(
            self.values,
            is_missing,
            is_missing,
            self.values[:, :0],
            steps.reward,
            steps.terminated,
            is_step,
            steps.first,
            np.zeros_like(steps.first),
        )
        design = ArxDesign(DesignMatrix(transitions, [0] * count), MAX_LAG)
        design.series = [*self.values.T.copy()]
        design.series += [self.values[:, a] * self.values[:, b] for a, b in self.factors.values()]
        return design

    def _add_product(self, pair: tuple[int, int]) -> int:
        if pair not in self.factors.values():
            self.factors[len(self.design.series)] = pair
            self.design.series.append(self.values[:, pair[0]] * self.values[:, pair[1]])
        return next(series for series, factors in self.factors.items() if factors == pair)

    def sample_models(self, end_row: int, count: int, rng: np.random.Generator) -> PlantModels:
        """Return `count` draws from the sampling distribution of a fit to the rows to `end_row`.

        The covariance is that of a jackknife over blocks of time.
        """
        design = self.design if end_row == self._log.split_row else self.create_design(end_row)
        model = LinearModel.from_parents(design, self.parents)
        polynomials = sample_from_jackknife(model.polynomials, count, rng)
        return self.build_models(polynomials, model.variables)

    def build_models(self, polynomials: np.ndarray, variables: Sequence[int]) -> PlantModels:
        """Convert polynomials with axes (member, state, variable, lag), as `LinearModel` has."""
        size, states = self._log.encoder.action_size, list(self.parents)
        products = [x for x in variables if x in self.factors]
        series = [*range(size), *states, *products]
        placement = np.equal.outer(variables, series)
        weights = np.einsum("msvl,vx->mslx", polynomials[..., 1:], placement).astype(np.float32)
        factors = np.array([self.factors[x] for x in products], np.int32).reshape(-1, 2).T
        inputs = np.array(series[: size + len(states)], np.int32)
        return PlantModels(weights, inputs[size:] - size, inputs, factors)


def sample_from_jackknife(fits: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return `fits[0]`, then normal draws around it with the covariance that the others give."""
    replicates = fits[1:] - fits[1:].mean(axis=0)
    noise = rng.standard_normal((count, len(replicates))) * (1 - 1 / len(replicates)) ** 0.5
    noise[0] = 0
    return fits[0] + np.tensordot(noise, replicates, 1)


def compute_secant_slopes(responses: np.ndarray) -> np.ndarray:
    """Return the size of step `responses` over their time, with axes (action column, row, state).

    The steepest secant gives the time scale and the gain, also of a plant that integrates.
    """
    times = np.arange(2, responses.shape[1] + 2)
    return np.abs(responses) / times[:, None]


def _find_dead_times(polynomials: np.ndarray) -> list[int]:
    """Return the lag of each source's largest weight, if it lies where lags share their weights."""
    peaks = np.abs(polynomials).argmax(axis=-1)
    return np.where(peaks > DENSE_LAG_COUNT // 2, peaks, 0).tolist()
