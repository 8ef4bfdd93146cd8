"""Verdicts from a log: the shared analysis, and the stages for observational data around it."""

from dataclasses import replace

import numpy as np

from endorl.core.errors import UsageError
from endorl.datasets.dataset import OfflineDataset
from endorl.discovery.config import MIN_STEPS, DiscoveryConfig
from endorl.discovery.design_matrix import NEXT, DesignMatrix
from endorl.discovery.graph.structure_learning import DynamicsLearner
from endorl.discovery.identification import pipeline as plant
from endorl.discovery.identification.arx import ArxDesign
from endorl.discovery.identification.log_columns import LogColumns
from endorl.discovery.observational.confounding import (
    demote_slow_edges,
    state_confounding_assumption,
)
from endorl.discovery.observational.delay_lines import (
    explain_delayed_costs,
    reassign_delayed_reward_edges,
)
from endorl.discovery.observational.excitation import measure_excitation
from endorl.discovery.observational.halves import compare_halves
from endorl.discovery.pipeline import check_discovery_size, classify_signals, learn_structure
from endorl.discovery.result import Excitation, Relevance
from endorl.discovery.study_design import InconclusiveReason, StudyDesign
from endorl.discovery.transitions import Transitions

# By default, a longer log is sampled down to the smaller of these.
MAX_ROWS, MAX_VALUES = 200_000, 10_000_000
# A plant's models hold about thirty lags of each value, and need long segments.
MAX_PLANT_VALUES, PLANT_SEGMENT_COUNT = 5_000_000, 8


def discover_logged_signals(
    log: OfflineDataset,
    prior: Relevance,
    config: DiscoveryConfig,
    *,
    max_delay: int,
    max_rows: int | None,
    is_randomized: bool,
) -> Relevance:
    """Judge every signal of a log.

    Args:
        log: The logged steps.
        prior: Its `keep` signals stay kept, with their causes.
        config: The significance level and the minimum effect.
        max_delay: A drop needs sequences long enough to show an effect this many rows late.
        max_rows: The number of rows to sample a longer log down to, or None for the default.
        is_randomized: The user declares that the actions follow nothing unrecorded.
    """
    names = log.observations.names
    if plant.is_continuous_operation(log):
        max_rows = max_rows or min(MAX_ROWS, MAX_PLANT_VALUES // len(names))
        log = log.subsample_rows(max_rows, max_rows // PLANT_SEGMENT_COUNT)
    else:
        log = log.subsample_rows(max_rows or min(MAX_ROWS, MAX_VALUES // len(names)))
    check_discovery_size(log.observations, len(log.first), len(log.first))
    order = list(range(len(names)))
    if log.notes.columns:
        # Ties are broken by position, which in a table is arbitrary. A dataset has its
        # simulator's order, and so gets the simulator's result.
        order.sort(key=lambda index: (names[index].casefold(), names[index]))
    log = replace(
        log,
        observations=log.observations.reorder_signals(order),
        obs=log.obs[:, order],
        is_coded=None if log.is_coded is None else log.is_coded[:, order],
    )
    matrix = build_log_matrix(log)
    if not matrix.has_next.any():
        raise UsageError(
            "No row of the log has a next one in its episode, so there are no dynamics to judge "
            "by. Check --episode and --time."
        )
    prior = prior.reorder_signals(order)

    columns = LogColumns.from_log(log, matrix)
    histories = ArxDesign(matrix) if plant.can_identify(log, matrix) else None
    excitation, dynamics, unidentified = _identify_actions(
        matrix, histories, columns, config, is_randomized=is_randomized
    )
    design = _build_study_design(log, excitation, max_delay, is_plant=dynamics is not None)
    actions = enumerate(excitation, matrix.signal_count)
    held = [index for index, x in actions if "open loop" in x.sources and columns.is_held(index)]
    design = replace(
        design, is_randomized=is_randomized, unidentified=unidentified, held_actions=held
    )
    structure = learn_structure(matrix, prior, config, design, dynamics)  # As for a simulator.
    demote_slow_edges(structure)
    delays = reassign_delayed_reward_edges(structure)
    relevance = classify_signals(structure, prior)  # As for a simulator.
    relevance = explain_delayed_costs(replace(relevance, notes=log.notes), delays)
    if not is_randomized:
        relevance = state_confounding_assumption(relevance)

    notes = relevance.notes.add_warnings(*_format_warnings(excitation))
    relevance = replace(relevance, notes=notes, excitation=tuple(excitation))
    relevance = compare_halves(relevance, structure)
    if histories is not None:
        relevance = plant.add_responses(relevance, structure.graph, histories, columns)
        relevance = plant.add_test_plan(relevance, structure.graph, columns)
    if plant.is_continuous_operation(log):
        relevance = plant.add_trends(relevance, columns)
    return relevance.reorder_signals(np.argsort(order).tolist())


def _identify_actions(
    matrix: DesignMatrix,
    histories: ArxDesign | None,
    columns: LogColumns,
    config: DiscoveryConfig,
    *,
    is_randomized: bool = False,
) -> tuple[list[Excitation], DynamicsLearner | None, dict[int, InconclusiveReason]]:
    """Return each action's excitation, a plant's learner, and `StudyDesign.unidentified`."""
    if histories is None or not (columns.setpoints or plant.has_persistent_action(matrix)):
        return measure_excitation(matrix, columns.names, config), None, {}
    return plant.identify_controllers(histories, columns, config, is_randomized=is_randomized)


def build_log_matrix(log: OfflineDataset) -> DesignMatrix:
    """Return the design matrix of `log`, without steps that miss a signal while half remain."""
    if not log.is_complete.any():
        raise UsageError("No row of the log has both an action and a reward.")
    transitions = Transitions.from_log(log)
    matrix = DesignMatrix(transitions, [*log.observations.levels, *log.actions.levels])
    is_missing = transitions.is_missing[matrix.steps]
    is_missing |= transitions.is_missing[matrix.get_rows(NEXT)]
    counts, selected = is_missing.sum(axis=0), np.ones(matrix.step_count, bool)
    # Equal counts are taken together, so that the order of the columns changes nothing.
    for count in np.unique(counts[counts > 0]):
        # Terminations are too rare to leave out.
        complete = selected & (~is_missing[:, counts == count].any(axis=1) | matrix.terminated)
        selected = complete if 2 * complete.sum() >= matrix.step_count else selected
    if log.is_filled is not None:
        # A repeated row serves as history, but shows nothing of one step's change.
        is_fresh = ~(log.is_filled[matrix.steps] | log.is_filled[matrix.get_rows(NEXT)])
        selected &= is_fresh | (np.count_nonzero(selected & is_fresh) < 2 * MIN_STEPS)
    return matrix.select_steps(selected)


def find_excitation_warnings(log: OfflineDataset) -> list[str]:
    """Return a warning for each action of `log` whose effects it cannot show."""
    log = log.subsample_rows(MAX_VALUES // 10 // len(log.observations.names))
    matrix = build_log_matrix(log)
    histories = ArxDesign(matrix) if plant.can_identify(log, matrix) else None
    columns = LogColumns.from_log(log, matrix)
    excitation, _, _ = _identify_actions(matrix, histories, columns, DiscoveryConfig())
    return _format_warnings(excitation)


def _format_warnings(excitation: list[Excitation]) -> list[str]:
    warnings = []
    for action in (x for x in excitation if x.deficiency):
        warning = f"The action {action.deficiency}, so its effects cannot be told."
        if action.reads:
            warning += f" Its controller reads {', '.join(action.reads)}."
        if action.likely_setpoints:
            name = action.likely_setpoints[0]
            warning += f" {name} looks like its set point. If it is, add --setpoint '{name}'."
        warnings.append(warning)
    return warnings


def _build_study_design(
    log: OfflineDataset, excitation: list[Excitation], max_delay: int, *, is_plant: bool
) -> StudyDesign:
    is_excited = np.array([not x.deficiency for x in excitation] or [True] * log.actions.size)
    flaw, deficient = None, [x for x in excitation if x.deficiency]
    if is_plant and is_excited.any():
        # A closed loop hides only its own signals. An action that hardly moved could hide any.
        deficient = [x for x in deficient if not (x.is_closed_loop or x.has_hidden_input)]
    else:
        # Where several actions are under feedback, the rest may follow something unlogged.
        is_excited &= sum(x.is_closed_loop for x in excitation) < 2
    if deficient:
        others = f", and {len(deficient)} actions in all fall short" if len(deficient) > 1 else ""
        flaw = InconclusiveReason(
            f"The actions' effects cannot be told: {deficient[0].deficiency}{others}.",
            "Rows in which every action is moved at random or has noise added, or its --setpoint "
            "changes, some dozens of times. --ignore an action that is not yours to choose.",
        )
    elif not log.has_reward:
        flaw = InconclusiveReason(
            "No reward was named, so nothing shows what matters.",
            "A --reward column, or an expression of what you want, such as -abs(T1 - 50).",
        )
    variables = [*log.observations.names, *log.action_names]
    return StudyDesign(
        log.action_names,
        is_excited,
        flaw=flaw,
        max_delay=max_delay,
        reward_inputs=[index for index, name in enumerate(variables) if name in log.reward_inputs],
        is_reward_known=log.has_known_reward,
    )
