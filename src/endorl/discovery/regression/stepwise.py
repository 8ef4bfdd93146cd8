"""Least squares with forward selection and backward elimination."""

from collections.abc import Callable, Iterable, Sequence
from copy import copy
from functools import cached_property
from typing import Self

import numpy as np

from endorl.discovery.config import EXACT_FIT
from endorl.discovery.design_matrix import DesignMatrix, Input
from endorl.discovery.regression.significance import compute_z_score

RIDGE = 1e-11


# Reads a basis function at a lag, with one value for each step.
ReadColumn = Callable[[int, int], np.ndarray]


class Term:
    """A function of a few inputs, standardised over the steps.

    Args:
        inputs: What it reads.
        evaluate: Computes it from basis functions.
        matrix: The steps.
        threshold: The z score that it needs, given how many terms of its kind were candidates.
            A nuisance term has 0, is never removed and enters no product.
        is_linear: It is one variable's own value, at any lag.
    """

    def __init__(
        self,
        inputs: frozenset[Input],
        evaluate: Callable[[ReadColumn], np.ndarray],
        matrix: DesignMatrix,
        threshold: float,
        *,
        is_linear: bool = False,
    ) -> None:
        self.inputs, self.threshold, self.is_linear = inputs, threshold, is_linear
        self._evaluate, raw = evaluate, evaluate(matrix.get_column)
        self._mean = raw.mean(dtype=float)
        self.column = raw - self._mean
        self._std = np.sqrt(self.column @ self.column / len(raw)) or 1.0
        self.column /= self._std

    @classmethod
    def from_column(
        cls, matrix: DesignMatrix, column: np.ndarray, inputs: Iterable[Input] = ()
    ) -> Self:
        """Return a nuisance term that adjusts for `column`. By default it reads no variable."""
        return cls(frozenset(inputs), lambda _: column, matrix, 0)

    def evaluate_column(self, read_column: ReadColumn) -> np.ndarray:
        """Return what `column` would be with other values of the basis functions."""
        return (self._evaluate(read_column) - self._mean) / self._std

    def transfer_to(self, matrix: DesignMatrix) -> Term:
        """Return the same function, standardised over the steps of `matrix`."""
        return Term(self.inputs, self._evaluate, matrix, self.threshold, is_linear=self.is_linear)

    def reads_any(self, variables: np.ndarray) -> bool:
        """Return whether it reads any variable that the mask `variables` marks."""
        return bool(variables[self.variables].any())

    @cached_property
    def variables(self) -> list[int]:
        """The variables that it reads."""
        return sorted({entry.variable for entry in self.inputs})

    @property
    def lag(self) -> int:
        """The longest lag of its inputs."""
        return max((entry.lag for entry in self.inputs), default=0)


class Regression:
    """A least-squares fit of `target` on `terms`, over the steps of `matrix`."""

    def __init__(self, matrix: DesignMatrix, target: np.ndarray, terms: Iterable[Term]) -> None:
        self.matrix, self.terms = matrix, list(terms)
        self.unresolved: dict[frozenset[Input], Term] = {}
        """The terms that passed the classical test, but not the one over clusters."""
        self.hinged: frozenset[frozenset[Input]] = frozenset()
        """The inputs whose hinge has been a candidate."""
        self.target = target - target.mean()
        self.variance = float(self.target.var())
        self._design = np.array([x.column for x in self.terms]).reshape(-1, len(target))
        self._gram = self._design @ self._design.T
        self._solve_weights()

    def _solve_weights(self) -> None:
        ridge = RIDGE * len(self.target) * np.eye(len(self.terms))
        self._inverse = np.linalg.inv(self._gram + ridge)
        self.weights = self._inverse @ (self._design @ self.target)
        self.residual = self.target - self.weights @ self._design

    @property
    def is_exact(self) -> bool:
        """Only rounding error is left."""
        return bool(self.residual.var() <= EXACT_FIT * self.variance)

    @property
    def unexplained_fraction(self) -> float:
        """Of the target's variance."""
        return float(self.residual.var() / self.variance)

    @property
    def ranked_terms(self) -> list[Term]:
        """The terms, those of the largest weights first."""
        return [self.terms[index] for index in np.argsort(-np.abs(self.weights), kind="stable")]

    @property
    def inputs(self) -> list[Input]:
        """What `ranked_terms` read, in their order."""
        return list(
            dict.fromkeys(entry for term in self.ranked_terms for entry in sorted(term.inputs))
        )

    def mark_variables(self) -> np.ndarray:
        """Return a mask of the variables that any term reads."""
        return self.matrix.build_mask([v for term in self.terms for v in term.variables])

    def mark_interacting(self, variables: np.ndarray) -> np.ndarray:
        """Return the mask `variables`, with every variable that shares a term with one of them."""
        shared = [v for term in self.terms if term.reads_any(variables) for v in term.variables]
        return variables | self.matrix.build_mask(shared)

    def sum_terms(self, selected: Sequence[bool] | np.ndarray) -> np.ndarray:
        """Return the weighted sum of the `selected` terms."""
        return (self.weights * np.asarray(selected, bool)) @ self._design

    def sum_terms_with_swap(
        self, selected: Sequence[bool] | np.ndarray, variable: int, order: np.ndarray
    ) -> np.ndarray:
        """Return `sum_terms(selected)`, with `variable` taken from the steps `order`."""

        def read_column(function: int, lag: int) -> np.ndarray:
            column = self.matrix.get_column(function, lag)
            return column[order] if self.matrix.owner[function] == variable else column

        parts = (
            self.weights[index] * self.terms[index].evaluate_column(read_column)
            for index in np.flatnonzero(selected)
        )
        return sum(parts, np.zeros(len(order)))

    def compute_unique_part(self, selected: Sequence[bool] | np.ndarray) -> np.ndarray:
        """Return what the `selected` terms explain that the other terms cannot."""
        indices = np.flatnonzero(selected)
        scaled = np.linalg.lstsq(self._inverse[np.ix_(indices, indices)], self.weights[indices])[0]
        return (self._inverse[:, indices] @ scaled) @ self._design

    def residualize(self, columns: np.ndarray) -> np.ndarray:
        """Return centred `columns`, whose last axis is the step, less their fits on the terms."""
        return columns - (columns @ self._design.T) @ self._inverse @ self._design

    def compute_term_z_score(self, term: Term) -> float:
        """Return the z score over clusters that `term` would have if added."""
        column = self.residualize(term.column)
        return compute_z_score(column, self.residual, self.matrix.cluster_starts)

    def compute_partial_z_scores(self, columns: np.ndarray) -> np.ndarray:
        """Return the classical z score that each of the centred `columns` would have if added."""
        # A screen needs only the precision of float32, in which it is several times as fast.
        overlap = (columns @ self._design.T.astype(np.float32)).astype(float)
        norms = np.einsum("cr,cr->c", columns, columns)
        unique = norms - np.einsum("ct,ct->c", overlap @ self._inverse, overlap)
        noise = self.residual.var() * np.maximum(unique, np.sqrt(EXACT_FIT) * norms + 1e-300)
        return np.abs(columns @ self.residual.astype(np.float32)) / np.sqrt(noise + 1e-300)

    def select_terms(self, selected: Sequence[bool] | np.ndarray) -> Self:
        """Return the fit on only the `selected` terms."""
        reduced = copy(self)
        reduced._keep_terms(np.asarray(selected, bool))
        return reduced

    def _keep_terms(self, kept: np.ndarray) -> None:
        if not kept.all():
            self.terms = [term for term, is_kept in zip(self.terms, kept, strict=True) if is_kept]
            self._design, self._gram = self._design[kept], self._gram[np.ix_(kept, kept)]
            self._solve_weights()

    def admit_terms(self, candidates: Sequence[Term]) -> bool:
        """Add the candidates that pass their test, the largest gain first. True if any did."""
        if not candidates:
            return False
        row_count, columns = len(self.target), np.array([term.column for term in candidates])
        overlap = columns @ self._design.T
        unique = columns - overlap @ self._inverse @ self._design
        # Gram-Schmidt on the cross products, so that ranking needs no pass over the rows.
        residual, gram, products = self.residual, unique @ unique.T, unique @ self.residual
        combinations, is_open = np.eye(len(candidates)), np.ones(len(candidates), bool)
        thresholds = np.array([term.threshold for term in candidates])
        admitted: list[int] = []
        failed: dict[frozenset[Input], Term] = {}
        while (is_open := is_open & (np.diag(gram) > 100 * RIDGE * row_count)).any():
            norms = np.diag(gram)
            gains = np.divide(products**2, norms, out=np.zeros(len(norms)), where=is_open)
            noise = max(residual @ residual - gains.max(), 0.0) / row_count
            floor = np.maximum(thresholds**2 * noise, EXACT_FIT * self.variance * row_count)
            if not (gains > floor).any():
                break
            best = int(np.argmax(gains * (gains > floor)))
            is_open[best] = False
            column = unique[best] + combinations[best, admitted] @ unique[admitted]
            if compute_z_score(column, residual, self.matrix.cluster_starts) >= thresholds[best]:
                admitted.append(best)
                slopes = gram[best] / norms[best]
                residual = residual - products[best] / norms[best] * column
                products = products - slopes * products[best]
                combinations = combinations - np.outer(slopes, combinations[best])
                gram = gram - np.outer(slopes, gram[best])
            else:
                failed.setdefault(candidates[best].inputs, candidates[best])
        self.unresolved = self.unresolved | failed
        if admitted:
            new, across = columns[admitted], overlap[admitted]
            self.terms = self.terms + [candidates[index] for index in admitted]
            self._gram = np.block([[self._gram, across.T], [across, new @ new.T]])
            self._design = np.concatenate([self._design, new])
            self._solve_weights()
        return bool(admitted)

    def prune_terms(self) -> None:
        """Remove the terms that fail the classical test given the others, the weakest first."""
        kept, weights = np.ones(len(self.terms), bool), self.weights
        thresholds = np.array([term.threshold for term in self.terms])
        rounding = EXACT_FIT * self.variance * len(self.target)
        floors = np.maximum(self.residual.var() * thresholds**2, rounding)
        # A removal is a rank-one update of the inverse. Applying the updates only to the diagonal
        # and to the next pivot's row is many times as fast when there are thousands of terms.
        diagonal, (rows, slopes) = np.diag(self._inverse), np.zeros((2, *self._inverse.shape))
        for count in range(len(kept)):
            margins, is_tested = np.full(len(kept), np.inf), kept & (thresholds * floors > 0)
            np.divide(weights**2, floors * diagonal, out=margins, where=is_tested)
            weakest = margins.argmin()
            if margins[weakest] >= 1:
                break
            kept[weakest] = False
            rows[count] = self._inverse[weakest] - slopes[:count, weakest] @ rows[:count]
            slopes[count] = rows[count] / diagonal[weakest]
            weights = weights - slopes[count] * weights[weakest]
            diagonal = diagonal - slopes[count] * rows[count]
        self._keep_terms(kept)
