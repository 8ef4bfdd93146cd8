"""The bounded history of rollouts that a run retains, and discovery on that history."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from endorl.config import SelectionConfig
from endorl.core.actions import ActionLayout
from endorl.core.trajectory import Trajectory
from endorl.discovery.pipeline import discover_signals
from endorl.discovery.result import Relevance
from endorl.training.exploration import find_action_invariant
from endorl.training.state import Archive, TrainState
from endorl.training.train_step import compute_net_reward

MIN_SEGMENT_ROWS, MAX_SEGMENT_STEPS = 128, 2_048
"""A segment has this many rows, which shows delayed effects, or else about this many steps."""


class HistoryLimits(NamedTuple):
    """How many rollouts are retained, beside the exploration."""

    recent: int
    archived: int


def add_rollout(state: TrainState, trajectory: Trajectory, limits: HistoryLimits) -> TrainState:
    """Return `state` with `trajectory` as its latest rollout, and the oldest segment archived.

    A segment is several consecutive rollouts, which are archived and evicted together. A good
    policy stops visiting bad states, so a full archive keeps the segments with the most extreme
    rewards, the most terminations or a rare event, and a uniform sample of the others.
    """
    recent, size = (*state.recent, trajectory), _get_segment_size(trajectory)
    if len(recent) < limits.recent + size:
        return replace(state, recent=recent)
    segment, iteration = recent[:size], state.counters.iteration - len(recent) + 1
    model = state.relevance.exogenous_reward
    rewards = np.concatenate([compute_net_reward(x, model)[x.valid] for x in segment])
    priority = [
        rewards.max(initial=-np.inf),
        -rewards.min(initial=np.inf),
        sum(x.terminated.sum() for x in segment),
        any(iteration <= event < iteration + size for event in state.event_iterations),
        np.random.default_rng(iteration).random(),
    ]
    rollouts = [*state.archive.rollouts, *segment]
    priorities = np.vstack(
        [state.archive.priorities.reshape(-1, len(priority)), *[priority] * size]
    )
    if len(rollouts) > limits.archived:
        by_segment = priorities[::size]
        # Ties rank last, so that a criterion that is the same for all protects none.
        ranks = (by_segment[:, None] <= by_segment[None]).sum(axis=1)
        start = size * int(ranks.min(axis=1).argmax())
        del rollouts[start : start + size]
        priorities = np.delete(priorities, slice(start, start + size), axis=0)
    return replace(state, recent=recent[size:], archive=Archive(tuple(rollouts), priorities))


def _get_segment_size(rollout: Trajectory) -> int:
    """Return the number of rollouts like `rollout` in one segment."""
    row_count, step_count = len(rollout.reward), rollout.reward.size
    return math.ceil(min(MIN_SEGMENT_ROWS / row_count, MAX_SEGMENT_STEPS / step_count))


def split_archive(rollouts: Sequence[Trajectory]) -> list[list[Trajectory]]:
    """Return archived `rollouts` as segments, split wherever one does not continue the last."""
    segments: list[list[Trajectory]] = []
    for index, rollout in enumerate(rollouts):
        is_start = index % _get_segment_size(rollout) == 0
        if is_start or not np.array_equal(rollouts[index - 1].obs[-1], rollout.obs[0]):
            segments.append([])
        segments[-1].append(rollout)
    return segments


def list_rollouts(state: TrainState) -> list[Trajectory]:
    """Return every retained rollout, oldest first."""
    return [*state.explored, *state.archive.rollouts, *state.recent]


def discover_from_history(
    state: TrainState, actions: ActionLayout, config: SelectionConfig
) -> Relevance:
    """Return new verdicts from every retained rollout, with the user's overrides applied.

    Only the overrides and the restored signals carry over, so a false keep can be reversed.
    """
    previous, overrides = state.relevance, {"keep": config.keep, "drop": config.drop}
    prior = Relevance.create_unexamined(previous.observations)
    signals = list(prior.signals)
    for index in state.restored:
        signals[index] = previous.signals[index]
    prior = replace(prior, signals=tuple(signals), ends_early=previous.ends_early)
    recordings = [state.explored, *split_archive(state.archive.rollouts), state.recent]
    recordings = [rollouts for rollouts in recordings if rollouts]
    original, replay = state.explored[: state.replay_start], state.explored[state.replay_start :]
    prior, invariant = prior.apply_overrides(**overrides), find_action_invariant(original, replay)
    relevance = discover_signals(recordings, actions, prior, config, action_invariant=invariant)
    model = relevance.exogenous_reward
    if not model.is_zero:
        # Every fit has a mean of zero on the same steps, so that the net return has one offset.
        values = np.concatenate([model(x.obs[:-1], x.obs[1:])[x.valid] for x in state.explored])
        model = model._replace(offset=np.array(model.offset - values.mean(dtype=float), np.float32))
    return replace(relevance, exogenous_reward=model).apply_overrides(**overrides)
