"""Undo a change of representation, selection or reward model that lowers the return."""

from dataclasses import replace

import numpy as np
import scipy

from endorl.core.protocols import Algorithm
from endorl.rollout.collect import reset_memory
from endorl.rollout.episode_statistics import EPISODE_WINDOW_SIZE
from endorl.training.schedule import RolloutSchedule
from endorl.training.state import TrainState, Trial

MIN_TRIAL_STEPS = 8_192
MIN_EPISODES = 4
MIN_DECREASE_FRACTION = 0.1
"""A smaller decrease, as a fraction of the gain over random actions, is ordinary training noise."""


def start_trial(
    before: TrainState, after: TrainState, schedule: RolloutSchedule, algorithm: Algorithm
) -> TrainState:
    """Return `after`, with the agent of `before` kept until the change has proved harmless.

    A change during another's trial extends that trial.
    """
    trial = before.trial
    if trial is None:
        uses_segments = np.isnan(before.episode_statistics.latest[-MIN_EPISODES]).any()
        baseline = _get_returns(before, uses_segments=uses_segments)
        if len(baseline) < MIN_EPISODES:
            return after
        # A replay buffer is updated in place, so it is refilled after a rollback instead.
        algorithm_state = algorithm.refill_replay_buffer(before.agent_state.algorithm_state, [])
        agent_state = before.agent_state._replace(algorithm_state=algorithm_state)
        fallback = before.agent_version._replace(agent_state=agent_state)
        trial = Trial(fallback, baseline, bool(uses_segments), 0)
    deadline = after.counters.step + _compute_trial_steps(schedule, trial)
    return replace(after, trial=trial._replace(deadline=deadline))


def review_trial(
    state: TrainState, schedule: RolloutSchedule, significance: float
) -> tuple[TrainState, str | None]:
    """Compare the latest returns with those from before the change on trial, if there is one.

    Returns:
        The state and None, unless the return has decreased. Then the state with its earlier agent,
        whose replay buffer the caller must refill, and a message for the user.
    """
    trial = state.trial
    if trial is None:
        return state, None
    latest = _get_returns(state, uses_segments=trial.uses_segments)
    rollout_steps = schedule.rollout_length * schedule.env.num_envs
    # Bonferroni's correction, over the trial's iterations and both returns.
    test_count = 2 * max(1, _compute_trial_steps(schedule, trial) // rollout_steps)
    for column in range(2):  # The raw return, then the net return.
        before, after = trial.baseline[:, column], latest[:, column]
        if _has_return_decreased(state, trial, before, after, significance / test_count):
            state = replace(state, **trial.fallback._asdict(), trial=None)
            rollout_state = reset_memory(state.rollout_state, state.agent_state.representation)
            return replace(state, rollout_state=rollout_state), (
                f"The return fell from {before.mean():.4g} to {after.mean():.4g} after the last "
                "change of the agent's inputs or reward model, so that change was rolled back."
            )
    return replace(state, trial=None) if state.counters.step >= trial.deadline else state, None


def _get_returns(state: TrainState, *, uses_segments: bool) -> np.ndarray:
    """Return the raw return, the net return and the length of each of the latest episodes."""
    latest = (state.segment_statistics if uses_segments else state.episode_statistics).latest
    return latest[~np.isnan(latest).any(axis=1)]


def _compute_trial_steps(schedule: RolloutSchedule, trial: Trial) -> int:
    """Return the steps in which the window of episodes is replaced twice."""
    episode_steps = trial.baseline[:, 2].mean() * schedule.action_repeat
    return max(
        MIN_TRIAL_STEPS, int(2 * max(EPISODE_WINDOW_SIZE, schedule.env.num_envs) * episode_steps)
    )


def _has_return_decreased(
    state: TrainState, trial: Trial, before: np.ndarray, after: np.ndarray, significance: float
) -> bool:
    """Apply Welch's one-sided test at the level `significance`."""
    # A fine-tuning run may have no exploration.
    rewards = [x.reward[x.valid] for x in state.explored]
    random_reward = np.concatenate(rewards).mean(dtype=float) if rewards else 0.0
    gain = before.mean() - random_reward * trial.baseline[:, 2].mean()
    decrease = before.mean() - after.mean()
    if decrease <= MIN_DECREASE_FRACTION * min(abs(gain), abs(before.mean())):
        return False
    counts = np.array([len(before), len(after)])
    variances = np.array([before.var(ddof=1), after.var(ddof=1)]) / counts
    if not variances.any():
        return True
    degrees_of_freedom = variances.sum() ** 2 / np.sum(variances**2 / (counts - 1))
    p_value = scipy.special.stdtr(degrees_of_freedom, -decrease / np.sqrt(variances.sum()))
    return bool(p_value < significance)
