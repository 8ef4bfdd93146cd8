"""From the graph and the tests to three answers, a verdict and a reason for every signal."""

from collections.abc import Sequence

import numpy as np

from endorl.discovery.config import MAX_JOINT_VARIABLES, WORKING_SET_SIZE
from endorl.discovery.graph.causal_graph import EXOGENOUS_REWARD, REWARD, TERMINATION, Status
from endorl.discovery.graph.equivalence import AbsentEdges
from endorl.discovery.graph.signal_statistics import mark_stand_ins
from endorl.discovery.graph.structure_learning import Structure, learn_exogenous_ancestors
from endorl.discovery.result import Evidence, Link, Relevance, Signal, Verdict
from endorl.discovery.study_design import InconclusiveReason
from endorl.discovery.verdicts.identifiability import MORE_STEPS, IdentifiabilityChecks

LINKS_PER_SOURCE = 4
# Student's 97.5% quantile for half of the clusters.
T_95 = 2.04
PREDICTS_EXOGENOUS_REWARD = "It only predicts a part of the reward that no action changes."


class SignalClassifier:
    """`keep` needs an established path to an outcome. `drop` needs tests that could have found
    one and did not. Everything else is `unsure`, and so is whatever leads to an unsure signal."""

    def __init__(self, structure: Structure, prior: Relevance) -> None:
        self._structure, self._prior = structure, prior
        graph = self._graph = structure.graph
        design = self._design = graph.design
        names = prior.observations.names
        self._count, self._sources = len(names), [*names, *design.action_names]
        self._targets = structure.target_names
        # A weak edge may only reveal a hidden part of its target, unless its source is randomised.
        is_causal = graph.effect >= graph.min_effect
        is_causal[graph.matrix.is_action] |= design.is_randomized
        free_actions = np.concatenate([np.zeros(self._count, bool), design.excited_actions])
        self._moved = graph.find_descendants(graph.established & is_causal, free_actions)
        self._moved &= graph.endogenous
        if graph.instrument_tests is not None:
            is_moved = graph.instrument_tests.is_moved
            self._moved = graph.find_descendants(graph.established & is_causal, is_moved)
        self._demote_additive_edges(graph.find_descendants(graph.established, free_actions))
        self._stand_ins = mark_stand_ins(graph.matrix)
        self._checks = IdentifiabilityChecks(structure)
        required = structure.required
        self._needed = graph.find_ancestors(graph.established, structure.outcomes, required)
        self._unsure_reasons = [self._find_unsure_reason(signal) for signal in range(self._count)]
        is_unsure = np.array([reason is not None for reason in self._unsure_reasons])
        if structure.action_edges is not None:
            self._action_edges = structure.action_edges
            learn_exogenous_ancestors(structure)
            if not self._checks.low_power_reason:
                is_unsure = self._learn_unsure_ancestors(is_unsure)
        self._used = self._checks.retained | graph.find_ancestors(graph.established, [], is_unsure)
        self._may_move = graph.find_descendants(graph.possible, graph.endogenous)
        outcomes = [REWARD, TERMINATION, EXOGENOUS_REWARD]
        self._predicts = graph.find_ancestors(graph.established, outcomes, required)
        self._may_predict = graph.find_ancestors(graph.possible, outcomes, required)

    def _learn_unsure_ancestors(self, is_unsure: np.ndarray) -> np.ndarray:
        """Return `is_unsure`, with every other signal added if that search would cost too much."""
        graph = self._graph
        pending = [
            x
            for x in np.flatnonzero(is_unsure & graph.matrix.varies[: self._count]).tolist()
            if x not in graph.models
        ]
        if self._count <= MAX_JOINT_VARIABLES or len(pending) <= WORKING_SET_SIZE:
            self._structure.learn_ancestors(is_unsure)
            return is_unsure
        reason = InconclusiveReason(
            f"It may help predict one of {len(pending):,} unsure signals, which are too many to "
            "model.",
            "Whatever settles those signals.",
        )
        for signal in np.flatnonzero(~is_unsure & ~self._needed).tolist():
            self._unsure_reasons[signal] = reason
        return ~self._needed

    def _demote_additive_edges(self, is_moved: np.ndarray) -> None:
        """A signal that actions only perhaps move may yet be part of the exogenous reward."""
        graph = self._graph
        interacts = is_moved | graph.matrix.build_mask(self._design.reward_inputs)
        for model in graph.models.get(REWARD, []):
            interacts |= model.regression.mark_interacting(is_moved)
        is_additive = graph.endogenous & ~interacts & graph.established[:, REWARD]
        graph.status[is_additive, REWARD] = Status.POSSIBLE

    def _find_unsure_reason(self, signal: int) -> InconclusiveReason | None:
        checks = self._checks
        if self._needed[signal]:
            return None
        if not self._graph.matrix.varies[signal]:
            return checks.check_signal(signal)
        if checks.retained[signal]:
            return self._design.flaw or self._explain_weak_path(signal)
        reason = checks.low_power_reason or checks.check_signal(signal)
        return reason or checks.check_equivalence(signal)

    def classify_signal(self, signal: int) -> Signal:
        """Return the verdict on one signal, with its answers, evidence and reason."""
        verdict: Verdict
        if self._needed[signal]:
            verdict, reason, remedy = "keep", self._explain_keep(signal), ""
        elif self._used[signal]:
            explanation = self._unsure_reasons[signal] or self._explain_parent(signal, self._used)
            verdict, (reason, remedy) = "unsure", explanation
        else:
            verdict, reason, remedy = "drop", self._explain_drop(signal), ""
        is_tested = self._structure.action_edges is not None and self._graph.matrix.varies[signal]
        is_unmoved = is_tested and self._is_unmoved(signal)
        is_unpredictive = verdict == "drop" and not self._may_predict[signal]
        stand_ins = np.flatnonzero(self._stand_ins[signal])
        is_idle = verdict == "unsure" and is_unmoved and not self._checks.retained[signal]
        return Signal(
            self._sources[signal],
            verdict,
            reason,
            controllable=_get_answer(self._moved[signal], is_unmoved),
            predicts_return=_get_answer(self._predicts[signal], is_unpredictive),
            affects_decision=_get_answer(verdict == "keep", verdict == "drop"),
            evidence=self._collect_evidence(signal) if is_tested else {},
            idle=bool(
                is_idle and self._unsure_reasons[signal] and not self._checks.check_signal(signal)
            ),
            remedy=remedy,
            stand_ins=tuple(self._sources[x] for x in stand_ins),
        )

    def _is_unmoved(self, signal: int) -> bool:
        is_clock_function = self._graph.statistics.is_clock_function[signal]
        is_unmoved = (
            is_clock_function or self._graph.is_invariant[signal] or not self._may_move[signal]
        )
        if self._graph.instrument_tests is not None:
            is_unmoved &= self._graph.instrument_tests.is_independent[signal]
        return bool(is_unmoved and self._design.excited_actions.all())

    def collect_links(self) -> list[Link]:
        """Return the graph, cut down to each source's strongest edges to what decisions need."""
        graph, links = self._graph, []
        edges = graph.possible & np.append(self._checks.retained, [True, True, True])
        for source, name in enumerate(self._sources):
            targets = np.flatnonzero(edges[source]).tolist()
            targets.sort(key=lambda x: (-graph.status[source, x], -graph.effect[source, x]))
            outcomes = [target for target in targets if target >= self._count]
            shown = targets[:LINKS_PER_SOURCE] if source < self._count else targets
            for target in dict.fromkeys([*outcomes, *shown]):
                effect = float(f"{graph.effect[source, target]:.3g}")
                is_established = bool(graph.status[source, target] > 1)
                links.append(Link(name, self._targets[target], effect, is_established))
        return links

    def _find_strongest_child(self, signal: int, status: Status, among: np.ndarray) -> int | None:
        children = np.flatnonzero((self._graph.status[signal, : self._count] >= status) & among)
        effects = self._graph.effect[signal, children]
        return int(children[effects.argmax()]) if len(children) else None

    def _explain_keep(self, signal: int) -> str:
        edges = self._graph.status[signal] == Status.ESTABLISHED
        child = self._find_strongest_child(signal, Status.ESTABLISHED, self._needed)
        if signal in self._design.reward_inputs and edges[REWARD]:
            role = "the reward's expression reads it"
        elif edges[REWARD]:
            role = "it shapes the reward" if self._moved[signal] else "it changes what actions earn"
        elif edges[TERMINATION]:
            role = "it decides when episodes end"
        elif child is not None:
            role = f"it helps predict {self._targets[child]}, which matters"
        elif edges[EXOGENOUS_REWARD] and self._structure.ends_early:
            role = "it adds to the reward of episodes that can end early"
        else:
            return self._prior.signals[signal].reason
        if self._moved[signal]:
            return f"Actions move it, and {role}."
        return f"Actions were not seen to move it, but {role}."

    def _explain_weak_path(self, signal: int) -> InconclusiveReason:
        graph, structure = self._graph, self._structure
        for (source, target), reason in structure.demoted_edges.items():
            if source == signal and (target < 0 or self._checks.retained[target]):
                return reason
        if structure.failed_tests.get(signal) == "advantage":
            return InconclusiveReason("The best change of the actions depends on it.", MORE_STEPS)
        targets = structure.list_children(signal, self._checks.retained)
        target = max(targets, key=lambda x: graph.effect[signal, x])
        name = self._targets[target]
        if graph.status[signal, target] == Status.ESTABLISHED:
            return self._explain_parent(signal, self._checks.retained)
        if signal in structure.failed_tests:
            return InconclusiveReason(f"It helps predict {name} over several steps.", MORE_STEPS)
        return InconclusiveReason(f"It may affect {name}, but that is not established.", MORE_STEPS)

    def _explain_parent(self, signal: int, children: np.ndarray) -> InconclusiveReason:
        name = self._targets[self._find_strongest_child(signal, Status.POSSIBLE, children) or 0]
        return InconclusiveReason(
            f"It helps predict {name}, which may matter.", f"Whatever settles {name}."
        )

    def _explain_drop(self, signal: int) -> str:
        graph = self._graph
        if graph.status[signal, EXOGENOUS_REWARD]:
            return "It only adds to the reward, by the same amount whatever the action."

        if self._may_predict[signal]:
            return PREDICTS_EXOGENOUS_REWARD
        finding = (
            "no effect on the reward, termination or a kept signal passed the tests, and any is "
            f"under {graph.min_effect:g}."
        )
        if graph.endogenous[signal]:
            return f"Actions {'move' if self._moved[signal] else 'may move'} it, but {finding}"
        return f"Actions were not seen to move it, and {finding}"

    def _collect_evidence(self, signal: int) -> dict[str, Evidence]:
        absent = self._checks.absent_edges
        targets = [*self._structure.outcomes, *np.flatnonzero(self._used).tolist()]
        decisive = [(signal, target) for target in targets if target != signal]
        sources = np.flatnonzero(self._graph.endogenous).tolist()
        incoming = [(source, signal) for source in reversed(sources) if source != signal]
        predictive = [*decisive, (signal, EXOGENOUS_REWARD)]
        return {
            "controllable": self._select_evidence(incoming, self._action_edges),
            "predicts_return": self._select_evidence(predictive, absent),
            "affects_decision": self._select_evidence(decisive, absent),
        }

    def _select_evidence(self, edges: Sequence[tuple[int, int]], absent: AbsentEdges) -> Evidence:
        graph = self._graph
        edge = max(
            edges, key=lambda x: (graph.status[x], graph.effect[x], absent.get_edge(*x).rank)
        )
        effect, error = (
            graph.get_estimate(edge) if graph.status[edge] else absent.get_edge(*edge)[1:3]
        )
        margin = T_95 * error
        sizes = (float(f"{x:.4g}") for x in (effect, max(0, effect - margin), effect + margin))
        return Evidence(self._sources[edge[0]], self._targets[edge[1]], *sizes)


def _get_answer(yes: bool | np.bool, no: bool | np.bool) -> bool | None:
    return True if yes else False if no else None
