"""ONNX graphs of an agent's policy and a world model's encoder, from raw observations."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx
from jax.flatten_util import ravel_pytree

from endorl.agent import Agent
from endorl.core.nested_spaces import get_leaf
from endorl.core.observations import MASK_KEY, ObservationLayout
from endorl.core.protocols import Representation
from endorl.onnx_export.jaxpr_converter import GraphBuilder, Tensor
from endorl.representations.history_features import HistoryEncoder
from endorl.rollout.collect import Actor, select_action, update_memory
from endorl.world_model.world_model import WorldModel


def _add_observation_inputs(graph: GraphBuilder, layout: ObservationLayout) -> Tensor:
    """Add one input per observation part and for a separate mask, and return the signals."""
    parts = [
        graph.add_input(".".join(["obs", *map(str, part.path)]), part.shape, dtype)
        for part, _, dtype in layout.iterate_parts()
    ]

    if layout.has_separate_mask:
        parts.append(graph.add_input(MASK_KEY, (layout.mask_size,), bool))

    def flatten_parts(*parts: Any) -> Any:
        values = [part.preprocess(x, jnp) for part, x in zip(layout.parts, parts, strict=False)]
        values += parts[len(values) :]
        return layout.to_rows(jnp.concatenate([x.ravel().astype(float) for x in values]))

    # Some runtimes lack 64-bit types, so use them only to subtract a 64-bit input's origin.
    with jax.enable_x64(any(part.dtype.itemsize == 8 for part in parts)):
        return graph.add_function(flatten_parts, *parts)[0]


class _StatePacker:
    """Packs a started flag, the recurrent state and `extra` into a vector. Zeros reset it."""

    def __init__(self, representation: Representation, signal_count: int, *extra: Any) -> None:
        state = representation.init_memory(jnp.zeros(signal_count))
        template, self.unpack_state = ravel_pytree((0.0, state, *extra))
        self.shape = template.shape

    def pack_state(self, *parts: Any) -> Any:
        return ravel_pytree((1.0, *parts))[0]


def _convert_to_32_bit(tree: Any) -> Any:
    """Return `tree` with the 64-bit arrays that `jax_enable_x64` can leave in it converted."""

    def convert_leaf(leaf: Any) -> Any:
        is_64_bit = isinstance(leaf, jax.Array) and leaf.dtype in (np.float64, np.int64)
        return jax.device_put(np.asarray(leaf)) if is_64_bit else leaf

    return jax.tree.map(convert_leaf, tree)


def convert_to_onnx(result: Agent | WorldModel) -> onnx.ModelProto:
    """Return an agent's deterministic policy, or a model's ASR encoder, as a float32 graph."""
    with jax.enable_x64(False):
        if isinstance(result, Agent):
            return _build_policy_graph(result, _convert_to_32_bit(result.actor))
        return _build_encoder_graph(result, _convert_to_32_bit(result.get_representation()))


def _build_policy_graph(agent: Agent, actor: Actor) -> onnx.ModelProto:
    graph, layout, (representation, policy) = GraphBuilder(), agent.relevance.observations, actor
    row, noise = _add_observation_inputs(graph, layout), np.zeros(policy.noise_size, np.float32)
    outputs = {}
    if not agent.has_memory:
        (action,) = graph.add_function(
            lambda row: policy(representation.features(representation.init_memory(row)), noise), row
        )
    else:
        packer = _StatePacker(representation, len(layout.names), jnp.zeros(agent.actions.size))

        def step_policy(row: Any, packed: Any) -> Any:
            started, state, action = packer.unpack_state(packed)
            state, action = select_action(actor, state, action, row, started == 0, noise)
            return action, packer.pack_state(state, action.astype(float))

        packed = graph.add_input("state", packer.shape, "f")
        action, outputs["next_state"] = graph.add_function(step_policy, row, packed)
    actions, interface = agent.actions, agent.table_interface
    paths = [part.path for part in actions.parts] or [()]

    def convert_action(action: Any) -> list[Any]:
        env_action = actions.unflatten(actions.to_env(action, jnp))
        if interface is not None:
            env_action = interface.decode_action(env_action, jnp)
        return [get_leaf(env_action, path) for path in paths]

    with jax.enable_x64(actions.dtype.endswith("64")):
        leaves = graph.add_function(convert_action, action)
    names = (".".join(["action", *map(str, path)]) for path in paths)
    metadata: dict[str, Any] = {"signals": list(dict.fromkeys(layout.names))}
    if isinstance(agent.encoder, HistoryEncoder):
        ranges = np.asarray(agent.encoder.logged_range).T + np.array(layout.origin)[:, None]
        range_by_name = dict(zip(layout.names, ranges.tolist(), strict=True))
        metadata["logged_ranges"] = {name: range_by_name[name] for name in agent.signals}
    if interface is not None:
        columns = *interface.read_columns, *interface.action_columns
        metadata["actions"] = [x.name for x in interface.action_columns]
        metadata["labels"] = {x.name: x.labels for x in columns if x.labels}
    return graph.build_model(dict(zip(names, leaves, strict=True)) | outputs, metadata)


def _build_encoder_graph(model: WorldModel, representation: Representation) -> onnx.ModelProto:
    graph, layout = GraphBuilder(), model.observations
    row = _add_observation_inputs(graph, layout)
    packer = _StatePacker(representation, len(layout.names))
    action = graph.add_input("last_action", model.actions.shape, model.actions.dtype)
    with jax.enable_x64(action.dtype.itemsize == 8):
        (action,) = graph.add_function(lambda x: model.actions.from_env(x, jnp).astype("f"), action)

    def step_encoder(row: Any, action: Any, packed: Any) -> Any:
        started, state = packer.unpack_state(packed)
        state = update_memory(representation, state, action, row, started == 0)
        return representation.features(state), packer.pack_state(state)

    packed = graph.add_input("state", packer.shape, "f")
    asr, next_state = graph.add_function(step_encoder, row, action, packed)
    labels = {column.name: column.labels for column in model.notes.columns if column.labels}
    signals = list(dict.fromkeys(layout.names))
    metadata = {"signals": signals, "actions": model.action_names, "labels": labels}
    return graph.build_model({"asr": asr, "next_state": next_state}, metadata)
