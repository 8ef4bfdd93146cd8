"""The trainer of `discover` on a simulator: random actions, then a policy, until verdicts hold."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from endorl.agent import Agent
from endorl.algorithms.config import PpoConfig
from endorl.config import DiscoverConfig, TrainConfig
from endorl.core.protocols import Arrays, Env, IterationResult
from endorl.core.trajectory import Trajectory
from endorl.discovery.config import MIN_EVENT_RATE
from endorl.discovery.pipeline import check_discovery_size
from endorl.discovery.result import Relevance
from endorl.rollout.collect import Actor, compile_actor
from endorl.rollout.episode_statistics import EpisodeStatistics
from endorl.training.controllers import Controller, collect_perturbed_rollout
from endorl.training.exploration import check_dataset_target, get_rollout_steps, save_rollouts
from endorl.training.frontier_search import collect_frontier_rollout, find_searchable_signals
from endorl.training.history import HistoryLimits, add_rollout, discover_from_history
from endorl.training.representation_learners.base import IterationLog
from endorl.training.state import Archive, TrainState
from endorl.training.trainer import OnlineTrainer

MIN_RANDOM_STEPS, MAX_RANDOM_STEPS = 8_192, 16_384
"""Bounds on the steps before the first verdicts, which are otherwise a quarter of the budget."""
REPEATED_SEED_FRACTION = 1 / 8
"""The fraction of the random steps whose seeds are repeated with other actions."""
FRONTIER_STEP_RATIO = 0.5
"""Steps of the frontier search, for each random step."""
MIN_STEPS_TO_DROP = round(3 / MIN_EVENT_RATE)
PLATEAU_STEPS = 16_384
"""After this many steps without a better return, the policy is updated less often."""
PLATEAU_UPDATE_PERIOD = 4
"""Rollouts for each update, on a plateau."""
DISCRETE_ENTROPY = 0.1
"""PPO's entropy bonus for discrete actions, with which it keeps trying every choice."""
MAX_RETAINED_VALUES = 2**24
"""Of the policy's observations, about 70 MB are retained."""


class DiscoveryState(NamedTuple):
    """The state of a discovery between two iterations."""

    train_state: TrainState
    best_return: float | None = None
    improved_at: int = 0
    """The step at which the policy's return last exceeded `best_return`, or 0 before it acts."""
    finished: bool = False


class DiscoveryOutcome(NamedTuple):
    """The verdicts, or None while they are provisional and so must not be used."""

    relevance: Relevance | None

    def save(self, output_directory: Path) -> None:
        """Write the verdicts, if they are final."""
        if self.relevance is not None:
            self.relevance.save(output_directory)


class DiscoveryTrainer:
    """The `Trainer` behind `discover`. It may finish before its step budget is spent.

    Args:
        env: The simulator.
        config: The discovery's settings.
        policy: What `Controller` accepts, or None to train a policy.
    """

    def __init__(self, env: Env, config: DiscoverConfig, policy: Any = None) -> None:
        self._config, rollout_steps = config, get_rollout_steps(env)
        rollout_count = config.steps // rollout_steps + 1
        if config.save_dataset is None:
            rollout_values = rollout_steps * len(env.observations.names)
            rollout_count = min(rollout_count, MAX_RETAINED_VALUES // rollout_values)
            self._limits = HistoryLimits(max(1, rollout_count // 2), max(5, rollout_count // 2))
        else:
            self._limits = HistoryLimits(config.steps, 0)
        check_discovery_size(env.observations, min(config.steps, rollout_count * rollout_steps))
        # Validates the signal names before the first step.
        Relevance.create_unexamined(env.observations).apply_overrides(
            keep=config.keep, drop=config.drop
        )
        check_dataset_target(env, config)
        if isinstance(policy, Agent):
            policy.relevance.observations.check_compatible(env.observations, "The policy")
            policy.actions.check_compatible(env.actions)
        self._controller = None if policy is None else Controller(policy, env)
        entropy = DISCRETE_ENTROPY if env.actions.discrete else PpoConfig.entropy
        ppo = PpoConfig(round_steps=rollout_steps, entropy=entropy)
        train_config = TrainConfig(
            steps=config.steps, seed=config.seed, state="all", select=False, algo="ppo", ppo=ppo
        )
        self._trainer = OnlineTrainer(env, train_config)
        self._first_verdict_step = min(max(config.steps // 4, MIN_RANDOM_STEPS), MAX_RANDOM_STEPS)
        if config.steps < 2 * MIN_RANDOM_STEPS:
            self._first_verdict_step = config.steps
        self._random_steps = self._first_verdict_step // (1 if policy is None else 4)
        random_rollouts = self._random_steps / rollout_steps
        self._replay_start = 0
        # In fewer rollouts, the repeated episodes would be too large a fraction of the evidence.
        if random_rollouts > 3.5:
            self._replay_start = round(REPEATED_SEED_FRACTION * random_rollouts + 0.1)

    def init(self) -> DiscoveryState:
        """Reset the environment, and return the state before the first step."""
        return DiscoveryState(self._trainer.init())

    def run_iteration(self, state: DiscoveryState) -> tuple[DiscoveryState, IterationResult]:
        """Collect one rollout, and run discovery if it is due."""
        train_state, metrics, notes = state.train_state, dict[str, float](), list[str]()
        if self._is_exploring_randomly(train_state):
            train_state = self._trainer.explore_randomly(
                train_state, IterationLog({}, []), hold_actions=True
            )
            if len(train_state.explored) == self._replay_start:
                train_state = self._trainer.repeat_seeds(train_state)
        elif self._is_searching_frontier(train_state):
            collected = collect_frontier_rollout(self._trainer.schedule, train_state)
            train_state, trajectory, _ = self._trainer.record_rollout(train_state, *collected)
            train_state = add_rollout(train_state, trajectory, self._limits)
        else:
            state, trajectory, metrics = self._collect_policy_rollout(state)
            train_state = add_rollout(state.train_state, trajectory, self._limits)
        step = train_state.counters.step
        if train_state.counters.finished or self._is_verdict_due(train_state):
            relevance = discover_from_history(train_state, self._trainer.env.actions, self._config)
            train_state = replace(train_state, relevance=relevance, last_fit_step=step)
            target = self._get_next_verdict_step(train_state)
            if target is None:
                iteration = IterationResult(step, metrics, finished=True)
                return self._finish_discovery(train_state), iteration
            train_state = replace(train_state, exploration_target=target)
            notes.append(
                f"Step {step:,}: {relevance.summary_line} Checking that until step {target:,}."
            )
        iteration = IterationResult(step, metrics, finished=False, notes=tuple(notes))
        return state._replace(train_state=train_state), iteration

    def get_result(self, state: DiscoveryState) -> DiscoveryOutcome:
        """Return the verdicts if the discovery has finished."""
        return DiscoveryOutcome(state.train_state.relevance if state.finished else None)

    def snapshot(self, state: DiscoveryState) -> tuple[Arrays, dict[str, Any]]:
        """Return the arrays and the JSON fields of a checkpoint."""
        arrays, fields = self._trainer.snapshot(state.train_state)
        progress = {name: x for name, x in state._asdict().items() if name != "train_state"}
        return arrays, fields | {"discovery": progress}

    def restore(
        self, arrays: Arrays, fields: dict[str, Any]
    ) -> tuple[DiscoveryState, IterationResult]:
        """Return the state that `snapshot` stored, and its progress."""
        train_state, iteration = self._trainer.restore(arrays, fields)
        state = DiscoveryState(train_state, **fields["discovery"])
        return state, iteration._replace(finished=state.finished)

    def _is_exploring_randomly(self, train_state: TrainState) -> bool:
        if self._random_steps == self._config.steps or not train_state.explored:
            return True
        return not (
            train_state.recent or self._trainer.has_reached_step(train_state, self._random_steps)
        )

    def _is_searching_frontier(self, train_state: TrainState) -> bool:
        return (
            self._controller is None
            and train_state.counters.step < (1 + FRONTIER_STEP_RATIO) * self._random_steps
            and find_searchable_signals(train_state.relevance).size > 0
        )

    def _is_verdict_due(self, train_state: TrainState) -> bool:
        target = train_state.exploration_target or self._first_verdict_step
        if target == self._config.steps:
            return False
        if train_state.last_fit_step:
            return train_state.counters.step >= target
        return self._trainer.has_reached_step(train_state, target)

    def _get_next_verdict_step(self, train_state: TrainState) -> int | None:
        """Return the step at which to run discovery again, or None if the verdicts are final."""
        config, step, relevance = self._config, train_state.counters.step, train_state.relevance
        if train_state.counters.finished:
            return None
        if config.save_dataset is not None:
            return config.steps
        dropped = relevance.get_verdict_mask("drop") & ~relevance.observations.get_signal_mask(
            config.drop
        )
        if any(signal.idle for signal in relevance.signals):
            target = max(2 * step, MIN_STEPS_TO_DROP)
        elif dropped.any() and step < MIN_STEPS_TO_DROP:
            target = MIN_STEPS_TO_DROP
        else:
            return None
        return min(target, config.steps)

    def _collect_policy_rollout(
        self, state: DiscoveryState
    ) -> tuple[DiscoveryState, Trajectory, dict[str, float]]:
        trainer, train_state = self._trainer, state.train_state
        if self._controller is None and not state.improved_at:
            # The policy must not start in, or be normalised by, states that other actions reached.
            train_state = replace(
                trainer.reset_episodes(train_state),
                segment_statistics=EpisodeStatistics.empty(trainer.env.num_envs),
            )
            state = state._replace(improved_at=train_state.counters.step)
        has_plateaued = train_state.counters.step - state.improved_at > PLATEAU_STEPS
        skips_update = has_plateaued and train_state.counters.iteration % PLATEAU_UPDATE_PERIOD != 0
        if self._controller is None and not skips_update:
            previous_agent = train_state.agent_state
            train_state, trajectory, metrics = trainer.collect_and_update(train_state)
            if not all(map(math.isfinite, metrics.values())):
                # The policy only explores, so a diverged update is discarded instead of reported.
                train_state = replace(train_state, agent_state=previous_agent)
        else:
            policy = trainer.algorithm.get_networks(train_state.agent_state.algorithm_state).policy
            actor = Actor(train_state.agent_state.representation, policy)
            act = self._controller or compile_actor(actor)
            collected = collect_perturbed_rollout(
                trainer.schedule, train_state.counters, train_state.rollout_state, act
            )
            train_state, trajectory, metrics = trainer.record_rollout(train_state, *collected)
        net_returns = train_state.segment_statistics.latest[:, 1]
        if not np.isnan(net_returns).all():
            mean_return = float(np.nanmean(net_returns))
            if state.best_return is None or mean_return > state.best_return:
                state = state._replace(
                    best_return=mean_return, improved_at=train_state.counters.step
                )
        finite_metrics = {name: x for name, x in metrics.items() if math.isfinite(x)}
        return state._replace(train_state=train_state), trajectory, finite_metrics

    def _finish_discovery(self, train_state: TrainState) -> DiscoveryState:
        if self._config.save_dataset is not None:
            rollouts = [*train_state.explored, *train_state.recent]
            save_rollouts(self._trainer.env, self._config.save_dataset, rollouts)
        # The last checkpoint does not need the rollouts.
        train_state = replace(train_state, explored=(), recent=(), archive=Archive())
        return DiscoveryState(train_state, finished=True)
