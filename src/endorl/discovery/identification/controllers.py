"""What each action's controller reads, and what moves the action apart from the plant.

Only that part, its excitation, shows the action's effects. It serves as an instrument.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from endorl.discovery.config import (
    DENSE_LAG_COUNT,
    MIN_INDEPENDENT_VALUES,
    MIN_UNIQUE_VARIANCE,
    DiscoveryConfig,
)
from endorl.discovery.design_matrix import NEXT
from endorl.discovery.identification.arx import ArxDesign, ArxFit
from endorl.discovery.identification.log_columns import LogColumns
from endorl.discovery.regression.significance import compute_z_threshold, count_effective_events
from endorl.discovery.result import Excitation

MAX_SPARSE_FRACTION = 1 / 8
"""Moves in fewer of the rows are deliberate. White noise counts as moves in a third of them."""
MAX_TRACKING_ERROR = 1.5
"""Of a signal's variance. A constant set point leaves all of it, and may add an offset."""


class Controller(NamedTuple):
    """The identified law of one action."""

    excitation: Excitation
    instrument: int | None = None
    """The series in the `ArxDesign` that stands for the excitation, if there is enough of it."""
    inputs: tuple[int, ...] = ()
    """The variables that it reads, the strongest first."""

    @property
    def is_designed(self) -> bool:
        """Its excitation is not only the failure of a linear law, as at limits and mode changes."""
        sources = {*self.excitation.sources}
        return "set point" in sources or not sources & {"saturation", "manual"}


def identify_controller(
    design: ArxDesign, columns: LogColumns, action: int, config: DiscoveryConfig
) -> Controller:
    """Regress the variable `action` on the signals, without the set points and then with them."""
    matrix, name = design.matrix, columns.names[action]
    changes = np.diff(design.get_columns(action)[:2].astype(float), axis=0)[0]
    if not changes.any():
        return Controller(Excitation(name, 0.0, 0))
    threshold = compute_z_threshold(config.significance / 3, matrix.variable_count)
    variables = np.flatnonzero(matrix.varies).tolist()
    # A signal that changes in every row cannot set an action that holds, such as a set point. If
    # the two are related within a row, the signal follows the action.
    concurrent = {x for x in variables if columns.is_held(x) or not columns.is_held(action)}
    own = design.fit_target(action, [action], concurrent - {action})
    law, tests, _ = design.select_sources(own, variables, threshold)
    strengths = {x: test.strength for x, test in zip(law.sources[1:], tests[1:], strict=True)}
    # A deterministic series helps to predict any other one, by a part of a tiny residual.
    explained = own.variance - law.variance
    if law.variance > MIN_UNIQUE_VARIANCE * own.variance and (
        explained < config.min_effect**2 * np.mean(changes**2)
    ):
        moves = min(int((changes != 0).sum()), _count_frequencies(design.get_columns(action)[0]))
        excitation = Excitation(name, 1.0, moves, ("open loop",))
        return Controller(excitation, None if excitation.deficiency else action)
    inputs = _select_inputs(law, strengths, config.min_effect**2 * own.variance)
    setpoints = [x for x in strengths if x in columns.setpoints]
    feedback = law
    if setpoints:
        others = [x for x in variables if x not in columns.setpoints]
        feedback, _, _ = design.select_sources(own, others, threshold)
    residual = design.compute_residual(feedback)
    excitation = Excitation(
        name,
        round(min(float(feedback.variance / own.variance), 1.0), 4),
        max(1, round(count_effective_events(residual))),
        reads=tuple(columns.names[x] for x in inputs),
    )
    likely = [
        x
        for x in _find_likely_setpoints(columns, inputs)
        if x in inputs or excitation.is_closed_loop
    ]
    excitation = replace(excitation, likely_setpoints=tuple(columns.names[x] for x in likely))
    sources: tuple[str, ...] = ()
    if law.variance >= MIN_UNIQUE_VARIANCE * own.variance:
        sources = _classify_residual(design, action, design.compute_residual(law))
    change_count = sum(int(np.count_nonzero(np.diff(columns.values[x]))) for x in setpoints)
    is_from_setpoints = law.variance <= (1 - config.min_effect**2) * feedback.variance
    if is_from_setpoints and change_count >= MIN_INDEPENDENT_VALUES:
        moves = max(excitation.moves, change_count)
        excitation = replace(excitation, moves=moves, sources=("set point", *sources))
    elif any(_is_positive_feedback(design, law, x, config.min_effect) for x in inputs):
        excitation = replace(excitation, has_hidden_input=True)
    elif not excitation.is_closed_loop:
        excitation = replace(excitation, sources=sources or ("set point",))
    if excitation.deficiency:
        return Controller(excitation, None, inputs)
    return Controller(excitation, design.add_series(matrix.scatter_steps(residual, NEXT)), inputs)


def discount_dither(controllers: dict[int, Controller], step_count: int) -> dict[int, Controller]:
    """Among several closed loops, read unexplained noise in every row as a reading between rows."""
    if sum(x.excitation.is_closed_loop for x in controllers.values()) < 2:
        return controllers
    return controllers | {
        action: Controller(replace(x.excitation, has_hidden_input=True), None, x.inputs)
        for action, x in controllers.items()
        if x.excitation.sources == ("dither",)
        and x.excitation.moves > MAX_SPARSE_FRACTION * step_count
    }


def _count_frequencies(values: np.ndarray) -> int:
    """Return about how many Fourier coefficients carry the variance. White noise has one a row."""
    amplitudes = np.abs(np.fft.rfft(values))
    return min(len(values), round(2 * np.sum(amplitudes**2) ** 2 / np.sum(amplitudes**4)))


def _select_inputs(
    law: ArxFit, strengths: dict[int, float], min_variance: float
) -> tuple[int, ...]:
    """Leave out the sources that only absorb the error of a linear law."""
    ranked = sorted(strengths, key=lambda x: -strengths[x])
    return tuple(x for x in ranked if x == ranked[0] or strengths[x] * law.variance >= min_variance)


def _classify_residual(design: ArxDesign, action: int, residual: np.ndarray) -> tuple[str, ...]:
    """Name the regimes whose rows hold a quarter of what the law leaves unexplained."""
    values = design.series[action][design.matrix.steps + 1]
    is_saturated = (values == values.min()) | (values == values.max())
    is_manual = (values == design.series[action][design.matrix.steps]) & ~is_saturated
    is_manual |= np.roll(is_manual, -1)
    regimes = {"saturation": is_saturated, "manual": is_manual & ~is_saturated}
    regimes["dither"] = ~is_saturated & ~is_manual
    total = residual @ residual
    return tuple(name for name, rows in regimes.items() if 4 * np.sum(residual[rows] ** 2) >= total)


def _is_positive_feedback(design: ArxDesign, law: ArxFit, signal: int, min_effect: float) -> bool:
    """Return whether the log suggests that the controller drives `signal` away from its target.

    A controller that reads more than the log holds looks dithered. The regression then finds the
    inverse of the controller in place of the plant, and that has the opposite sign.
    """
    if design.matrix.is_action[signal]:
        return False
    others = [x for x in law.sources[1:] if x != signal and not design.matrix.is_action[x]]
    plant = design.fit_target(signal, [signal, law.target, *others])
    # The first rows count most, since the late response of a plant that integrates can diverge.
    weights = np.exp(-np.arange(design.kernels.shape[1]) / DENSE_LAG_COUNT)
    reaction = weights @ design.compute_step_response(law, signal)
    response = weights @ design.compute_step_response(plant, law.target)
    return bool(
        reaction * response > 0 and design.test_sources(plant)[0][1].strength > min_effect**2
    )


def _find_likely_setpoints(columns: LogColumns, inputs: tuple[int, ...]) -> list[int]:
    """Return, for each input of a controller, the smoother signal that it follows most closely."""
    signals, setpoints = columns.values[: columns.signal_count], []
    changes = np.abs(np.diff(signals))
    roughness = np.median(changes, axis=1)
    for measured in (x for x in inputs if x < columns.signal_count):
        errors = np.mean((signals - signals[measured]) ** 2, axis=1)
        errors[2 * roughness >= roughness[measured]] = np.inf
        if errors.min() < MAX_TRACKING_ERROR * signals[measured].var():
            setpoints.append(int(errors.argmin()))
    return [x for x in dict.fromkeys(setpoints) if x not in columns.setpoints]
