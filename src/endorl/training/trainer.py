"""The online trainer: explore, fit a representation, train the policy on it, and revise it."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from operator import itemgetter
from pathlib import Path
from typing import Any

import jax
import numpy as np

from endorl.adapters.factory import EnvSource, apply_stored_layout
from endorl.adapters.host_env import HostEnv
from endorl.agent import Agent
from endorl.builder import AgentBuilder, AgentState, AnyEncoder
from endorl.config import TrainConfig
from endorl.core.errors import UsageError
from endorl.core.protocols import Arrays, Env, IterationResult
from endorl.core.trajectory import Trajectory
from endorl.discovery.result import Relevance
from endorl.networks.exogenous_reward import ExogenousReward
from endorl.networks.mlp import NetworkFactory
from endorl.offline.table_wrapper import wrap_source
from endorl.rollout.collect import Actor, RolloutState, collect_rollout, reset_memory, reset_rollout
from endorl.rollout.episode_statistics import EpisodeStatistics
from endorl.rollout.info_statistics import RolloutInfoRecorder, check_info_available
from endorl.training.checkpoint import deserialize_state, serialize_state
from endorl.training.exploration import collect_random_rollout, select_all_signals
from endorl.training.fine_tuning import load_source_version, read_table_interface
from endorl.training.memory_limits import check_training_memory
from endorl.training.representation_learners.base import (
    IterationLog,
    RepresentationUpdate,
    load_learner_class,
)
from endorl.training.rollback import review_trial, start_trial
from endorl.training.schedule import RandomStream, RolloutSchedule, StepCounters
from endorl.training.source_settings import MIN_PROGRESS
from endorl.training.state import AgentVersion, TrainState
from endorl.training.train_step import (
    Metrics,
    StepInput,
    StepOutput,
    StepState,
    TrainStep,
    predict_exogenous_reward,
    scan_train_steps,
)

IDLE_GAIN = 0.1
"""The input gain of a signal that showed no edge, but could not be dropped."""

RolloutResult = tuple[TrainState, Trajectory, dict[str, float]]
"""The state after a rollout, that rollout and its metrics."""


@contextmanager
def open_trainer(
    source: EnvSource,
    config: TrainConfig,
    output_directory: Path | None = None,
    network_factory: NetworkFactory | None = None,
) -> Iterator[OnlineTrainer]:
    """Open the environment `source`, and yield an `OnlineTrainer` for it."""
    env_config = config
    if interface := read_table_interface(config, output_directory):
        source = wrap_source(source, interface, config.names, config.env_kwargs)
        env_config = replace(config, names=interface.observations.names, env_kwargs={})
    with closing(env_config.open_env(source)) as env:
        trainer = OnlineTrainer(env, config, output_directory, network_factory)
        with closing(trainer.learner):
            yield trainer


class OnlineTrainer:
    """The `Trainer` behind `train`. Its `RepresentationLearner` decides what the policy reads.

    Args:
        env: The parallel environments.
        config: The run's settings.
        output_directory: Where image frames are stored. Nothing is written there before the first
            iteration.
        network_factory: Builds the actor and the critic, or None for the default networks.

    Raises:
        UsageError: The run would not fit in memory, or `config.keep` or `config.drop` is invalid.
    """

    def __init__(
        self,
        env: Env,
        config: TrainConfig,
        output_directory: Path | None = None,
        network_factory: NetworkFactory | None = None,
    ) -> None:
        config = config.resolve_algorithm(env)
        self.env, self.config, self.output_directory = env, config, output_directory
        self.builder = AgentBuilder.from_config(
            config, env.observations, env.actions, network_factory
        )
        self.algorithm = self.builder.algorithm
        self.schedule = RolloutSchedule(
            env,
            config.steps,
            config.algorithm_config.round_steps,
            config.seed,
            config.control.repeat,
            min_progress=0.0 if config.init_from is None else MIN_PROGRESS,
        )
        self.train_step = TrainStep(
            self.algorithm, env, self.schedule.rollout_length, config.control.cap, config.subtract
        )
        self.rollout_steps = self.schedule.rollout_length * env.num_envs
        self.explore_steps = min(config.explore_steps, config.steps // 2)
        check_training_memory(config, env, self.builder, self.rollout_steps)
        # Validates the signal names before the first step.
        self.compute_gains(
            self._apply_user_overrides(Relevance.create_unexamined(env.observations))
        )
        learner_class = load_learner_class(config, uses_world_model=self.builder.uses_world_model)
        self.learner = learner_class(self)
        self._can_compile_step = env.is_jittable and not (
            self.learner.needs_exploration or self.algorithm.needs_complete_episodes
        )
        self._needs_exploration = self.learner.needs_exploration and config.init_from is None
        self._network_factory = network_factory
        self._source_version: AgentVersion | None = None
        check_info_available(env, config.info_keys)
        self._info_recorder = RolloutInfoRecorder(config.info_keys)
        if config.info_keys and isinstance(env, HostEnv):
            env.step_callback = self._info_recorder.record_step

    def load_source(self) -> AgentVersion | None:
        """Return what `config.init_from` holds, or None without that setting. It is read once.

        Raises:
            UsageError: The source does not fit this run.
        """
        if self.config.init_from is not None and self._source_version is None:
            directory = Path(self.config.init_from)
            self._source_version = load_source_version(self, directory, self._network_factory)
        return self._source_version

    def init(self) -> TrainState:
        """Reset the environment, and return the state before the first step."""
        env, loaded = self.env, None
        statistics = EpisodeStatistics.empty(env.num_envs)
        if source := self.load_source():
            agent_state, relevance, learner_state = source
            rollout_state = reset_rollout(env, agent_state.representation)
            state = TrainState(
                StepCounters(), rollout_state, agent_state, relevance, statistics, statistics
            )
            return self.learner.start_fine_tuning(replace(state, learner_state=learner_state))
        if self.config.signals is not None:
            loaded = Relevance.load(Path(self.config.signals))
            if loaded.notes.columns:
                loaded = loaded.align_to_layout(env.observations, self.config.signals)
            apply_stored_layout(env, loaded.observations, self.config.signals)
        rollout_state = reset_rollout(env, select_all_signals(env))
        relevance = self._apply_user_overrides(
            loaded or Relevance.create_unexamined(env.observations)
        )
        agent_state = self.init_agent_state(relevance)
        if agent_state.representation.is_recurrent:
            rollout_state = reset_memory(rollout_state, agent_state.representation)
        return TrainState(
            StepCounters(), rollout_state, agent_state, relevance, statistics, statistics
        )

    def run_iteration(self, state: TrainState) -> tuple[TrainState, IterationResult]:
        """Collect one rollout, and update the representation and the agent as far as is due."""
        previous, log = state, IterationLog({}, [])
        if self.learner.is_fit_in_progress(state):
            state = self.learner.continue_fit(state, log)
        elif self._needs_exploration and not state.last_fit_step:
            state = self._explore_and_fit(state, log)
        elif self._can_compile_step:
            state = self._run_compiled_steps(state, log)
        else:
            state = self._train_and_revise(state, log)
        state = self.learner.finish_iteration(state, previous, log)
        step = state.counters.step
        notes = tuple(f"Step {step:,}: {note}" for note in log.notes)
        return state, IterationResult(step, log.metrics, self._is_finished(state), notes)

    def _is_finished(self, state: TrainState) -> bool:
        return state.counters.finished and not self.learner.is_fit_in_progress(state)

    def _explore_and_fit(self, state: TrainState, log: IterationLog) -> TrainState:
        state = self.learner.explore(state, log)
        if self.has_reached_step(state, max(self.explore_steps, state.exploration_target)):
            state = self.learner.fit(state, log)
        return self.pretrain_on_exploration(state) if state.last_fit_step else state

    def _train_and_revise(self, state: TrainState, log: IterationLog) -> TrainState:
        learner, behavior_agent = self.learner, state.agent_state
        if learner.trains_on_real_steps:
            state, trajectory, metrics = self.collect_and_update(state)
        else:
            state, trajectory, metrics = self._collect_without_update(state)
        log.metrics.update(metrics)
        state = on_trial = learner.observe_rollout(state, trajectory, behavior_agent, log)
        if learner.is_trial_review_due(state):
            state, note = review_trial(on_trial, self.schedule, self.config.significance)
            if note is not None:
                state = self._refill_replay_buffer(learner.finish_rollback(state, on_trial))
                log.notes.append(note)
        return self.apply_update(state, learner.update(state, log))

    def apply_update(self, state: TrainState, update: RepresentationUpdate) -> TrainState:
        """Return the state of `update`, after any trial against `state` and refill it needs."""
        updated, needs_trial, needs_refill = update
        if needs_trial:
            updated = start_trial(state, updated, self.schedule, self.algorithm)
        return self._refill_replay_buffer(updated) if needs_refill else updated

    def pretrain_on_exploration(self, state: TrainState) -> TrainState:
        """Update on consecutive random rollouts, which are close to an untrained policy's."""
        if self.algorithm.needs_complete_episodes or not self.learner.trains_on_real_steps:
            return state
        agent_state = self.train_step.update_on_rollouts(
            state.agent_state,
            map(self.learner.load_rollout, self.learner.select_pretraining_rollouts(state)),
            self.get_subtracted_reward(state),
            self.schedule.get_progress(state.counters),
            self.schedule.create_rng(state.counters, RandomStream.PRETRAINING),
        )
        return replace(state, agent_state=agent_state)

    def _refill_replay_buffer(self, state: TrainState) -> TrainState:
        stored = state.explored[state.replay_start :], state.archive.rollouts, state.recent
        recordings = [map(self.learner.load_rollout, rollouts) for rollouts in stored]
        agent_state = self.train_step.refill_replay_buffer(
            state.agent_state, recordings, self.get_subtracted_reward(state)
        )
        return replace(state, agent_state=agent_state)

    def _apply_user_overrides(self, relevance: Relevance) -> Relevance:
        return relevance.apply_overrides(keep=self.config.keep, drop=self.config.drop)

    def compute_gains(self, relevance: Relevance) -> np.ndarray:
        """Return each signal's input gain: 0 if it is dropped, `IDLE_GAIN` if idle, and else 1.

        Raises:
            UsageError: `config.drop` names every signal.
        """
        if not self.config.select:
            return np.ones(len(relevance.signals), np.float32)
        is_allowed = ~relevance.observations.get_signal_mask(self.config.drop)
        if not is_allowed.any():
            raise UsageError(
                f"No signal is left for the agent: --drop matches all {len(is_allowed):,} of them."
            )
        if not relevance.keep:
            # The optimal policy is constant, but a network needs at least one input.
            return np.float32(IDLE_GAIN) * (is_allowed & (np.cumsum(is_allowed) == 1))
        gains = np.array([IDLE_GAIN if x.idle else 1 for x in relevance.signals], np.float32)
        return gains * ~relevance.get_verdict_mask("drop")

    def init_agent_state(self, relevance: Relevance, encoder: AnyEncoder = None) -> AgentState:
        """Return an untrained agent on the signals that `relevance` retains, or on `encoder`."""
        rng = self.schedule.create_rng(StepCounters(), RandomStream.INITIALIZATION)
        return self.builder.create_agent_state(self.compute_gains(relevance), rng, encoder)

    def get_subtracted_reward(self, state: TrainState) -> ExogenousReward | None:
        """Return the exogenous reward model, or None if nothing is subtracted from the rewards."""
        return _get_exogenous_reward(state.relevance) if self.config.subtract else None

    def explore_randomly(
        self, state: TrainState, log: IterationLog, *, hold_actions: bool, std: float = 1.0
    ) -> TrainState:
        """Append a rollout of random actions to `state.explored`, and its metrics to `log`."""
        collected = collect_random_rollout(
            self.schedule, state.counters, state.rollout_state, hold_actions=hold_actions, std=std
        )
        state, trajectory, metrics = self.record_rollout(state, *collected)
        log.metrics.update(metrics)
        return replace(state, explored=(*state.explored, trajectory))

    def has_reached_step(self, state: TrainState, step: int) -> bool:
        """Return whether the run is within half a rollout of `step`, or has no steps left."""
        # Without the tolerance, a few resets would cost a whole further rollout.
        tolerance = self.schedule.action_repeat * self.rollout_steps // 2
        return state.counters.step + tolerance >= step or state.counters.finished

    def reset_episodes(self, state: TrainState) -> TrainState:
        """Discard the unfinished episodes, and start new ones."""
        return replace(
            state,
            rollout_state=reset_rollout(self.env, state.agent_state.representation),
            episode_statistics=state.episode_statistics.discard_unfinished(),
            segment_statistics=state.segment_statistics.discard_unfinished(),
        )

    def repeat_seeds(self, state: TrainState) -> TrainState:
        """Start the run's first episodes again, so that other actions can be compared on them."""
        self.env.rewind_seeds()
        return replace(self.reset_episodes(state), replay_start=len(state.explored))

    def collect_and_update(self, state: TrainState) -> RolloutResult:
        """Collect one rollout of the behaviour policy, and update the agent on it."""
        if self.algorithm.needs_env_reset(state.agent_state.algorithm_state):
            state = self.reset_episodes(state)
        schedule, counters = self.schedule, state.counters
        progress = schedule.get_progress(counters)
        (agent_state, rollout_state), output = self.train_step(
            StepState(state.agent_state, state.rollout_state),
            StepInput(schedule.get_length_limit(counters), progress),
            _get_exogenous_reward(state.relevance),
            schedule.create_rng(counters),
            schedule.create_rng(counters, RandomStream.UPDATE),
        )
        return self._record_step(replace(state, agent_state=agent_state), rollout_state, output)

    def _run_compiled_steps(self, state: TrainState, log: IterationLog) -> TrainState:
        """Run several training steps on the device, where nothing is revised between them."""
        agent_state, representation = state.agent_state, state.agent_state.representation
        is_recurrent = representation.is_recurrent
        obs_size = representation.size if is_recurrent else len(self.env.observations.names)
        algorithm_state = self.algorithm.to_device(agent_state.algorithm_state, obs_size)
        limits, progress, keys = self.schedule.plan_rollouts(state.counters)
        (agent_state, rollout_state), outputs = scan_train_steps(
            self.train_step,
            StepState(agent_state._replace(algorithm_state=algorithm_state), state.rollout_state),
            StepInput(limits, progress),
            _get_exogenous_reward(state.relevance),
            keys,
        )
        state, outputs = replace(state, agent_state=agent_state), jax.device_get(outputs)
        for index in np.flatnonzero(limits):
            output = jax.tree.map(itemgetter(index), outputs)
            state, _, metrics = self._record_step(state, rollout_state, output)
            metrics["terminations"] += log.metrics.get("terminations", 0)
            log.metrics.update(metrics)
        return state

    def _collect_without_update(self, state: TrainState) -> RolloutResult:
        """Collect one rollout of actions sampled from the agent's policy."""
        schedule, policy = (
            self.schedule,
            self.algorithm.get_networks(state.agent_state.algorithm_state).policy,
        )
        shape = schedule.rollout_length, self.env.num_envs
        noise = policy.distribution.sample_noise(schedule.create_rng(state.counters), shape)
        actor = Actor(state.agent_state.representation, policy)
        limit = schedule.get_length_limit(state.counters)
        collected = collect_rollout(self.env, actor, state.rollout_state, noise, limit)
        return self.record_rollout(state, *collected)

    def record_rollout(
        self, state: TrainState, rollout_state: RolloutState, trajectory: Trajectory
    ) -> RolloutResult:
        """Count a rollout on which the agent was not updated, and add it to the statistics."""
        trajectory, model = jax.device_get(trajectory), _get_exogenous_reward(state.relevance)
        output = StepOutput(trajectory, predict_exogenous_reward(trajectory, model), {})
        return self._record_step(state, rollout_state, output)

    def _record_step(
        self, state: TrainState, rollout_state: RolloutState, output: StepOutput
    ) -> RolloutResult:
        counters, trajectory = self.schedule.count_rollout(state.counters, output.trajectory)
        net_rewards = trajectory.reward - np.asarray(output.exogenous_reward)
        statistics, metrics = state.episode_statistics.add_trajectory(trajectory, net_rewards)
        metrics["terminations"] = int(trajectory.terminated.sum())
        metrics |= self._info_recorder.pop_metrics()
        state = replace(
            state,
            counters=counters,
            rollout_state=rollout_state,
            episode_statistics=statistics,
            segment_statistics=state.segment_statistics.add_segments(trajectory, net_rewards),
        )
        return state, trajectory, metrics | convert_to_floats(output.losses)

    def get_result(self, state: TrainState) -> Agent:
        """Return the agent as trained so far."""
        model = self.learner.get_world_model(state)
        return Agent.from_state(
            self.config, self.env.actions, state.relevance, self.builder, state.agent_state, model
        )

    def snapshot(self, state: TrainState) -> tuple[Arrays, dict[str, Any]]:
        """Return the arrays and the JSON fields of a checkpoint."""
        return serialize_state(self, state)

    def restore(self, arrays: Arrays, fields: dict[str, Any]) -> tuple[TrainState, IterationResult]:
        """Return the state that `snapshot` stored, and its progress."""
        state = deserialize_state(self, arrays, fields)
        return state, IterationResult(state.counters.step, {}, self._is_finished(state))


def convert_to_floats(metrics: Metrics) -> dict[str, float]:
    """Return `metrics` as Python floats, with one transfer from the device."""
    return {name: float(value) for name, value in jax.device_get(metrics).items()}


def _get_exogenous_reward(relevance: Relevance) -> ExogenousReward | None:
    return None if relevance.exogenous_reward.is_zero else relevance.exogenous_reward
