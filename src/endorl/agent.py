"""A trained agent, which maps raw observations to environment actions."""

import warnings
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import cloudpickle
import equinox as eqx
import gymnasium as gym
import jax
import numpy as np

from endorl.adapters.action_repeat import apply_action_repeat
from endorl.adapters.wrappers import to_gymnasium_env
from endorl.advantages.normalization import Normalizer
from endorl.builder import AgentBuilder, AgentState, AnyEncoder
from endorl.config import TrainConfig
from endorl.core.action_masks import describe_invalid_mask, flatten_mask
from endorl.core.actions import ActionLayout
from endorl.core.categories import describe_invalid_category
from endorl.core.errors import OutOfRangeWarning, UsageError
from endorl.core.json_conversion import dataclass_from_json
from endorl.core.protocols import Algorithm, Arrays, Representation
from endorl.core.validation import apply_overrides
from endorl.discovery.result import Relevance
from endorl.networks.mlp import NetworkFactory
from endorl.networks.policy import ActorCritic
from endorl.offline.results import OfflineEvaluation
from endorl.offline.table_interface import TableInterface
from endorl.representations.history_features import HistoryEncoder
from endorl.representations.signal_selection import SelectedSignals
from endorl.representations.temporal_features import ActionEncoder
from endorl.rollout.action_repeat import ActionRepeatRepresentation
from endorl.rollout.collect import Actor, RecurrentState, compile_actor, init_memories
from endorl.rollout.encoding_wrapper import wrap_with_representation
from endorl.storage.files import write_arrays, write_json
from endorl.storage.run_directory import MODEL_FILE, OFFLINE_EVALUATION_FILE
from endorl.storage.serialization import from_arrays, to_arrays
from endorl.world_model.representation import LatentProjection, LatentRepresentation
from endorl.world_model.world_model import WorldModel

# Attribute names of `Agent`, and key prefixes in the model file.
SERIALIZED_FIELDS = ("selection", "encoder", "networks", "scale")
TRANSIENT_CACHES = ("_act", "_state_treedef")

PredictState = tuple[np.ndarray, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Agent:
    """A trained policy and critic, with their representation and the verdicts on each signal."""

    config: TrainConfig
    actions: ActionLayout
    relevance: Relevance
    builder: AgentBuilder
    selection: SelectedSignals
    encoder: AnyEncoder
    networks: ActorCritic
    scale: Normalizer | None
    model: WorldModel | None
    """The world model behind `--state asr`."""
    action_encoder: ActionEncoder | None
    env_id: str | None = None
    """The id of the training environment, which `evaluate` uses when it is given none."""
    offline_evaluation: OfflineEvaluation | None = None
    """For an agent that was trained on a log alone, the evidence that it improves on that log."""

    @staticmethod
    def from_state(
        config: TrainConfig,
        actions: ActionLayout,
        relevance: Relevance,
        builder: AgentBuilder,
        agent_state: AgentState,
        model: WorldModel | None,
    ) -> Agent:
        """Return the agent with the current parameters of `agent_state`."""
        networks = builder.algorithm.get_networks(agent_state.algorithm_state)
        parts = (
            agent_state.selection,
            agent_state.encoder,
            networks,
            agent_state.algorithm_state.scale,
        )
        return Agent(config, actions, relevance, builder, *parts, model, agent_state.action_encoder)

    def __getstate__(self) -> dict[str, Any] | bytes:
        # A compiled function cannot be pickled, and is cached again at first use.
        state = {name: value for name, value in vars(self).items() if name not in TRANSIENT_CACHES}
        # A user's network may hold functions that pickle cannot find by name, like `jax.nn.relu`.
        return cloudpickle.dumps(state) if self.builder.has_custom_network else state

    def __setstate__(self, state: dict[str, Any] | bytes) -> None:
        vars(self).update(cloudpickle.loads(state) if isinstance(state, bytes) else state)

    def __repr__(self) -> str:
        return f"Agent(signals={self.signals})"

    def _repr_html_(self) -> str:
        return self.relevance._repr_html_()

    def wrap(self, env: gym.Env | str) -> gym.Env:
        """Wrap `env` so that it returns this agent's learnt features, or its kept signals."""
        env = apply_action_repeat(to_gymnasium_env(env), self.config.control.repeat)
        if self.encoder is None and self.action_encoder is None:
            return self.relevance.wrap(env)
        layout = self.relevance.observations
        return wrap_with_representation(
            env, layout, self.actions, self.representation, ~self._is_dropped
        )

    @property
    def signals(self) -> list[str]:
        """Names of the signals that the agent reads."""
        names = self.relevance.observations.names
        return list(
            dict.fromkeys(names[x] for x in np.flatnonzero(self.selection.get_signal_gains()))
        )

    @property
    def representation(self) -> Representation:
        """The representation that computes the inputs of the policy and the critic."""
        return AgentState(self.selection, self.encoder, None, self.action_encoder).representation

    @property
    def actor(self) -> Actor:
        """The actor for an environment without action repeat. It repeats actions itself."""
        representation, repeat = self.representation, self.config.control.repeat
        if repeat > 1:
            representation = ActionRepeatRepresentation(representation, repeat)
        return Actor(representation, self.networks.policy)

    @property
    def size(self) -> int:
        """The number of features, without the temporal ones."""
        return AgentState(self.selection, self.encoder, None).representation.size

    @cached_property
    def has_memory(self) -> bool:
        """Whether actions depend on earlier steps, so that `predict` returns a state."""
        return self.actor.representation.is_recurrent

    @cached_property
    def table_interface(self) -> TableInterface | None:
        """The columns of the table that the agent was trained on, if it was."""
        if self.config.state != "log" or not self.relevance.notes.columns:
            return None
        return TableInterface.from_relevance(self.relevance, tuple(self.signals), self.actions)

    def predict(
        self,
        observation: Any,
        state: PredictState | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = True,
        action_masks: Any = None,
        last_action: Any = None,
    ) -> tuple[Any, PredictState | None]:
        """Select an action, with Stable-Baselines3's signature.

        Args:
            observation: One observation or a batch. After training on a table, it may be a mapping
                from column name to value, or a frame whose rows are the batch.
            state: The state that the previous call returned, or None to start new episodes.
            episode_start: For each observation, whether it is the first of its episode.
            deterministic: Select the mode of the policy instead of sampling.
            action_masks: The action mask of each observation, as in sb3-contrib. An agent that was
                trained with masks requires it, unless the observation has the key `action_mask`.
            last_action: After training on a log, the action that was applied last, if it is not
                the one that `predict` returned: at a handover, or after a manual override.

        Returns:
            The action or actions, and the recurrent state, which is None without `has_memory`.

        Raises:
            UsageError: A signal that the agent reads is invalid, `state` does not match the
                batch, or `action_masks` is missing, invalid or unexpected.
        """
        rows, batch_shape = self._to_validated_rows(observation, action_masks)
        distribution = self.networks.policy.distribution
        noise = np.zeros((len(rows), distribution.noise_size), np.float32)
        if not deterministic:
            noise = distribution.sample_noise(self._rng, (len(rows),))
        first = np.ones(len(rows), bool)
        if isinstance(self.encoder, HistoryEncoder):
            for index in self.encoder.find_out_of_range(rows):
                # The text has no value in it, so that Python shows it once for each signal.
                message = f"{self.relevance.observations.names[index]} is outside its logged range."
                warnings.warn(message, OutOfRangeWarning, stacklevel=2)
        elif last_action is not None:
            raise UsageError("last_action must be None: the agent was not trained on a log.")
        if not self.has_memory:
            # Every step counts as a first one, so the memory and action inputs are placeholders.
            (_, action), state = self._act(rows, noise, rows, first, noise), None
        else:
            if state is not None:
                first = np.resize(np.asarray(episode_start, bool), len(rows))
            previous = self._unflatten_state(state, rows)
            if last_action is not None:
                previous, first = self._apply_last_action(previous, last_action, rows, first)
            memory, action = self._act(*previous, rows, first, noise)
            state = tuple(map(np.asarray, jax.tree.leaves((memory, action))))
        action = np.asarray(action).reshape(*batch_shape, self.actions.size)
        env_action = self.actions.unflatten(self.actions.to_env(action))
        if self.table_interface is not None:
            env_action = self.table_interface.label_action(env_action)
        return env_action, state

    def _apply_last_action(
        self, state: RecurrentState, last_action: Any, rows: np.ndarray, first: np.ndarray
    ) -> tuple[RecurrentState, np.ndarray]:
        """Return `state` after `last_action`, and no episode start: `state` includes any."""
        assert isinstance(self.encoder, HistoryEncoder)
        if self.table_interface is not None:
            last_action = self.table_interface.encode_action(last_action)
        values = self.actions.flatten(last_action, (len(rows),)).astype(float)
        if values.shape[1] != self.actions.size or not np.isfinite(values).all():
            raise UsageError(
                f"last_action must hold {self.actions.size} finite values for each observation; "
                f"got {last_action!r}."
            )
        action = self.actions.from_env_batch(values).astype(state.action.dtype)
        at_rest = jax.vmap(self.encoder.init_memory)(rows, action) if first.any() else 0
        memory = np.where(first[:, None, None], at_rest, state.memory)
        return RecurrentState(memory, action), np.zeros_like(first)

    def find_out_of_range(self, observation: Any) -> list[str]:
        """Return the signals that the agent reads, and that lie outside the range of its log.

        Raises:
            UsageError: The agent was not trained on a log.
        """
        if not isinstance(self.encoder, HistoryEncoder):
            raise UsageError("find_out_of_range requires an agent that was trained on a log.")
        indices = self.encoder.find_out_of_range(self._to_validated_rows(observation, None)[0])
        return [self.relevance.observations.names[index] for index in indices]

    def _unflatten_state(self, state: PredictState | None, rows: np.ndarray) -> RecurrentState:
        if state is None:
            dtype = np.int32 if self.actions.discrete else np.float32
            zero_action = np.zeros((len(rows), self.actions.size), dtype)
            return RecurrentState(init_memories(self.actor.representation, rows), zero_action)
        if len(state) != self._state_treedef.num_leaves or len(state[0]) != len(rows):
            raise UsageError(
                f"state is not what predict returned for {len(rows)} observations. Pass the "
                "returned state unchanged, or None to start new episodes."
            )
        return self._state_treedef.unflatten(state)

    @cached_property
    def _state_treedef(self) -> Any:
        row = np.zeros(len(self.relevance.observations.names), np.float32)
        return jax.tree.structure(
            RecurrentState(jax.eval_shape(self.actor.representation.init_memory, row), 0)
        )

    def value(self, observation: Any, action_masks: Any = None) -> Any:
        """Return the critic's estimate of the discounted return, less any exogenous part.

        Only an exogenous reward that was subtracted in training is left out. With `has_memory`,
        the estimate is for an episode that starts at `observation`. `action_masks` is as in
        `predict`.

        Raises:
            UsageError: The agent was trained on a log alone, and so has no critic.
        """
        if self.offline_evaluation is not None:
            raise UsageError("value requires a critic, which training on a log does not keep.")
        rows, batch_shape = self._to_validated_rows(observation, action_masks)
        values = _compute_values(
            self.builder.algorithm, self.representation, self.networks, self.scale, rows
        )
        return np.asarray(values).reshape(batch_shape)[()]

    def preprocess_observation(self, observation: Any) -> np.ndarray:
        """Return the representation's input: one row of finite signals per observation.

        A mask that is not a part of the observation is taken to allow every action.
        """
        layout, masks = self.relevance.observations, None
        if layout.has_separate_mask:
            masks = np.ones((*layout.get_batch_shape(observation), layout.mask_size))
        return np.nan_to_num(self._to_validated_rows(observation, masks)[0])

    def _to_validated_rows(
        self, observation: Any, action_masks: Any
    ) -> tuple[np.ndarray, tuple[int, ...]]:
        """Return one validated row of signals per observation, and the batch shape."""
        layout = self.relevance.observations
        if self.table_interface is not None:
            observation = self.table_interface.encode_observation(observation)
        batch_shape = layout.get_batch_shape(observation)
        values = layout.flatten(observation, batch_shape).reshape(-1, layout.observation_size)
        if layout.mask_size or action_masks is not None:
            values = self._apply_action_masks(values, action_masks)
        rows = layout.to_rows(values)
        # A non-finite value is harmless in a signal that the agent does not read.
        is_valid = np.isfinite(rows) | self._is_dropped
        if not is_valid.all():
            row, signal = np.argwhere(~is_valid)[0]
            raise UsageError(f"{layout.names[signal]} is {rows[row, signal]}. It must be finite.")
        if message := describe_invalid_category(layout, rows, self._is_dropped):
            raise UsageError(message)
        return rows, batch_shape

    def _apply_action_masks(self, values: np.ndarray, action_masks: Any) -> np.ndarray:
        """Return flattened observations whose last signals are their validated action masks."""
        layout = self.relevance.observations
        if not layout.mask_size:
            raise UsageError("action_masks must be None: the agent was trained without masks.")
        if action_masks is not None:
            by_row = [action_masks] if len(values) == 1 else action_masks
            if len(by_row) != len(values):
                raise UsageError(
                    f"action_masks has length {len(by_row)}; expected one mask for each of the "
                    f"{len(values)} observations."
                )
            masks = np.array([flatten_mask(mask, self.actions, UsageError) for mask in by_row])
            if layout.has_mask_key:
                values[:, -layout.mask_size :] *= masks
            else:
                values = np.hstack([values, masks])
        elif layout.has_separate_mask:
            raise UsageError(
                "The agent was trained with action masks, so action_masks is required. Pass "
                "env.action_masks() or info['action_mask']."
            )
        if message := describe_invalid_mask(values, self.actions):
            raise UsageError(message)
        return values

    @cached_property
    def _is_dropped(self) -> np.ndarray:
        return self.selection.get_signal_gains() == 0

    @cached_property
    def _act(self) -> Callable:
        return compile_actor(self.actor)

    @cached_property
    def _rng(self) -> np.random.Generator:
        return np.random.default_rng(self.config.seed)

    def save(self, folder: str | PathLike[str]) -> None:
        """Write the model and its verdicts, overwriting any in the directory `folder`."""
        directory = Path(folder)
        arrays, relevance_fields = self.relevance.snapshot()
        for name in SERIALIZED_FIELDS:
            arrays |= to_arrays(name, getattr(self, name))
        fields = {
            "settings": self.config.to_json(),
            "actions": asdict(self.actions),
            "relevance": relevance_fields,
            "gains": self.selection.get_signal_gains().tolist(),
            "has_custom_network": self.builder.has_custom_network,
            "env_id": self.env_id,
        }
        if self.offline_evaluation is not None:
            fields["offline_evaluation"] = asdict(self.offline_evaluation)
            write_json(directory / OFFLINE_EVALUATION_FILE, asdict(self.offline_evaluation))
        if self.model is not None:
            model_arrays, fields["world"] = self.model.snapshot()
            assert isinstance(self.encoder, LatentRepresentation)
            arrays, fields["features"] = arrays | model_arrays, self.encoder.view.size
            self.model.save_structure(directory)
        write_arrays(directory / MODEL_FILE, arrays, fields)
        self.relevance.save(directory)

    @staticmethod
    def restore(
        directory: Path, arrays: Arrays, fields: dict[str, Any], network: NetworkFactory | None
    ) -> Agent:
        """Rebuild an agent from the `arrays` and `fields` of the model file in `directory`.

        Raises:
            UsageError: The agent has a custom network, and `network` is None.
        """
        if fields["has_custom_network"] and network is None:
            raise UsageError(
                f"{directory} was trained with a network of your own, and model files hold no "
                "code. In Python, pass the same factory: endorl.load(folder, network=...)."
            )
        config = apply_overrides(TrainConfig(), fields["settings"])
        actions = dataclass_from_json(ActionLayout, fields["actions"])
        relevance = Relevance.restore(arrays, fields["relevance"])
        builder = AgentBuilder.from_config(config, relevance.observations, actions, network)
        model, evaluation = None, fields.get("offline_evaluation")
        encoder: AnyEncoder = None
        if config.state == "log":
            encoder = HistoryEncoder.create_template(arrays, "encoder")
        if "world" in fields:
            model = WorldModel.restore(arrays, fields["world"])
            encoder = model.build_representation(
                LatentProjection.create_template(model.vae.latent_size, fields["features"])
            )
        agent_state = builder.create_agent_state(
            np.array(fields["gains"]), np.random.default_rng(0), encoder
        )
        template = Agent.from_state(config, actions, relevance, builder, agent_state, model)
        parts = {
            name: from_arrays(name, getattr(template, name), arrays) for name in SERIALIZED_FIELDS
        }
        env_id = fields["env_id"]
        parts["offline_evaluation"] = evaluation and dataclass_from_json(
            OfflineEvaluation, evaluation
        )
        return replace(template, env_id=str(env_id) if env_id else None, **parts)


@eqx.filter_jit
def _compute_values(
    algorithm: Algorithm,
    representation: Representation,
    networks: ActorCritic,
    scale: Any,
    rows: Any,
) -> jax.Array:
    def compute_value(row: jax.Array) -> Any:
        return algorithm.compute_value(
            networks, representation.features(representation.init_memory(row))
        )

    # First, since an algorithm without a critic raises `UsageError` here and has no `scale`.
    normalized_values = jax.vmap(compute_value)(rows)
    return scale.denormalize(normalized_values)
