"""The learner of `--state asr`: fit a world model, train on its latent state, and refit it."""

import math
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, NamedTuple, cast

import numpy as np
from gymnasium.spaces import Box

from endorl.builder import AgentState, AnyEncoder
from endorl.core.errors import UsageError
from endorl.core.observations import ObservationLayout
from endorl.core.protocols import Arrays
from endorl.core.trajectory import Trajectory, concatenate_trajectories, merge_rollouts
from endorl.networks.mlp import sample_key
from endorl.rollout.collect import reset_memory
from endorl.storage.serialization import select_by_prefix, to_arrays
from endorl.training.frame_buffer import MAX_SEGMENT_STEPS, FrameBuffer
from endorl.training.representation_learners.base import (
    IterationLog,
    RepresentationLearner,
    RepresentationUpdate,
)
from endorl.training.schedule import RandomStream
from endorl.training.state import AgentVersion, TrainState
from endorl.training.train_step import Metrics, compute_net_reward
from endorl.training.trainer import OnlineTrainer, convert_to_floats
from endorl.world_model.fitting import MIN_STEPS, DatasetSpec, FitState, WorldModelFitter
from endorl.world_model.model_env import ClippedDynamics, ModelEnv
from endorl.world_model.normalization import InputNormalizer
from endorl.world_model.optimization import UPDATES_PER_CALL
from endorl.world_model.pending_fit import PendingFit
from endorl.world_model.representation import LatentProjection, LatentRepresentation
from endorl.world_model.vision.image_encoder import ImageObservationEncoder
from endorl.world_model.vision.training import AutoencoderState, AutoencoderTrainer
from endorl.world_model.world_model import WorldModel

RECENT_STEPS, RECENT_IMAGE_STEPS = 32_768, 16_384
"""How many of the policy's latest steps a refit reads, beside the exploration."""
LAST_FIT_FRACTION = 0.8
"""The model is not refitted after this fraction of the budget."""
HORIZON, HORIZON_WITHOUT_CRITIC = 16, 100
"""A critic bootstraps beyond an imagined episode's end. CMA-ES has none, so it needs more steps."""
FINE_TUNING_RATE = 0.3
"""The fraction of the learning rate at which an unfrozen model is updated."""
MAX_SCORE_DECREASE = 0.1
"""As a fraction of the reward's variance, or of the entropy of termination."""
REJECTED_FIT_NOTE = "The refitted model has a higher validation error, so the previous one is kept."
LINEAR_FIT_NOTE = "The dynamics are nearly linear, so the policy starts on a linear state."


class WorldModelState(NamedTuple):
    """The `learner_state`, from the start of the first fit."""

    fit_state: FitState | None = None
    """The world model in use and its optimiser, or None during the first fit."""
    dynamics: ClippedDynamics | None = None
    """The dynamics from which imagined rollouts are drawn."""
    pending_fit: PendingFit | None = None


@dataclass
class _FitInputs:
    """What a pending fit reads. It follows from the `TrainState`, so it is not stored."""

    recording: Trajectory
    rng: np.random.Generator
    autoencoder_trainers: dict[int, AutoencoderTrainer]
    fitter: WorldModelFitter | None = None


class WorldModelLearner(RepresentationLearner):
    """Gives the policy a world model's latent state. Frames of retained rollouts are on disk.

    Raises:
        UsageError: The exploration is too short, or an unfrozen model is asked of images.
    """

    def __init__(self, trainer: OnlineTrainer) -> None:
        super().__init__(trainer)
        self._config, config = trainer.config.asr, trainer.config
        self.trains_on_real_steps = trainer.algorithm.has_replay_buffer or not config.asr.imagined
        refit_until = config.asr.refit_until or config.steps
        self._last_fit_step = min(LAST_FIT_FRACTION * config.steps, refit_until)
        self._rollout_env_steps = trainer.rollout_steps * config.control.repeat
        self._has_images = bool(trainer.env.observations.images)
        recent_steps = RECENT_IMAGE_STEPS if self._has_images else RECENT_STEPS
        self._max_recent_rollouts = max(1, recent_steps // trainer.rollout_steps)
        if self._has_images and not config.asr.frozen:
            raise UsageError("asr.frozen=False is not supported with image observations.")
        transition_count = trainer.explore_steps // config.control.repeat
        if transition_count < 2 * MIN_STEPS:
            raise UsageError(
                f"--state asr needs at least {2 * MIN_STEPS} exploration steps within half of the "
                f"budget; got {transition_count:,} from steps={config.steps:,} and "
                f"explore_steps={config.explore_steps:,}. Raise --steps or --explore-steps."
            )
        DatasetSpec.from_env(trainer.env).check_size(transition_count + RECENT_STEPS)
        self._frame_buffer = FrameBuffer(trainer.env.observations, trainer.output_directory)
        self._fit_inputs: _FitInputs | None = None

    def start_fine_tuning(self, state: TrainState) -> TrainState:
        """Discard the source's pending fit, and schedule a refit for step `explore_steps`."""
        last_fit_step = math.ceil(self._trainer.explore_steps / self._config.refit_growth)
        return replace(_replace_learner_state(state, pending_fit=None), last_fit_step=last_fit_step)

    def is_fit_in_progress(self, state: TrainState) -> bool:
        """Return whether a fit has started and not finished."""
        return bool(state.learner_state and state.learner_state.pending_fit)

    def continue_fit(self, state: TrainState, log: IterationLog) -> TrainState:
        """Advance the pending fit by one increment, and after the last one adopt its model."""
        pending: PendingFit = state.learner_state.pending_fit
        inputs = self._fit_inputs = self._fit_inputs or self._create_fit_inputs(state)
        trainers = inputs.autoencoder_trainers
        if not all(trainers[start].is_finished(x) for start, x in pending.autoencoders.items()):
            pending = _update_autoencoders(pending, trainers)
            return _replace_learner_state(state, pending_fit=pending)
        if inputs.fitter is None:
            autoencoders = {start: x.model for start, x in pending.autoencoders.items()}
            image_encoder = self._frame_buffer.create_image_encoder(autoencoders)
            inputs.fitter = self._create_fitter(state, inputs.recording, image_encoder)
        fitter, losses = inputs.fitter, dict[str, float]()
        if pending.fit_state is None:
            fit_state = fitter.init()
            # Where the linear initialisation gives a state, the policy needs no gradient steps.
            is_finished = self._can_defer_fit(state) and fitter.is_nearly_linear
        else:
            fit_state, losses = fitter.run_iteration(pending.fit_state)
            is_finished = fit_state.updates >= fitter.total_updates
        if not is_finished:
            return _replace_learner_state(state, pending_fit=pending._replace(fit_state=fit_state))
        log.metrics.update(pending.metrics | losses)
        self._fit_inputs, state = None, _replace_learner_state(state, pending_fit=None)
        return self._adopt_model(state, fit_state, inputs, log)

    def explore(self, state: TrainState, log: IterationLog) -> TrainState:
        """Append a rollout of held random actions, and move its frames to disk."""
        state = self._trainer.explore_randomly(state, log, hold_actions=True)
        *earlier, latest = state.explored
        return replace(
            state, explored=(*earlier, self._frame_buffer.store_rollout(latest, earlier))
        )

    def fit(self, state: TrainState, log: IterationLog) -> TrainState:
        """Start a fit, which takes over the metrics in `log` so that the step has one record."""
        self._fit_inputs = self._create_fit_inputs(state)
        trainers = self._fit_inputs.autoencoder_trainers.items()
        autoencoders = {start: AutoencoderState.create(x.initial_model) for start, x in trainers}
        pending = PendingFit(log.metrics.copy(), autoencoders)
        log.metrics.clear()
        return _replace_learner_state(state, pending_fit=pending)

    def observe_rollout(
        self, state: TrainState, rollout: Trajectory, behavior_agent: AgentState, log: IterationLog
    ) -> TrainState:
        """Retain `rollout` if it will be read, and fine-tune an unfrozen model between refits."""
        trainer = self._trainer
        step, next_fit_step = state.counters.step, self._config.refit_growth * state.last_fit_step
        segment_rollouts = math.ceil(MAX_SEGMENT_STEPS / trainer.schedule.rollout_length)
        is_near_fit = (
            next_fit_step - self._max_recent_rollouts * self._rollout_env_steps < step
            and next_fit_step <= self._last_fit_step
        )
        is_near_end = trainer.config.steps - segment_rollouts * self._rollout_env_steps < step
        # Frames are written to disk, so only those that a fit or the report will read are retained.
        if not self._has_images or is_near_fit or is_near_end:
            stored = self._frame_buffer.store_rollout(rollout, (*state.explored, *state.recent))
            state = replace(state, recent=(*state.recent, stored)[-self._max_recent_rollouts :])
        if self._is_refit_due(state):
            return state
        if state.counters.finished and self._has_images and state.recent:
            fit_state = state.learner_state.fit_state
            segment = self._frame_buffer.extract_segment(state.recent[-segment_rollouts:])
            fit_state = fit_state._replace(model=replace(fit_state.model, segment=segment))
            state = _replace_learner_state(state, fit_state=fit_state)
        # With `--init-from`, the first rollouts are too few to train the model on.
        has_enough_steps = trainer.has_reached_step(state, trainer.explore_steps)
        if self._config.frozen or not has_enough_steps:
            return state
        return self._fine_tune_model(state)

    def is_trial_review_due(self, state: TrainState) -> bool:
        """Return False if a refit is due, which extends the trial instead."""
        return not self._is_refit_due(state)

    def update(self, state: TrainState, log: IterationLog) -> RepresentationUpdate:
        """Start a refit if one is due."""
        return RepresentationUpdate(self.fit(state, log) if self._is_refit_due(state) else state)

    def finish_iteration(
        self, state: TrainState, previous: TrainState, log: IterationLog
    ) -> TrainState:
        """Update the agent on imagined rollouts, once there is a model."""
        if state.last_fit_step and not self.is_fit_in_progress(state):
            # The first model also supplies the imagined rollouts that are due for the exploration.
            real_rollout_count = 1 if previous.last_fit_step else len(state.explored)
            state = self._train_in_imagination(state, real_rollout_count, log)
            log.metrics["features"] = _get_latent_representation(state.agent_state).size
        return state

    def load_rollout(self, stored: Trajectory) -> Trajectory:
        """Return `stored` with its frames read back from disk."""
        return self._frame_buffer.load_rollout(stored)

    def get_world_model(self, state: TrainState) -> WorldModel | None:
        """Return the current model, or None before the first fit."""
        fit_state = state.learner_state and state.learner_state.fit_state
        return fit_state.model if fit_state else None

    def snapshot(self, version: AgentVersion) -> tuple[Arrays, dict[str, Any]]:
        """Return the model, its optimiser, its dynamics, the feature count and any pending fit."""
        fit_state, dynamics, pending = version.learner_state or WorldModelState()
        arrays: Arrays = {}
        fields: dict[str, Any] = {}
        if fit_state and dynamics:
            arrays, fields["fit"] = fit_state.snapshot()
            arrays |= to_arrays("dynamics", dynamics._asdict() | {"vae": None})
            fields["features"] = _get_latent_representation(version.agent_state).size
        if pending:
            pending_arrays, fields["pending_fit"] = pending.snapshot()
            arrays |= pending_arrays
        return arrays, fields

    def restore(self, arrays: Arrays, fields: dict[str, Any]) -> tuple[Any, AnyEncoder]:
        """Return the stored `WorldModelState`, and a template of its representation."""
        pending = None
        if "pending_fit" in fields:
            layout, embedding_size = self._trainer.env.observations, self._trainer.config.image.code
            pending = PendingFit.restore(arrays, fields["pending_fit"], layout, embedding_size)
        if "fit" not in fields:
            return WorldModelState(pending_fit=pending), None
        fit_state = FitState.restore(arrays, fields["fit"])
        model = fit_state.model
        dynamics = ClippedDynamics(model.vae, **select_by_prefix("dynamics", arrays))
        projection = LatentProjection.create_template(model.vae.latent_size, fields["features"])
        return WorldModelState(fit_state, dynamics, pending), model.build_representation(projection)

    def close(self) -> None:
        """Close the frame file."""
        self._frame_buffer.close()

    def _is_refit_due(self, state: TrainState) -> bool:
        next_fit_step = self._config.refit_growth * state.last_fit_step
        return next_fit_step <= state.counters.step <= self._last_fit_step

    def _can_defer_fit(self, state: TrainState) -> bool:
        """Return whether this is the first fit, and only its encoder is used until a refit."""
        config = self._config
        refit_step = config.refit_growth * state.counters.step + self._rollout_env_steps
        has_refit = refit_step <= self._last_fit_step
        return not state.last_fit_step and has_refit and config.frozen and not config.imagined

    def _build_recording(self, state: TrainState) -> Trajectory:
        """Return all retained rollouts as one trajectory, with net rewards."""
        reward_model = self._trainer.get_subtracted_reward(state)
        recordings = [
            [x._replace(reward=compute_net_reward(x, reward_model)) for x in rollouts]
            for rollouts in (state.explored, state.recent)
        ]
        return concatenate_trajectories([merge_rollouts(x) for x in recordings if x])

    def _create_fitter(
        self,
        state: TrainState,
        recording: Trajectory,
        image_encoder: ImageObservationEncoder | None = None,
        normalizer: InputNormalizer | None = None,
    ) -> WorldModelFitter:
        trainer = self._trainer
        segment = self._frame_buffer.extract_segment(state.recent or state.explored)
        spec = DatasetSpec.from_env(trainer.env, trainer.compute_gains(state.relevance))
        return WorldModelFitter(
            trainer.config.model,
            spec._replace(image_encoder=image_encoder, segment=segment),
            self._frame_buffer.embed_frames(recording, image_encoder),
            int(
                trainer.schedule.create_rng(state.counters, RandomStream.INITIALIZATION).integers(
                    2**32
                )
            ),
            finds_decision_subspace=self._config.view == "decision",
            normalizer=normalizer,
        )

    def _create_fit_inputs(self, state: TrainState) -> _FitInputs:
        recording, rng = self._build_recording(state), self._create_fit_rng(state)
        gains, old_model = self._trainer.compute_gains(state.relevance), self.get_world_model(state)
        old_encoder = old_model.image_encoder if old_model else None
        trainers = self._frame_buffer.create_autoencoder_trainers(
            recording, gains, self._trainer.config.image, rng, old_encoder
        )
        return _FitInputs(recording, rng, trainers)

    def _adopt_model(
        self, state: TrainState, fit_state: FitState, inputs: _FitInputs, log: IterationLog
    ) -> TrainState:
        """Move the agent to the model of `fit_state`, unless it is worse than the one in use."""
        assert inputs.fitter is not None
        trainer, rng, agent_state = self._trainer, inputs.rng, state.agent_state
        model, old_model = fit_state.model, self.get_world_model(state)
        sequences = model.normalize_trajectory(inputs.fitter.recording)
        latents = model.infer_states(sequences)
        old_features = np.zeros((len(latents), 0))
        if old_model:
            embedded = self._frame_buffer.embed_frames(inputs.recording, old_model.image_encoder)
            old_sequences = old_model.normalize_trajectory(embedded)
            # On the validation split, since the old model may have memorised its few terminations.
            if old_model.scores and _is_worse(
                model.scores, old_model.compute_scores(old_sequences.split_validation().validation)
            ):
                log.notes.append(REJECTED_FIT_NOTE)
                return replace(state, last_fit_step=state.counters.step)
            old_projection = _get_latent_representation(agent_state).view
            old_features = np.asarray(old_projection(old_model.infer_states(old_sequences)))
        valid, view_mask = sequences.valid, model.get_view_mask(self._config.view)
        projection = LatentProjection.fit(latents[valid], view_mask, old_features[valid])
        encoder = model.build_representation(projection)
        if old_model:
            indices = np.arange(agent_state.add_temporal_features(encoder).size)
            source_indices = np.where(indices < agent_state.representation.size, indices, -1)
            algorithm_state = trainer.algorithm.remap_inputs(
                agent_state.algorithm_state, source_indices, rng
            )
            agent_state = agent_state._replace(encoder=encoder, algorithm_state=algorithm_state)
        else:
            agent_state = trainer.init_agent_state(state.relevance, encoder)
        dynamics = ClippedDynamics.from_sequence(model.vae, sequences, latents, rng)
        log.notes.append(model.summary_line if fit_state.updates else LINEAR_FIT_NOTE)
        updated = replace(
            state,
            agent_state=agent_state,
            rollout_state=reset_memory(state.rollout_state, agent_state.representation),
            learner_state=WorldModelState(fit_state, dynamics),
            last_fit_step=state.counters.step,
        )
        if old_model is None:
            return trainer.pretrain_on_exploration(updated)
        update = RepresentationUpdate(updated, needs_trial=True, needs_refill=True)
        return trainer.apply_update(state, update)

    def _fine_tune_model(self, state: TrainState) -> TrainState:
        """Take gradient steps on the world model, which also changes the policy's features."""
        fit_state, dynamics, _ = state.learner_state
        recording, rates = self._build_recording(state), np.full(UPDATES_PER_CALL, FINE_TUNING_RATE)
        fitter = self._create_fitter(state, recording, normalizer=fit_state.model.normalizer)
        fit_state = fitter.update_model(fit_state, rates, self._create_fit_rng(state))[0]
        view = _get_latent_representation(state.agent_state).view
        encoder = fit_state.model.build_representation(view)
        learner_state = WorldModelState(fit_state, dynamics._replace(vae=fit_state.model.vae))
        agent_state = state.agent_state._replace(encoder=encoder)
        return replace(state, agent_state=agent_state, learner_state=learner_state)

    def _train_in_imagination(
        self, state: TrainState, real_rollout_count: int, log: IterationLog
    ) -> TrainState:
        """Update on `asr.imagined` model rollouts for each real rollout."""
        trainer, agent_state = self._trainer, state.agent_state
        fit_state, dynamics, _ = state.learner_state
        losses: Metrics = {}
        if trainer.algorithm.needs_complete_episodes:
            horizon = self._config.horizon or HORIZON_WITHOUT_CRITIC
            num_envs = trainer.config.cmaes.population * trainer.config.cmaes.episodes
        else:
            horizon = self._config.horizon or HORIZON
            num_envs = max(1, trainer.rollout_steps // horizon)
        view, normalizer = _get_latent_representation(agent_state).view, fit_state.model.normalizer
        observations = ObservationLayout.from_space(Box(-np.inf, np.inf, (view.size,)))
        rng = trainer.schedule.create_rng(state.counters, RandomStream.IMAGINATION)
        for _ in range(real_rollout_count * self._config.imagined):
            model_args = dynamics, normalizer, view, sample_key(rng)
            env = ModelEnv(*model_args, observations, trainer.env.actions, num_envs, horizon)
            train_step = replace(trainer.train_step, env=env, rollout_length=horizon)
            agent_state, losses = train_step.update_in_imagination(
                agent_state, trainer.schedule.get_progress(state.counters), rng
            )
        log.metrics.update({f"imagined_{name}": x for name, x in convert_to_floats(losses).items()})
        return replace(state, agent_state=agent_state)

    def _create_fit_rng(self, state: TrainState) -> np.random.Generator:
        return self._trainer.schedule.create_rng(state.counters, RandomStream.MODEL_FIT)


def _replace_learner_state(state: TrainState, **changes: Any) -> TrainState:
    learner_state = state.learner_state or WorldModelState()
    return replace(state, learner_state=learner_state._replace(**changes))


def _update_autoencoders(
    pending: PendingFit, trainers: dict[int, AutoencoderTrainer]
) -> PendingFit:
    """Advance every autoencoder by one increment. `image_loss` is the mean over the images."""
    autoencoders, losses = {}, {}
    for start, autoencoder in pending.autoencoders.items():
        autoencoders[start], losses[start] = trainers[start].run_iteration(autoencoder)
    return PendingFit(pending.metrics | {"image_loss": fmean(losses.values())}, autoencoders)


def _is_worse(new_scores: dict[str, float], old_scores: dict[str, float]) -> bool:
    """Detect a fit that failed by chance, which must not replace the model that the policy uses."""
    return any(
        new_scores[name] < old_scores[name] - MAX_SCORE_DECREASE
        for name in ("reward", "termination")
        if name in new_scores
    )


def _get_latent_representation(agent_state: AgentState) -> LatentRepresentation:
    """Return the encoder of an agent that this learner has created."""
    return cast("LatentRepresentation", agent_state.encoder)
