"""The interface between the online trainer and a representation learner."""

import pkgutil
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from endorl.builder import AgentState, AnyEncoder
from endorl.config import REPRESENTATION_LEARNERS, TrainConfig
from endorl.core.protocols import Arrays
from endorl.core.trajectory import Trajectory
from endorl.training.state import AgentVersion, TrainState
from endorl.world_model.world_model import WorldModel

if TYPE_CHECKING:
    from endorl.training.trainer import OnlineTrainer


class IterationLog(NamedTuple):
    """The metrics and the user messages of one iteration, which its stages add to in place."""

    metrics: dict[str, float]
    notes: list[str]


class RepresentationUpdate(NamedTuple):
    """The state after `RepresentationLearner.update`, and what the trainer must do next."""

    state: TrainState
    needs_trial: bool = False
    """The change could lower the return, so the previous agent is kept for a rollback."""
    needs_refill: bool = False
    """The replay buffer's features or rewards are out of date."""


class RepresentationLearner:
    """The strategy of an `OnlineTrainer`. By default, the representation never changes.

    The methods are in the order in which `OnlineTrainer.run_iteration` calls them. Whatever must
    persist between iterations belongs in `TrainState.learner_state`, so that resuming is exact.
    """

    needs_exploration = True
    """Whether the run starts with random actions, followed by `fit`."""
    trains_on_real_steps = True
    """Whether the agent is updated on the environment's rollouts."""

    def __init__(self, trainer: OnlineTrainer) -> None:
        self._trainer = trainer

    def start_fine_tuning(self, state: TrainState) -> TrainState:
        """Adjust the first state of a run with another's agent. `explore` and `fit` are skipped."""
        return state

    def is_fit_in_progress(self, state: TrainState) -> bool:
        """Return whether `fit` or `update` has left work for `continue_fit`."""
        return False

    def continue_fit(self, state: TrainState, log: IterationLog) -> TrainState:
        """Do a few seconds of the fit in progress, in an iteration without a rollout."""
        raise NotImplementedError

    def explore(self, state: TrainState, log: IterationLog) -> TrainState:
        """Append one rollout of random actions to `state.explored`."""
        return self._trainer.explore_randomly(state, log, hold_actions=False)

    def fit(self, state: TrainState, log: IterationLog) -> TrainState:
        """Learn the first representation from `state.explored`, and give it to the agent.

        Exploration continues until this sets `last_fit_step` to the current step.
        """
        raise NotImplementedError

    def select_pretraining_rollouts(self, state: TrainState) -> Sequence[Trajectory]:
        """Return the consecutive random rollouts on which the agent is updated after `fit`."""
        return state.explored[state.replay_start :]

    def observe_rollout(
        self, state: TrainState, rollout: Trajectory, behavior_agent: AgentState, log: IterationLog
    ) -> TrainState:
        """Process the latest `rollout` of the policy, which `behavior_agent` collected."""
        return state

    def is_trial_review_due(self, state: TrainState) -> bool:
        """Return whether the change on trial may be rolled back in this iteration."""
        return True

    def finish_rollback(self, state: TrainState, rejected: TrainState) -> TrainState:
        """Adjust `state` after a rollback from `rejected`, before the replay buffer is refilled."""
        return state

    def update(self, state: TrainState, log: IterationLog) -> RepresentationUpdate:
        """Revise the representation if that is due, and transfer the agent's weights to it."""
        return RepresentationUpdate(state)

    def finish_iteration(
        self, state: TrainState, previous: TrainState, log: IterationLog
    ) -> TrainState:
        """End an iteration, exploratory or not, that started at `previous`."""
        gains = state.agent_state.selection.get_signal_gains()
        log.metrics["signals"] = int(np.count_nonzero(gains))
        return state

    def load_rollout(self, stored: Trajectory) -> Trajectory:
        """Return a rollout that `TrainState` retains, with its complete observations."""
        return stored

    def get_world_model(self, state: TrainState) -> WorldModel | None:
        """Return the world model that the agent is saved with, if there is one."""
        return None

    def snapshot(self, version: AgentVersion) -> tuple[Arrays, dict[str, Any]]:
        """Return the checkpoint's arrays and JSON fields for `version.learner_state`."""
        return {}, {}

    def restore(self, arrays: Arrays, fields: dict[str, Any]) -> tuple[Any, AnyEncoder]:
        """Return the stored `learner_state`, and an encoder template if the builder has none."""
        return None, None

    def close(self) -> None:
        """Release the learner's resources."""


def load_learner_class(
    config: TrainConfig, *, uses_world_model: bool
) -> type[RepresentationLearner]:
    """Import the learner that `config` selects. With images, `auto` uses a world model."""
    name = "asr" if uses_world_model else config.state
    if name == "auto" and config.signals is not None:
        name = "all"
    return pkgutil.resolve_name(f"{__package__}.{REPRESENTATION_LEARNERS[name]}")
