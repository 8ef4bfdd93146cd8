"""What either method returns, and its conversion to the stored evidence."""

from typing import Literal, NamedTuple

import numpy as np

from endorl.discovery.identification.results import round_significant
from endorl.discovery.result import Relevance
from endorl.networks.controller import ControllerNetwork
from endorl.offline.encoded_log import EncodedLog
from endorl.offline.intervals import combine_estimates, estimate_mean
from endorl.offline.limits import compute_action_limits
from endorl.offline.results import (
    ASSUMPTION,
    ActionRange,
    Estimate,
    OfflineEvaluation,
    PidSettings,
    ReplayedColumn,
)

REPLAY_COUNT, REPLAY_ROWS, MAX_REPLAYED_COLUMNS = 2, 400, 6
MAX_DATA_FACTOR = 100


class TrainingOutcome(NamedTuple):
    """A controller, and each estimator's view of it."""

    network: ControllerNetwork
    is_clone: bool
    estimators: dict[str, Estimate]
    """Empty for a clone that was not evaluated."""
    replays: tuple[ReplayedColumn, ...] = ()
    pid: tuple[PidSettings, ...] = ()
    pid_estimate: Estimate | None = None

    def build_evaluation(
        self, log: EncodedLog, relevance: Relevance, method: Literal["model", "model-free"]
    ) -> OfflineEvaluation:
        """Return the verdict with its evidence."""
        dataset, rows = log.dataset, log.held_out_rows
        estimates = list(self.estimators.values())
        if self.is_clone:
            # A copy earns what the logged controller does, which the log gives to this precision.
            rng, rewards = np.random.default_rng(0), log.steps.reward[None, rows]
            level = estimate_mean(rewards, np.ones(len(rows)), rng)
            center = float(np.mean([x.improvement for x in estimates] or 0))
            low, high = (center + x - level.improvement for x in (level.low, level.high))
            estimates.append(Estimate(center, low, high))
        estimate = combine_estimates(estimates)
        limits = zip(dataset.action_names, *compute_action_limits(dataset, log.config), strict=True)
        return OfflineEvaluation(
            **vars(estimate),
            verdict="better" if estimate.low > 0 else "unknown",
            method=method,
            policy="cloned" if self.is_clone else "optimized",
            logged_reward=float(dataset.reward[rows].mean(dtype=float)),
            held_out_steps=len(rows),
            estimators=self.estimators,
            assumption=ASSUMPTION,
            remedy="" if estimate.low > 0 else self._describe_remedy(estimate, log, relevance),
            limits=tuple(
                ActionRange(name, *map(float, bounds))
                for (name, *bounds), count in zip(limits, dataset.actions.levels, strict=True)
                if not count
            ),
            pid=self.pid,
            pid_estimate=self.pid_estimate,
            replays=self.replays,
        )

    def _describe_remedy(self, estimate: Estimate, log: EncodedLog, relevance: Relevance) -> str:
        moves = "rows in which the actions are moved deliberately, by noise or by set-point changes"
        if relevance.test_plan:
            moves += ", as in test_plan.csv"
        if deficiencies := [x.deficiency for x in relevance.excitation if x.deficiency]:
            return (
                f"The log does not show what the actions do: {deficiencies[0]}. It needs {moves}."
            )
        lowest = min((x.improvement for x in self.estimators.values()), default=0)
        # The interval narrows with the square root of the rows.
        factor = ((lowest - estimate.low) / lowest) ** 2 if lowest > 0 else np.inf
        if self.is_clone:
            return f"No policy was clearly better than the logged one. To find one takes {moves}."
        if factor > MAX_DATA_FACTOR:
            return f"The estimators cannot settle it. Evaluate it in a simulator, or log {moves}."
        row_count = float(f"{max(2, factor) * len(log.steps.first):.1g}")
        return f"About {row_count:,.0f} rows like these would settle it, or fewer {moves}."


def describe_replays(
    log: EncodedLog, rows: np.ndarray, action_changes: np.ndarray, signal_changes: np.ndarray
) -> tuple[ReplayedColumn, ...]:
    """Return the outputs and the actions over a few stretches, in the log's units.

    Args:
        log: The log.
        rows: Consecutive held-out rows.
        action_changes: The simulated less the logged encoded action, for each of `rows`.
        signal_changes: The same for the encoded signals.
    """
    dataset, roles, encoder = log.dataset, log.roles, log.encoder
    outputs = [x for x in roles.endogenous if x in roles.reward_inputs] or roles.endogenous
    signals = np.asarray(encoder.signals.signal)
    logged_signals = log.signal_units[0] + log.signal_units[1] * log.steps.signals[rows]
    simulated_signals = logged_signals + log.signal_units[1] * signal_changes
    columns = {}
    for index in np.flatnonzero(np.isin(signals, outputs) & ~encoder.signals.is_indicator):
        setpoint = log.get_columns([roles.setpoint_by_output.get(int(signals[index]), -1)])
        courses = logged_signals[:, index], simulated_signals[:, index], *logged_signals.T[setpoint]
        columns[dataset.observations.names[signals[index]]] = courses
    columns = dict(list(columns.items())[:MAX_REPLAYED_COLUMNS])
    logged_actions = log.action_units[0] + log.action_units[1] * log.steps.action[rows]
    simulated_actions = logged_actions + log.action_units[1] * action_changes
    for dimension, name in enumerate(dataset.action_names[:MAX_REPLAYED_COLUMNS]):
        own = np.asarray(encoder.actions.signal) == dimension
        # A discrete action is drawn as the index of its category.
        weights = np.arange(own.sum()) if dataset.actions.levels[dimension] else np.ones(1)
        columns[name] = logged_actions[:, own] @ weights, simulated_actions[:, own] @ weights
    starts = np.unique(np.linspace(0, max(len(rows) - REPLAY_ROWS, 0), REPLAY_COUNT, dtype=int))
    return tuple(
        ReplayedColumn(
            name,
            int(rows[start]),
            *(round_significant(x[start : start + REPLAY_ROWS], np.ptp(courses)) for x in courses),
        )
        for start in starts
        for name, courses in columns.items()
    )
