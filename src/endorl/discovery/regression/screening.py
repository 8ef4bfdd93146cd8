"""Approximate z scores for many candidate terms at once, by matrix products and by FFT."""

from functools import cached_property

import numpy as np
import scipy

from endorl.discovery.design_matrix import DesignMatrix, centre_rows, split_into_blocks


def normalize_rows(values: np.ndarray) -> np.ndarray:
    """Return `values` as float32, centred and with unit norm along the last axis."""
    centred = centre_rows(values)
    norms = np.sqrt(np.einsum("...i,...i->...", centred, centred))[..., None]
    return (centred / np.where(norms > 0, norms, 1)).astype(np.float32)


def screen_functions(
    matrix: DesignMatrix, responses: np.ndarray, functions: np.ndarray, lag: int = 0
) -> np.ndarray:
    """Return the magnitude of the z score of each response against each basis function.

    Args:
        matrix: The design matrix.
        responses: Normalised rows, with axes (response, step).
        functions: Indices into `matrix.basis`.
        lag: The lag at which the functions are read.
    """
    if lag > 0 or 2 * len(functions) < len(matrix.basis):
        return np.abs(responses @ matrix.get_columns(functions, lag).T)
    # Reading the whole basis in place is cheaper than copying most of it.
    return np.abs(matrix.scatter_steps(responses, lag) @ matrix.basis.T)[:, functions]


def select_strongest_variables(
    matrix: DesignMatrix, responses: np.ndarray, variables: np.ndarray, count: int, lag: int = 0
) -> np.ndarray:
    """Mark the `count` of `variables` with the basis functions that correlate most with a response.

    Args:
        matrix: The design matrix.
        responses: Rows with axes (response, step).
        variables: A mask of the candidates, which is returned if it marks at most `count`.
        count: The number of variables to select.
        lag: The lag at which the functions are read.
    """
    if variables.sum() <= count:
        return variables
    functions = np.flatnonzero(variables[matrix.owner])
    z = screen_functions(matrix, normalize_rows(responses), functions, lag).max(axis=0)
    scores = np.full(matrix.variable_count, -1.0)
    np.maximum.at(scores, matrix.owner[functions], z)
    return variables & matrix.build_mask(np.argsort(-scores, kind="stable")[:count].tolist())


class LagScreen:
    """Cross-correlations with every variable's value and square, at every lag of a sequence.

    Pairs of rows from different sequences are not masked. They are independent, so they only add
    noise to a screen whose peaks are then tested exactly.
    """

    def __init__(self, matrix: DesignMatrix) -> None:
        self._matrix = matrix
        row_count = matrix.basis.shape[1]
        self.max_lag = int(min(matrix.age.max(initial=0), row_count // 4))
        self._length = scipy.fft.next_fast_len(row_count + self.max_lag, real=True)
        is_square = np.roll(matrix.is_linear, 1) & ~matrix.is_linear
        self.functions = np.flatnonzero(matrix.is_linear | is_square)

    @cached_property
    def _spectra(self) -> np.ndarray:
        """Of each function and of its innovations, with axes (2, function, frequency)."""
        spectra = np.empty((2, len(self.functions), self._length // 2 + 1), np.complex64)
        for block in split_into_blocks(np.arange(len(self.functions))):
            values = self._matrix.basis[self.functions[block]]
            # A slow series has a broad peak, most of which its current value already explains.
            slopes = np.einsum("fr,fr->f", values[:, 1:], values[:, :-1]) / values.shape[1]
            innovations = values - slopes[:, None] * np.roll(values, 1, axis=1)
            innovations[:, self._matrix.transitions.first] = 0
            innovations /= innovations.std(axis=1, keepdims=True) + 1e-30
            spectra[:, block] = scipy.fft.rfft(np.stack([values, innovations]), self._length).conj()
        return spectra

    def find_peaks(
        self, matrix: DesignMatrix, response: np.ndarray, variables: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the function, the lag and the z score of each cross-correlation's peak.

        Args:
            matrix: A view of this screen's design matrix.
            response: One normalised value for each step of that view.
            variables: A mask of the variables to screen.
        """
        selected = variables[matrix.owner[self.functions]] & (self.max_lag > 0)
        if not selected.any():
            return np.zeros(0, int), np.zeros(0, int), np.zeros(0)
        spectrum = scipy.fft.rfft(matrix.scatter_steps(response), self._length)
        lags, scores = [], []
        for block in split_into_blocks(np.flatnonzero(selected)):
            correlations = scipy.fft.irfft(self._spectra[:, block] * spectrum, self._length)
            z = np.abs(correlations[..., 1 : self.max_lag + 1])
            lags.append(z.argmax(axis=-1) + 1)
            scores.append(z.max(axis=-1))
        functions = np.tile(self.functions[selected], 2)
        return functions, np.hstack(lags).ravel(), np.hstack(scores).ravel()
