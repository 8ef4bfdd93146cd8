"""When the absence of an edge shows nothing, why, and what data would show it."""

from functools import cached_property

import numpy as np

from endorl.discovery.config import (
    MAX_CATEGORIES,
    MAX_MISSING_FRACTION,
    MIN_INDEPENDENT_VALUES,
    MIN_PERSISTENCE,
    MIN_STEPS,
    MIN_UNIQUE_VARIANCE,
    SETTLING_STEPS,
)
from endorl.discovery.design_matrix import centre_rows
from endorl.discovery.graph.causal_graph import REWARD, TERMINATION
from endorl.discovery.graph.equivalence import AbsentEdges, estimate_absent_edges, select_best_model
from endorl.discovery.graph.signal_statistics import compute_unique_variances, find_copy_delay
from endorl.discovery.graph.structure_learning import Structure
from endorl.discovery.regression.significance import compute_z_score
from endorl.discovery.result import NEVER_VARIED
from endorl.discovery.study_design import InconclusiveReason

MORE_STEPS = "About four times as many steps."


class IdentifiabilityChecks:
    """The conditions under which the tests had the power to find a signal's effect.

    Attributes:
        retained: Marks the signals that may lead to an outcome.
        targets: The outcomes and the retained signals, on which a dropped signal has no effect.
    """

    def __init__(self, structure: Structure) -> None:
        self.structure, self.graph = structure, structure.graph
        self.target_names = structure.target_names
        self.retained = structure.find_retained()
        # A function of the clock has no other cause.
        self.targets = structure.list_tested_targets(self.retained & ~self.graph.is_replayed)

    @cached_property
    def absent_edges(self) -> AbsentEdges:
        """The estimates of every variable's effect on `targets`."""
        return estimate_absent_edges(self.graph, self.targets)

    @cached_property
    def _unique_variances(self) -> np.ndarray:
        """With axes (signal, retained signal)."""
        signals = np.arange(len(self.retained))
        return compute_unique_variances(self.graph.matrix, signals, signals[self.retained])

    @cached_property
    def low_power_reason(self) -> InconclusiveReason | None:
        """Why this data can clear no signal at all, if that is so."""
        structure, graph, matrix = self.structure, self.graph, self.graph.matrix
        if graph.design.flaw:
            return graph.design.flaw
        if structure.action_edges is None:
            return InconclusiveReason(
                f"{matrix.has_next.sum():,} steps are too few to judge; at least {MIN_STEPS:,} "
                "are needed.",
                f"At least {MIN_STEPS:,} steps, with the rows that follow them.",
            )
        if np.ptp(matrix.reward) == 0 and TERMINATION not in graph.models:
            return InconclusiveReason(
                "The reward never varied and no episode terminated, so nothing shows what matters.",
                "Steps that reach the goal, which train's policy may find.",
            )
        for target, count in structure.event_counts.items():
            events = "large rewards" if target == REWARD else "terminations"
            return InconclusiveReason(
                f"An effect on {self.target_names[target]} cannot be ruled out: {count:.0f} "
                f"{events} were seen, and {graph.min_event_count:.0f} are needed.",
                "Steps with more of those events.",
            )
        for target in self.targets:
            if reason := self._check_target(target):
                return reason
        tests, is_direct = graph.instrument_tests, graph.established[matrix.is_action, REWARD].any()
        if tests is not None and not (tests.is_moved.any() or is_direct):
            return InconclusiveReason(
                "No signal clearly responds to the actions, so their effects are unknown.",
                "Rows from the test plan.",
            )
        leads = graph.possible[:, [REWARD, TERMINATION]].any(axis=1)
        if not (self.retained.any() and (leads & graph.endogenous).any()):
            return InconclusiveReason(
                "No signal was seen to change what actions earn, so the goal may lie unexplored.",
                "Steps with larger or longer moves of the actions, or from a better policy.",
            )
        return None

    def _check_target(self, target: int) -> InconclusiveReason | None:
        graph, name = self.graph, self.target_names[target]
        model = select_best_model(graph, target)
        if model is None:
            return None
        z, min_effect = graph.library.nonlinear_z, graph.min_effect
        if model.compute_detectable_effect(z) > min_effect:
            return InconclusiveReason(
                f"An effect on {name} cannot be ruled out: too much of it is unexplained for this "
                "many steps.",
                MORE_STEPS,
            )
        if model.compute_detectable_effect(z, graph.design.max_delay) > min_effect:
            return InconclusiveReason(
                f"A late effect on {name} cannot be ruled out: gaps leave too few sequences of "
                f"over {graph.design.max_delay} rows.",
                "Longer sequences, or a --max-delay that you know to suffice. If the gaps are no "
                "pauses of the plant, --ignore the time column.",
            )
        return None

    def check_signal(self, signal: int) -> InconclusiveReason | None:
        """Return what is inconclusive about a signal with no path to an outcome, or None."""
        graph, statistics = self.graph, self.graph.statistics
        missing = statistics.missing_fraction[signal]
        if missing > MAX_MISSING_FRACTION:
            return InconclusiveReason(
                f"It is missing from {missing:.0%} of the rows.", "Rows in which it was recorded."
            )
        if not graph.matrix.varies[signal]:
            return InconclusiveReason(NEVER_VARIED, "Steps in which it differs, if it ever does.")
        if graph.matrix.category_counts[signal] > MAX_CATEGORIES:
            return InconclusiveReason(
                f"It has over {MAX_CATEGORIES} categories, too many to test one by one.",
                f"Its categories merged into {MAX_CATEGORIES} or fewer.",
            )
        if self.structure.action_edges is None:
            return None
        if reason := graph.design.unidentified.get(signal):
            return reason
        if statistics.independent_values[signal] < MIN_INDEPENDENT_VALUES:
            return InconclusiveReason(
                "It changed too slowly or too seldom for this many steps to show its effect.",
                f"Steps in which it takes {MIN_INDEPENDENT_VALUES} or more unrelated values.",
            )
        if reason := self.check_collinearity(signal):
            return reason
        if statistics.is_timer[signal] and (graph.is_replayed & self.retained).any():
            return InconclusiveReason(
                "It tells the time, and a signal that matters follows a schedule.",
                "Episodes in which the schedule differs.",
            )
        if graph.endogenous[signal] and graph.measure_memory(signal) > 1 - 1 / SETTLING_STEPS:
            return InconclusiveReason(
                "No effect was seen, but actions could drive it to values not yet explored.",
                "Steps over its whole range. If these cover it, --drop it.",
            )
        return self._check_shared_residual(signal)

    def _check_shared_residual(self, signal: int) -> InconclusiveReason | None:
        """Return the reason if one unmodelled mechanism drives the signal and a retained one.

        Their residuals are then large at the same steps, as at a robot's contacts. The signal's
        state may enter that mechanism in a way that no term of the library can test.
        """
        graph = self.graph
        residual = self._get_large_residual(signal)
        if residual is None or abs(graph.measure_memory(signal)) <= MIN_PERSISTENCE:
            return None
        for other in np.flatnonzero(self.retained).tolist():
            if (shared := self._get_large_residual(other)) is None:
                continue
            # A linear filter of the retained signal merely inherits its noise.
            own = residual - shared * (shared @ residual) / (shared @ shared)
            column, response = centre_rows(np.abs([shared, own]))
            z = compute_z_score(column, response, graph.matrix.cluster_starts)
            if z >= graph.library.nonlinear_z and own.var() > MIN_UNIQUE_VARIANCE * residual.var():
                return InconclusiveReason(
                    f"An unmodelled mechanism moves both it and {self.target_names[other]}, and "
                    "may depend on it.",
                    "More steps, or --drop it if you know that it is irrelevant.",
                )
        return None

    def _get_large_residual(self, signal: int) -> np.ndarray | None:
        """Return an endogenous signal's residual at every step, if it can hide an effect."""
        graph = self.graph
        if not (graph.endogenous[signal] and graph.models.get(signal)):
            return None
        model = graph.models[signal][0]
        if not model.is_noisy(graph.min_effect):
            return None
        per_row = model.regression.matrix.scatter_steps(model.regression.residual)
        return per_row[graph.matrix.steps].astype(float)

    def check_equivalence(self, signal: int) -> InconclusiveReason | None:
        """Return why the signal's effects are not shown to be below the minimum, or None."""
        bounds, min_effect = self.absent_edges.bounds[signal], self.graph.min_effect
        if bounds.max() <= min_effect:
            return None
        if np.isinf(bounds.max()):
            return InconclusiveReason(
                "It differs in too few steps to show its effect.", "More steps in which it differs."
            )
        return InconclusiveReason(
            f"Its effect on {self.target_names[self.targets[bounds.argmax()]]} could be as large "
            f"as {bounds.max():.2g}, and a drop needs under {min_effect:g}.",
            MORE_STEPS,
        )

    def check_collinearity(self, signal: int) -> InconclusiveReason | None:
        """Return the reason if the signal could take the place of a retained one."""
        graph = self.graph
        is_collinear = self._unique_variances[signal] < MIN_UNIQUE_VARIANCE
        for other in np.flatnonzero(self.retained)[is_collinear].tolist():
            if not find_copy_delay(graph.matrix, graph.library.lag_screen, signal, other):
                return InconclusiveReason(
                    f"It moves so closely with {self.target_names[other]} that either could "
                    "matter.",
                    "Steps in which the two differ. If they measure one thing, --drop either.",
                )
        return None
