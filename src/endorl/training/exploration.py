"""Rollouts of random actions, and the replay of their seeds with other actions."""

from collections.abc import Callable, Sequence

import numpy as np

from endorl.config import SourceConfig
from endorl.core.errors import UsageError
from endorl.core.protocols import Env, IterationResult
from endorl.core.trajectory import Trajectory, merge_rollouts
from endorl.datasets.minari import resolve_minari_output_directory, write_minari_dataset
from endorl.maths.distributions import create_distribution
from endorl.representations.signal_selection import SelectedSignals
from endorl.rollout.collect import Actor, RolloutState, collect_rollout, reset_rollout
from endorl.rollout.exploration import RandomPolicy
from endorl.training.frame_buffer import FrameBuffer
from endorl.training.schedule import RolloutSchedule, StepCounters

MIN_ROLLOUT_STEPS = 1_024
MIN_ROLLOUT_ROWS = 128
MIN_REPLAY_ROWS = 100
"""A shorter replay could end before a delayed effect of the actions arrives."""


def select_all_signals(env: Env) -> SelectedSignals:
    """Return the representation that reads every signal of `env`."""
    category_counts = env.observations.levels
    return SelectedSignals.from_gains(category_counts, np.ones(len(category_counts)))


def get_rollout_steps(env: Env) -> int:
    """Return the steps in one exploratory rollout of `env`, over all parallel environments."""
    return max(MIN_ROLLOUT_STEPS, MIN_ROLLOUT_ROWS * env.num_envs)


def collect_random_rollout(
    schedule: RolloutSchedule,
    counters: StepCounters,
    rollout_state: RolloutState,
    *,
    hold_actions: bool = True,
    std: float = 1.0,
) -> tuple[RolloutState, Trajectory]:
    """Collect one rollout of allowed actions that ignore the rest of the observation.

    Args:
        schedule: The environment, the rollout's shape and the budget.
        counters: The steps taken so far, which seed the actions.
        rollout_state: The state from which collection continues.
        hold_actions: Repeat each action for a random number of steps.
        std: The standard deviation of continuous actions, as a fraction of half their range.
    """
    env = schedule.env
    is_masked = env.observations.mask_size > 0
    policy = RandomPolicy(create_distribution(env.actions, is_masked=is_masked))
    sampler = policy if hold_actions else policy.distribution
    shape = schedule.rollout_length, env.num_envs
    noise = sampler.sample_noise(schedule.create_rng(counters), shape)
    # Scaling Gumbel noise leaves a uniform choice uniform, so discrete actions ignore `std`.
    noise *= std
    actor = Actor(select_all_signals(env), policy)
    return collect_rollout(env, actor, rollout_state, noise, schedule.get_length_limit(counters))


def check_dataset_target(env: Env, config: SourceConfig) -> None:
    """Raise before the first step if `config.save_dataset` could not be written."""
    if config.save_dataset is not None:
        if env.observations.images:
            raise UsageError(
                f"--save-dataset {config.save_dataset} does not support image observations, "
                "since only downsampled frames are stored."
            )
        resolve_minari_output_directory(config.save_dataset)


def save_rollouts(env: Env, dataset_id: str, rollouts: Sequence[Trajectory]) -> None:
    """Save consecutive `rollouts` of `env` as a Minari dataset, at the id or path `dataset_id`."""
    write_minari_dataset(dataset_id, merge_rollouts(rollouts), env.observations, env.actions)


def record_exploration(
    env: Env,
    config: SourceConfig,
    report_progress: Callable[[IterationResult], None],
    frame_buffer: FrameBuffer,
) -> list[Trajectory]:
    """Return `config.steps` steps of held random actions, and save them if `config` asks."""
    if env.observations.mask_size:
        raise UsageError(
            "A world model does not support action masks. To ignore them, pass --no-action-masks. "
            "Or record allowed actions with discover --save-dataset, and fit that dataset."
        )
    check_dataset_target(env, config)
    schedule = RolloutSchedule(env, config.steps, get_rollout_steps(env), config.seed)
    counters, rollout_state = StepCounters(), reset_rollout(env, select_all_signals(env))
    rollouts: list[Trajectory] = []
    while not counters.finished:
        rollout_state, trajectory = collect_random_rollout(schedule, counters, rollout_state)
        counters, trajectory = schedule.count_rollout(counters, trajectory)
        rollouts.append(frame_buffer.store_rollout(trajectory, rollouts))
        report_progress(IterationResult(counters.step, {}, counters.finished))
    if config.save_dataset is not None:
        save_rollouts(env, config.save_dataset, rollouts)
    return rollouts


def find_action_invariant(
    original: Sequence[Trajectory], replay: Sequence[Trajectory]
) -> np.ndarray | None:
    """Mark the signals that took the same values when the same seeds got other actions.

    Args:
        original: Consecutive rollouts that start with a reset.
        replay: Consecutive rollouts that start with a reset to the same seeds.

    Returns:
        True for each signal that changed within an episode and was identical over every step that
        both versions of an episode share. None if too few episodes were reproduced to tell.
    """
    if not replay or sum(len(rollout.reward) for rollout in original) < MIN_REPLAY_ROWS:
        return None
    signal_count, pair_count = original[0].obs.shape[-1], 0
    identical, varied = np.ones(signal_count, bool), np.zeros(signal_count, bool)
    for env_index in range(original[0].reward.shape[1]):
        versions = (_split_episodes(rollouts, env_index) for rollouts in (original, replay))
        for original_obs, replay_obs in zip(*versions, strict=False):
            length = min(len(original_obs), len(replay_obs))
            # A different initial observation means that the seed was not repeated.
            if np.array_equal(original_obs[0], replay_obs[0]):
                pair_count += 1
                identical &= (original_obs[:length] == replay_obs[:length]).all(axis=0)
                varied |= (original_obs[:length] != original_obs[0]).any(axis=0)
    return identical & varied if pair_count > 1 else None


def _split_episodes(rollouts: Sequence[Trajectory], env_index: int) -> list[np.ndarray]:
    """Return the observations of each episode of one environment."""
    columns = [Trajectory(*(x[:, [env_index]] for x in rollout)) for rollout in rollouts]
    recording = merge_rollouts(columns)
    return np.split(recording.obs[:, 0], np.flatnonzero(recording.first[1:, 0]) + 1)
