"""Conversion between a `TrainState` and a checkpoint's arrays and JSON fields."""

import warnings
from typing import TYPE_CHECKING, Any

from endorl.adapters.factory import apply_stored_layout
from endorl.builder import AgentState
from endorl.core.protocols import Arrays
from endorl.core.trajectory import Trajectory
from endorl.discovery.result import Relevance
from endorl.discovery.verdicts.advantage_test import ScoreSums
from endorl.rollout.collect import RolloutState, reset_memory, reset_rollout
from endorl.rollout.episode_statistics import EpisodeStatistics
from endorl.storage.serialization import from_arrays, select_by_prefix, to_arrays
from endorl.training.schedule import StepCounters
from endorl.training.state import AgentVersion, Archive, MonitorState, TrainState, Trial

if TYPE_CHECKING:
    from endorl.training.trainer import OnlineTrainer

INEXACT_RESUME_NOTE = (
    "This environment's state cannot be restored, so new episodes start and the run will differ "
    "from an uninterrupted one."
)
# Fields of `TrainState` that are stored as JSON.
JSON_FIELDS = (
    "last_fit_step",
    "exploration_target",
    "replay_start",
    "restored",
    "event_iterations",
    "reward_range",
    "termination_count",
)
STATISTICS_FIELDS = ("episode_statistics", "segment_statistics")
ARRAY_FIELDS = (*STATISTICS_FIELDS, "explored", "recent", "archive", "monitor")


def serialize_state(trainer: OnlineTrainer, state: TrainState) -> tuple[Arrays, dict[str, Any]]:
    """Return the arrays and the JSON fields of a checkpoint."""
    arrays, fields = serialize_version(trainer, state.agent_version)
    arrays |= to_arrays("env", trainer.env.snapshot(state.rollout_state.env_state))
    arrays |= to_arrays("rollout_state", state.rollout_state._replace(env_state=None))
    for name in ARRAY_FIELDS:
        arrays |= to_arrays(name, getattr(state, name))
    fields |= {name: getattr(state, name) for name in JSON_FIELDS} | {
        "step": state.counters.step,
        "iteration": state.counters.iteration,
        "finished_budget": trainer.schedule.budget if state.counters.finished else None,
        "monitor_batch_count": state.monitor.batch_count,
    }
    if trial := state.trial:
        fallback_arrays, fallback_fields = serialize_version(trainer, trial.fallback)
        arrays |= {f"trial/fallback/{name}": x for name, x in fallback_arrays.items()}
        arrays["trial/baseline"] = trial.baseline
        fields["trial"] = {
            "fallback": fallback_fields,
            "uses_segments": trial.uses_segments,
            "deadline": trial.deadline,
        }
    return arrays, fields


def deserialize_state(trainer: OnlineTrainer, arrays: Arrays, fields: dict[str, Any]) -> TrainState:
    """Return the state that `serialize_state` stored, and restore the trainer's environment.

    If the environment cannot be restored exactly, new episodes start, with a warning.
    """
    env, schedule = trainer.env, trainer.schedule
    version = deserialize_version(trainer, arrays, fields)
    apply_stored_layout(env, version.relevance.observations, "The checkpoint")
    counters = StepCounters(fields["step"], fields["iteration"])
    if fields["finished_budget"] == schedule.budget or schedule.get_length_limit(counters) <= 0:
        counters = counters._replace(finished=True)
    empty = EpisodeStatistics.empty(env.num_envs)
    parts = {name: from_arrays(name, empty, arrays) for name in STATISTICS_FIELDS}
    env_state, is_exact = env.restore(select_by_prefix("env", arrays))
    representation = version.agent_state.representation
    if is_exact:
        saved = select_by_prefix("rollout_state", arrays)
        template = RolloutState(None, saved["obs"], saved["first"], None, saved["action"])
        rollout_state = from_arrays("rollout_state", reset_memory(template, representation), arrays)
        rollout_state = rollout_state._replace(env_state=env_state)
    else:
        rollout_state = reset_rollout(env, representation)
        parts = {name: x.discard_unfinished() for name, x in parts.items()}
        if not counters.finished:
            warnings.warn(INEXACT_RESUME_NOTE, stacklevel=2)
    trial = None
    if stored := fields.get("trial"):
        fallback_arrays = select_by_prefix("trial/fallback", arrays)
        fallback = deserialize_version(trainer, fallback_arrays, stored["fallback"])
        trial = Trial(
            fallback, arrays["trial/baseline"], stored["uses_segments"], stored["deadline"]
        )
    pending = select_by_prefix("monitor/pending", arrays)
    parts |= {
        x: tuple(fields[x]) if isinstance(fields[x], list) else fields[x] for x in JSON_FIELDS
    }
    parts |= {x: _deserialize_tuple(Trajectory, x, arrays) for x in ("explored", "recent")}
    archived = _deserialize_tuple(Trajectory, "archive/rollouts", arrays)
    archive = Archive(archived, arrays["archive/priorities"])
    monitor = MonitorState(
        tuple(pending[str(index)] for index in range(len(pending))),
        _deserialize_tuple(ScoreSums, "monitor/sums", arrays),
        fields["monitor_batch_count"],
    )
    parts |= version._asdict()
    return TrainState(
        counters, rollout_state, archive=archive, monitor=monitor, trial=trial, **parts
    )


def serialize_version(
    trainer: OnlineTrainer, version: AgentVersion
) -> tuple[Arrays, dict[str, Any]]:
    """Return the arrays and the JSON fields of an agent, its learner and its verdicts."""
    arrays, relevance_fields = version.relevance.snapshot()
    arrays |= to_arrays("learner", _get_named_parts(version.agent_state, trainer.config.algo))
    learner_arrays, learner_fields = trainer.learner.snapshot(version)
    return arrays | learner_arrays, {"relevance": relevance_fields} | learner_fields


def deserialize_version(
    trainer: OnlineTrainer, arrays: Arrays, fields: dict[str, Any]
) -> AgentVersion:
    """Return what `serialize_version` stored."""
    relevance = Relevance.restore(arrays, fields["relevance"])
    learner_state, encoder = trainer.learner.restore(arrays, fields)
    template, algo = trainer.init_agent_state(relevance, encoder), trainer.config.algo
    parts = from_arrays("learner", _get_named_parts(template, algo), arrays)
    agent_state = AgentState(
        parts["selection"], parts["encoder"], parts[algo], template.action_encoder
    )
    return AgentVersion(agent_state, relevance, learner_state)


def _get_named_parts(agent_state: AgentState, algo: str) -> dict[str, Any]:
    selection, encoder, algorithm_state, _ = agent_state
    return {"selection": selection, "encoder": encoder, algo: algorithm_state}


def _deserialize_tuple(record_type: Any, prefix: str, arrays: Arrays) -> tuple[Any, ...]:
    """Return a stored tuple of named tuples of arrays."""
    stored = select_by_prefix(prefix, arrays)
    count = len(stored) // len(record_type._fields)
    return tuple(record_type(**select_by_prefix(str(index), stored)) for index in range(count))
