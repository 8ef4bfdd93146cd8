"""How sure an edge of an ARX model is, and which edges only filter sensor noise."""

from collections.abc import Collection

import numpy as np

from endorl.discovery.config import DOMINANCE_RATIO
from endorl.discovery.graph.causal_graph import CausalGraph, Status
from endorl.discovery.identification.arx import ArxDesign, SourceTest
from endorl.discovery.regression.significance import compute_z_score
from endorl.maths.graph import find_ancestors, find_descendants


def compute_status(
    graph: CausalGraph, design: ArxDesign, test: SourceTest, part: np.ndarray, residual: np.ndarray
) -> Status:
    """Return an edge's status. It is established only if no few blocks of time carry it.

    Args:
        graph: Gives the thresholds.
        design: The histories.
        test: The test of the edge's source.
        part: What only that source explains, at each step.
        residual: Of the whole fit.
    """
    library = graph.library
    if test.z < library.linear_z:
        return Status.ABSENT
    cluster_z = compute_z_score(part, residual + part, design.matrix.cluster_starts)
    is_established = test.z >= library.nonlinear_z and cluster_z >= library.linear_z
    return Status.ESTABLISHED if is_established else Status.POSSIBLE


def mark_causal_edges(
    strengths: np.ndarray,
    shared_strengths: np.ndarray,
    transient_edges: Collection[tuple[int, int]],
    is_responsive: np.ndarray,
) -> np.ndarray:
    """Mark the edges that are not explained by their source being a second sensor of something.

    Such a source descends, by a far stronger path, from the target or from one of its parents.

    Args:
        strengths: Each edge's `SourceTest.strength`, with axes (source, target).
        shared_strengths: The same for the dependence of two signals within one row.
        transient_edges: The edges without a steady-state effect. Only for those does a dependence
            within one row count as a path, since two real disturbances may share a cause.
        is_responsive: Marks the actions, and the signals that may respond to their instruments.
    """
    is_unconfirmed, is_causal = np.outer(is_responsive, ~is_responsive), strengths > 0
    # An edge that halves the prediction error is worth keeping, whatever its mechanism.
    for source, target in np.argwhere(is_causal & (strengths < 1)).tolist():
        minimum = DOMINANCE_RATIO * strengths[source, target]
        is_stronger = ~is_unconfirmed & (strengths >= minimum)
        roots = is_stronger[:, target] | (np.arange(len(strengths)) == target)
        if (source, target) in transient_edges:
            is_stronger |= shared_strengths >= minimum
        is_causal[source, target] = not find_descendants(is_stronger, roots)[source]
    # A controller compensates a disturbance, so its loop reveals that disturbance.
    is_disturbance = find_ancestors(is_causal & ~is_unconfirmed, is_responsive) & ~is_responsive
    is_weak = strengths < DOMINANCE_RATIO * np.max(strengths * is_causal, axis=1)
    return is_causal & ~(is_unconfirmed & is_disturbance & is_weak)
