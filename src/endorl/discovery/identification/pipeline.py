"""The stages of discovery that are particular to the log of a plant in continuous operation."""

from dataclasses import replace

import numpy as np

from endorl.datasets.dataset import OfflineDataset
from endorl.discovery.config import (
    MAX_JOINT_VARIABLES,
    MIN_HISTORY,
    MIN_PERSISTENCE,
    DiscoveryConfig,
)
from endorl.discovery.design_matrix import DesignMatrix
from endorl.discovery.graph.causal_graph import CausalGraph
from endorl.discovery.identification.arx import ArxDesign, compute_history_length
from endorl.discovery.identification.controllers import (
    Controller,
    discount_dither,
    identify_controller,
)
from endorl.discovery.identification.dynamics import ArxDynamics
from endorl.discovery.identification.log_columns import LogColumns
from endorl.discovery.identification.planning import plan_tests
from endorl.discovery.identification.responses import estimate_responses
from endorl.discovery.identification.results import Trend, round_significant
from endorl.discovery.regression.significance import compute_z_threshold
from endorl.discovery.result import Excitation, Relevance
from endorl.discovery.study_design import InconclusiveReason

TREND_COUNT, TREND_POINT_COUNT = 24, 180


def is_continuous_operation(log: OfflineDataset) -> bool:
    """Return whether `log` is a table with set points or without episodes, and not too wide."""
    roles = {column.role for column in log.notes.columns}
    is_episodic = not roles or bool(roles & {"episode", "terminated", "truncated", "next"})
    is_narrow = len(log.observations.names) <= MAX_JOINT_VARIABLES
    return is_narrow and (bool(log.setpoints) or not is_episodic)


def has_persistent_action(matrix: DesignMatrix) -> bool:
    """Return whether any action changes slowly, as a valve does and a random policy's does not."""
    current, previous = (matrix.get_columns(matrix.action_functions, lag) for lag in (0, 1))
    return bool((np.mean((current - previous) ** 2, axis=1) < 2 * (1 - MIN_PERSISTENCE)).any())


def can_identify(log: OfflineDataset, matrix: DesignMatrix) -> bool:
    """Return whether `log` is of a plant, in sequences that are long enough for ARX models."""
    return is_continuous_operation(log) and compute_history_length(matrix) >= MIN_HISTORY


def identify_controllers(
    design: ArxDesign, columns: LogColumns, config: DiscoveryConfig, *, is_randomized: bool
) -> tuple[list[Excitation], ArxDynamics, dict[int, InconclusiveReason]]:
    """Judge each action on its own.

    Returns:
        Each action's excitation, the learner that uses it, and `StudyDesign.unidentified`.
    """
    actions = range(columns.signal_count, len(columns.names))
    controllers = {x: identify_controller(design, columns, x, config) for x in actions}
    if not is_randomized:
        controllers = discount_dither(controllers, design.matrix.step_count)
    excited = [x for x, controller in controllers.items() if controller.instrument is not None]
    unidentified, setpoints = {}, list(columns.setpoints)
    for action, controller in controllers.items():
        name = columns.names[action]
        if action in excited:
            # As a parent, a set point would stand in for whatever the log lacks of its action.
            for signal in _find_undeclared_setpoints(controller, columns):
                setpoints.append(signal)
                unidentified[signal] = InconclusiveReason(
                    f"It looks like the set point of {name}, and was not tested as a cause.",
                    "--setpoint, if it is one.",
                )
        elif excited and controller.inputs:
            reason = InconclusiveReason(
                f"It moves with {name}, whose effects cannot be told from its controller's.",
                f"Rows in which the set point of {name} changes, or noise is added to it.",
            )
            related = [*controller.inputs, *_find_followers(design, action, config)]
            unidentified |= {x: reason for x in related if x < columns.signal_count}
    excitation = [controller.excitation for controller in controllers.values()]
    return excitation, ArxDynamics(design, controllers, setpoints), unidentified


def _find_undeclared_setpoints(controller: Controller, columns: LogColumns) -> list[int]:
    """Return the likely set points that the controller reads, and that hold in most rows."""
    likely = (
        x for x in controller.inputs if columns.names[x] in controller.excitation.likely_setpoints
    )
    return [x for x in likely if columns.is_held(x)]


def _find_followers(design: ArxDesign, action: int, config: DiscoveryConfig) -> list[int]:
    threshold = compute_z_threshold(config.significance, design.matrix.signal_count)
    signals = np.flatnonzero(design.matrix.varies & ~design.matrix.is_action).tolist()
    return [
        x
        for x in signals
        if design.test_candidates(design.fit_target(x, [x]), [action])[0].z > threshold
    ]


def add_responses(
    relevance: Relevance, graph: CausalGraph, design: ArxDesign, columns: LogColumns
) -> Relevance:
    """Return `relevance` with the responses of the signals that it retains."""
    if not graph.models:
        return relevance
    # What passes through a closed loop cannot be had with its action held.
    unidentified = graph.matrix.build_mask(list(graph.design.unidentified))
    is_open = ~graph.find_descendants(graph.possible, unidentified)[: columns.signal_count]
    is_moved = np.array([bool(x.controllable) for x in relevance.signals])
    is_exogenous = ~graph.endogenous[: columns.signal_count]
    if graph.instrument_tests is not None:
        is_exogenous &= graph.instrument_tests.is_independent[: columns.signal_count]
    # Of any other signal, it is unknown what holding the actions would change.
    targets = is_open & ~relevance.get_verdict_mask("drop") & (is_moved | is_exogenous)
    sources = np.append(is_exogenous, graph.design.excited_actions)
    responses, validations = estimate_responses(graph, design, columns, sources, targets)
    supported = {x.signal for x in validations if x.error < x.naive_error}
    # A feedback loop can make the naive forecast hard to beat, so a clear gain suffices too.
    responses = tuple(x for x in responses if x.target in supported or x.is_gain_significant)
    return replace(relevance, responses=responses, validations=validations)


def add_test_plan(relevance: Relevance, graph: CausalGraph, columns: LogColumns) -> Relevance:
    """Return `relevance` with a test of the actions without a shown effect, or else of all."""
    unsure, count = relevance.get_verdict_mask("unsure"), columns.signal_count
    is_effective, warnings = graph.design.excited_actions.copy(), []
    if graph.instrument_tests is not None:
        is_effective &= graph.instrument_tests.is_moved[count:]
        warnings = [
            f"No signal clearly responds to {x.action}. The log lacks deliberate moves of it: "
            f"about {x.moves:,} are apart from its controller, and its effect may also be too fast "
            "for these rows. The test plan has such moves."
            for x, is_shown in zip(relevance.excitation, is_effective, strict=True)
            if not (is_shown or x.deficiency) and unsure.any()
        ]
    relevance = replace(relevance, notes=relevance.notes.add_warnings(*warnings))
    actions = np.flatnonzero(~is_effective)
    if not len(actions) and (unsure & graph.endogenous[:count]).any() and not graph.design.flaw:
        actions = np.arange(len(is_effective))
    plan = plan_tests(graph, columns, (columns.signal_count + actions).tolist(), unsure)
    return replace(relevance, test_plan=plan if unsure.any() else ())


def add_trends(relevance: Relevance, columns: LogColumns) -> Relevance:
    """Return `relevance` with the course of the actions and of the signals that matter."""
    names = columns.names
    controlled = {x for e in relevance.excitation for x in (*e.reads, *e.likely_setpoints)}
    kept = [x.name for x in relevance.signals if x.verdict == "keep"]
    moved = [x.name for x in relevance.signals if x.verdict == "unsure" and x.controllable]
    shown = dict.fromkeys([*names[columns.signal_count :], *kept, *sorted(controlled), *moved])
    starts = np.unique(np.linspace(0, columns.values.shape[1], TREND_POINT_COUNT, False, dtype=int))
    trends = []
    for name in list(shown)[:TREND_COUNT]:
        values = columns.values[names.index(name)]
        low, high = (extreme.reduceat(values, starts) for extreme in (np.minimum, np.maximum))
        bounds = (round_significant(x, np.ptp(values)) for x in (low, high))
        trends.append(Trend(name, tuple(starts.tolist()), *bounds))
    return replace(relevance, trends=tuple(trends))
