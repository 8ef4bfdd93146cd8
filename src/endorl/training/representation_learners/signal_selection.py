"""The learner of `--state auto`: select signals by discovery, and revise them during training."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import numpy as np

from endorl.builder import AgentState
from endorl.core.trajectory import Trajectory
from endorl.discovery.pipeline import check_discovery_size
from endorl.discovery.result import Relevance
from endorl.representations.signal_selection import SelectedSignals
from endorl.training.advantage_monitor import AdvantageMonitor
from endorl.training.discovery_schedule import (
    compute_growth_factor,
    detect_rare_event,
    is_follow_up_due,
    is_reward_mostly_noise,
    reset_event_statistics,
)
from endorl.training.fine_tuning import revise_inherited_verdicts
from endorl.training.frontier_search import collect_frontier_rollout, find_searchable_signals
from endorl.training.history import HistoryLimits, add_rollout, discover_from_history, list_rollouts
from endorl.training.representation_learners.base import (
    IterationLog,
    RepresentationLearner,
    RepresentationUpdate,
)
from endorl.training.schedule import RandomStream
from endorl.training.state import MonitorState, TrainState
from endorl.training.trainer import IDLE_GAIN, OnlineTrainer

RECENT_STEPS = 16_384
"""How many of the policy's latest steps a later discovery reads, beside the exploration."""
ARCHIVED_STEPS = 16_384
MIN_ARCHIVED_ROLLOUTS = 5
HELD_ACTION_FRACTION = 0.25
"""The fraction of the exploration's rollouts with held actions. The agent never trains on them."""
MAX_EXPLORATION_FRACTION, MAX_EXPLORATION_STEPS = 0.25, 32_768
"""Bounds on exploring beyond `explore_steps`."""
MAX_SEARCH_FRACTION, MAX_SEARCH_STEPS = 0.05, 2_048
"""Bounds on the frontier search that follows the first verdicts if they find exogenous reward."""
LAST_REMOVAL_FRACTION = 0.9
"""The policy needs time to adapt, so no input is removed after this fraction of the budget."""


class SignalSelectionLearner(RepresentationLearner):
    """Gives the policy the signals that discovery retains.

    Raises:
        UsageError: The discovery would not fit in memory.
    """

    def __init__(self, trainer: OnlineTrainer) -> None:
        super().__init__(trainer)
        config = trainer.config
        self._limits = HistoryLimits(
            max(1, RECENT_STEPS // trainer.rollout_steps),
            max(MIN_ARCHIVED_ROLLOUTS, ARCHIVED_STEPS // trainer.rollout_steps),
        )
        self._monitor = None
        if config.select and not trainer.algorithm.needs_complete_episodes:
            self._monitor = AdvantageMonitor(trainer, self._limits.recent)
        self._explore_rollouts = round(
            trainer.explore_steps / (trainer.rollout_steps * config.control.repeat)
        )
        explored_steps = min(config.explore_steps, config.steps) + trainer.rollout_steps
        check_discovery_size(
            trainer.env.observations, explored_steps + RECENT_STEPS + ARCHIVED_STEPS
        )

    def start_fine_tuning(self, state: TrainState) -> TrainState:
        """Apply this run's `keep` to the inherited verdicts."""
        relevance = state.relevance.apply_overrides(keep=self._trainer.config.keep, drop=())
        return self._apply_selection(state, relevance)

    def explore(self, state: TrainState, log: IterationLog) -> TrainState:
        """Take held actions, then repeat their seeds with the actions of an untrained policy."""
        trainer, config = self._trainer, self._trainer.config
        held_count = int(HELD_ACTION_FRACTION * self._explore_rollouts)
        hold_actions = not state.replay_start and len(state.explored) < held_count
        std = config.ppo.initial_std if config.algo == "ppo" and not hold_actions else 1.0
        state = trainer.explore_randomly(state, log, hold_actions=hold_actions, std=std)
        if hold_actions and len(state.explored) == held_count:
            # The reset also keeps the agent from training on states that held actions reached.
            state = trainer.repeat_seeds(state)
        return state

    def fit(self, state: TrainState, log: IterationLog) -> TrainState:
        """Run the first discovery, and extend the exploration if its verdicts are too unsure."""
        trainer, config = self._trainer, self._trainer.config
        state = replace(state, relevance=discover_from_history(state, trainer.env.actions, config))
        target = min(
            2 * state.counters.step,
            int(MAX_EXPLORATION_FRACTION * config.steps),
            MAX_EXPLORATION_STEPS,
        )
        may_extend = config.recheck and config.subtract and target >= 1.5 * state.counters.step
        if may_extend and is_reward_mostly_noise(state):
            log.notes.append(
                f"Unsure signals explain most of the reward. Exploring until step {target:,}."
            )
            state = replace(state, exploration_target=target)
        else:
            if config.recheck and not state.relevance.exogenous_reward.is_zero:
                state = self._search_for_termination(state)
            state = reset_event_statistics(replace(state, last_fit_step=state.counters.step))
        return replace(state, agent_state=trainer.init_agent_state(state.relevance))

    def select_pretraining_rollouts(self, state: TrainState) -> Sequence[Trajectory]:
        """Return the rollouts after the held actions, or for an on-policy algorithm the latest."""
        rollouts = super().select_pretraining_rollouts(state)
        if self._trainer.algorithm.has_replay_buffer:
            return rollouts
        # Each update moves an on-policy algorithm further from the behaviour policy.
        return rollouts[-max(1, self._explore_rollouts - state.replay_start) :]

    def observe_rollout(
        self, state: TrainState, rollout: Trajectory, behavior_agent: AgentState, log: IterationLog
    ) -> TrainState:
        """Retain `rollout`, and restore the signals on which the best action depends."""
        if not self._trainer.config.recheck:
            return state
        state = add_rollout(state, rollout, self._limits)
        if self._monitor is not None:
            state, z_scores = self._monitor.update(state, behavior_agent)
            if z_scores:
                state = self._restore_signals(state, z_scores)
                names = ", ".join(state.relevance.signals[index].name for index in z_scores)
                log.notes.append(f"The best action depends on {names}, which the agent now reads.")
        return state

    def finish_rollback(self, state: TrainState, rejected: TrainState) -> TrainState:
        """Keep what the rejected verdicts added: further signals, and an end to subtraction."""
        relevance = _merge_verdicts(state.relevance, rejected.relevance)
        if rejected.relevance.exogenous_reward.is_zero:
            relevance = replace(
                relevance,
                exogenous_reward=rejected.relevance.exogenous_reward,
                exogenous_share=0.0,
                ends_early=rejected.relevance.ends_early,
            )
        state = self._apply_selection(replace(state, monitor=MonitorState()), relevance)
        return reset_event_statistics(state)

    def update(self, state: TrainState, log: IterationLog) -> RepresentationUpdate:
        """Run discovery again after a rare event, or when the schedule is due."""
        config = self._trainer.config
        if not config.recheck:
            return RepresentationUpdate(state)
        if not state.last_fit_step:
            return self._review_inherited_verdicts(state)
        state, is_event = detect_rare_event(state)
        growth = compute_growth_factor(state, is_monitored=self._monitor is not None)
        may_remove = state.counters.step <= LAST_REMOVAL_FRACTION * config.steps
        is_due = state.counters.step >= growth * state.last_fit_step or is_follow_up_due(state)
        if is_event or (may_remove and is_due):
            return self._rerun_discovery(state, may_remove=may_remove)
        return RepresentationUpdate(state)

    def finish_iteration(
        self, state: TrainState, previous: TrainState, log: IterationLog
    ) -> TrainState:
        """Report the first verdicts, and every later change of the retained signals."""
        relevance, before = state.relevance, previous.relevance
        if relevance is not before and (not before.steps or relevance.keep != before.keep):
            log.notes.append(relevance.summary_line)
        return super().finish_iteration(state, previous, log)

    def _search_for_termination(self, state: TrainState) -> TrainState:
        """Test the assumption behind subtracting a reward: that actions cannot end the episode."""
        trainer = self._trainer
        step_count = min(MAX_SEARCH_STEPS, MAX_SEARCH_FRACTION * trainer.config.steps)
        target = state.counters.step + int(step_count)
        searchable = find_searchable_signals(state.relevance)
        if trainer.has_reached_step(state, target) or not searchable.size:
            return state
        while not trainer.has_reached_step(state, target):
            collected = collect_frontier_rollout(trainer.schedule, state)
            state, trajectory, _ = trainer.record_rollout(state, *collected)
            state = add_rollout(state, trajectory, self._limits)
        if any(x.terminated.any() for x in state.recent):
            relevance = discover_from_history(state, trainer.env.actions, trainer.config)
            state = replace(state, relevance=relevance)
        return trainer.reset_episodes(state)

    def _restore_signals(self, state: TrainState, z_scores: dict[int, float]) -> TrainState:
        signals = list(state.relevance.signals)
        for index, z_score in z_scores.items():
            signals[index] = replace(
                signals[index],
                verdict="keep",
                reason=f"The best action depends on it (advantage test at step "
                f"{state.counters.step:,}, z = {z_score:.1f}).",
                predicts_return=True,
                affects_decision=True,
                # The earlier estimates of these edges came from steps that did not show them.
                evidence={k: x for k, x in signals[index].evidence.items() if k == "controllable"},
                idle=False,
                remedy="",
            )
        state = replace(state, restored=(*state.restored, *z_scores))
        return self._apply_selection(state, replace(state.relevance, signals=tuple(signals)))

    def _review_inherited_verdicts(self, state: TrainState) -> RepresentationUpdate:
        """Run a fine-tuning run's first discovery, once it has as many steps as an exploration."""
        if not self._trainer.has_reached_step(state, self._trainer.explore_steps):
            return RepresentationUpdate(state)
        # The monitor's pending statistics refer to the recent rollouts.
        monitor = state.monitor._replace(pending=())
        state = replace(state, explored=state.recent, recent=(), monitor=monitor)
        return self._rerun_discovery(state, may_remove=True)

    def _rerun_discovery(self, before: TrainState, *, may_remove: bool) -> RepresentationUpdate:
        trainer = self._trainer
        relevance = discover_from_history(before, trainer.env.actions, trainer.config)
        if trainer.config.init_from is not None:
            rollouts = list_rollouts(before)
            relevance = revise_inherited_verdicts(before.relevance, relevance, rollouts)
        if not may_remove:
            relevance = _merge_verdicts(relevance, before.relevance)
        state = self._apply_selection(
            replace(before, last_fit_step=before.counters.step), relevance
        )
        is_subtracting = trainer.get_subtracted_reward(state) is not None
        # A new input starts with zero weights and the raw reward is always sound, so only a
        # removal or a new reward model can do harm.
        is_reduced = trainer.compute_gains(relevance) < trainer.compute_gains(before.relevance)
        return RepresentationUpdate(
            reset_event_statistics(state),
            needs_trial=is_subtracting or bool(is_reduced.any()),
            needs_refill=is_subtracting or trainer.get_subtracted_reward(before) is not None,
        )

    def _apply_selection(self, state: TrainState, relevance: Relevance) -> TrainState:
        """Return `state` with these verdicts, and an agent that reads the signals they retain."""
        trainer, agent_state = self._trainer, state.agent_state
        old_selection, gains = agent_state.selection, trainer.compute_gains(relevance)
        if np.array_equal(gains, old_selection.get_signal_gains()):
            return replace(state, relevance=relevance)
        selection = SelectedSignals.from_gains(
            trainer.env.observations.levels, gains, old_selection.moments
        )

        def transfer_weights(source_indices: np.ndarray) -> Any:
            rng = trainer.schedule.create_rng(state.counters, RandomStream.INITIALIZATION)
            return trainer.algorithm.remap_inputs(agent_state.algorithm_state, source_indices, rng)

        source_indices = selection.get_source_indices(old_selection)
        algorithm_state = transfer_weights(source_indices)
        full_gain = eqx.tree_at(lambda x: x.gain, old_selection, np.ones(old_selection.size))
        all_source_indices = selection.get_source_indices(full_gain)
        has_restored_idle = not np.array_equal(source_indices, all_source_indices)
        if has_restored_idle and not trainer.algorithm.needs_complete_episodes:
            # A formerly idle signal's weights shrink as its gain grows, to preserve the policy.
            with_idle = transfer_weights(all_source_indices)
            algorithm_state = jax.tree.map(_scale_idle_weights, algorithm_state, with_idle)
        agent_state = AgentState(selection, None, algorithm_state)
        return replace(state, relevance=relevance, agent_state=agent_state, monitor=MonitorState())


def _scale_idle_weights(without_idle: Any, with_idle: Any) -> Any:
    if without_idle is with_idle or not eqx.is_inexact_array(without_idle):
        return without_idle
    return without_idle + IDLE_GAIN * (with_idle - without_idle)


def _merge_verdicts(relevance: Relevance, other: Relevance) -> Relevance:
    """Return `relevance`, with the verdict of `other` on each signal that it reads more fully."""
    signals = tuple(
        max(pair, key=lambda signal: (signal.verdict != "drop", not signal.idle))
        for pair in zip(relevance.signals, other.signals, strict=True)
    )
    return replace(relevance, signals=signals)
