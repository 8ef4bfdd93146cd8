"""The result of `fit`: a world model, its action-sufficient states (ASRs) and its files."""

from dataclasses import asdict, dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, Self

import gymnasium as gym
import numpy as np

from endorl.core.actions import ActionLayout
from endorl.core.categories import describe_invalid_category
from endorl.core.errors import UsageError
from endorl.core.escaping import format_html_table
from endorl.core.json_conversion import dataclass_from_json
from endorl.core.observations import ObservationLayout
from endorl.core.protocols import Arrays
from endorl.core.trajectory import Trajectory
from endorl.core.validation import apply_overrides, config_to_json
from endorl.datasets.category_encoding import encode_action_labels, encode_signal_labels
from endorl.datasets.metadata import DatasetMetadata
from endorl.maths.graph import StructuralMatrices
from endorl.rollout.encoding_wrapper import wrap_with_representation
from endorl.storage.files import write_arrays, write_json
from endorl.storage.run_directory import MODEL_FILE, STRUCTURE_FILE
from endorl.storage.serialization import from_arrays, select_by_prefix, to_arrays
from endorl.world_model.config import ModelConfig
from endorl.world_model.metrics import compute_r2_scores
from endorl.world_model.normalization import InputNormalizer
from endorl.world_model.optimization import infer_posterior
from endorl.world_model.representation import LatentProjection, LatentRepresentation, LatentSlice
from endorl.world_model.sequences import SequenceBatch
from endorl.world_model.subspace.rotation import DECISION, IRRELEVANT
from endorl.world_model.vae import Vae, VaeNetworks, create_dense_masks
from endorl.world_model.vision.image_encoder import (
    ImageObservationEncoder,
    create_autoencoder_templates,
)


class EpisodeSegment(NamedTuple):
    """Consecutive flattened observations of one episode, and the action taken at each."""

    obs: np.ndarray
    actions: np.ndarray


@dataclass(frozen=True, eq=False, repr=False)
class WorldModel:
    """A fitted sequential VAE, with the partition of its latent coordinates into blocks."""

    config: ModelConfig
    observations: ObservationLayout
    actions: ActionLayout
    action_names: tuple[str, ...]
    normalizer: InputNormalizer
    vae: Vae
    block_labels: np.ndarray
    """The block of each coordinate: DECISION, ADDITIVE or IRRELEVANT."""
    scores: dict[str, float]
    """The R² of each prediction on the validation set. Empty until the fit has finished."""
    notes: DatasetMetadata = field(default_factory=DatasetMetadata)
    image_encoder: ImageObservationEncoder | None = None
    segment: EpisodeSegment | None = None
    """With image observations, the frames that the report reconstructs."""

    def __repr__(self) -> str:
        return f"WorldModel({self.summary_line})"

    def _repr_html_(self) -> str:
        rows = [[name.replace("_", " "), f"{score:.1%}"] for name, score in self.scores.items()]
        paragraphs = [self.summary_line, *self.notes.warnings]
        return format_html_table(paragraphs, ["held out", "predicted"], rows)

    @property
    def size(self) -> int:
        """The number of ASRs."""
        return int(self.get_view_mask("asr").sum())

    @property
    def graph(self) -> StructuralMatrices:
        """The five structural matrices, as Boolean arrays whose rows are causes."""
        return StructuralMatrices(*(np.asarray(mask) > 0 for mask in self.vae.masks))

    @property
    def summary_line(self) -> str:
        """One sentence with the sizes of the latent state and of its subspaces."""
        decision_size = self.get_view_mask("decision").sum()
        text = f"{self.size} of {self.vae.latent_size} latent coordinates lead to the reward"
        if decision_size < self.size:
            return f"{text}; decisions need {decision_size} of those."
        return f"{text}."

    def get_view_mask(self, view: str) -> np.ndarray:
        """Return the Boolean mask of the latent coordinates in `view`.

        Raises:
            UsageError: `view` is not "decision", "asr" or "latent".
        """
        masks = {"decision": self.block_labels == DECISION, "asr": self.block_labels < IRRELEVANT}
        masks["latent"] = np.ones(len(self.block_labels), bool)
        if view not in masks:
            raise UsageError(f"view must be one of {', '.join(masks)}, not {view!r}.")
        return masks[view]

    def encode(
        self, observations: Any, actions: Any, rewards: Any = None, *, view: str = "asr"
    ) -> np.ndarray:
        """Infer the state at each step of one episode, from that step and the earlier ones.

        Args:
            observations: One observation per step, in raw units, with categories as labels.
            actions: Row t is the action taken at row t of `observations`.
            rewards: Accepted and never read.
            view: "asr", "decision" or "latent".

        Returns:
            An array with a row for each step and a column for each coordinate in `view`.

        Raises:
            UsageError: A value is missing or invalid, or the shapes do not match.
        """
        actions = encode_action_labels(actions, self.action_names, self.notes)
        return self.encode_codes(encode_signal_labels(observations, self.notes), actions, view)

    def encode_codes(self, observations: Any, actions: Any, view: str = "asr") -> np.ndarray:
        """Do as `encode`, for inputs whose category labels are already replaced by their codes."""
        view_mask = self.get_view_mask(view)
        states = self.infer_episode_states(*self._validate_episode(observations, actions))
        return states[:, view_mask]

    def infer_episode_states(self, obs: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """Return the full latent states, from flat observations and actions in a policy's units."""
        if self.image_encoder is not None:
            obs = self.image_encoder.encode_batch(obs)
        return self.infer_states(SequenceBatch.from_episode(obs, actions, self.normalizer))

    def build_representation(self, view: LatentProjection | LatentSlice) -> LatentRepresentation:
        """Return the recurrent representation whose features are `view` of the latent state."""
        encoder = self.vae.networks.encoder
        return LatentRepresentation(self.normalizer, encoder, view, self.image_encoder)

    def get_representation(self, view: str = "asr") -> LatentRepresentation:
        """Return the recurrent representation whose features are those of `encode`."""
        return self.build_representation(LatentSlice(np.flatnonzero(self.get_view_mask(view))))

    def wrap(self, env: gym.Env | str, *, view: str = "asr") -> gym.Env:
        """Wrap an environment, or its id, so that its observations are the outputs of `encode`."""
        representation = self.get_representation(view)
        return wrap_with_representation(
            env, self.observations, self.actions, representation, ~self._is_dropped
        )

    @property
    def _is_dropped(self) -> np.ndarray:
        """Boolean mask of the signals that the model never reads."""
        indices = np.flatnonzero(self.normalizer.signals.get_signal_gains() == 0)
        if self.image_encoder is not None:
            indices = np.array(self.image_encoder.non_pixel_indices, int)[indices]
        return np.isin(np.arange(len(self.observations.names)), indices)

    def _validate_episode(self, observations: Any, actions: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return the flat observations and the actions in a policy's units, or raise."""
        layout, entry_count = self.observations, self.actions.size
        batch = layout.get_batch_shape(observations)
        try:
            obs = layout.to_rows(layout.flatten(observations, batch)).reshape(-1, len(layout.names))
            env_actions = np.asarray(actions, float)
        except (TypeError, ValueError) as error:
            raise UsageError(f"observations and actions must be numeric: {error}") from error
        step_count, shape = len(obs), env_actions.shape
        if not step_count or shape[:1] != (step_count,) or env_actions[0].size != entry_count:
            raise UsageError(
                f"encode requires at least one step, and a row of {entry_count} actions for each "
                f"step; got {step_count} observations and actions of shape {shape}."
            )
        env_actions = env_actions.reshape(step_count, entry_count)
        policy_actions = self.actions.from_env_batch(env_actions)
        # The last action affects no state, and dropped signals are never read.
        policy_actions[-1], obs[:, self._is_dropped] = 0, 0
        is_finite = np.isfinite(np.column_stack([obs, policy_actions]))
        if not is_finite.all():
            row, column = np.argwhere(~is_finite)[0]
            name = (*layout.names, *self.action_names)[column]
            raise UsageError(f"{name} is not finite in row {row}. Impute missing values first.")
        if message := describe_invalid_category(layout, obs):
            raise UsageError(message)
        for entry in np.flatnonzero(self.actions.levels).tolist():
            choices = self.actions.get_category_values(entry)
            invalid_rows = np.flatnonzero(~np.isin(env_actions[:-1, entry], choices))
            if invalid_rows.size:
                raise UsageError(
                    f"{self.action_names[entry]} in row {invalid_rows[0]} is none of the model's "
                    f"choices, {', '.join(f'{choice:g}' for choice in choices)}."
                )
        return obs, policy_actions

    def infer_states(self, sequence: SequenceBatch) -> np.ndarray:
        """Return the posterior mean of the full latent state at each row of `sequence`."""
        return infer_posterior(self.vae.networks.encoder, self.normalizer.delta_std, sequence).mean

    def compute_scores(self, sequence: SequenceBatch) -> dict[str, float]:
        """Return the R² of each prediction on `sequence`."""
        return compute_r2_scores(self.vae, sequence, self.infer_states(sequence))

    def normalize_trajectory(self, trajectory: Trajectory) -> SequenceBatch:
        """Convert a trajectory with a batch size of one to the model's units."""
        return SequenceBatch.from_trajectory(trajectory, self.normalizer)

    def snapshot(self) -> tuple[Arrays, dict[str, Any]]:
        """Return the arrays and the JSON fields that `restore` reads."""
        parts = {name: getattr(self, name) for name in ("normalizer", "vae", "image_encoder")}
        arrays = to_arrays("world", parts)
        return arrays | to_arrays("segment", self.segment), {
            "image_encoder": self.image_encoder and self.image_encoder.to_json(),
            "settings": config_to_json(self.config),
            "observations": asdict(self.observations),
            "actions": asdict(self.actions),
            "action_names": self.action_names,
            "gains": self.normalizer.signals.get_signal_gains().tolist(),
            "block_labels": self.block_labels.tolist(),
            "scores": self.scores,
            "data": asdict(self.notes),
        }

    @classmethod
    def restore(cls, arrays: Arrays, fields: dict[str, Any]) -> Self:
        """Rebuild a model from the result of `snapshot`."""
        config = apply_overrides(ModelConfig(), fields["settings"])
        observations = dataclass_from_json(ObservationLayout, fields["observations"])
        actions, labels = (
            dataclass_from_json(ActionLayout, fields["actions"]),
            fields["block_labels"],
        )
        image_encoder = None
        if fields["image_encoder"]:
            autoencoders = create_autoencoder_templates(observations, **fields["image_encoder"])
            image_encoder = ImageObservationEncoder.create(observations, autoencoders)
        gains = np.array(fields["gains"])
        normalizer = InputNormalizer.create(observations, actions, gains, image_encoder)
        sizes = normalizer.signals.size, normalizer.actions.size, len(labels)
        networks = VaeNetworks.create(config, *sizes, np.random.default_rng(0))
        masks = create_dense_masks(len(labels), actions.size)
        vae = Vae(networks, masks, normalizer.action_entries)
        template = {"normalizer": normalizer, "vae": vae, "image_encoder": image_encoder}
        segment = select_by_prefix("segment", arrays)
        return cls(
            config=config,
            observations=observations,
            actions=actions,
            action_names=tuple(fields["action_names"]),
            block_labels=np.array(labels),
            scores=fields["scores"],
            notes=dataclass_from_json(DatasetMetadata, fields["data"]),
            segment=EpisodeSegment(**segment) if segment else None,
            **from_arrays("world", template, arrays),
        )

    def save(self, directory: str | PathLike[str]) -> None:
        """Write the model and its structure to `directory`, replacing any that it holds."""
        arrays, fields = self.snapshot()
        write_arrays(Path(directory) / MODEL_FILE, arrays, {"world": fields})
        self.save_structure(Path(directory))

    def save_structure(self, directory: Path) -> None:
        """Write the blocks, the structural matrices and the scores to `directory`, as JSON."""
        structure = {
            "latent": self.vae.latent_size,
            "asr": np.flatnonzero(self.get_view_mask("asr")).tolist(),
            "decision": np.flatnonzero(self.get_view_mask("decision")).tolist(),
            "actions": self.action_names,
            "matrices": {name: x.astype(int).tolist() for name, x in self.graph._asdict().items()},
            "held_out": self.scores,
            "data": asdict(self.notes),
        }
        write_json(directory / STRUCTURE_FILE, structure)
