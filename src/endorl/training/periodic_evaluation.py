"""`train --eval-every`: evaluate during training, and keep the best agent."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import gymnasium as gym

from endorl.adapters.factory import EnvSource, apply_stored_layout, can_open_twice
from endorl.adapters.sync_vector_env import SyncVectorEnv
from endorl.agent import Agent
from endorl.config import EvaluateConfig
from endorl.core.errors import UsageError
from endorl.core.protocols import Arrays, Env, IterationResult
from endorl.rollout.evaluation import Evaluation, Evaluator
from endorl.storage.files import read_arrays, wrap_read_errors, write_arrays, write_json
from endorl.storage.run_directory import BEST_DIRECTORY, CHECKPOINT_FILE, EVALUATION_FILE
from endorl.training.checkpoint import deserialize_version, serialize_version
from endorl.training.evaluation_env import inherit_env_settings, open_evaluation_env
from endorl.training.fine_tuning import read_table_interface
from endorl.training.state import TrainState
from endorl.training.trainer import OnlineTrainer

SEED_OFFSET = 2**32
"""Added to the run's seed, so that `evaluate` does not reuse the episodes that chose the best."""


class EvaluatingTrainer:
    """A `Trainer` that adds evaluations to the iterations of another, without affecting them.

    Agents are ranked by their mean raw return, since the exogenous reward model can change.

    Args:
        trainer: The trainer. Its config has `eval_every`.
        source: The training environment's source.
        eval_source: The evaluation environment's source, or None to open `source` again.

    Raises:
        UsageError: There is no separate environment, or its spaces differ.
    """

    def __init__(self, trainer: OnlineTrainer, source: EnvSource, eval_source: EnvSource) -> None:
        self._trainer, config = trainer, trainer.config
        self._env_id = source if isinstance(source, str) else None
        self._source = source if eval_source is None else eval_source
        if not can_open_twice(source) and _unwrap_env(self._source) is _unwrap_env(source):
            raise UsageError(
                f"eval_every={config.eval_every} requires a separate environment, and a "
                f"{type(source).__name__} object cannot be copied. Pass another instance as "
                "eval_env, or an id or a factory as env."
            )
        self._config = EvaluateConfig(
            episodes=config.eval_episodes,
            seed=config.seed + SEED_OFFSET,
            info_keys=config.info_keys,
            subprocesses=config.subprocesses and can_open_twice(self._source),
            distraction=config.distraction,
        )
        if self._source == self._env_id:
            has_images = bool(trainer.env.observations.images)
            self._config = inherit_env_settings(self._config, source, config, has_images=has_images)
        self._directory = trainer.output_directory and trainer.output_directory / BEST_DIRECTORY
        self._best_return, self._last_eval_step = -math.inf, 0
        self._interface = read_table_interface(config, trainer.output_directory)
        self._env = self._open_env()

    def _open_env(self) -> Env:
        trainer, config = self._trainer, self._config
        layouts = trainer.env.observations, trainer.env.actions
        return open_evaluation_env(
            self._source, config, trainer.config, layouts, config.episodes, self._interface
        )

    def init(self) -> TrainState:
        """Return the state before the first step."""
        return self._trainer.init()

    def run_iteration(self, state: TrainState) -> tuple[TrainState, IterationResult]:
        """Run one iteration, and add the `eval_` metrics to it if an evaluation is due."""
        self._state, result = self._trainer.run_iteration(state)
        interval = self._trainer.config.eval_every or math.inf
        is_due = result.finished or result.step // interval > self._last_eval_step // interval
        # An increment of a fit has no metrics, and the training loop reports a divergence.
        if is_due and result.metrics and all(map(math.isfinite, result.metrics.values())):
            result.metrics.update(self.evaluate_latest_agent())
        return self._state, result

    def evaluate_latest_agent(self) -> dict[str, float]:
        """Evaluate the agent of the last iteration, and save it if it is the best so far.

        Returns:
            The `eval_` metrics, or none if that agent has been evaluated.
        """
        state, config = self._state, self._config
        if state.counters.step == self._last_eval_step:
            return {}
        if self._env.is_jittable or isinstance(self._env, SyncVectorEnv):
            self._env.rewind_seeds()
        else:
            # A vector environment repeats its seeds only when it is opened again.
            self._env.close()
            self._env = self._open_env()
        agent = self.get_result(state)
        apply_stored_layout(self._env, agent.relevance.observations, "The agent")
        reward_model = agent.relevance.exogenous_reward
        evaluator = Evaluator(
            self._env, agent.actor, reward_model, config.max_steps, config.info_keys
        )
        evaluation = evaluator.evaluate(config.episodes)
        self._last_eval_step = state.counters.step
        # Of equal returns the later wins, since that agent has trained for longer.
        if evaluation.returns.mean() >= self._best_return:
            self._best_return = float(evaluation.returns.mean())
            self._save_best_checkpoint(state, evaluation)
        return _convert_to_metrics(evaluation) | {"eval_best_return": self._best_return}

    def _save_best_checkpoint(self, state: TrainState, evaluation: Evaluation) -> None:
        if self._directory is None:
            return
        agent_state, algorithm = state.agent_state, self._trainer.algorithm
        without_replay = algorithm.refill_replay_buffer(agent_state.algorithm_state, [])
        state = replace(state, agent_state=agent_state._replace(algorithm_state=without_replay))
        arrays, fields = serialize_version(self._trainer, state.agent_version)
        summary = {"step": state.counters.step} | evaluation.to_json()
        # One atomic write stores the agent with its score. `restore` derives the other files.
        write_arrays(self._directory / CHECKPOINT_FILE, arrays, fields | {"evaluation": summary})
        self._save_model(state, summary, self._directory)

    def _save_model(self, state: TrainState, summary: dict[str, Any], directory: Path) -> None:
        self.get_result(state).save(directory)
        write_json(directory / EVALUATION_FILE, summary)

    def get_result(self, state: TrainState) -> Agent:
        """Return the agent as trained so far."""
        return replace(self._trainer.get_result(state), env_id=self._env_id)

    def snapshot(self, state: TrainState) -> tuple[Arrays, dict[str, Any]]:
        """Return the arrays and the JSON fields of a checkpoint."""
        arrays, fields = self._trainer.snapshot(state)
        return arrays, fields | {"last_eval_step": self._last_eval_step}

    def restore(self, arrays: Arrays, fields: dict[str, Any]) -> tuple[TrainState, IterationResult]:
        """Return the state that `snapshot` stored and its progress, and restore the best score."""
        state, result = self._trainer.restore(arrays, fields)
        self._last_eval_step = fields["last_eval_step"]
        if self._directory and (path := self._directory / CHECKPOINT_FILE).exists():
            with wrap_read_errors(path):
                best_arrays, best_fields = read_arrays(path)
                version = deserialize_version(self._trainer, best_arrays, best_fields)
                summary = best_fields["evaluation"]
                self._best_return = summary["mean_return"]
            self._save_model(replace(state, **version._asdict()), summary, self._directory)
        return state, result

    def close(self) -> None:
        """Close the evaluation environment."""
        self._env.close()


def _unwrap_env(source: EnvSource) -> EnvSource:
    return source.unwrapped if isinstance(source, gym.Env | gym.vector.VectorEnv) else source


def _convert_to_metrics(evaluation: Evaluation) -> dict[str, float]:
    """Return the metrics to log. They exclude the ground truth, which no run may depend on."""
    summary = evaluation.to_json()
    metrics = {
        "eval_return": summary["mean_return"],
        "eval_return_std": summary["std_return"],
        "eval_net_return": summary["mean_net_return"],
        "eval_episode_length": summary["mean_length"],
    }
    if evaluation.success_rate is not None:
        metrics["eval_success_rate"] = evaluation.success_rate
    for key, statistics in summary["info"].items():
        metrics |= {f"eval_info/{key}/{name}": x["mean"] for name, x in statistics.items()}
    return metrics
