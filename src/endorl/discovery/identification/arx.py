"""ARX models of high order: a variable's next value, from the history of several variables.

Unlike a model of one step, they stay consistent under feedback and average out sensor noise
(Ljung, 1999). Long lags share their weights, so a history of any length has few columns.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy

from endorl.discovery.config import (
    DENSE_LAG_COUNT,
    EXACT_FIT,
    LAG_GROWTH,
    MAX_HISTORY,
    ROWS_PER_COVARIATE,
    ROWS_PER_LAG,
)
from endorl.discovery.design_matrix import DesignMatrix, centre_rows


class SourceTest(NamedTuple):
    """The evidence that one source's history helps to predict a target."""

    z: float
    strength: float
    """The variance that only it explains, over that of the residual."""
    steady_z: float = 0.0
    """For a source of a fit, the z score of the sum of its weights."""


@dataclass(frozen=True, eq=False)
class ArxFit:
    """The least-squares fit of `target` on the histories of `sources`."""

    target: int
    sources: tuple[int, ...]
    is_used: np.ndarray
    """Marks the columns that the fit reads, with axes (source, column)."""
    weights: np.ndarray
    """In the shape of `is_used`."""
    inverse: np.ndarray
    """The inverse of the used columns' Gram matrix."""
    variance: float
    """Of the residual."""
    concurrent: Collection[int]
    """The series that it may also read in the target's own row, as a controller does."""


def compute_history_length(matrix: DesignMatrix) -> int:
    """Return the longest lag that three quarters of the steps have, and that they can estimate."""
    limit = min(matrix.step_count // ROWS_PER_LAG, MAX_HISTORY)
    return limit and min(limit, int(np.quantile(matrix.age, 0.25)))


def create_lag_kernels(history_length: int) -> np.ndarray:
    """Return each column's weights on the next row, the current row and the earlier rows.

    The first lags have a column each. The later columns are hat functions of growing width.
    """
    knots = [0]
    while knots[-1] <= history_length:
        knots.append(knots[-1] + 1 if knots[-1] <= DENSE_LAG_COUNT else int(knots[-1] * LAG_GROWTH))
    knots[-1] = history_length + 1
    lags = np.arange(history_length + 1)
    kernels = np.array([np.interp(lags, knots, row) for row in np.eye(len(knots))[:-1]])
    return kernels / kernels.sum(axis=1, keepdims=True)


class ArxDesign:
    """The history columns of each series, and their cross products. Both are computed on demand.

    Attributes:
        matrix: The steps that have a whole history and a next row.
        kernels: As `create_lag_kernels` returns them. Column 0 is the value in the next row.
        series: Standardised values at every row: each variable's, then those that were added.
    """

    def __init__(self, matrix: DesignMatrix, max_history: int = MAX_HISTORY) -> None:
        history_length = min(compute_history_length(matrix), max_history)
        self.matrix = matrix.select_steps(matrix.has_next & (matrix.age >= history_length - 1))
        self.kernels = create_lag_kernels(history_length)
        functions = map(matrix.get_linear_functions, range(matrix.variable_count))
        zeros = np.zeros(matrix.basis.shape[1], np.float32)
        self.series = [matrix.basis[x[0]] if len(x) else zeros for x in functions]
        self._columns: dict[int, np.ndarray] = {}
        self._products: dict[tuple[int, int], np.ndarray] = {}
        self._ridge = EXACT_FIT * self.matrix.step_count

    def add_series(self, values: np.ndarray) -> int:
        """Add a series with one value for each row, and return its index."""
        self.series.append((values / (values.std() or 1)).astype(np.float32))
        return len(self.series) - 1

    def get_columns(self, index: int) -> np.ndarray:
        """Return the centred columns of one series, with axes (column, step)."""
        if index not in self._columns:
            self._columns[index] = self._compute_columns(index)
        return self._columns[index]

    def _compute_columns(self, index: int) -> np.ndarray:
        values, rows = self.series[index].astype(float), self.matrix.steps + 1
        dense_count = min(DENSE_LAG_COUNT + 1, len(self.kernels))
        columns = np.empty((len(self.kernels), len(rows)), np.float32)
        columns[:dense_count] = centre_rows(values[rows - np.arange(dense_count)[:, None]])
        if len(wide := self.kernels[dense_count:]):
            columns[dense_count:] = centre_rows(
                scipy.signal.oaconvolve(values[None], wide)[:, rows]
            )
        return columns

    def _get_products(self, left: int, right: int) -> np.ndarray:
        if left > right:
            return self._get_products(right, left).T
        if (left, right) not in self._products:
            columns = self.get_columns(left), self.get_columns(right).T
            self._products[left, right] = np.matmul(*columns, dtype=float)
        return self._products[left, right]

    def get_gram(self, left: Sequence[int], right: Sequence[int]) -> np.ndarray:
        """Return the products of all columns of the series `left` with those of `right`."""
        return np.vstack([np.hstack([self._get_products(a, b) for b in right]) for a in left])

    def fit_target(
        self, target: int, sources: Sequence[int], concurrent: Collection[int] = ()
    ) -> ArxFit:
        """Regress the next value of `target` on the histories of `sources`, which may hold it."""
        is_used = np.ones((len(sources), len(self.kernels)), bool)
        is_used[:, 0] = [source in concurrent for source in sources]
        used = is_used.ravel()
        gram = self.get_gram(sources, sources)[np.ix_(used, used)]
        gram += self._ridge * np.eye(len(gram))
        products, weights = self.get_gram(sources, [target])[used, 0], np.zeros(is_used.shape)
        inverse = np.linalg.inv(gram)
        weights[is_used] = solution = inverse @ products
        explained = solution @ (2 * products - gram @ solution)
        error = self._get_products(target, target)[0, 0] - explained
        variance = max(error, self._ridge) / max(self.matrix.step_count - len(gram), 1)
        return ArxFit(target, tuple(sources), is_used, weights, inverse, variance, concurrent)

    def sum_columns(self, sources: Sequence[int], weights: np.ndarray) -> np.ndarray:
        """Return each source's columns times `weights`, whose last axes are (source, column)."""
        parts = [
            np.matmul(weights[..., index, :], self.get_columns(source), dtype=float)
            for index, source in enumerate(sources)
        ]
        return np.stack(parts, axis=-2)

    def compute_residual(self, fit: ArxFit) -> np.ndarray:
        """Return the prediction error of `fit` at each step."""
        return self.get_columns(fit.target)[0] - self.sum_columns(fit.sources, fit.weights).sum(0)

    def test_candidates(self, fit: ArxFit, candidates: Sequence[int]) -> list[SourceTest]:
        """Return the classical test of adding each of `candidates` to `fit`."""
        if not len(candidates):
            return []
        overlap = self.get_gram(fit.sources, candidates)[fit.is_used.ravel()]
        projected = fit.inverse @ overlap
        overlap, projected = (
            x.reshape(len(x), len(candidates), -1).transpose(1, 2, 0) for x in (overlap, projected)
        )
        grams = np.array([self._get_products(x, x) for x in candidates])
        products = np.array([self._get_products(x, fit.target)[:, 0] for x in candidates])
        unique = grams - overlap @ projected.mT + 100 * self._ridge * np.eye(grams.shape[-1])
        scores = products - overlap @ fit.weights[fit.is_used]
        starts = (int(x not in fit.concurrent) for x in candidates)
        return [
            self._test_scores(gram[start:, start:], score[start:], fit.variance)
            for gram, score, start in zip(unique, scores, starts, strict=True)
        ]

    def test_sources(self, fit: ArxFit) -> tuple[list[SourceTest], np.ndarray]:
        """Test each source of `fit` given the others, allowing for unequal variances.

        Returns:
            The tests, and what only each source explains, with axes (source, step).
        """
        owners, weights = np.nonzero(fit.is_used)[0], fit.weights[fit.is_used]
        directions, statistics = np.zeros((len(fit.sources), *fit.is_used.shape)), []
        for index, direction in enumerate(directions):
            is_own = owners == index
            unique = np.linalg.inv(fit.inverse[np.ix_(is_own, is_own)])
            statistics.append((unique, scores := unique @ weights[is_own]))
            direction[fit.is_used] = fit.inverse[:, is_own] @ scores
        parts = self.sum_columns(fit.sources, directions).sum(axis=1)
        squares = parts**2
        variances = squares @ self.compute_residual(fit) ** 2 / (squares.sum(axis=1) + 1e-300)
        tests = []
        for index, statistic in enumerate(statistics):
            variance, is_own = max(variances[index], fit.variance), owners == index
            steady_error = np.sqrt(variance * abs(fit.inverse[np.ix_(is_own, is_own)].sum()))
            z, strength = self._test_scores(*statistic, variance).z, squares[index].mean()
            steady_z = abs(weights[is_own].sum()) / steady_error
            tests.append(SourceTest(z, strength / fit.variance, steady_z))
        return tests, parts

    def _test_scores(self, gram: np.ndarray, scores: np.ndarray, variance: float) -> SourceTest:
        """A slow source needs only one column, and would be diluted in the test of all of them."""
        count = len(scores)
        chi_square = max(float(scores @ np.linalg.solve(gram, scores)), 0) / variance
        # The approximation of Wilson and Hilferty, since the tail probability would underflow.
        joint_z = ((chi_square / count) ** (1 / 3) - 1 + 2 / (9 * count)) * np.sqrt(4.5 * count)
        best = np.max(scores**2 / np.abs(gram.diagonal())) / variance - 2 * np.log(count)
        z = max(joint_z, np.sqrt(max(best, 0)))
        return SourceTest(float(z), chi_square / self.matrix.step_count)

    def select_sources(
        self, fit: ArxFit, candidates: Sequence[int], threshold: float, fixed_count: int = 1
    ) -> tuple[ArxFit, list[SourceTest], np.ndarray]:
        """Add `candidates` to `fit` by forward selection, then remove the redundant sources.

        Args:
            fit: The initial model.
            candidates: The series that may enter it.
            threshold: The z score that a source needs.
            fixed_count: This many of the first sources stay in any case.

        Returns:
            The new fit, and what `test_sources` returns for it.
        """
        target, concurrent, fixed = fit.target, fit.concurrent, fit.sources[:fixed_count]
        remaining = [x for x in candidates if x not in fit.sources]
        while ROWS_PER_COVARIATE * fit.is_used.size < self.matrix.step_count:
            tested = zip(remaining, self.test_candidates(fit, remaining), strict=True)
            if not (strengths := {x: test.strength for x, test in tested if test.z >= threshold}):
                break
            remaining.remove(best := max(strengths, key=strengths.__getitem__))
            fit = self.fit_target(target, [*fit.sources, best], concurrent)
        while True:
            tests, parts = self.test_sources(fit)
            z = {x: test.z for x, test in zip(fit.sources, tests, strict=True) if x not in fixed}
            if not z or z[weakest := min(z, key=z.__getitem__)] >= threshold:
                return fit, tests, parts
            sources = [x for x in fit.sources if x != weakest]
            fit = self.fit_target(target, sources, concurrent)

    def simulate_source(self, fit: ArxFit, source: int, values: np.ndarray) -> np.ndarray:
        """Return the target's response to `values` of `source`, with its other sources held."""
        polynomials = dict(zip(fit.sources, fit.weights @ self.kernels, strict=True))
        denominator = np.append(1, -polynomials[fit.target][1:])
        return scipy.signal.lfilter(polynomials[source], denominator, values)

    def compute_step_response(self, fit: ArxFit, source: int) -> np.ndarray:
        """Return the target's response to a step in `source`, for as long as the history."""
        return self.simulate_source(fit, source, np.ones(self.kernels.shape[1]))
