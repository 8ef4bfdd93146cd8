"""Costs already incurred.

What a delay line adds to the reward was decided at its head, so it cancels in the advantage.
"""

from dataclasses import replace

import numpy as np

from endorl.discovery.config import MIN_UNIQUE_VARIANCE
from endorl.discovery.graph.causal_graph import EXOGENOUS_REWARD, REWARD, CausalGraph, Status
from endorl.discovery.graph.structure_learning import Structure
from endorl.discovery.result import Relevance
from endorl.discovery.verdicts.classification import PREDICTS_EXOGENOUS_REWARD
from endorl.maths.graph import find_descendants


def reassign_delayed_reward_edges(structure: Structure) -> list[int]:
    """Move each exact delay's linear reward edge to its line's head, and return the delays."""
    graph = structure.graph
    if structure.ends_early or REWARD not in graph.models:
        return []
    reward_terms = [term for model in graph.models[REWARD] for term in model.regression.terms]
    nonlinear = {v for term in reward_terms if not term.is_linear for v in term.variables}
    is_fed_by = np.zeros((graph.matrix.variable_count,) * 2, bool)
    for signal in (signal for signal in graph.models if signal >= 0):
        is_fed_by[signal, _find_delayed_sources(graph, signal)] = True
    is_delay, reassigned = is_fed_by.any(axis=1), []
    for delay in sorted({*np.flatnonzero(is_delay).tolist()} - nonlinear):
        heads = find_descendants(is_fed_by, graph.matrix.build_mask(delay)) & ~is_delay
        if graph.status[delay, REWARD] and heads.any():
            edge = Status(graph.status[delay, REWARD]), *graph.get_estimate((delay, REWARD))
            graph.add_edge(delay, EXOGENOUS_REWARD, *edge)
            for head in np.flatnonzero(heads).tolist():
                graph.add_edge(head, REWARD, *edge)
            graph.status[delay, REWARD] = graph.effect[delay, REWARD] = 0
            reassigned.append(delay)
    return reassigned


def explain_delayed_costs(relevance: Relevance, delays: list[int]) -> Relevance:
    """Return `relevance`, with the reason for dropping `delays` and the signals that feed them."""
    signals = list(relevance.signals)
    for index, signal in enumerate(signals):
        if signal.verdict == "drop" and index in delays:
            reason = "It only adds to the reward what earlier actions have already settled."
            signals[index] = replace(signal, reason=reason)
        elif delays and signal.controllable and signal.reason == PREDICTS_EXOGENOUS_REWARD:
            reason = "It only predicts a part of the reward that earlier actions have settled."
            signals[index] = replace(signal, reason=reason)
    return replace(relevance, signals=tuple(signals))


def _find_delayed_sources(graph: CausalGraph, signal: int) -> list[int]:
    """Return the other signals of whose earlier values `signal` is an exact sum, if it is one."""
    if not graph.models[signal] or abs(graph.measure_memory(signal)) > MIN_UNIQUE_VARIANCE:
        return []
    regression = graph.models[signal][0].regression
    sources = sorted({v for term in regression.terms for v in term.variables} - {signal})
    is_sum = all(x.is_linear and not x.reads_any(graph.matrix.is_action) for x in regression.terms)
    # Exact but for the rounding of a logger.
    is_exact = regression.residual.std() < MIN_UNIQUE_VARIANCE * regression.target.std()
    return sources if is_sum and is_exact else []
