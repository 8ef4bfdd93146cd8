"""The learner of `--state endogenous`: fit an encoder to random steps, then freeze it."""

from dataclasses import replace

import equinox as eqx

from endorl.core.memory import check_memory_limit
from endorl.core.trajectory import concatenate_trajectories
from endorl.representations.endogenous_encoder import EndogenousEncoder
from endorl.representations.signal_selection import SelectedSignals
from endorl.training.memory_limits import estimate_step_bytes
from endorl.training.representation_learners.base import IterationLog, RepresentationLearner
from endorl.training.schedule import RandomStream
from endorl.training.state import TrainState
from endorl.training.train_step import compute_net_reward, preprocess_rollout
from endorl.training.trainer import OnlineTrainer


class EndogenousEncoderLearner(RepresentationLearner):
    """Fits the endogenous encoder once. DAE's centring needs independently sampled actions.

    Raises:
        UsageError: The exploration would not fit in memory.
    """

    def __init__(self, trainer: OnlineTrainer) -> None:
        super().__init__(trainer)
        step_count = min(trainer.config.explore_steps, trainer.config.steps) + trainer.rollout_steps
        byte_count = step_count * estimate_step_bytes(trainer.config, trainer.env)
        check_memory_limit(byte_count, "The exploration", "Lower --explore-steps.")

    def fit(self, state: TrainState, log: IterationLog) -> TrainState:
        """Return `state` with the normalizer and the encoder fitted to `state.explored`."""
        trainer, agent_state = self._trainer, state.agent_state
        encoder_learner = trainer.builder.encoder_learner
        assert encoder_learner is not None and isinstance(agent_state.encoder, EndogenousEncoder)
        exploration = concatenate_trajectories(state.explored)
        reward = compute_net_reward(exploration, trainer.get_subtracted_reward(state))
        selection, preprocessed, _ = preprocess_rollout(
            agent_state._replace(encoder=None), exploration._replace(reward=reward), None
        )
        inputs = eqx.filter_jit(SelectedSignals.features)(selection, preprocessed.obs)
        rng = trainer.schedule.create_rng(state.counters, RandomStream.INITIALIZATION)
        encoder = encoder_learner.fit(agent_state.encoder, preprocessed._replace(obs=inputs), rng)
        agent_state = agent_state._replace(selection=selection, encoder=encoder)
        return replace(state, agent_state=agent_state, last_fit_step=state.counters.step)

    def finish_iteration(
        self, state: TrainState, previous: TrainState, log: IterationLog
    ) -> TrainState:
        """Return `state`, without the exploration after the fit, since nothing reads it again."""
        state = super().finish_iteration(state, previous, log)
        return replace(state, explored=()) if state.last_fit_step else state
