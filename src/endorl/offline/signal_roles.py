"""Which signals of a log a controller reads, which of them actions move, and their set points."""

from typing import NamedTuple

import numpy as np

from endorl.datasets.dataset import OfflineDataset, impute_missing_values
from endorl.discovery.identification.controllers import MAX_TRACKING_ERROR
from endorl.discovery.result import Relevance

MAX_REMEMBERED_SIGNALS = 24
"""A controller with a memory reads at most this many signals, beside those with `keep`."""


class SignalRoles(NamedTuple):
    """Indices of signals, in increasing order."""

    read: list[int]
    endogenous: list[int]
    """Those of `read` that actions may move."""
    setpoints: list[int]
    """Those of `read` that reach the plant only through the actions."""
    setpoint_by_output: dict[int, int]
    reward_inputs: list[int]
    """Those of `read` on which the reward may depend."""


def assign_roles(dataset: OfflineDataset, relevance: Relevance, *, has_memory: bool) -> SignalRoles:
    """Return the roles of the signals that `relevance` retains.

    With `has_memory`, the `unsure` signals with the weakest evidence may be left out.
    """
    names, signals = dataset.observations.names, relevance.signals
    controlled = {x for action in relevance.excitation for x in action.reads}
    declared = {*dataset.setpoints, *dataset.reward_inputs}

    def get_rank(index: int) -> tuple[bool, bool, float]:
        signal = signals[index]
        evidence = signal.evidence.get("affects_decision")
        is_needed = signal.verdict == "keep" or signal.name in declared | controlled
        return not is_needed, signal.idle, -evidence.effect if evidence else 0

    retained = np.flatnonzero(~relevance.get_verdict_mask("drop")).tolist()
    # The best policy may be constant, but a network needs an input.
    ranked = sorted(retained or [0], key=get_rank)
    limit = MAX_REMEMBERED_SIGNALS if has_memory else len(ranked)
    read = sorted(x for rank, x in enumerate(ranked) if rank < limit or not get_rank(x)[0])
    likely = {x for action in relevance.excitation for x in action.likely_setpoints}
    setpoints = [x for x in read if names[x] in {*dataset.setpoints, *likely}]
    endogenous = [x for x in read if signals[x].controllable is not False and x not in setpoints]
    reward_inputs = [x for x in read if names[x] in dataset.reward_inputs]
    if not dataset.has_known_reward:
        reward_inputs = read
    targets = [*setpoints, *(x for x in read if names[x] in declared and x not in endogenous)]
    outputs = [x for x in endogenous if x in reward_inputs] or endogenous
    pairs = _match_setpoints(dataset, list(dict.fromkeys(targets)), outputs)
    return SignalRoles(read, endogenous, setpoints, pairs, reward_inputs)


def _match_setpoints(
    dataset: OfflineDataset, targets: list[int], outputs: list[int]
) -> dict[int, int]:
    """Map each output to the target that it follows most closely, with each target used once."""
    layout, pairs = dataset.observations, dict[int, int]()
    values = impute_missing_values(dataset.obs, dataset.first) + np.array(layout.origin)
    errors = {
        (output, target): np.mean((values[:, output] - values[:, target]) ** 2) / variance
        for output in outputs
        for target in targets
        if (variance := values[:, output].var())
        and not layout.levels[output] + layout.levels[target]
    }
    for (output, target), error in sorted(errors.items(), key=lambda item: item[1]):
        is_declared = layout.names[target] in dataset.setpoints
        is_free = output not in pairs and target not in pairs.values()
        if is_free and (is_declared or error < MAX_TRACKING_ERROR):
            pairs[output] = target
    return pairs
