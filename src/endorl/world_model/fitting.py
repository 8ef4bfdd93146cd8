"""The four stages of a world model fit: linear initialization, dense fit, rotation and masks."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np

from endorl.advantages.gradients import estimate_advantage_jacobians
from endorl.core.actions import ActionLayout
from endorl.core.errors import UsageError
from endorl.core.memory import check_memory_limit
from endorl.core.observations import ObservationLayout
from endorl.core.protocols import Arrays, Env
from endorl.core.trajectory import Trajectory
from endorl.datasets.metadata import DatasetMetadata
from endorl.maths.graph import StructuralMatrices
from endorl.networks.mlp import sample_key
from endorl.storage.serialization import from_arrays, to_arrays
from endorl.world_model.config import ModelConfig
from endorl.world_model.information_losses import ReturnPredictors
from endorl.world_model.initialization import initialize_networks, is_nearly_linear
from endorl.world_model.model_env import START_STATE_COUNT, ClippedDynamics, rollout_mean_dynamics
from endorl.world_model.normalization import InputNormalizer
from endorl.world_model.optimization import (
    UPDATES_PER_CALL,
    LossContext,
    OptimizationState,
    Parameters,
    compute_learning_rate_scales,
    run_gradient_steps,
    sample_batches,
)
from endorl.world_model.sequences import SequenceBatch, SequenceSplit
from endorl.world_model.subspace.closure import Basis
from endorl.world_model.subspace.linearization import ModelLinearization, scale_by_noise
from endorl.world_model.subspace.rotation import DECISION, IRRELEVANT, find_blocks, rotate_vae
from endorl.world_model.vae import Vae, create_dense_masks
from endorl.world_model.vision.image_encoder import ImageObservationEncoder, get_pixel_mask
from endorl.world_model.world_model import EpisodeSegment, WorldModel

MIN_STEPS = 256
MAX_INPUTS = 1_024
BYTES_PER_INPUT = 120
STEPS_PER_UPDATE = 4
MIN_UPDATES = 1_500
DENSE_STAGE_FRACTION = 0.6
KL_WARMUP_UPDATES = 400
# Fractions of the masked stage. Before, the new transition converges. After, the gates are frozen.
GATE_TRAINING_START, GATE_TRAINING_END = 0.15, 0.7
# Capped at the termination rate, if there is any, since even a rare termination decides the return.
REWARD_EDGE_COST = 0.3
INITIAL_GATE_LOGIT = 3.0
ADVANTAGE_ROLLOUT_LENGTH = 8


class DatasetSpec(NamedTuple):
    """The observation and action spaces of a recorded trajectory, and its metadata."""

    observations: ObservationLayout
    actions: ActionLayout
    action_names: tuple[str, ...]
    gains: np.ndarray
    """The multiplier of each signal. 0 excludes it."""
    notes: DatasetMetadata = DatasetMetadata()
    image_encoder: ImageObservationEncoder | None = None
    """If set, the trajectory's observations are already its outputs."""
    segment: EpisodeSegment | None = None

    @staticmethod
    def from_env(env: Env, gains: np.ndarray | None = None) -> DatasetSpec:
        """Describe the trajectories of `env`. By default, every signal is included."""
        if gains is None:
            gains = np.ones(len(env.observations.names))
        return DatasetSpec(env.observations, env.actions, env.actions.names, gains)

    def check_size(self, step_count: int) -> None:
        """Raise `UsageError` for too many inputs, too few steps, or a fit that exceeds memory."""
        input_count = self.observations.feature_count - int(get_pixel_mask(self.observations).sum())
        if input_count > MAX_INPUTS:
            raise UsageError(
                f"A world model supports up to {MAX_INPUTS:,} inputs other than pixels, counting "
                f"each category as one; got {input_count:,}. Train with --state all."
            )
        if step_count < MIN_STEPS:
            raise UsageError(f"A world model needs {MIN_STEPS} steps or more; got {step_count}.")
        size = step_count * input_count * BYTES_PER_INPUT
        check_memory_limit(size, f"A fit to {step_count:,} steps", "Use fewer steps or signals.")


class FitState(NamedTuple):
    """The state of a fit in progress."""

    model: WorldModel
    optimization: OptimizationState
    allowed_edges: StructuralMatrices
    """The masks before gating."""
    updates: int
    """The number of gradient steps taken."""

    def snapshot(self) -> tuple[Arrays, dict[str, Any]]:
        """Return the arrays and the JSON fields that `restore` reads."""
        arrays, model_fields = self.model.snapshot()
        masked = self.optimization.parameters.gates is not None
        fields = {"model": model_fields, "updates": self.updates, "masked": masked}
        parts = {"optimization": self.optimization, "allowed_edges": self.allowed_edges}
        return arrays | to_arrays("fit", parts), fields

    @staticmethod
    def restore(arrays: Arrays, fields: dict[str, Any]) -> FitState:
        """Rebuild the state from the result of `snapshot`."""
        model = WorldModel.restore(arrays, fields["model"])
        optimization = _init_optimization(model, np.random.default_rng(0), masked=fields["masked"])
        template = {"optimization": optimization, "allowed_edges": model.vae.masks}
        return FitState(model, updates=fields["updates"], **from_arrays("fit", template, arrays))


def _init_optimization(
    model: WorldModel, rng: np.random.Generator, *, masked: bool
) -> OptimizationState:
    vae, weights = model.vae, model.config.losses
    if not masked:
        return OptimizationState.create(Parameters(vae.networks))
    gates = jax.tree.map(lambda mask: np.full(mask.size, INITIAL_GATE_LOGIT, np.float32), vae.masks)
    # Created even if unused, so that the loss weights do not shift the stream of `rng`.
    predictors = ReturnPredictors.create(vae.latent_size, model.normalizer.actions.size, rng)
    used_predictors = predictors if weights.sufficiency or weights.minimality else None
    return OptimizationState.create(Parameters(vae.networks, gates, used_predictors))


@dataclass(frozen=True, eq=False)
class WorldModelFitter:
    """Fits a world model to one recorded trajectory, in resumable increments."""

    config: ModelConfig
    spec: DatasetSpec
    recording: Trajectory
    """Has a batch size of one, and NaN for a missing observation."""
    seed: int
    finds_decision_subspace: bool = True
    """If False, every ASR counts as part of the decision subspace."""
    normalizer: InputNormalizer | None = None
    """The normalizer of an earlier fit that is to be continued."""

    @cached_property
    def _normalizer(self) -> InputNormalizer:
        if self.normalizer is not None:
            return self.normalizer
        spec, image_encoder = self.spec, self.spec.image_encoder
        gains = image_encoder.map_signal_values(spec.gains, 1) if image_encoder else spec.gains
        template = InputNormalizer.create(spec.observations, spec.actions, gains, image_encoder)
        return template.fit_moments(self.recording)

    @cached_property
    def _split(self) -> SequenceSplit:
        return SequenceBatch.from_trajectory(self.recording, self._normalizer).split_validation()

    @cached_property
    def total_updates(self) -> int:
        """The total number of gradient steps."""
        data_limit = max(MIN_UPDATES, self.recording.valid.sum() // STEPS_PER_UPDATE)
        call_count = round(min(self.config.updates, data_limit) / UPDATES_PER_CALL)
        return UPDATES_PER_CALL * max(2, call_count)

    @property
    def _dense_updates(self) -> int:
        fraction = DENSE_STAGE_FRACTION if self.config.structured else 1
        return UPDATES_PER_CALL * round(fraction * self.total_updates / UPDATES_PER_CALL)

    @property
    def is_nearly_linear(self) -> bool:
        """Whether a linear model predicts the next difference of every feature."""
        return is_nearly_linear(self._split.train, np.asarray(self._normalizer.delta_std))

    def init(self) -> FitState:
        """Initialize the model by least squares.

        Raises:
            UsageError: The training set has no transition.
        """
        rng, spec, normalizer = np.random.default_rng([self.seed]), self.spec, self._normalizer
        train = self._split.train
        if not train.has_successor.any():
            raise UsageError(
                "The training set has 0 transitions: no episode has two consecutive observations."
            )
        networks = initialize_networks(self.config, train, np.asarray(normalizer.delta_std), rng)
        latent_size = len(networks.transition.bias)
        masks = create_dense_masks(latent_size, spec.actions.size)
        model = WorldModel(
            config=self.config,
            observations=spec.observations,
            actions=spec.actions,
            action_names=spec.action_names,
            normalizer=normalizer,
            vae=Vae(networks, masks, normalizer.action_entries),
            block_labels=np.full(latent_size, DECISION),
            scores={},
            notes=spec.notes,
            image_encoder=spec.image_encoder,
            segment=spec.segment,
        )
        return FitState(model, _init_optimization(model, rng, masked=False), masks, 0)

    def run(self) -> tuple[FitState, dict[str, float]]:
        """Run the whole fit. Return the final state and the losses of the last increment."""
        fit, losses = self.run_iteration(self.init())
        while fit.updates < self.total_updates:
            fit, losses = self.run_iteration(fit)
        return fit, losses

    def run_iteration(self, fit: FitState) -> tuple[FitState, dict[str, float]]:
        """Take the next `UPDATES_PER_CALL` gradient steps. Return the state and the mean losses."""
        rng, dense_end = np.random.default_rng([self.seed, 1, fit.updates]), self._dense_updates
        if fit.updates == dense_end and self.config.structured:
            fit = self._start_masked_stage(fit, rng)
        begin, end = (0, dense_end) if fit.updates < dense_end else (dense_end, self.total_updates)
        progress = (fit.updates - begin + np.arange(1, UPDATES_PER_CALL + 1)) / (end - begin)
        rate_scales = compute_learning_rate_scales(progress)
        sample_gates = GATE_TRAINING_START <= float(progress.mean()) < GATE_TRAINING_END
        # Without a warm-up, the KL term would erase what the reward head has yet to learn to use.
        kl_scale = min(1.0, (fit.updates + UPDATES_PER_CALL) / KL_WARMUP_UPDATES) ** 3
        fit, losses = self.update_model(
            fit, rate_scales, rng, sample_gates=sample_gates, kl_scale=kl_scale
        )
        if fit.updates == self.total_updates:
            scores = fit.model.compute_scores(self._split.validation)
            fit = fit._replace(model=replace(fit.model, scores=scores))
        return fit, losses

    def update_model(
        self,
        fit: FitState,
        rate_scales: np.ndarray,
        rng: np.random.Generator,
        *,
        sample_gates: bool = False,
        kl_scale: float = 1.0,
    ) -> tuple[FitState, dict[str, float]]:
        """Take `UPDATES_PER_CALL` gradient steps. Return the state and the mean losses.

        Args:
            fit: The state to continue from.
            rate_scales: The multiplier of the learning rate at each step.
            rng: Samples the batches.
            sample_gates: Whether the gates are sampled and trained, or frozen.
            kl_scale: The multiplier of the weight of the dynamics loss.
        """
        model, config, train = fit.model, self.config, self._split.train
        weights = vars(config.losses) | {"dynamics": kl_scale * config.losses.dynamics}
        reward_edge_cost = min(REWARD_EDGE_COST, train.terminated.mean() or 1)
        context = LossContext(
            allowed_edges=fit.allowed_edges,
            asr_mask=model.get_view_mask("asr").astype(np.float32),
            action_entries=model.vae.action_entries,
            delta_std=model.normalizer.delta_std,
            weights={name: np.array(weight, np.float32) for name, weight in weights.items()},
            reward_edge_cost=np.array(reward_edge_cost, np.float32),
            sample_gates=np.array(sample_gates, np.float32),
        )
        batches = sample_batches(train, fit.allowed_edges, config.learning_rate * rate_scales, rng)
        optimization, losses = run_gradient_steps(fit.optimization, batches, context)
        parameters, masks, labels = optimization.parameters, fit.allowed_edges, model.block_labels
        if parameters.gates is not None:
            gates = jax.device_get(parameters.gates)
            masks = jax.tree.map(lambda x, gate: x * (gate.reshape(x.shape) > 0), masks, gates)
            if not config.rotate and (sufficient := masks.find_sufficient_states()).any():
                labels = np.where(sufficient, DECISION, IRRELEVANT)
        vae = model.vae._replace(networks=parameters.networks, masks=masks)
        model = replace(model, vae=vae, block_labels=labels)
        metrics = {f"{name}_loss": loss for name, loss in losses.items()}
        updates = fit.updates + UPDATES_PER_CALL
        return FitState(model, optimization, fit.allowed_edges, updates), metrics

    def _start_masked_stage(self, fit: FitState, rng: np.random.Generator) -> FitState:
        model, config = fit.model, self.config
        if config.rotate:
            linearization = ModelLinearization(model.vae, model.normalizer.delta_std, self._split)
            blocks = find_blocks(
                linearization,
                config.tolerance,
                lambda basis: self._compute_decision_targets(linearization, basis, rng),
            )
            vae = rotate_vae(linearization, blocks, config, rng)
            model = replace(model, vae=vae, block_labels=blocks.labels)
        optimization = _init_optimization(model, rng, masked=True)
        return FitState(model, optimization, model.vae.masks, fit.updates)

    def _compute_decision_targets(
        self, linearization: ModelLinearization, basis: Basis, rng: np.random.Generator
    ) -> list[np.ndarray] | None:
        """Return the advantage's gradients and the actions' impulse responses, along `basis`.

        DAE runs on model rollouts with random actions, so the behaviour policy need not be known.
        """
        vae, train, states = linearization.vae, linearization.train, linearization.states
        varies = np.ptp(train.action[train.valid], axis=0) > 0
        # If episodes can terminate, even an additive reward changes the value of survival.
        if not self.finds_decision_subspace or train.terminated.any() or not varies.any():
            return None
        shape = ADVANTAGE_ROLLOUT_LENGTH, START_STATE_COUNT
        actions = rng.choice(train.action[train.valid], shape)
        key = sample_key(rng)
        dynamics = ClippedDynamics.from_sequence(vae, train, states, rng)
        episodes = jax.device_get(rollout_mean_dynamics(dynamics, actions, key))
        centred = (actions - actions.mean(axis=(0, 1)))[..., varies]
        episodes = episodes._replace(
            obs=linearization.latent_basis.project_states(episodes.obs) @ basis,
            action=centred / centred.std(axis=(0, 1)),
        )
        gradients = estimate_advantage_jacobians(episodes, rng)
        # With both signs the mean gradient is zero, so that only significant effects count.
        gradients = np.concatenate([gradients, -gradients]).reshape(-1, basis.shape[1])
        gradients = scale_by_noise(gradients, 0.03 * np.mean(np.sum(gradients**2, axis=1)))
        # Controllable directions stay, however small the advantage of random actions in them.
        return [gradients, *linearization.compute_impulse_responses(basis)]
