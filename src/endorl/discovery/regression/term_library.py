"""The terms that a model may have, and the z score that each kind of term needs.

Each threshold is Bonferroni's for the number of candidates of that kind, which accounts for the
selection.
"""

from dataclasses import dataclass, replace

import numpy as np

from endorl.discovery.config import SHORTLIST_SIZE
from endorl.discovery.design_matrix import DesignMatrix, Input
from endorl.discovery.regression.contrasts import find_contrasts
from endorl.discovery.regression.screening import LagScreen
from endorl.discovery.regression.significance import compute_z_threshold
from endorl.discovery.regression.stepwise import ReadColumn, Term


@dataclass(frozen=True)
class SearchSpace:
    """Masks over the variables, which say how each may enter a model."""

    current: np.ndarray
    """By its value at the step."""
    lagged: np.ndarray
    """By an earlier value."""
    successors: np.ndarray
    """By its value after the step."""
    modifiers: np.ndarray
    """In a product with any candidate, even if it has no effect of its own."""
    has_products: bool = True

    def restrict_to(self, variables: np.ndarray) -> SearchSpace:
        """Return the space without the variables that the mask `variables` leaves out."""
        names = ("current", "lagged", "successors", "modifiers")
        return replace(self, **{name: getattr(self, name) & variables for name in names})


class TermLibrary:
    """What all searches on one design matrix, or on views of it, share.

    Args:
        matrix: The design matrix.
        significance: The probability that a search admits any term without an effect.
    """

    def __init__(self, matrix: DesignMatrix, significance: float) -> None:
        self.lag_screen, self.contrasts = LagScreen(matrix), find_contrasts(matrix)
        # Linear terms get a third of the level, and so do lags and all other terms.
        level = self.family_significance = significance / 3
        self.linear_z = compute_z_threshold(level, len(matrix.linear))
        self.nonlinear_z = compute_z_threshold(level, len(matrix.basis) * SHORTLIST_SIZE)
        lag_count = 2 * len(self.lag_screen.functions) * self.lag_screen.max_lag
        self.lag_z = max(self.linear_z, compute_z_threshold(level, lag_count))

    def build_term(
        self, matrix: DesignMatrix, function: int, lag: int = 0, factor: Term | None = None
    ) -> Term:
        """Return one basis function at `lag` as a term, times `factor` if there is one."""
        inputs = frozenset([Input(int(matrix.owner[function]), lag)])
        if factor is None:
            is_linear = bool(matrix.is_linear[function])
            z = self.lag_z if lag > 0 else self.linear_z if is_linear else self.nonlinear_z
            return Term(inputs, lambda read: read(function, lag), matrix, z, is_linear=is_linear)

        def multiply_columns(read: ReadColumn) -> np.ndarray:
            column = factor.column if read == matrix.get_column else factor.evaluate_column(read)
            return read(function, lag) * column

        threshold = max(self.nonlinear_z, self.lag_z if lag > 0 else 0)
        return Term(inputs | factor.inputs, multiply_columns, matrix, threshold)

    def build_linear_terms(
        self, matrix: DesignMatrix, variables: int | np.ndarray, lag: int = 0
    ) -> list[Term]:
        """Return the linear terms of one variable, or of those that a mask marks."""
        return [self.build_term(matrix, f, lag) for f in matrix.get_linear_functions(variables)]
