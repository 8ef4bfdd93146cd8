"""Reachability in a directed graph, and the structural matrices of an environment."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

NodeMask = NDArray[np.bool_]


class StructuralMatrices(NamedTuple):
    """The five structural matrices of Huang et al. (2022). Rows are causes."""

    state_to_state: Any
    action_to_state: Any
    state_to_reward: Any
    """Termination counts as reward."""
    action_to_reward: Any
    state_to_observation: Any

    def find_sufficient_states(self) -> NodeMask:
        """Return the ASRs by the graph criterion: the reward's parents and their ancestors."""
        return find_ancestors(
            np.asarray(self.state_to_state) > 0, np.asarray(self.state_to_reward) > 0
        )


def find_descendants(adjacency: NDArray[np.bool_], nodes: NodeMask) -> NodeMask:
    """Return `nodes` and their descendants, where `adjacency[i, j]` is an edge from i to j."""
    visited, frontier = nodes.copy(), nodes
    while frontier.any():
        frontier = adjacency[frontier].any(axis=0) & ~visited
        visited |= frontier
    return visited


def find_ancestors(adjacency: NDArray[np.bool_], nodes: NodeMask) -> NodeMask:
    """Return `nodes` and their ancestors, where `adjacency[i, j]` is an edge from i to j."""
    return find_descendants(adjacency.T, nodes)
