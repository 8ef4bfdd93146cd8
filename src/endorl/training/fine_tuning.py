"""`train --init-from`: load another run's agent, and revise the verdicts that come with it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from endorl.adapters.factory import apply_stored_layout
from endorl.agent import Agent
from endorl.config import TrainConfig
from endorl.core.errors import UsageError
from endorl.core.trajectory import Trajectory
from endorl.discovery.result import Relevance, Signal
from endorl.networks.mlp import NetworkFactory
from endorl.offline.table_interface import TableInterface
from endorl.storage.files import read_arrays, wrap_read_errors
from endorl.storage.run_directory import CHECKPOINT_FILE, MODEL_FILE
from endorl.training.checkpoint import deserialize_version
from endorl.training.state import AgentVersion
from endorl.training.train_step import compute_net_reward

if TYPE_CHECKING:
    from endorl.training.trainer import OnlineTrainer


def load_source_version(
    trainer: OnlineTrainer, directory: Path, network_factory: NetworkFactory | None
) -> AgentVersion:
    """Return the agent, the learner and the verdicts in `directory`, with an empty replay buffer.

    Without a checkpoint there, the optimizers and the target networks are new.

    Args:
        trainer: The new run's trainer. Its environment is given the stored observation layout.
        directory: The source run's directory, which is only read.
        network_factory: The user's networks, or None for the default ones.

    Raises:
        UsageError: The agent is untrained, has other spaces, or has a world model but no
            checkpoint.
    """
    description, algorithm = f"--init-from {directory}", trainer.algorithm
    with wrap_read_errors(directory / MODEL_FILE):
        agent = Agent.restore(directory, *read_arrays(directory / MODEL_FILE), network_factory)
    apply_stored_layout(trainer.env, agent.relevance.observations, description)
    agent.actions.check_compatible(trainer.env.actions)
    if agent.model is None and not agent.selection.moments.samples:
        raise UsageError(f"{description} stopped during its exploration, so it has no policy.")
    if (path := directory / CHECKPOINT_FILE).exists():
        with wrap_read_errors(path):
            agent_state, relevance, learner_state = deserialize_version(trainer, *read_arrays(path))
        algorithm_state = algorithm.refill_replay_buffer(agent_state.algorithm_state, [])
        if algorithm.needs_complete_episodes:
            # The search restarts at its mean, since its fitness values are another environment's.
            template = trainer.init_agent_state(relevance, agent_state.encoder).algorithm_state
            algorithm_state = algorithm.set_networks(
                template, algorithm.get_networks(algorithm_state)
            )
    elif agent.model is not None:
        raise UsageError(
            f"{description} has a world model but no {CHECKPOINT_FILE}, which holds that model's "
            "training state. Pass the run directory, or its best directory."
        )
    else:
        relevance, learner_state = agent.relevance, None
        agent_state = trainer.init_agent_state(relevance, agent.encoder)
        agent_state = agent_state._replace(selection=agent.selection, encoder=agent.encoder)
        algorithm_state = algorithm.set_networks(agent_state.algorithm_state, agent.networks)
        algorithm_state = algorithm_state._replace(scale=agent.scale)
    agent_state = agent_state._replace(algorithm_state=algorithm_state)
    return AgentVersion(agent_state, relevance, learner_state)


def read_table_interface(
    config: TrainConfig, output_directory: Path | None
) -> TableInterface | None:
    """Return the table's columns, if the run fine-tunes an agent that was trained on one.

    Raises:
        UsageError: `config.state` is "log", and the run has no such source.
    """
    if config.state != "log":
        return None
    if config.init_from is None:
        raise UsageError("--state log requires --init-from with a run that was trained on a log.")
    # A resumed run does not need its source.
    is_resumed = output_directory is not None and (output_directory / MODEL_FILE).exists()
    directory = output_directory if output_directory and is_resumed else Path(config.init_from)
    with wrap_read_errors(directory / MODEL_FILE):
        return Agent.restore(directory, *read_arrays(directory / MODEL_FILE), None).table_interface


def revise_inherited_verdicts(
    previous: Relevance, found: Relevance, rollouts: Sequence[Trajectory]
) -> Relevance:
    """Return `found`, except where it is weaker evidence than `previous`.

    A fine-tuning run has no random steps, so its discovery may fail to show what the source's did.

    Args:
        previous: The verdicts in use.
        found: The verdicts of a discovery on `rollouts`.
        rollouts: The steps on which the two exogenous reward models are compared.
    """
    pairs = list(zip(previous.signals, found.signals, strict=True))
    revised = replace(found, signals=tuple(_select_verdict(*pair) for pair in pairs))
    is_contradicted = found.ends_early or any(
        (new.controllable and not old.controllable)
        or (old.verdict == "drop" and new.verdict == "keep")
        for old, new in pairs
    )
    if previous.exogenous_reward.is_zero or is_contradicted:
        return revised
    old_variance, new_variance = (_compute_net_variance(x, rollouts) for x in (previous, found))
    if new_variance <= old_variance:
        return revised
    return replace(
        revised,
        exogenous_reward=previous.exogenous_reward,
        exogenous_share=previous.exogenous_share,
    )


def _select_verdict(old: Signal, new: Signal) -> Signal:
    if new.verdict == "keep":
        return new
    if old.verdict == "keep":
        return old
    shows_effect = new.affects_decision or (new.controllable and new.predicts_return)
    is_withheld = old.verdict == "drop" or old.idle
    return old if is_withheld and new.verdict == "unsure" and not shows_effect else new


def _compute_net_variance(relevance: Relevance, rollouts: Sequence[Trajectory]) -> float:
    rewards = [compute_net_reward(x, relevance.exogenous_reward)[x.valid] for x in rollouts]
    return float(np.concatenate(rewards).var(dtype=float))
