"""One linear model of several signals, fitted once on all steps and once without each block."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
import scipy

from endorl.discovery.config import DENSE_LAG_COUNT, EXACT_FIT, JACKKNIFE_BLOCK_COUNT
from endorl.discovery.design_matrix import NEXT, Input
from endorl.discovery.identification.arx import ArxDesign


class _ColumnGroup(NamedTuple):
    source: int
    kernels: np.ndarray
    columns: np.ndarray


@dataclass(frozen=True, eq=False)
class LinearModel:
    """ARX equations of the standardised `states`, in terms of the `variables`."""

    states: list[int]
    variables: list[int]
    """The states, then the inputs."""
    polynomials: np.ndarray
    """With axes (fit, state, variable, lag). Fit 0 has all steps, and fit b + 1 lacks block b."""
    intercepts: np.ndarray
    """With axes (fit, state)."""
    start_rows: np.ndarray
    """The first row that each block predicts."""

    @classmethod
    def from_parents(cls, design: ArxDesign, parents: dict[int, list[Input]]) -> Self:
        """Fit each key of `parents` on its own history and on those of its values.

        A parent with a lag gets a weight for each row near that lag, to resolve a long dead time.
        One with the lag `NEXT` is also read in the row that is predicted.
        """
        states, step_count = list(parents), design.matrix.step_count
        sources = (x.variable for row in parents.values() for x in row)
        variables = list(dict.fromkeys([*states, *sources]))
        bounds = np.linspace(0, step_count, JACKKNIFE_BLOCK_COUNT + 1).astype(int)
        shape = len(bounds), len(states), len(variables), design.kernels.shape[1]
        polynomials, intercepts = np.zeros(shape), np.zeros(shape[:2])
        rows = design.matrix.steps + 1
        for index, state in enumerate(states):
            groups = _build_column_groups(design, state, parents[state])
            columns = [design.series[state][rows][None], *(x.columns for x in groups)]
            stacked = np.concatenate([*columns, np.ones((1, step_count))], dtype=float)
            grams = np.array([(x := stacked[:, a:b]) @ x.T for a, b in pairwise(bounds)])
            grams = grams.sum(axis=0) - np.concatenate([0 * grams[:1], grams])
            grams += EXACT_FIT * step_count * np.eye(len(stacked))
            weights = np.linalg.solve(grams[:, 1:, 1:], grams[:, 1:, :1])[..., 0]
            *parts, constant = np.split(
                weights, np.cumsum([len(x.kernels) for x in groups]), axis=1
            )
            intercepts[:, index] = constant[:, 0]
            for (source, kernels, group_columns), part in zip(groups, parts, strict=True):
                polynomials[:, index, variables.index(source)] += part @ kernels
                # The columns are centred, and the series are not.
                history = design.series[source][rows[0] - np.arange(shape[-1])]
                intercepts[:, index] += part @ (group_columns[:, 0] - kernels @ history)
        polynomials = np.trim_zeros(polynomials, "b", axis=-1)
        return cls(states, variables, polynomials, intercepts, rows[bounds[:-1]])

    def _get_forcing(self, sources: list[int], fits: slice) -> np.ndarray:
        """Return what a unit pulse in each source adds to each equation, as `polynomials` does."""
        forcing = self.polynomials[fits][:, :, [self.variables.index(x) for x in sources]]
        for column, source in enumerate(sources):
            if source in self.states:
                forcing[:, :, column] = 0
                forcing[:, self.states.index(source), column, 0] = 1
        return forcing

    def _list_pinned(self, sources: list[int]) -> list[tuple[int, int]]:
        return [
            (self.states.index(x), column) for column, x in enumerate(sources) if x in self.states
        ]

    def compute_gains(self, sources: list[int]) -> np.ndarray:
        """Return the steady-state gains, with axes (fit, state, source)."""
        sums = self.polynomials[:, :, : len(self.states)].sum(axis=-1)
        forcing = self._get_forcing(sources, np.s_[:]).sum(axis=-1)
        return _solve_equations(sums, forcing, self._list_pinned(sources))

    def simulate_steps(self, sources: list[int], horizon: int, fits: slice) -> np.ndarray:
        """Return the step responses, with axes (fit, state, source, row since the step)."""
        forcing, pinned = self._get_forcing(sources, fits), self._list_pinned(sources)
        return _filter_forcing(self.polynomials[fits], forcing, horizon, pinned).cumsum(axis=-1)

    def simulate_errors(self, design: ArxDesign, simulated: list[int], horizon: int) -> np.ndarray:
        """Return the errors of simulating each held-out block, with axes (block, state, row).

        Args:
            design: The series that the model was fitted to.
            simulated: The states to simulate. The other variables take their logged values.
            horizon: The rows to simulate, from the start of each block.
        """
        indices = [self.states.index(x) for x in simulated]
        polynomials = self.polynomials[1:, indices]
        rows = self.start_rows[:, None] + np.arange(1 - polynomials.shape[-1], horizon)
        windows = np.stack([design.series[x][rows] for x in self.variables], axis=1, dtype=float)
        predictions = scipy.signal.fftconvolve(windows[:, None], polynomials, "valid", axes=-1)
        residuals = windows[:, indices, -horizon:] - predictions.sum(axis=2)
        residuals -= self.intercepts[1:, indices, None]
        return _filter_forcing(polynomials[:, :, indices], residuals[:, :, None], horizon)[:, :, 0]


def _build_column_groups(design: ArxDesign, state: int, parents: list[Input]) -> list[_ColumnGroup]:
    sources = [state, *dict.fromkeys(x.variable for x in parents)]
    width, length = _select_width(design, state, sources), design.kernels.shape[1]
    spans = {x: np.s_[int(Input(x, NEXT) not in parents) : width] for x in sources}
    groups = [
        _ColumnGroup(x, design.kernels[s], design.get_columns(x)[s]) for x, s in spans.items()
    ]
    for source, lag in (x for x in parents if DENSE_LAG_COUNT // 2 < x.lag < length):
        lags = np.arange(lag - DENSE_LAG_COUNT // 2, min(lag + 2 * DENSE_LAG_COUNT, length))
        lags = lags[lags > DENSE_LAG_COUNT]
        columns = design.series[source][design.matrix.steps + 1 - lags[:, None]]
        groups.append(_ColumnGroup(source, np.eye(length)[lags], columns))
    return groups


def _select_width(design: ArxDesign, state: int, sources: list[int]) -> int:
    """Return how many of each source's columns to use, by Akaike's criterion."""
    count, step_count = len(design.kernels), design.matrix.step_count
    # Ordered by lag, each width is a leading block of one Cholesky factor.
    order = np.arange(len(sources) * count).reshape(-1, count)[:, 1:].T.ravel()
    gram = design.get_gram(sources, sources)
    factor = np.linalg.cholesky(
        gram[np.ix_(order, order)] + EXACT_FIT * step_count * np.eye(len(order))
    )
    explained = np.cumsum(scipy.linalg.solve_triangular(factor, gram[order, 0], lower=True) ** 2)
    errors = np.maximum(gram[0, 0] - explained[len(sources) - 1 :: len(sources)], EXACT_FIT)
    criterion = step_count * np.log(errors) + 2 * len(sources) * np.arange(len(errors))
    # The weights that the criterion leaves out are small, but they add up in the gain.
    return min(max(int(criterion.argmin()) + 4, DENSE_LAG_COUNT // 2), count)


def _solve_equations(
    weights: np.ndarray, forcing: np.ndarray, pinned: Sequence[tuple[int, int]]
) -> np.ndarray:
    """Solve x = `weights` x + `forcing`, whose last axes are (state, case).

    In each (state, case) of `pinned`, that state is set from outside: its own equation is cut.
    """
    solutions = np.linalg.solve(np.eye(weights.shape[-1]) - weights, forcing)
    for state, case in pinned:
        solutions[..., case] /= solutions[..., [state], case]
    return solutions


def _filter_forcing(
    polynomials: np.ndarray,
    forcing: np.ndarray,
    horizon: int,
    pinned: Sequence[tuple[int, int]] = (),
) -> np.ndarray:
    """Solve x = A x + forcing for each fit by FFT. `forcing` has axes (fit, state, case, row)."""
    count, length = polynomials.shape[1], scipy.fft.next_fast_len(2 * horizon, real=True)
    # The damping keeps a response that has not decayed from wrapping around.
    damping = EXACT_FIT ** (np.arange(horizon) / length)

    def transform_damped(values: np.ndarray) -> np.ndarray:
        damped = values[..., :horizon] * damping[: values.shape[-1]]
        return np.moveaxis(scipy.fft.rfft(damped, length), -1, 0)

    solutions = [
        _solve_equations(transform_damped(own[:, :count]), transform_damped(inputs), pinned)
        for own, inputs in zip(polynomials, forcing, strict=True)
    ]
    spectra = np.array(solutions).transpose(0, 2, 3, 1)
    return scipy.fft.irfft(spectra, length)[..., :horizon] / damping
