"""Learn the graph: what actions move, the parents of the outcomes, and then their ancestors."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from endorl.discovery.config import MIN_PERSISTENCE
from endorl.discovery.design_matrix import DesignMatrix
from endorl.discovery.graph.causal_graph import (
    EXOGENOUS_REWARD,
    REWARD,
    TERMINATION,
    CausalGraph,
    Status,
)
from endorl.discovery.graph.controllability import find_controllable
from endorl.discovery.graph.dynamics import learn_dynamics
from endorl.discovery.graph.edge_tests import set_models
from endorl.discovery.graph.equivalence import AbsentEdges
from endorl.discovery.graph.misspecification import remove_proxy
from endorl.discovery.graph.rare_events import add_rare_event_edges
from endorl.discovery.graph.reward import (
    add_late_reward_edges,
    build_outcome_space,
    compute_endogenous_part,
    learn_reward,
)
from endorl.discovery.graph.target_models import fit_mean_models
from endorl.discovery.regression.significance import count_effective_events
from endorl.discovery.study_design import InconclusiveReason
from endorl.networks.exogenous_reward import ExogenousReward


class DynamicsLearner(Protocol):
    """Finds the edges into signals. Those into the outcomes are learnt alike for every source."""

    def find_controllable(self, graph: CausalGraph) -> AbsentEdges:
        """Grow `graph.endogenous`, and return each action's effect on each signal."""

    def learn_parents(
        self, graph: CausalGraph, signals: Sequence[int], *, is_additive: bool = False
    ) -> None:
        """Add the models and edges of `signals`. With `is_additive`, no verdict needs them."""

    def refine_edges(self, structure: Structure) -> None:
        """Revise the edges into the retained signals, once those have their models."""


class StepwiseDynamics(DynamicsLearner):
    """Models each signal's change by stepwise regression on single lags."""

    def find_controllable(self, graph: CausalGraph) -> AbsentEdges:
        """Screen the signals, starting from the actions."""
        return find_controllable(graph)

    def learn_parents(
        self, graph: CausalGraph, signals: Sequence[int], *, is_additive: bool = False
    ) -> None:
        """Search for the terms of each of `signals`."""
        learn_dynamics(graph, signals, is_additive=is_additive)

    def refine_edges(self, structure: Structure) -> None:
        """Remove the signals that only absorb a model's approximation error."""
        _remove_proxies(structure)


@dataclass(eq=False)
class Structure:
    """A graph, and what else its learning showed."""

    graph: CausalGraph
    target_names: list[str]
    """The signals, then the outcomes."""
    required: np.ndarray
    """Marks the signals that are known to matter."""
    ends_early: bool
    """Episodes terminate other than by the clock, so actions may be able to end them."""
    exogenous_reward: ExogenousReward
    dynamics: DynamicsLearner
    action_edges: AbsentEdges | None = None
    """Each action's effect on each signal. None if the data allowed no graph to be learnt."""
    event_counts: dict[int, float] = field(default_factory=dict)
    """The outcomes that rest on too few unexplained events, and how many."""
    failed_tests: dict[int, str] = field(default_factory=dict)
    """The signals that only the "return" or the "advantage" test retains."""
    demoted_edges: dict[tuple[int, int], InconclusiveReason] = field(default_factory=dict)
    """The edges that a later stage made merely possible, and why."""

    @property
    def outcomes(self) -> list[int]:
        """What decisions change. If they can end an episode, that is the exogenous reward too."""
        return [REWARD, TERMINATION, *[EXOGENOUS_REWARD] * self.ends_early]

    def list_tested_targets(self, retained: np.ndarray) -> list[int]:
        """Return the targets on which a dropped signal must be shown to have no effect."""
        outcomes = [TERMINATION] if self.graph.design.is_reward_known else [REWARD, TERMINATION]
        return [*outcomes, *np.flatnonzero(retained).tolist()]

    def list_children(self, signal: int, retained: np.ndarray) -> list[int]:
        """Return the outcomes and the `retained` signals to which `signal` may have an edge."""
        targets = [*self.outcomes, *np.flatnonzero(retained).tolist()]
        return [target for target in targets if self.graph.status[signal, target]]

    def find_retained(self) -> np.ndarray:
        """Mark the signals that may lead to an outcome or to a required signal."""
        return self.graph.find_ancestors(self.graph.possible, self.outcomes, self.required)

    def learn_ancestors(self, signals: np.ndarray) -> None:
        """Fit the dynamics of all that leads to the outcomes, required signals or `signals`."""
        _learn_closure(self, self.outcomes, self.required | signals, is_additive=False)


def learn_graph(structure: Structure) -> None:
    """Fill in `structure`, whose graph starts with no edges.

    Only the signals that actions move or that lead to an outcome get a model, so the cost grows
    slowly with the number of irrelevant signals.
    """
    graph, matrix = structure.graph, structure.graph.matrix
    structure.action_edges = structure.dynamics.find_controllable(graph)
    if np.ptp(matrix.reward) > 0:
        structure.exogenous_reward = learn_reward(graph)
    terminated = matrix.terminated.astype(float)
    if has_early_termination(matrix) and np.ptp(terminated) > 0:
        space = build_outcome_space(graph)
        start = graph.library.build_linear_terms(matrix, space.modifiers)
        set_models(graph, TERMINATION, fit_mean_models(graph, matrix, terminated, start, space))
    structure.learn_ancestors(structure.required)
    structure.dynamics.refine_edges(structure)
    _add_rare_events(structure)
    if REWARD in graph.models:
        add_late_reward_edges(graph)
    if matrix.terminated.any() and TERMINATION not in graph.models:
        _add_countdown_edges(graph)
    structure.learn_ancestors(structure.required)


def learn_exogenous_ancestors(structure: Structure) -> None:
    """Fit the dynamics of what only leads to the exogenous reward, for `predicts_return`."""
    _learn_closure(structure, [EXOGENOUS_REWARD], structure.required, is_additive=True)


def has_early_termination(matrix: DesignMatrix) -> bool:
    """Return whether any termination is more than a time limit that is reported as one."""
    ages = matrix.age[matrix.terminated & matrix.from_episode_start]
    if len(ages) >= 3:
        return bool(ages.min() < matrix.age.max())
    # Parallel environments that began together also stop together, even if their start was missed.
    ages = matrix.age[matrix.terminated]
    if len(ages) >= 3 and np.ptp(ages) == 0:
        return bool(ages[0] < matrix.age[~matrix.from_episode_start].max())
    return bool(len(ages))


def _learn_closure(
    structure: Structure, outcomes: list[int], signals: np.ndarray, *, is_additive: bool
) -> None:
    graph = structure.graph
    while True:
        ancestors = graph.find_ancestors(graph.possible, outcomes, signals)
        pending = [x for x in np.flatnonzero(ancestors).tolist() if x not in graph.models]
        if not pending:
            return
        structure.dynamics.learn_parents(graph, pending, is_additive=is_additive)


def _remove_proxies(structure: Structure) -> None:
    graph = structure.graph
    memory = np.array([graph.measure_memory(x) for x in range(graph.matrix.signal_count)])
    count, retained = len(memory), structure.find_retained()
    # Of two signals that can replace each other, the one with less memory is the descendant.
    for signal in np.argsort(memory, kind="stable").tolist():
        is_known = structure.required[signal] or signal in graph.design.reward_inputs
        if is_known or not retained[signal]:
            continue
        targets = structure.list_children(signal, retained)
        if EXOGENOUS_REWARD not in targets:
            # A copy of a state variable never replaces it.
            is_copy = graph.endogenous[:count] & (memory < MIN_PERSISTENCE * memory[signal])
            allowed = np.append(retained & ~is_copy, graph.matrix.is_action[count:])
            remove_proxy(graph, signal, targets, allowed)
            retained = structure.find_retained()


def _add_rare_events(structure: Structure) -> None:
    graph, outcomes = structure.graph, {}
    if REWARD in graph.models and not graph.design.is_reward_known:
        regression = graph.models[REWARD][0].regression
        explained, residual = compute_endogenous_part(graph, regression), regression.residual
        outcomes[REWARD] = residual if residual.std() > explained.std() else explained + residual
    if TERMINATION in graph.models:
        outcomes[TERMINATION] = graph.matrix.terminated.astype(float)
    for target, values in outcomes.items():
        count = count_effective_events(values)
        if 0 < count < graph.min_event_count and not add_rare_event_edges(graph, target, values):
            structure.event_counts[target] = count


def _add_countdown_edges(graph: CausalGraph) -> None:
    """The clock is the one parent of a termination at a fixed step, and these signals show it."""
    matrix, statistics = graph.matrix, graph.statistics
    age, countdowns = matrix.age[matrix.from_episode_start], []
    scheduled = np.flatnonzero(statistics.is_scheduled & ~graph.endogenous[: matrix.signal_count])
    for signal in scheduled[statistics.is_clock_function[scheduled]]:
        values = matrix.values[signal, matrix.steps[matrix.from_episode_start]]
        changes = np.diff(np.bincount(age, values) / np.maximum(np.bincount(age), 1))
        if changes.min(initial=1) > 0 or changes.max() < 0:
            countdowns.append(signal)
    # Without an exact countdown, any signal that follows the clock may be the best there is.
    status = Status.ESTABLISHED if countdowns else Status.POSSIBLE
    for signal in map(int, countdowns or scheduled):
        graph.add_edge(signal, TERMINATION, status, np.sqrt(statistics.clock_fraction[signal]))
