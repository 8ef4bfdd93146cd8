"""When `train` explores further, and when it runs discovery again."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from endorl.core.trajectory import Trajectory
from endorl.discovery.config import ROWS_PER_COVARIATE
from endorl.networks.exogenous_reward import ExogenousReward
from endorl.training.history import list_rollouts
from endorl.training.state import TrainState
from endorl.training.train_step import compute_net_reward

OUTLIER_RANGES = 2.0
"""A reward is a rare event if it lies this many times the range so far outside that range."""
TERMINATION_GROWTH = 4
MIN_CONCLUSIVE_TERMINATIONS = 64
"""With fewer, discovery may have mistaken terminations that actions cause for a time limit."""
MIN_GROWTH, REFIT_GROWTH, MAX_GROWTH = 2, 4, 32
"""Factors by which the steps grow between two discoveries."""
SIGNALS_PER_GROWTH = 32
"""Once some are dropped, the factor is at least the number of signals over this."""
MIN_FOLLOW_UP_STEPS = 2_048
NOISE_VARIANCE_FRACTION = 0.5


def is_reward_mostly_noise(state: TrainState) -> bool:
    """Return whether unsure signals that actions may not move explain most of the net reward.

    The agent then learns little until more random steps show those signals to be exogenous, which
    lets their reward be subtracted.
    """
    relevance = state.relevance
    is_candidate = np.array([x.verdict != "keep" and not x.controllable for x in relevance.signals])
    if relevance.ends_early or not (is_candidate & relevance.get_verdict_mask("unsure")).any():
        return False
    rewards = _concatenate_net_rewards(state.explored, relevance.exogenous_reward).astype(float)
    observations = [(x.obs[..., is_candidate], x.valid) for x in state.explored]
    pairs = [np.dstack([obs[:-1], obs[1:]])[valid] for obs, valid in observations]
    inputs = np.concatenate(pairs, dtype=float)
    rewards, inputs = rewards - rewards.mean(), inputs - inputs.mean(axis=0)
    norms = np.linalg.norm(inputs, axis=0)
    inputs = inputs[:, norms > 0] / norms[norms > 0]
    strongest = np.argsort(-np.abs(rewards @ inputs))[: len(rewards) // ROWS_PER_COVARIATE**2]
    inputs = inputs[:, strongest]
    residuals = rewards - inputs @ np.linalg.lstsq(inputs, rewards)[0]
    return bool(residuals @ residuals < (1 - NOISE_VARIANCE_FRACTION) * (rewards @ rewards))


def reset_event_statistics(state: TrainState) -> TrainState:
    """Return `state` with the reward range and the terminations of the steps that it retains."""
    rewards = _concatenate_net_rewards(list_rollouts(state), state.relevance.exogenous_reward)
    reward_range = float(rewards.min()), float(rewards.max())
    return replace(state, reward_range=reward_range, termination_count=_count_terminations(state))


def detect_rare_event(state: TrainState) -> tuple[TrainState, bool]:
    """Return `state` with its latest rollout counted, and whether that held a rare event.

    A rare event is a reward far outside all earlier ones, or one of the first terminations. It is
    reported only while a signal or a part of the reward is withheld from the agent.
    """
    relevance, latest = state.relevance, state.recent[-1]
    if not state.reward_range:
        # Empty in a checkpoint that was migrated from format 1.
        return reset_event_statistics(state), False
    model = None if relevance.exogenous_reward.is_zero else relevance.exogenous_reward
    rewards, (low, high) = compute_net_reward(latest, model)[latest.valid], state.reward_range
    lowest, highest = float(rewards.min(initial=low)), float(rewards.max(initial=high))
    is_event = max(low - lowest, highest - high) > OUTLIER_RANGES * (high - low) or (
        latest.terminated.any()
        and not relevance.ends_early
        and state.termination_count < MIN_CONCLUSIVE_TERMINATIONS
        and _count_terminations(state) > TERMINATION_GROWTH * state.termination_count
    )
    state = replace(state, reward_range=(lowest, highest))
    is_withheld = (x.verdict == "drop" or x.idle for x in relevance.signals)
    if not (is_event and (model is not None or any(is_withheld))):
        return state, False
    event_iterations = (*state.event_iterations, state.counters.iteration)
    return replace(state, event_iterations=event_iterations), True


def is_follow_up_due(state: TrainState) -> bool:
    """Return whether the steps since the last rare event have doubled since the last discovery.

    The event may have been the policy's first visit to a region, of which discovery then had too
    few steps to show what matters there.
    """
    if not (state.event_iterations and state.relevance.get_verdict_mask("drop").any()):
        return False
    step = state.counters.step
    event_step = step * state.event_iterations[-1] // state.counters.iteration
    return step - state.last_fit_step >= max(MIN_FOLLOW_UP_STEPS, state.last_fit_step - event_step)


def compute_growth_factor(state: TrainState, *, is_monitored: bool) -> float:
    """Return the factor by which the steps grow before the next scheduled discovery.

    Its benefit is the fraction of the agent's inputs that it might remove, and its cost grows with
    the number of signals.

    Args:
        state: The training state.
        is_monitored: Whether the advantage test covers the dropped signals between discoveries.
    """
    relevance = state.relevance
    dropped = relevance.get_verdict_mask("drop")
    if dropped.any() and not is_monitored:
        return MIN_GROWTH
    is_settled = np.array([x.verdict == "keep" and bool(x.controllable) for x in relevance.signals])
    # More steps say nothing about a signal that stays constant.
    is_settled |= np.asarray(state.agent_state.selection.moments.variance) == 0
    unsettled_fraction = (~is_settled & ~dropped).sum() / max((~dropped).sum(), 1)
    limit = MAX_GROWTH
    if not relevance.exogenous_reward.is_zero:
        limit = REFIT_GROWTH
    elif dropped.any():
        limit = int(np.clip(len(dropped) // REFIT_GROWTH, REFIT_GROWTH, MAX_GROWTH))
    growth = MIN_GROWTH / unsettled_fraction if unsettled_fraction else limit
    if dropped.any():
        growth = max(growth, len(dropped) / SIGNALS_PER_GROWTH)
    return min(growth, limit)


def _concatenate_net_rewards(rollouts: Sequence[Trajectory], model: ExogenousReward) -> np.ndarray:
    return np.concatenate([compute_net_reward(x, model)[x.valid] for x in rollouts])


def _count_terminations(state: TrainState) -> int:
    return sum(int(x.terminated.sum()) for x in list_rollouts(state))
