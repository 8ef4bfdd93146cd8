"""Directed exploration: drive each controllable signal to values that it has not yet taken.

Random actions need exponentially many steps to make a long run of correct actions, and a policy
gradient does not try one unless the reward leads there. This search plans optimistically, as
R-max does (Brafman and Tennenholtz, 2002), in a tabular model of one signal at a time.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from endorl.core.action_masks import replace_masked_actions
from endorl.core.actions import ActionLayout
from endorl.core.trajectory import Trajectory
from endorl.discovery.result import Relevance
from endorl.rollout.collect import RolloutState, collect_with_function
from endorl.training.schedule import RolloutSchedule
from endorl.training.state import TrainState

BINS_PER_UNIT, MAX_BIN = 16, 96
"""Bins are even in asinh of the standardised value, and cover 200 standard deviations."""
MAX_ACTIONS = 16
DISCOUNT = 0.95
INITIAL_SWEEPS = 64
RANDOM_ACTION_RATE = 0.03
"""Keeps the steps a randomised experiment."""


def find_searchable_signals(relevance: Relevance) -> np.ndarray:
    """Return the indices of the retained signals that actions move, except an action mask."""
    is_controllable = np.array([x.controllable is True for x in relevance.signals])
    is_controllable[len(is_controllable) - relevance.observations.mask_size :] = False
    return np.flatnonzero(is_controllable & ~relevance.get_verdict_mask("drop"))


def collect_frontier_rollout(
    schedule: RolloutSchedule, state: TrainState
) -> tuple[RolloutState, Trajectory]:
    """Collect one rollout in which each parallel environment explores one signal.

    Args:
        schedule: The environment, the rollout's shape and the budget.
        state: Must have at least one searchable signal. Its recent rollouts, which must all come
            from this search, are the model's data.
    """
    env, rng = schedule.env, schedule.create_rng(state.counters)
    env_indices = np.arange(env.num_envs)
    searchable = find_searchable_signals(state.relevance)
    assigned = searchable.take(env_indices + len(state.recent) * env.num_envs, mode="wrap")
    signals, table_indices = np.unique(assigned, return_inverse=True)
    model = _SignalModel(signals, state.explored, _list_actions(env.actions, schedule.seed))
    mask_size = env.observations.mask_size

    def find_allowed_actions(obs: np.ndarray) -> np.ndarray:
        return obs[:, model.actions + env.actions.mask_offsets - mask_size].all(axis=-1)

    for x in state.recent:
        model.add_transitions(x.obs[:-1][x.valid], x.action[x.valid], x.obs[1:][x.valid])
        if mask_size:
            model.add_masks(x.obs[:-1][x.valid], find_allowed_actions(x.obs[:-1][x.valid]))
    for _ in range(INITIAL_SWEEPS):
        model.iterate_values()
    previous_obs: list[np.ndarray] = []

    def select_action(memory: Any, action: Any, obs: Any, first: Any, time_index: int) -> tuple:
        obs, continues = np.asarray(obs), ~np.asarray(first)
        if previous_obs:
            model.add_transitions(previous_obs.pop()[continues], action[continues], obs[continues])
        previous_obs.append(obs)
        if mask_size:
            model.add_masks(obs, is_allowed := find_allowed_actions(obs))
        bins = model.find_bins(obs)[env_indices, table_indices]
        values = model.iterate_values()[table_indices, bins]
        values *= rng.random((env.num_envs, 1)) >= RANDOM_ACTION_RATE
        # The noise breaks ties, and so decides alone where the values were set to zero.
        values += 1e-6 * rng.random(values.shape)
        if not mask_size:
            return memory, model.actions[values.argmax(axis=1)].astype(action.dtype)
        # `model.actions` may be a sample that has no allowed action.
        best = model.actions[(values * is_allowed).argmax(axis=1)].astype(action.dtype)
        return memory, replace_masked_actions(best, obs, env.actions, rng)

    steps, limit = np.arange(schedule.rollout_length), schedule.get_length_limit(state.counters)
    return collect_with_function(env, select_action, state.rollout_state, steps, limit)


class _SignalModel:
    """For each signal, bin and action: the visits so far, and the bin that the last one reached."""

    def __init__(
        self, signals: np.ndarray, explored: Sequence[Trajectory], actions: np.ndarray
    ) -> None:
        obs = np.concatenate([x.obs[1:, :, signals][x.valid] for x in explored], dtype=float)
        self.actions, self._signals = actions, signals
        self._mean = obs.mean(axis=0)
        self._scale = np.where(np.ptp(obs, axis=0), obs.std(axis=0), 1)
        shape = (len(signals), 2 * MAX_BIN + 1, len(actions))
        self._visits, self._successors = np.zeros(shape), np.zeros(shape, int)
        self._is_allowed = np.ones(shape, bool)
        self._values = np.full(shape[:2], 1 / (1 - DISCOUNT))
        self._table_indices = np.arange(len(signals))

    def find_bins(self, obs: np.ndarray) -> np.ndarray:
        """Return the bin of each modelled signal, for each row of `obs`."""
        standardised = (obs[:, self._signals] - self._mean) / self._scale
        bins = np.rint(BINS_PER_UNIT * np.arcsinh(standardised)).clip(-MAX_BIN, MAX_BIN)
        return bins.astype(int) + MAX_BIN

    def add_transitions(self, obs: np.ndarray, action: np.ndarray, next_obs: np.ndarray) -> None:
        """Add a batch of transitions."""
        action_indices = np.abs(action[:, None] - self.actions).sum(axis=-1).argmin(axis=1)
        index = self._table_indices, self.find_bins(obs), action_indices[:, None]
        np.add.at(self._visits, index, 1)
        self._successors[index] = self.find_bins(next_obs)

    def add_masks(self, obs: np.ndarray, is_allowed: np.ndarray) -> None:
        """Record which actions each row of `obs` allows, so that no plan aims at a masked one."""
        self._is_allowed[self._table_indices, self.find_bins(obs)] = is_allowed[:, None]

    def iterate_values(self) -> np.ndarray:
        """Take one step of value iteration, and return the action values."""
        next_values = self._values[self._table_indices[:, None, None], self._successors]
        backups = 1 / np.sqrt(1 + self._visits) + DISCOUNT * next_values
        action_values = np.where(self._visits > 0, backups, self._is_allowed / (1 - DISCOUNT))
        self._values = action_values.max(axis=-1)
        return action_values


def _list_actions(actions: ActionLayout, seed: int) -> np.ndarray:
    """Return every discrete action if there are few, and otherwise a fixed sample of actions."""
    rng, shape = np.random.default_rng(seed), (MAX_ACTIONS, actions.size)
    if not actions.discrete:
        return rng.permuted(np.linspace(-np.ones(actions.size), 1, MAX_ACTIONS // 2 + 1), axis=0)
    if math.prod(actions.levels) > MAX_ACTIONS:
        return np.unique(rng.integers(actions.levels, size=shape), axis=0)
    return np.array(list(itertools.product(*map(range, actions.levels))))
