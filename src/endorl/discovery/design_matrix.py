"""Transitions expanded in a spline basis, free of units and offsets."""

from collections.abc import Iterable, Sequence
from copy import copy
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from endorl.discovery.config import CLUSTER_COUNT, KNOT_QUANTILES, MAX_CATEGORIES
from endorl.discovery.transitions import Transitions

NEXT = -1
"""The lag of a signal's value after the step."""
BLOCK_SIZE = 256
"""Functions or steps that are processed at once, which bounds the size of temporary arrays."""


class Input(NamedTuple):
    """A variable's value `lag` steps before a transition."""

    variable: int
    lag: int


def centre_rows(values: np.ndarray) -> np.ndarray:
    """Return `values` less their mean along the last axis."""
    return values - values.mean(axis=-1, keepdims=True)


def split_into_blocks(indices: np.ndarray) -> list[np.ndarray]:
    """Return `indices` in consecutive blocks of at most `BLOCK_SIZE`."""
    return [indices[start : start + BLOCK_SIZE] for start in range(0, len(indices), BLOCK_SIZE)]


class DesignMatrix:
    """Basis functions of every variable at every row, and the steps that a regression uses.

    The variables are the signals, then the entries of the action.

    Attributes:
        values: The variables, with axes (variable, row).
        basis: Standardised functions of one variable each, with axes (function, row).
        owner: The variable of each function.
        linear: The functions that are a quantity's own value, or a category's indicator.
        action_functions: The linear functions of the actions.
        steps: The rows at which the selected transitions start.
        start_rows: For each step, the first row of its sequence.
        age: For each step, the number of earlier rows in its sequence.
        has_peers: Marks the steps that several other episodes also have, at the same age.
    """

    def __init__(self, transitions: Transitions, category_counts: Sequence[int]) -> None:
        self.transitions = transitions
        self.signal_count = transitions.obs.shape[1]
        self.category_counts = np.array(category_counts)
        self.variable_count = len(category_counts)
        self.is_action = np.arange(self.variable_count) >= self.signal_count
        self.values = np.hstack([transitions.obs, transitions.action], dtype=np.float32).T.copy()

        # Filled in place, since concatenating would hold the largest array twice.
        sizes = np.where(self.category_counts, MAX_CATEGORIES + 2, len(KNOT_QUANTILES) + 3)
        basis = np.empty((sizes.sum(), self.values.shape[1]), np.float32)
        owners: list[int] = []
        is_linear: list[bool] = []
        for variable in range(self.variable_count):
            functions, linear_count = self._expand_variable(variable)
            basis[len(owners) : len(owners) + len(functions)] = functions
            owners += [variable] * len(functions)
            is_linear += [index < linear_count for index in range(len(functions))]
        self.basis, self.owner = basis[: len(owners)], np.array(owners, int)
        self.varies, self.is_linear = self.build_mask(owners), np.array(is_linear, bool)
        self.linear = np.flatnonzero(self.is_linear)
        self.action_functions = self.get_linear_functions(self.is_action)

        rows = np.arange(len(transitions.first))
        self._sequence_start = np.maximum.accumulate(rows * transitions.first)
        self._has_next = np.append(~transitions.first[1:], False)
        self._set_steps(rows[transitions.is_step & (self._has_next | transitions.terminated)])

    def _set_steps(self, steps: np.ndarray) -> None:
        self.__dict__.pop("peers", None)
        self.steps, self.step_count = steps, len(steps)
        self.start_rows = self._sequence_start[steps]
        self.age = steps - self.start_rows
        self.from_episode_start = ~self.transitions.after_gap[self.start_rows]
        self.has_next = self._has_next[steps]
        self.reward = self.transitions.reward[steps].astype(float)
        self.terminated = self.transitions.terminated[steps]
        self.cluster_starts = np.unique(np.arange(CLUSTER_COUNT) * len(steps) // CLUSTER_COUNT)
        # Steps whose episode's clock is unknown share the last bin, which is never used.
        self._clock = np.where(self.from_episode_start, self.age, self.age.max(initial=0) + 1)
        self._peer_count = (np.bincount(self._clock)[self._clock] - 1) * self.from_episode_start
        self.has_peers = self._peer_count > 1

    def select_steps(self, selected: np.ndarray) -> Self:
        """Return a view with only the `selected` steps. The other rows remain as their past."""
        if selected.all():
            return self
        view = copy(self)
        view._set_steps(self.steps[selected])
        return view

    def build_mask(self, variables: Sequence[int] | int) -> np.ndarray:
        """Return a mask over all variables that marks the indices `variables`."""
        return np.isin(np.arange(self.variable_count), variables)

    def get_rows(self, lag: int) -> np.ndarray:
        """Return the row `lag` steps before each step, or the nearest one in its sequence."""
        if lag == NEXT:
            return self.steps + self.has_next
        return self.steps - np.minimum(lag, self.age) if lag else self.steps

    def get_column(self, function: int, lag: int = 0) -> np.ndarray:
        """Return one basis function's value at each step."""
        return self.basis[function].take(self.get_rows(lag))

    def get_columns(self, functions: np.ndarray, lag: int = 0) -> np.ndarray:
        """Return several basis functions' values, with axes (function, step)."""
        return self.basis[functions].take(self.get_rows(lag), axis=1)

    def get_centred_columns(self, functions: np.ndarray) -> np.ndarray:
        """Return `get_columns(functions)` in float64, centred over the steps."""
        return centre_rows(self.get_columns(functions).astype(float))

    def get_linear_functions(self, variables: int | np.ndarray) -> np.ndarray:
        """Return the linear functions of one variable, or of those that a mask marks."""
        owners = self.owner[self.linear]
        return self.linear[variables[owners] if np.ndim(variables) else owners == variables]  # type: ignore[index]

    def get_linear_columns(self, inputs: Iterable[Input]) -> np.ndarray:
        """Return the linear functions of `inputs`, with axes (function, step)."""
        columns = [self.get_columns(self.get_linear_functions(v), lag) for v, lag in inputs]
        return np.concatenate([np.zeros((0, self.step_count), np.float32), *columns])

    def get_bounded_columns(self, functions: np.ndarray) -> np.ndarray:
        """Return the tanh of `get_columns(functions)`, so that no few steps carry a test."""
        return np.tanh(self.get_columns(functions))

    def get_observation_pairs(
        self, selected: np.ndarray | slice = np.s_[:]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the observations before and after each of the `selected` steps."""
        obs = self.transitions.obs
        return obs[self.steps[selected]], obs[self.get_rows(NEXT)[selected]]

    def evaluate_on_transitions(self, model: Any) -> np.ndarray:
        """Return `model` of the observations before and after each step."""
        blocks = split_into_blocks(np.arange(self.step_count))
        return np.concatenate([model(*self.get_observation_pairs(block)) for block in blocks])

    def scatter_steps(self, per_step: np.ndarray, lag: int = 0) -> np.ndarray:
        """Return `per_step` with its last axis over all rows, for a product with `basis`."""
        per_row = np.zeros((*per_step.shape[:-1], self.basis.shape[1]), np.float32)
        per_row[..., self.get_rows(lag)] = per_step
        return per_row

    def subtract_clock(self, column: np.ndarray) -> np.ndarray:
        """Return `column` less its mean over the steps of equal age, wherever there are several."""
        centred = column - column.mean()
        means = np.bincount(self._clock, centred)[self._clock] / (self._peer_count + 1)
        return centred - means * self.has_peers

    @cached_property
    def peers(self) -> np.ndarray:
        """For each step, the index of a step of equal age in another episode, or else its own."""
        order = np.argsort(self._clock, kind="stable")
        starts = np.searchsorted(self._clock[order], self._clock[order])
        peers = np.empty(self.step_count, int)
        shifted = (np.arange(self.step_count) - starts + 1) % (self._peer_count[order] + 1)
        peers[order] = order[starts + shifted]
        return np.where(self.from_episode_start, peers, np.arange(self.step_count))

    def _expand_variable(self, variable: int) -> tuple[np.ndarray, int]:
        """Return the variable's functions, and how many of the first are linear."""
        values, transitions = self.values[variable], self.transitions
        sample = values[transitions.is_step] if self.is_action[variable] else values
        linear, nonlinear = [], []
        if np.ptp(sample) > 0 and self.category_counts[variable]:
            codes, counts = np.unique(sample, return_counts=True)
            frequent = codes[np.argsort(-counts, kind="stable")[:MAX_CATEGORIES]]
            linear = [values == code for code in frequent[: 1 if len(codes) == 2 else None]]
            if self.is_action[variable] and len(codes) > 2:
                # The choices of an action are often the levels of one quantity.
                linear.insert(0, values)
        elif np.ptp(sample) > 0:
            mean, std = sample.mean(dtype=float), sample.std(dtype=float)
            linear = [((values - mean) / std).astype(np.float32)]
            nonlinear = _compute_spline(linear[0], ((sample - mean) / std).astype(np.float32))
        if not self.is_action[variable] and np.ptp(transitions.is_coded[:, variable] * 1):
            linear.append(transitions.is_coded[:, variable])
        functions = [x for x in [*linear, *nonlinear] if x.min() < x.max()]
        stacked = centre_rows(np.array(functions, np.float32).reshape(-1, len(values)))
        return stacked / stacked.std(axis=1, keepdims=True), len(linear)


def _compute_spline(values: np.ndarray, sample: np.ndarray) -> list[np.ndarray]:
    """Return the square, a ramp in each tail, and a hat function at each inner knot."""
    ordered = np.sort(sample)
    if np.count_nonzero(np.diff(ordered)) < 2:
        return []
    knots = np.unique(ordered[(np.array(KNOT_QUANTILES) * len(ordered)).astype(int)])
    hats = [
        np.minimum((values - left) / (peak - left), (right - values) / (right - peak))
        for left, peak, right in zip(knots, knots[1:], knots[2:], strict=False)
    ]
    ramps = [knots[0] - values, values - knots[-1]]
    return [values**2, *(np.maximum(function, 0) for function in [*ramps, *hats])]
