"""A second class of plant models: a dead time and a few Laguerre filters for each response.

They lead straight from the actions to each signal, and have a noise model of their own (Box and
Jenkins). They therefore share no parameter with the ARX equations, which only start their search.
"""

from typing import NamedTuple

import numpy as np
import scipy

from endorl.discovery.config import EXACT_FIT, JACKKNIFE_BLOCK_COUNT
from endorl.discovery.identification.arx import ArxDesign
from endorl.offline.plant_model import PlantModels, PlantStructure, sample_from_jackknife

FILTER_COUNT, LAG_COUNT, ROUND_COUNT = 4, 192, 2
POLES = 1 - 1 / np.geomspace(1.25, 320, 9)
DEAD_TIMES = np.unique(np.r_[:12, np.geomspace(12, 96, 16).round()]).astype(int)


class _Shape(NamedTuple):
    pole: float
    dead_time: int

    def filter_values(self, values: np.ndarray) -> np.ndarray:
        """Return the outputs of the Laguerre filters, with axes (filter, row)."""
        pole, delayed = self.pole, np.pad(values, (self.dead_time + 1, 0))[: len(values)]
        outputs = [scipy.signal.lfilter([np.sqrt(1 - pole**2)], [1, -pole], delayed)]
        while len(outputs) < FILTER_COUNT:
            outputs.append(scipy.signal.lfilter([-pole, 1], [1, -pole], outputs[-1]))
        return np.array(outputs)


def sample_transfer_functions(
    structure: PlantStructure,
    start: PlantModels,
    end_row: int,
    count: int,
    rng: np.random.Generator,
) -> PlantModels:
    """Fit the responses of the states of `structure`, and return `count` draws.

    Args:
        structure: Gives the states, and the series that help to predict each one's noise.
        start: Its first member gives the first estimate of that noise.
        end_row: The rows before this one are fitted.
        count: The number of members. The first is the fit itself.
        rng: Draws the others.
    """
    states, values = list(structure.parents), structure.values.T.astype(float)
    actions = values[: len(start.inputs) - len(states)]
    steps = start.compute_step_responses(len(actions), 4 * LAG_COUNT)
    pulses = np.diff(steps, axis=1, prepend=np.zeros_like(steps[:, :2])).transpose(2, 0, 1)
    outputs = scipy.signal.oaconvolve(pulses, actions[None], axes=-1).sum(axis=1)[
        :, : values.shape[1]
    ]
    polynomials = np.zeros((count, len(states), len(actions) + len(states), LAG_COUNT + 1))
    for _ in range(ROUND_COUNT):
        design = structure.create_design(end_row)
        for state, output in zip(states, outputs, strict=True):
            design.series[state] = values[state] - output
        for index, state in enumerate(states):
            parents = [x.variable for x in structure.parents[state]]
            sources = [state, *(x for x in parents if len(actions) <= x < len(values))]
            reaching = np.flatnonzero(pulses[index].any(axis=1))
            shapes, fits = _fit_state(design, sources, actions[reaching], outputs[index])
            filtered = [x.filter_values(y) for x, y in zip(shapes, actions[reaching], strict=True)]
            outputs[index] = fits[0] @ np.vstack(filtered)
            weights = sample_from_jackknife(fits, count, rng).reshape(count, len(shapes), -1)
            bases = np.array([x.filter_values(np.eye(LAG_COUNT + 1)[0]) for x in shapes])
            # The slowest pole carries the tail that a finite number of lags would cut off.
            pole = max(x.pole for x in shapes)
            responses = np.einsum("maf,afl->mal", weights, bases)
            polynomials[:, index, reaching] = scipy.signal.lfilter([1, -pole], [1], responses)
            polynomials[:, index, len(actions) + index, 1] = pole
    return structure.build_models(polynomials, [*range(len(actions)), *states])


def _fit_state(
    design: ArxDesign, sources: list[int], actions: np.ndarray, output: np.ndarray
) -> tuple[list[_Shape], np.ndarray]:
    """Take one Gauss-Newton step on the prediction error of the state `sources[0]`.

    Args:
        design: Holds each state's noise: its values less its present response to the actions.
        sources: The series that predict this state's noise.
        actions: The actions that reach it, with axes (action, row).
        output: Its present response to them.

    Returns:
        Each action's shape, and the filters' weights with the fits of `LinearModel.polynomials`.
    """
    noise_model, rows = design.fit_target(sources[0], sources), design.matrix.steps + 1
    whitening = np.append(1, -(noise_model.weights @ design.kernels)[0, 1:])
    inputs, whitened = (scipy.signal.lfilter(whitening, [1], x) for x in (actions, output))
    target = design.compute_residual(noise_model) + whitened[rows]
    columns = [np.ones((1, len(rows))), *(design.get_columns(x)[1:] for x in sources)]
    # Until its own turn, an action enters through the lags of an ARX model.
    free = [design.get_columns(design.add_series(x))[1:] for x in inputs]
    shapes: list[_Shape] = []
    for index, values in enumerate(inputs):
        shapes.append(_select_shape(values, rows, np.vstack(columns + free[index + 1 :]), target))
        columns.append(shapes[-1].filter_values(values)[:, rows])
    stacked = np.vstack([*columns, target])
    blocks = np.array_split(stacked, JACKKNIFE_BLOCK_COUNT, axis=1)
    grams = np.array([0 * stacked[:, :1] @ stacked[:, :1].T, *(x @ x.T for x in blocks)])
    grams = grams.sum(axis=0) - grams + EXACT_FIT * len(rows) * np.eye(len(stacked))
    fits = np.linalg.solve(grams[:, :-1, :-1], grams[:, :-1, -1:])[..., 0]
    return shapes, fits[:, -FILTER_COUNT * len(shapes) :]


def _select_shape(
    values: np.ndarray, rows: np.ndarray, nuisance: np.ndarray, target: np.ndarray
) -> _Shape:
    """Return the shape of the response to `values` that best adds to `nuisance` in a fit."""
    gram = nuisance @ nuisance.T
    gram += EXACT_FIT * np.diag(gram.diagonal() + len(rows))
    factor = np.linalg.cholesky(gram)
    basis = scipy.linalg.solve_triangular(factor, nuisance, lower=True)
    residual, scores = target - basis @ target @ basis, {}
    for pole in POLES:
        filtered = np.pad(_Shape(pole, 0).filter_values(values), ((0, 0), (DEAD_TIMES[-1], 0)))
        columns = filtered[:, DEAD_TIMES[-1] + rows - DEAD_TIMES[:, None]].swapaxes(0, 1).copy()
        overlap = (columns.reshape(-1, len(rows)) @ basis.T).reshape(len(columns), FILTER_COUNT, -1)
        unique = columns @ columns.mT - overlap @ overlap.mT
        products = (columns @ residual)[..., None]
        weights = np.linalg.solve(unique + EXACT_FIT * len(rows) * np.eye(FILTER_COUNT), products)
        explained = np.sum(weights * products, axis=(1, 2))
        scores[_Shape(pole, int(DEAD_TIMES[explained.argmax()]))] = explained.max()
    return max(scores, key=scores.__getitem__)
